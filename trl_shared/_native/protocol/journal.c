/* A journal's layout: each column's offset (0 if absent), an edit's tickets, any receipt's mark,
 * the columns, an append's priorities, then what arena_journal.c adds. Its change says how many
 * late columns it lists.
 *
 * A reader may read a journal while it is being reused, and detects that only afterwards. So every
 * value read from a journal is bounds-checked.
 */
#include <string.h>

#include "sampling/priority.h"
#include "system/copy.h"

static uint64_t header_word(const char *journal, size_t position) {
    return atomic_load_explicit((const Word *)journal + position, memory_order_relaxed);
}

static size_t header_bytes(const Table *table, const Request *request) {
    size_t more = (request->kind == EDIT ? request->rows : 0) + (request->receipt != 0);
    return aligned((table->count + request->late + more) * sizeof(uint64_t));
}

static bool has_new_rows(const Request *request) {
    return request->kind == APPEND || request->replaces;
}

/* Extends `sources`, which has NULL for every late column that its caller does not know, to all
 * that are mapped. G2: an append zeroes those, so no row shows the value of an earlier one. A
 * widened value lies in one of two columns, so a write to either zeroes the other. */
void complete_sources(const Table *table, Request *request, char **sources) {
    request->late = atomic_load(&table->late); /* Acquire [mapped]. */
    request->sources = sources;
    for (size_t c = table->count; c < table->count + request->late; c++) {
        size_t integers = table->columns[c].integers;
        if (integers && sources[c])
            sources[integers - 1] = ZEROS;
        else if (!sources[c] && (has_new_rows(request) || (integers && sources[integers - 1])))
            sources[c] = ZEROS;
    }
}

static bool is_staged(const Request *request, size_t column) {
    return has_new_rows(request) || request->sources[column];
}

size_t journal_bytes(const Table *table, const Request *request) {
    size_t bytes = header_bytes(table, request);
    for (size_t c = 0; c < table->count + request->late; c++)
        if (is_staged(request, c)) bytes += aligned(request->rows * table->columns[c].width);
    return bytes + (request->priorities ? request->rows * table->lanes * sizeof(Priority) : 0);
}

static void copy_in_order(char *to, const char *from, size_t width, const uint64_t *order,
                          uint64_t rows) {
    for (uint64_t row = 0; row < rows; row++)
        memcpy(to + row * width, from + order[row] * width, width);
}

static void stack_rows(char *to, char *const *from, size_t width, uint64_t rows) {
    for (uint64_t row = 0; row < rows; row++)
        memcpy(to + row * width, from[row], width);
}

/* G3: once an operation is staged, any process can finish it without its writer. */
void stage(const Table *table, const Request *request, char *journal, Change *change) {
    atomic_thread_fence(memory_order_release); /* Release [reuse]. */
    uint64_t *header = (uint64_t *)journal;
    size_t columns = table->count + request->late;
    if (request->kind == EDIT)
        memcpy(header + columns, request->tickets, request->rows * sizeof(uint64_t));
    if (request->receipt)
        header[columns + (request->kind == EDIT ? request->rows : 0)] = request->mark;

    size_t offset = header_bytes(table, request);
    for (size_t c = 0; c < columns; c++) {
        header[c] = is_staged(request, c) ? offset : 0;
        if (!header[c]) continue;

        size_t bytes = request->rows * table->columns[c].width;
        if (request->sources[c] == ZEROS || table->columns[c].codec.extents)
            memset(journal + offset, 0, bytes);
        else if (request->sources[c] && request->listed && request->listed[c])
            stack_rows(journal + offset, (char *const *)request->sources[c],
                       table->columns[c].width, request->rows);
        else if (request->sources[c] && request->order)
            copy_in_order(journal + offset, request->sources[c], table->columns[c].width,
                          request->order, request->rows);
        else if (request->sources[c])
            memcpy(journal + offset, request->sources[c], bytes);
        else if (c + 1 == table->count)
            for (uint64_t row = 0; row < request->rows; row++)
                ((uint64_t *)(journal + offset))[row] = request->stream;
        offset += aligned(bytes);
        STEP("staging");
    }
    if (request->priorities) stage_priorities(table, request, journal, offset, change);
}

/* G2: a new row's generation follows that of the old, which may still be in a journal. If an
 * operation after this view replaces the row too, the commit finds its stamp changed. */
Outcome stage_generations(Ring *ring, const Request *request, char *journal) {
    View view;
    Outcome outcome = take_view(ring, &view);
    uint64_t *words = (uint64_t *)(journal + header_word(journal, view.table->count - 1));
    for (uint64_t row = 0; outcome == DONE && row < request->rows; row++) {
        uint64_t ticket = request->tickets[row];
        uint64_t lap = ticket / view.table->capacity, slot = ticket % view.table->capacity;
        uint64_t raised = generation_of(ring, &view, slot, lap) - lap + REPLACEMENT;
        words[row] = ticket < request->cursor ? raised : 0;
    }
    return outcome;
}

