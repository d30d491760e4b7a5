#include "sampling/priority.h"

#include <float.h>

#define CELL_BITS 42 /* a log entry has a cell in these low bits, and the log's lap count above */

int64_t first_bad_priority(const float *priorities, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        if (!(priorities[i] >= 0 && priorities[i] <= FLT_MAX)) return (int64_t)i;
    return -1;
}

/* G9: the result is finite even if the file is corrupt. */
static Priority finite_part(uint64_t word) {
    return (Priority)word <= as_priority(FLT_MAX) ? (Priority)word : DEFAULT_PRIORITY;
}

static Priority untagged(uint64_t word, uint64_t tag) {
    return has_tag(word, tag) ? finite_part(word) : DEFAULT_PRIORITY;
}

Priority running_maximum(const Table *table, uint64_t restarts) {
    return untagged(atomic_load(&table->priorities->largest), restarts);
}

/* The tag is the high half, so a word from before a restart cannot raise the maximum. */
void raise_maximum(const Table *table, uint64_t word) {
    uint64_t restarts = (word >> 32) - 1;
    if ((Priority)word > running_maximum(table, restarts))
        raise_to(&table->priorities->largest, word);
}

void stage_priorities(const Table *table, const Request *request, char *journal, size_t offset,
                      Change *change) {
    Priority *staged = (Priority *)(journal + offset), largest = 0;
    for (uint64_t i = 0; i < request->rows * table->lanes; i++) {
        staged[i] = as_priority(request->priorities[i]);
        if (staged[i] > largest) largest = staged[i];
    }
    change->priorities = offset;
    change->priority = largest;
}

/* While no priority has exceeded the default, an append stores no priorities. */
void plan_priority(const Table *table, uint64_t restarts, Change *change) {
    Priority priority =
        change->priorities ? (Priority)change->priority : running_maximum(table, restarts);
    bool is_default = !change->priorities && priority == DEFAULT_PRIORITY;
    change->priority = is_default ? 0 : tagged(restarts, priority);
}

static bool priorities_in_bounds(const Table *table, const Change *change) {
    return change->priorities % sizeof(Priority) == 0 && change->priorities <= change->bytes &&
           (!change->priorities ||
            change->rows * table->lanes <= (change->bytes - change->priorities) / sizeof(Priority));
}

static Priority staged_priority(const Change *change, const char *journal, uint64_t position) {
    if (!change->priorities) return finite_part(change->priority);
    const _Atomic Priority *staged = (const _Atomic Priority *)(journal + change->priorities);
    return finite_part(atomic_load_explicit(&staged[position], memory_order_relaxed));
}

/* A learner may have read a row from the journal and updated its priority; that update is kept. */
static void give_priority(Word *word, uint64_t generation, Priority priority) {
    uint64_t seen = atomic_load(word), given = tagged(generation, priority);
    while (!has_tag(seen, generation) && !atomic_compare_exchange_weak(word, &seen, given)) {
    }
}

Outcome replace_priorities(const Table *table, const Change *change, const char *journal) {
    const uint64_t *words =
        (const uint64_t *)staged_column(table, change, journal, table->count - 1);
    if (!words || !priorities_in_bounds(table, change)) return DAMAGED;
    for (uint64_t row = 0; row < change->rows; row++) {
        uint64_t ticket = edited_ticket(table, change, journal, row);
        give_priority(&table->priorities->cells[ticket % table->capacity],
                      ticket / table->capacity + words[row], staged_priority(change, journal, row));
    }
    if (change->priorities) raise_maximum(table, change->priority);
    return DONE;
}

Outcome give_priorities(const Table *table, const Change *change, const char *journal) {
    if (!priorities_in_bounds(table, change)) return DAMAGED;
    uint64_t cell = change->first % table->capacity * table->lanes;
    uint64_t generation = change->first / table->capacity;
    for (uint64_t position = 0; position < change->rows * table->lanes; position++) {
        give_priority(&table->priorities->cells[cell], generation,
                      staged_priority(change, journal, position));
        if (++cell == cells_of(table)) cell = 0, generation++;
    }
    if (change->priorities) raise_maximum(table, change->priority);
    return DONE;
}

/* G4: until its operation has finished, a row's initial priority is in the journal. */
Outcome priority_of(Ring *ring, const View *view, uint64_t cell, uint64_t generation,
                    Priority *priority) {
    const Table *table = view->table;
    const Word *word = &table->priorities->cells[cell];
    for (unsigned p = 0; p < view->count && !has_tag(atomic_load(word), generation); p++) {
        const Change *change = &view->pending[p].change;
        uint64_t place = lap_of(table, generation) * cells_of(table) + cell;
        uint64_t position = place - change->first * table->lanes;
        if (!change->priority || position >= change->span * table->lanes) continue;
        if (!priorities_in_bounds(table, change)) return DAMAGED;

        char *journal;
        Outcome outcome =
            map_journal(ring, journal_of(view->pending[p].word), change->bytes, &journal);
        if (outcome != DONE) return outcome;
        if (change->kind == EDIT) position = (uint64_t)staged_row(table, change, journal, place);
        if (position >= change->rows * table->lanes) continue;
        *priority = staged_priority(change, journal, position);
        atomic_thread_fence(memory_order_acquire); /* Acquire [reuse]. */
        if (is_pending(ring->control, view->pending[p].word)) return DONE;
    }
    /* Every ranked row stores its priority, so another tag is a successor's, not the default. */
    uint64_t stored = atomic_load(word);
    *priority = table->is_ranked ? finite_part(stored) : untagged(stored, generation);
    return DONE;
}

