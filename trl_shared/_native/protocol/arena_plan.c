/* Computes the arena's state after an operation. What this reads of the ring may be torn by a later
 * commit, but then the caller's compare-and-swap fails.
 *
 * An edit puts its values at the head, out of the order of the rows, and leaves the old ones
 * behind; both count as *displaced*. A *sweep* restores the order, by moving every row's values to
 * the head, oldest first. Meanwhile the bases rise twice: from the floor, and from the next row to
 * move.
 */
#include "protocol/arena.h"

typedef struct {
    Ring *ring;
    const View *view;
    const char *journal;
    State *state; /* this and the change's arena state are those after the operation */
    Change *change;
} Plan;

static bool sets_base_of(const Change *change, uint64_t ticket) {
    return change->arena.bases && ticket - change->first < change->span;
}

static uint64_t base_in(const Change *change, const char *journal, uint64_t ticket) {
    uint64_t row = change->skip + ticket - change->first;
    return row < change->rows ? staged_base(change, journal, row) : 0;
}

/* Errs only towards too low a base, which keeps more bytes than needed. */
static uint64_t base_of(const Plan *plan, uint64_t ticket) {
    const View *view = plan->view;
    if (sets_base_of(plan->change, ticket)) return base_in(plan->change, plan->journal, ticket);

    for (const Pending *pending = view->pending; pending < view->pending + view->count; pending++) {
        if (!sets_base_of(&pending->change, ticket)) continue;
        char *journal;
        if (map_journal(plan->ring, journal_of(pending->word), pending->change.bytes, &journal))
            return 0;
        uint64_t base = base_in(&pending->change, journal, ticket);
        atomic_thread_fence(memory_order_acquire); /* Acquire [reuse]. */
        if (is_pending(plan->ring->control, pending->word)) return base;
    }
    return atomic_load(&view->arena->bases[ticket % view->table->capacity]);
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* A position at or below the values of all rows from `ticket` on, and of all that are to come. */
static uint64_t tail_from(const Plan *plan, uint64_t ticket) {
    const ArenaState *arena = &plan->change->arena.state;
    uint64_t tail = arena->barrier;
    if (ticket < plan->state->cursor) tail = least(tail, base_of(plan, ticket));
    if (ticket < arena->sweep) tail = least(tail, base_of(plan, arena->sweep));
    return tail > arena->tail ? tail : arena->tail;
}

/* Drops the fewest rows that bring the arena within its budget, but never the newest, or one that
 * a queue still has to give out. */
static Outcome plan_eviction(const Plan *plan) {
    const Arena *arena = plan->view->arena;
    const ArenaState *now = &plan->change->arena.state;
    State *state = plan->state;
    if (now->sweep > state->floor || now->displaced > arena->budget / DISPLACED_SHARE)
        return DISPLACED;
    if (now->head - now->tail <= arena->budget) return NOTHING;

    uint64_t low = state->floor, high = state->cursor - (state->cursor > low);
    if (arena->is_queue) high = first_untaken(state);
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (now->head - tail_from(plan, middle) <= arena->budget)
            high = middle;
        else
            low = middle + 1;
    }
    if (low == state->floor && tail_from(plan, low) == now->tail) return NOTHING;
    plan->change->first = low - state->floor;
    state->floor = low;
    return DONE;
}

static Outcome plan_move(const Plan *plan) {
    const Change *change = plan->change;
    ArenaState *now = &plan->change->arena.state;
    bool begins = now->sweep <= plan->state->floor;
    if (!change->span || change->first != (begins ? plan->state->floor : now->sweep))
        return CONFLICT;
    /* Frames that a sweep shared with earlier ones would keep the tail where it is. */
    if (begins) now->displaced = 0, now->barrier = now->head;
    now->sweep = change->first + change->span;
    if (now->sweep == plan->state->cursor) now->sweep = 0;
    return DONE;
}

/* Rows keep the arena's bytes alive back to the barrier, so it follows the head closely. */
static void raise_barrier(const Plan *plan) {
    const Arena *arena = plan->view->arena;
    ArenaState *now = &plan->change->arena.state;
    uint64_t rows = plan->state->cursor - plan->state->floor, span = now->head - now->tail;
    uint64_t reach = rows > arena->reach ? (span / rows + 1) * arena->reach : span;
    reach = least(reach, arena->budget / DISPLACED_SHARE);
    reach += least(atomic_load(&arena->shared->demand), least(span, arena->budget) / 4);
    if (now->head - now->barrier > reach) now->barrier = now->head - reach;
}

/* A queue evicts no row that it has to give out, so it refuses what would not fit beside those.
 * Rows that bring their stream ids are a checkpoint's, and have nobody to wait for. */
static bool overfills_queue(const Plan *plan, const Request *request) {
    const View *view = plan->view;
    const Change *change = plan->change;
    if (!view->arena->is_queue || view->arena->budget == NO_BOUND || request->moves ||
        change->arena.bytes <= change->replaced || request->sources[view->table->count - 1])
        return false;
    uint64_t untaken = first_untaken(&view->state);
    uint64_t needed = change->arena.state.head - tail_from(plan, untaken);
    return untaken < view->state.cursor && needed > view->arena->budget + change->replaced;
}

Outcome plan_arena(Ring *ring, const View *view, const Request *request, const char *journal,
                   State *state, Change *change) {
    Plan plan = {ring, view, journal, state, change};
    ArenaState *now = &change->arena.state;
    *now = view->arena_state;
    if (request->kind == RESTART) *now = (ArenaState){now->head, now->head, .barrier = now->head};

    Outcome outcome = request->kind == EVICT ? plan_eviction(&plan) : DONE;
    if (request->moves) outcome = plan_move(&plan);
    if (outcome != DONE) return outcome;

    if (change->skip < change->rows) {
        /* G2: bytes below the barrier may have been used again since they were compared. */
        if (change->lowest < now->barrier) return STALE;
        now->head += change->arena.bytes;
        raise_barrier(&plan);
        if (overfills_queue(&plan, request)) return FULL;
    } else {
        change->arena.bytes = 0;
    }
    if (request->kind == EDIT && !request->moves) {
        /* Values that replace none waste nothing, but they would mislead an eviction. */
        bool counts_new = change->replaced || view->arena->budget != NO_BOUND;
        now->displaced += counts_new && change->arena.bytes > change->replaced ? change->arena.bytes
                                                                               : change->replaced;
    }
    now->tail = tail_from(&plan, state->floor);
    now->displaced = least(now->displaced, now->head - now->tail);
    return DONE;
}
