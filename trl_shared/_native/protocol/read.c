/* The read protocol: take a view, copy, read the state again, and retry the rows that a writer may
 * have changed meanwhile (G2). A reader writes no shared memory and never blocks.
 */
#include <stdlib.h>
#include <string.h>

#include "protocol/arena.h"
#include "system/copy.h"

/* Rows are validated a chunk at a time, so that fast writers cannot starve a long read. */
#define CHUNK_ROWS 256
#define CHUNK_BYTES (1 << 20)
#define ROUNDS 64 /* then return, so that the caller can check its timeout and signals */

static Outcome find_tickets(const View *view, const Gather *gather, Row *rows, size_t count) {
    uint64_t capacity = view->table->capacity, floor = view->state.floor;
    uint64_t generation = floor / capacity;
    for (Row *row = rows; row < rows + count; row++) {
        uint64_t index = (uint64_t)gather->indices[row->position];
        row->slot = gather->parts == 1 ? index : index / gather->parts;
        bool wrapped = generation * capacity + row->slot < floor;
        row->ticket = (generation + wrapped) * capacity + row->slot;
        row->pending = NULL;
        row->is_torn = false;
        if (row->slot >= capacity || row->ticket >= view->state.cursor) return DEAD_SLOT;
        if (gather->generations)
            gather->generations[row->position] = (int64_t)(generation + wrapped);
    }
    return DONE;
}

/* G4: a row that is committed but not yet in the ring is read from its journal. */
static Outcome find_in_journals(Ring *ring, const View *view, Row *rows, size_t count) {
    for (const Pending *pending = view->pending; pending < view->pending + view->count; pending++) {
        char *journal;
        Outcome outcome =
            map_journal(ring, journal_of(pending->word), pending->change.bytes, &journal);
        if (outcome != DONE) return outcome;
        for (Row *row = rows; row < rows + count; row++) {
            int64_t staged = staged_row(view->table, &pending->change, journal, row->ticket);
            if (staged < 0) continue;
            row->pending = pending;
            row->staged = (uint64_t)staged;
        }
    }
    /* Acquire [reuse]: if a reused journal hid a row, that row is in the ring by now. */
    atomic_thread_fence(memory_order_acquire);
    return DONE;
}

static void copy_from_ring(const Table *table, const Gather *gather, const Row *rows,
                           size_t count) {
    Move moves[CHUNK_ROWS];
    for (size_t r = 0; r < count; r++)
        moves[r] = (Move){rows[r].position, (uint64_t)gather->indices[rows[r].position]};
    for (size_t c = 0; c < table->count + gather->late; c++) {
        const Column *column = &table->columns[c];
        if (!gather->targets[c] || column->codec.extents) continue;
        copy_scattered(gather->targets[c], column->data, column->width / gather->parts, moves,
                       count);
        STEP("reading");
    }
}

const char *journal_with(Ring *ring, const Row *row) {
    return atomic_load(&ring->journals[journal_of(row->pending->word)].region)->data;
}

/* In the journal, unless the row's operation is an edit of other columns. */
const char *find_part(Ring *ring, const Table *table, const Gather *gather, const Row *row,
                      size_t column) {
    uint64_t index = (uint64_t)gather->indices[row->position];
    size_t width = table->columns[column].width / gather->parts;
    const char *staged = NULL;
    if (row->pending)
        staged = staged_column(table, &row->pending->change, journal_with(ring, row), column);
    return staged ? staged + (row->staged * gather->parts + index % gather->parts) * width
                  : table->columns[column].data + index * width;
}

static void copy_from_journal(Ring *ring, const Table *table, const Gather *gather,
                              const Row *row) {
    for (size_t c = 0; c < table->count + gather->late; c++) {
        size_t width = table->columns[c].width / gather->parts;
        if (gather->targets[c] && !table->columns[c].codec.extents)
            memcpy(gather->targets[c] + row->position * width,
                   find_part(ring, table, gather, row, c), width);
    }
}

/* A widened value is its integer, or where that is 0, its float. */
static void widen_integers(Ring *ring, const Table *table, const Gather *gather, const Row *row,
                           size_t column) {
    const char *from = find_part(ring, table, gather, row, table->columns[column].integers - 1);
    size_t count = table->columns[column].width / gather->parts / sizeof(float);
    float *to = (float *)gather->targets[column] + row->position * count;
    for (size_t i = 0; i < count; i++) {
        int64_t value;
        memcpy(&value, from + i * sizeof value, sizeof value);
        if (value) to[i] = (float)value;
    }
}

bool has_left_its_journal(const Control *control, const Row *row) {
    return row->pending && !is_pending(control, row->pending->word);
}