static bool is_live(const Table *table, const State *state, uint64_t cell, uint64_t generation) {
    uint64_t place;
    return !__builtin_mul_overflow(lap_of(table, generation), cells_of(table), &place) &&
           !__builtin_add_overflow(place, cell, &place) && place >= state->floor * table->lanes &&
           place < state->cursor * table->lanes;
}

Outcome read_priorities(Ring *ring, const int64_t *cells, uint64_t count, float *priorities) {
    View view;
    Outcome outcome = take_view(ring, &view);
    for (uint64_t i = 0; outcome == DONE && i < count; i++) {
        uint64_t cell = (uint64_t)cells[i];
        uint64_t generation = generation_at(view.table, view.state.floor, cell);
        if (cell >= cells_of(view.table) || !is_live(view.table, &view.state, cell, generation))
            return DEAD_SLOT;
        Priority priority = DEFAULT_PRIORITY;
        generation = generation_of(ring, &view, cell, generation);
        outcome = priority_of(ring, &view, cell, generation, &priority);
        uint32_t uses = 0;
        if (outcome == DONE && view.table->lanes == 1 && !view.table->is_ranked)
            outcome = uses_of(ring, &view, generation * view.table->capacity + cell, &uses);
        priorities[i] = uses ? -(float)uses : as_float(priority);
    }
    return outcome;
}

static Word *log_entry(const Table *table, uint64_t position) {
    return &table->priorities->cells[cells_of(table) + (position & (table->log_length - 1))];
}

static uint64_t lap_bits(const Table *table, uint64_t position) {
    return ((position >> __builtin_ctzll(table->log_length)) + 1) << CELL_BITS;
}

/* The cells get their new priorities before the log's count grows. So a sampler that finds an entry
 * missing, even because its writer died, loses nothing by rescanning every cell. */
static void log_cell(const Table *table, uint64_t position, uint64_t cell) {
    atomic_store_explicit(log_entry(table, position), lap_bits(table, position) | cell,
                          memory_order_relaxed);
}

void log_replaced(const Table *table, const Change *change, const char *journal) {
    uint64_t position = atomic_fetch_add(&table->priorities->logged, change->rows);
    for (uint64_t row = 0; change->rows <= table->log_length && row < change->rows; row++)
        log_cell(table, position + row, edited_slot(table, change, journal, row));
}

static void log_cells(const Table *table, const Update *update) {
    uint64_t position = atomic_fetch_add(&table->priorities->logged, update->count);
    STEP("logging");
    for (uint64_t i = 0; update->count <= table->log_length && i < update->count; i++)
        log_cell(table, position + i, (uint64_t)update->cells[i]);
}

int64_t logged_cell(const Table *table, uint64_t position) {
    uint64_t entry = atomic_load_explicit(log_entry(table, position), memory_order_relaxed);
    uint64_t cell = entry ^ lap_bits(table, position);
    return cell < cells_of(table) ? (int64_t)cell : -1;
}

/* The priority word is read before the state. If the row is live in that state, the word cannot
 * belong to a later row, and the compare-and-swap fails if a later row takes the cell meanwhile. */
static bool update_cell(Ring *ring, View *view, uint64_t cell, uint64_t generation,
                        Priority priority) {
    const Table *table = view->table;
    Word *word = &table->priorities->cells[cell];
    uint64_t seen = atomic_load(word);
    do {
        if (atomic_load(&ring->control->commit) != view->word) {
            if (!table->is_ranked)
                view->word = read_state(ring->control, &view->state);
            else if (take_view(ring, view) != DONE)
                return false;
        }
        if (!is_live(table, &view->state, cell, generation) ||
            generation_of(ring, view, cell, lap_of(table, generation)) != generation)
            return false;
        if (has_uses(seen, generation)) return true;
        STEP("updating");
    } while (!atomic_compare_exchange_weak(word, &seen, tagged(generation, priority)));
    return true;
}

Outcome update_priorities(Ring *ring, const Update *update) {
    View view;
    Outcome outcome = take_view(ring, &view);
    if (outcome != DONE) return outcome;
    const Table *table = view.table;
    const State first = view.state;

    /* G5: every cell is checked before any is changed. */
    for (uint64_t i = 0; i < update->count; i++) {
        uint64_t cell = (uint64_t)update->cells[i];
        if (cell >= cells_of(table) ||
            !(update->generations ||
              is_live(table, &first, cell, generation_at(table, first.floor, cell))))
            return DEAD_SLOT;
        __builtin_prefetch(&table->priorities->cells[cell], 1);
    }

    uint64_t stale = 0, largest = 0;
    for (uint64_t i = 0; i < update->count; i++) {
        uint64_t cell = (uint64_t)update->cells[i];
        uint64_t generation =
            update->generations
                ? (uint64_t)update->generations[i]
                : generation_of(ring, &view, cell, generation_at(table, first.floor, cell));
        Priority priority = as_priority(update->priorities[i]);
        if (!update_cell(ring, &view, cell, generation, priority))
            stale++;
        else if (tagged(view.state.restarts, priority) > largest)
            largest = tagged(view.state.restarts, priority);
    }
    STEP("updated");
    raise_maximum(table, largest);
    log_cells(table, update);
    if (stale) atomic_fetch_add(&ring->control->counters[STALE_UPDATES], stale);
    return DONE;
}
