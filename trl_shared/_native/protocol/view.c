/* Reads the ring's state and its pending operations, with no lock and no write to shared memory. */
#include <string.h>

#include "protocol/ring.h"

static void load_words(void *to, const Word *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t value = atomic_load_explicit(&from[i], memory_order_relaxed);
        memcpy((char *)to + i * sizeof value, &value, sizeof value);
    }
    /* Acquire [reuse]: if any of these words was rewritten, the caller's next check detects it. */
    atomic_thread_fence(memory_order_acquire);
}

static const Descriptor *named_by(const Control *control, uint64_t word) {
    return &control->journals[journal_of(word)].descriptors[descriptor_of(word)];
}

/* Returns the commit word that `state` belongs to. Retries only if a writer has committed. */
uint64_t read_state(const Control *control, State *state) {
    uint64_t word = atomic_load(&control->commit); /* Acquire [descriptor]. */
    for (;;) {
        load_words(state, named_by(control, word)->state, WORDS_IN(State));
        uint64_t again = atomic_load(&control->commit);
        if (again == word) return word;
        word = again;
    }
}

static const Word *arena_change_of(const Arena *arena, uint64_t word) {
    return arena->shared->descriptors[journal_of(word)][descriptor_of(word)];
}

void read_arena_state(const Control *control, const Arena *arena, ArenaState *state) {
    uint64_t word;
    do {
        word = atomic_load(&control->commit); /* Acquire [descriptor]. */
        load_words(state, arena_change_of(arena, word), WORDS_IN(ArenaState));
    } while (atomic_load(&control->commit) != word);
}

void load_change(const Control *control, const Arena *arena, uint64_t word, Change *change) {
    load_words(change, named_by(control, word)->change, CHANGE_WORDS);
    if (arena)
        load_words(&change->arena, arena_change_of(arena, word), WORDS_IN(ArenaChange));
    else
        change->arena = (ArenaChange){0};
}

bool is_pending(const Control *control, uint64_t word) {
    /* Acquire [finished]. */
    return without_phase(atomic_load(&control->status[journal_of(word)])) == word;
}

static bool is_within(uint64_t offset, uint64_t bytes, const Change *change) {
    return offset <= change->bytes && bytes <= change->bytes - offset;
}

/* G9: even with a corrupt control file, a change that passes this check stays inside the
 * mappings. */
Outcome check_change(const Table *table, const Change *change) {
    if (change->skip == change->rows) return DONE;
    if (!table) return UNBOUND;
    if (change->kind == CLAIM) {
        bool fits = change->rows <= table->capacity && change->bytes >= claim_bytes(change->rows);
        bool only_counts = !(change->span | change->priority | change->arena.bytes);
        return fits && only_counts && change->skip < change->rows ? DONE : DAMAGED;
    }
    bool valid =
        change->kind <= EDIT && change->skip < change->rows && change->rows <= table->capacity &&
        change->bytes >= (table->count + change->late + change->rows + (change->receipt != 0)) *
                             sizeof(uint64_t);
    const ArenaChange *arena = &change->arena;
    valid &= is_within(arena->values, arena->bytes, change) && arena->bases % sizeof(Word) == 0 &&
             is_within(arena->bases, change->rows * sizeof(Word), change);
    return valid ? DONE : DAMAGED;
}

static bool is_valid_state(const State *state, uint64_t capacity) {
    return state->floor <= state->cursor && state->cursor <= INT64_MAX &&
           state->cursor - state->floor <= capacity;
}

/* Also takes the table and the arena, which are mapped before the states that need them. */
static void read_states(Ring *ring, View *view) {
    do {
        view->word = read_state(ring->control, &view->state);
        view->table = atomic_load(&ring->table); /* Acquire [mapped]. */
        view->late = view->table ? atomic_load(&view->table->late) : 0;
        if (!(view->arena = view->table ? atomic_load(&ring->arena) : NULL)) return;
        load_words(&view->arena_state, arena_change_of(view->arena, view->word),
                   WORDS_IN(ArenaState));
    } while (atomic_load(&ring->control->commit) != view->word);
}

static bool is_valid_arena_state(const View *view) {
    const ArenaState *state = &view->arena_state;
    return state->tail <= state->barrier && state->barrier <= state->head &&
           state->head <= INT64_MAX && state->sweep <= view->state.cursor;
}

/* An operation is committed if the commit word names it or the next operation has marked it, so the
 * commit word is read first. Committed operations up to that word are either listed as pending or
 * already in the ring. */
Outcome take_view(Ring *ring, View *view) {
    const Control *control = ring->control;
    const State *state = &view->state;
    read_states(ring, view);
    view->count = 0;
    if (!view->table) return state->cursor ? UNBOUND : DONE;

    uint64_t used = atomic_load(&control->journals_used);
    if (used > MAX_JOURNALS || !is_valid_state(state, view->table->capacity)) return DAMAGED;
    if (view->arena && !is_valid_arena_state(view)) return DAMAGED;

    for (unsigned j = 0; j < used; j++) {
        uint64_t status = atomic_load(&control->status[j]); /* Acquire [descriptor] [finished]. */
        bool marked = status & COMMITTED && number_of(status) <= number_of(view->word);
        if (!marked && status != (view->word | PROPOSED)) continue;
        if (journal_of(status) != j) return DAMAGED;

        Pending *pending = &view->pending[view->count];
        pending->word = without_phase(status);
        load_change(control, view->arena, status, &pending->change);
        if (!is_pending(control, pending->word)) continue;
        if (check_change(view->table, &pending->change) != DONE) return DAMAGED;
        if (pending->change.skip != pending->change.rows) view->count++;
    }
    return DONE;
}

/* The generation of the row that a slot has in the view, or of a later one. */
uint64_t generation_of(Ring *ring, const View *view, uint64_t slot, uint64_t lap) {
    const Table *table = view->table;
    if (!table->is_ranked) return lap;
    for (const Pending *pending = view->pending; pending < view->pending + view->count; pending++) {
        const Change *change = &pending->change;
        char *journal;
        if (map_journal(ring, journal_of(pending->word), change->bytes, &journal) != DONE) continue;
        int64_t row = staged_row(table, change, journal, lap * table->capacity + slot);
        const Word *staged = (const Word *)staged_column(table, change, journal, table->count - 1);
        if (row < 0 || !staged) continue;
        uint64_t word = atomic_load_explicit(&staged[row], memory_order_relaxed);
        atomic_thread_fence(memory_order_acquire); /* Acquire [reuse]. */
        if (is_pending(ring->control, pending->word)) return lap + word;
    }
    return lap + atomic_load(&stream_words(table)[slot]);
}