/* Marks the rows whose copies may be torn. False if there can be none. */
static bool mark_torn_rows(const Control *control, const View *view, Row *rows, size_t count) {
    State now;
    atomic_thread_fence(memory_order_acquire); /* Acquire [overwrite] [reuse]. */
    read_state(control, &now);

    if (now.floor == view->state.floor && now.edits == view->state.edits && !view->count)
        return false;

    for (Row *row = rows; row < rows + count; row++) {
        bool overwritten = row->ticket < now.floor;
        bool edited = now.edits != view->state.edits &&
                      atomic_load(&view->table->stamps[row->slot]) > number_of(view->word);
        row->is_torn = overwritten || edited || has_left_its_journal(control, row);
    }
    return true;
}

/* Moves the torn rows to the front, and returns their count. */
static size_t keep_torn_rows(Row *rows, size_t count) {
    size_t kept = 0;
    for (const Row *row = rows; row < rows + count; row++)
        if (row->is_torn) rows[kept++].position = row->position;
    return kept;
}

static Outcome validate_with_values(Ring *ring, const View *view, const Gather *gather, Row *rows,
                                    size_t *count) {
    Extent *extents = copy_extents(ring, view->table, gather, rows, *count);
    if (!extents) return FAILED;
    mark_torn_rows(ring->control, view, rows, *count);
    Outcome outcome = fetch_values(ring, view, gather, rows, *count, extents);
    free(extents);
    *count = keep_torn_rows(rows, *count);
    return outcome;
}

static Outcome read_once(Ring *ring, const Gather *gather, Row *rows, size_t *count) {
    View view;
    Outcome outcome = take_view(ring, &view);
    if (outcome == DONE) outcome = find_tickets(&view, gather, rows, *count);
    if (outcome == DONE) outcome = find_in_journals(ring, &view, rows, *count);
    if (outcome != DONE) return outcome;

    copy_from_ring(view.table, gather, rows, *count);
    for (size_t r = 0; view.count && r < *count; r++)
        if (rows[r].pending) copy_from_journal(ring, view.table, gather, &rows[r]);
    for (size_t c = view.table->count; c < view.table->count + gather->late; c++)
        for (size_t r = 0; view.table->columns[c].integers && gather->targets[c] && r < *count; r++)
            widen_integers(ring, view.table, gather, &rows[r], c);

    for (size_t r = 0; view.table->is_ranked && gather->generations && r < *count; r++) {
        int64_t word;
        memcpy(&word, find_part(ring, view.table, gather, &rows[r], view.table->count - 1),
               sizeof word);
        gather->generations[rows[r].position] += word & INT64_MAX >> 1;
    }

    if (view.arena && extents_wanted(view.table, gather))
        return validate_with_values(ring, &view, gather, rows, count);
    *count = mark_torn_rows(ring->control, &view, rows, *count) ? keep_torn_rows(rows, *count) : 0;
    return DONE;
}

/* If this is false after a copy, the rows that were read hold nothing in any later column. */
bool is_outgrown(const Control *control, size_t late) { return atomic_load(&control->late) > late; }

size_t target_width(const Table *table, const Gather *gather, size_t column) {
    const Codec *codec = &table->columns[column].codec;
    size_t row =
        codec->extents ? coded_width(codec, gather->encoded) : table->columns[column].width;
    return row / gather->parts;
}

size_t bytes_per_part(const Table *table, const Gather *gather) {
    size_t bytes = 0;
    for (size_t c = 0; c < table->count + gather->late; c++)
        if (gather->targets[c]) bytes += target_width(table, gather, c);
    return bytes;
}

static size_t rows_per_chunk(const Table *table, const Gather *gather) {
    size_t rows = CHUNK_BYTES / (bytes_per_part(table, gather) + 1) + 1;
    return rows > CHUNK_ROWS ? CHUNK_ROWS : rows > INTERLEAVED ? rows - rows % INTERLEAVED : rows;
}

Outcome ring_read(Ring *ring, const Gather *gather, uint64_t *done) {
    Row rows[CHUNK_ROWS];
    size_t chunk = rows_per_chunk(atomic_load(&ring->table), gather);
    while (*done < gather->count) {
        size_t size = gather->count - *done < chunk ? gather->count - *done : chunk;
        size_t left = size;
        for (size_t r = 0; r < size; r++)
            rows[r].position = *done + r;

        for (unsigned round = 0; left && round < ROUNDS; round++) {
            Outcome outcome = read_once(ring, gather, rows, &left);
            if (outcome != DONE) return outcome;
        }
        *done = left ? rows[0].position : *done + size;
        if (left) break;
    }
    return DONE;
}