/* The number of columns in a journal's header, after which its tickets or its mark lie. */
static size_t listed(const Table *table, const Change *change) {
    return table->count + change->late;
}

const char *staged_column(const Table *table, const Change *change, const char *journal,
                          size_t column) {
    uint64_t offset = column < listed(table, change) ? header_word(journal, column) : 0;
    size_t bytes = change->rows * table->columns[column].width;
    bool present = offset && offset <= change->bytes && bytes <= change->bytes - offset;
    return present ? journal + offset : NULL;
}

/* Returns the position in the journal of the row with `ticket`, or -1. */
int64_t staged_row(const Table *table, const Change *change, const char *journal, uint64_t ticket) {
    uint64_t distance = ticket - change->first;
    if (distance >= change->span) return -1;
    if (change->kind == APPEND) return distance < change->rows ? (int64_t)distance : -1;

    for (uint64_t low = change->skip, high = change->rows; low < high;) {
        uint64_t middle = low + (high - low) / 2;
        uint64_t found = header_word(journal, listed(table, change) + middle);
        if (found == ticket) return (int64_t)middle;
        if (found < ticket)
            low = middle + 1;
        else
            high = middle;
    }
    return -1;
}

uint64_t staged_mark(const Table *table, const Change *change, const char *journal) {
    return header_word(journal, listed(table, change) + (change->kind == EDIT ? change->rows : 0));
}

uint64_t edited_ticket(const Table *table, const Change *change, const char *journal,
                       uint64_t row) {
    return header_word(journal, listed(table, change) + row);
}

uint64_t edited_slot(const Table *table, const Change *change, const char *journal, uint64_t row) {
    return edited_ticket(table, change, journal, row) % table->capacity;
}

/* Whether a planned edit would leave a column as it is. Only flags and numbers are compared, as
 * no sampler follows wider columns. */
bool is_unchanged(const Table *table, const Change *change, const char *journal, size_t c) {
    const Column *column = &table->columns[c];
    const char *rows = staged_column(table, change, journal, c);
    if (!rows || column->codec.extents || column->width > table->lanes * sizeof(uint64_t))
        return !rows;
    for (uint64_t row = change->skip; row < change->rows; row++) {
        const char *stored =
            column->data + edited_slot(table, change, journal, row) * column->width;
        if (memcmp(stored, rows + row * column->width, column->width)) return false;
    }
    return true;
}

static void append_column(const Table *table, const Column *column, const Change *change,
                          const char *rows) {
    uint64_t slot = change->first % table->capacity;
    uint64_t head = table->capacity - slot < change->rows ? table->capacity - slot : change->rows;
    copy_past_cache(column->data + slot * column->width, rows, head * column->width);
    copy_past_cache(column->data, rows + head * column->width,
                    (change->rows - head) * column->width);
}

static void edit_column(const Table *table, const Column *column, const Change *change,
                        const char *journal, const char *rows) {
    uint64_t count = change->rows - change->skip, slot = change->first % table->capacity;
    if (count == change->span && count <= table->capacity - slot) { /* a run of slots */
        memcpy(column->data + slot * column->width, rows + change->skip * column->width,
               count * column->width);
        return;
    }
    for (uint64_t row = change->skip; row < change->rows; row++)
        memcpy(column->data + edited_slot(table, change, journal, row) * column->width,
               rows + row * column->width, column->width);
}

/* memcpy writes long rows with streaming stores, which could otherwise overtake the stamps. */
static void stamp_slots(const Table *table, uint64_t word, const Change *change,
                        const char *journal) {
    for (uint64_t row = change->skip; row < change->rows; row++)
        atomic_store_explicit(&table->stamps[edited_slot(table, change, journal, row)],
                              number_of(word), memory_order_relaxed);
    fence_copies();
}

/* Idempotent, so nothing is lost if a process dies while finishing a dead writer's copy (G3).
 * Readers detect an append by the new floor; only an edit needs stamps (G2). */
Outcome copy_to_ring(const Table *table, uint64_t word, const Change *change, const char *journal) {
    if (change->kind == EDIT) stamp_slots(table, word, change, journal);
    /* G2: whoever finds a row's new generation in the ring finds its priority too. */
    if (is_replacement(change) && replace_priorities(table, change, journal) != DONE)
        return DAMAGED;
    atomic_thread_fence(memory_order_release); /* Release [overwrite]. */

    for (size_t c = 0; c < listed(table, change); c++) {
        const char *rows = staged_column(table, change, journal, c);
        if (!rows) {
            if (change->kind == APPEND) return DAMAGED;
            continue;
        }
        if (table->columns[c].codec.extents) continue; /* for copy_values */
        if (change->kind == APPEND)
            append_column(table, &table->columns[c], change, rows);
        else
            edit_column(table, &table->columns[c], change, journal, rows);
        STEP("copying");
    }
    fence_copies(); /* Release [finished]. */
    if (is_replacement(change)) return log_replaced(table, change, journal), DONE;
    return change->priority ? give_priorities(table, change, journal) : DONE;
}
