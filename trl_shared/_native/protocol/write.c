/* The write protocol: acquire a journal, stage, plan, commit, copy.
 *
 * Nothing here blocks. A write that must wait releases its journal and returns BLOCKED, so a
 * timeout or Ctrl-C has nothing to undo (G5, G8).
 */
#include <string.h>

#include "protocol/arena.h"
#include "sampling/priority.h"

#define MAX_RECHECKS 16 /* then return, so that the caller can check its timeout and signals */
#define PRECHECK_BYTES (256 << 10)

static void store_words(Word *to, const void *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t value;
        memcpy(&value, (const char *)from + i * sizeof value, sizeof value);
        atomic_store_explicit(&to[i], value, memory_order_relaxed);
    }
}

void ring_file_grew(Ring *ring, unsigned file, uint64_t size) {
    Arena *arena = atomic_load(&ring->arena);
    if (file < MAX_JOURNALS)
        raise_to(&ring->control->journals[file].size, size);
    else if (arena)
        raise_to(&arena->shared->size, size);
}

/* G2 after a power cut: invalidates the seal on disk before any sealed data is overwritten. Syncing
 * one page is enough: the commit word, which shows the seal to be stale, shares its page. */
bool break_seal(Control *control, uint64_t word) {
    uint64_t seal = atomic_load(&control->seal);
    if (!seal || number_of(word) < seal) return true;
    STEP("unsealing");
    if (!os_sync_page(control)) return false;
    atomic_compare_exchange_strong(&control->seal, &seal, 0);
    return true;
}

static Outcome leave_receipt(Ring *ring, const Change *change, uint64_t mark) {
    Receipt *receipt;
    Outcome outcome = map_receipt(ring, change->receipt, &receipt);
    if (outcome != DONE) return outcome;
    atomic_store(&receipt->ticket, change->first);
    atomic_store(&receipt->mark, mark);
    return DONE;
}

/* Copies a committed operation to the ring. The caller holds its journal. */
static Outcome finish(Ring *ring, Arena *arena, uint64_t word, const Change *change) {
    const Table *table = atomic_load(&ring->table); /* Acquire [mapped]. */
    Outcome outcome = break_seal(ring->control, word) ? check_change(table, change) : FAILED;
    if (outcome == DONE && change->skip != change->rows) {
        char *journal;
        outcome = map_journal(ring, journal_of(word), change->bytes, &journal);
        bool is_claim = change->kind == CLAIM;
        if (outcome == DONE)
            outcome = is_claim ? store_uses(table, change, journal)
                               : copy_to_ring(table, word, change, journal);
        if (outcome == DONE && arena && !is_claim)
            outcome = copy_values(arena, table, change, journal);
        if (outcome == DONE && change->receipt && !is_claim)
            outcome = leave_receipt(ring, change, staged_mark(table, change, journal));
    }
    if (outcome != DONE) return outcome;
    STEP("copied");
    atomic_store(&ring->control->status[journal_of(word)], IDLE); /* Release [finished]. */
    STEP("finished");
    announce(ring->control);
    return DONE;
}

/* G3: finishes the last holder's operation if it was committed, and otherwise withdraws it. */
static Outcome recover(Ring *ring, unsigned j) {
    Control *control = ring->control;
    uint64_t named = atomic_load(&control->commit); /* the word first, then the mark */
    uint64_t status = atomic_load(&control->status[j]);
    if (status == IDLE) return DONE;
    if (journal_of(status) != j) return DAMAGED;

    if (status & COMMITTED || without_phase(status) == named) {
        Change change;
        const Table *table = atomic_load(&ring->table); /* Acquire [mapped]. */
        size_t late = table ? atomic_load(&table->late) : 0;
        Arena *arena = atomic_load(&ring->arena);
        load_change(control, arena, status, &change);
        if (change.skip != change.rows && (!table || change.late > late))
            return change.late > atomic_load(&control->late) ? DAMAGED : UNBOUND;
        STEP("recovering");
        return finish(ring, arena, without_phase(status), &change);
    }
    atomic_store(&control->status[j], IDLE);
    return DONE;
}

/* G4: a journal is taken from its holder only if the kernel reports that the holder is dead. */
static Outcome take_journal(Ring *ring, unsigned j, Reply *reply) {
    Outcome outcome = atomic_load(&ring->token.number) ? DONE : ring_acquire_token(ring);
    if (outcome != DONE) return outcome;

    Journal *journal = &ring->control->journals[j];
    Attempt attempt = journal_acquire(journal, &ring->token, &reply->detail);
    if (attempt != ACQUIRED) return attempt == BUSY ? BLOCKED : FAILED;

    outcome = recover(ring, j);
    if (outcome != DONE) journal_release(journal);
    return outcome;
}

/* Prefers the journal that this handle used last, which is still in the CPU cache. Otherwise takes
 * the lowest free one, so the number of files is the peak number of concurrent writes. */
static Outcome take_any_journal(Ring *ring, unsigned *taken, Reply *reply) {
    *taken = atomic_load(&ring->last_journal);
    Outcome outcome = *taken ? take_journal(ring, *taken, reply) : BLOCKED;
    if (outcome != BLOCKED) return outcome;

    for (unsigned j = 0; j < MAX_JOURNALS; j++) {
        if ((outcome = take_journal(ring, j, reply)) == BLOCKED) continue;
        /* G2: readers must be scanning a journal before another thread of this handle reuses it. */
        raise_to(&ring->control->journals_used, j + 1);
        atomic_store_explicit(&ring->last_journal, j, memory_order_release);
        *taken = j;
        return outcome;
    }
    return BLOCKED;
}

/* The caller computed its bound from the other side's count, which only a restart lowers. */
static bool exceeds_bound(const Request *request, const State *state, uint64_t count) {
    return request->bound != NO_BOUND &&
           (count > request->bound || state->restarts != request->restarts);
}

/* G1: the rows get the next tickets, and overwrite the oldest rows. */
static Outcome plan_append(const Table *table, const Request *request, State *state,
                           Change *change) {
    if (request->slot >= 0 && state->cursor % table->capacity != (uint64_t)request->slot)
        return CONFLICT;
    state->inserted += request->dropped + request->rows;
    if (exceeds_bound(request, state, state->inserted)) return LIMITED;
    plan_priority(table, state->restarts, change);
    change->first = state->cursor + request->dropped;
    change->span = request->rows;
    state->cursor = change->first + request->rows;
    state->written += request->dropped + request->rows;
    if (state->cursor - state->floor > table->capacity)
        state->floor = state->cursor - table->capacity;
    return DONE;
}

/* Skips rows overwritten since the caller saw them. `change` comes from the previous attempt. */
static Outcome plan_edit(const Request *request, State *state, Change *change) {
    uint64_t last = request->tickets[request->rows - 1];
    if (last >= state->cursor) return DEAD_SLOT;
    while (change->skip < request->rows && request->tickets[change->skip] < state->floor)
        change->skip++;
    change->first = change->skip < request->rows ? request->tickets[change->skip] : last + 1;
    change->span = last + 1 - change->first;
    state->edits++;
    return DONE;
}

/* G1: the new rows take the places of others, or the next tickets. No row moves. */
static Outcome plan_replacement(const Table *table, const Request *request, State *state,
                                Change *change) {
    if (state->floor != request->floor || state->cursor != request->cursor) return CONFLICT;
    change->first = request->tickets[0];
    change->span = request->tickets[request->rows - 1] + 1 - change->first;
    if (state->cursor < change->first + change->span) state->cursor = change->first + change->span;
    state->inserted += request->dropped + request->rows;
    state->written += request->dropped + request->rows;
    state->edits++;
    plan_priority(table, state->restarts, change);
    /* Even the default is stored, so that a late update of the old row fails. */
    if (!change->priority) change->priority = tagged(state->restarts, DEFAULT_PRIORITY);
    return DONE;
}

/* Continuing from the next lap makes every earlier index and generation stale. */
static void plan_restart(const Table *table, const Request *request, State *state) {
    uint64_t capacity = table ? table->capacity : 1;
    uint64_t ticket = (state->cursor + capacity - 1) / capacity * capacity;
    state->floor = state->cursor = request->ticket > ticket ? request->ticket : ticket;
    if (request->written >= 0) state->written = (uint64_t)request->written;
    state->inserted = request->inserted;
    state->taken = request->taken;
    state->restarts++;
}

static Outcome plan(const View *view, const Request *request, State *state, Change *change) {
    *state = view->state;
    bool is_allowed = request->kind == CLAIM || request->kind == EVICT || request->reopens;
    if (state->shut_down && !is_allowed) return SHUT_DOWN;
    switch (request->kind) {
    case APPEND: return plan_append(view->table, request, state, change);
    case EDIT:
        return request->replaces ? plan_replacement(view->table, request, state, change)
                                 : plan_edit(request, state, change);
    case RESTART: plan_restart(view->table, request, state); break;
    case SHUTDOWN: state->shut_down = !request->reopens; break;
    case EVICT: return view->arena ? DONE : NOTHING;
    case CLAIM:
        change->rows = change->skip = 0; /* of an earlier attempt */
        state->taken += request->taken;
        return exceeds_bound(request, state, state->taken) ? LIMITED : DONE;
    }
    return DONE;
}

static bool spans_share_a_slot(const Change *a, const Change *b, uint64_t capacity) {
    uint64_t a_to_b = (b->first % capacity + capacity - a->first % capacity) % capacity;
    return a_to_b < a->span || (capacity - a_to_b) % capacity < b->span;
}

/* G4: returns BLOCKED only if `other` is copying to a slot that `change` would write. */
static Outcome check_overlap(Ring *ring, const Table *table, const Request *request,
                             const Change *change, const Pending *other) {
    if (other->change.kind == CLAIM) return DONE;
    if (!change->span || !spans_share_a_slot(change, &other->change, table->capacity)) return DONE;
    if (request->kind == APPEND && other->change.kind == APPEND) return BLOCKED;
    if (request->replaces && other->change.first < request->floor) return BLOCKED;

    char *journal;
    Outcome outcome = map_journal(ring, journal_of(other->word), other->change.bytes, &journal);
    if (outcome != DONE) return outcome;
    bool shared = false;
    if (request->kind == EDIT) {
        for (uint64_t row = change->skip; !shared && row < request->rows; row++)
            shared = staged_row(table, &other->change, journal, request->tickets[row]) >= 0;
    } else {
        for (uint64_t row = other->change.skip; !shared && row < other->change.rows; row++) {
            Change edited = {.first = edited_slot(table, &other->change, journal, row), .span = 1};
            shared = spans_share_a_slot(change, &edited, table->capacity);
        }
    }
    /* Acquire [reuse]: if the journal was reused meanwhile, its operation had finished. */
    atomic_thread_fence(memory_order_acquire);
    return shared ? BLOCKED : DONE;
}

/* G3: if the operation's writer is dead, this call finishes the operation. */
static Outcome see_finished(Ring *ring, const Pending *other, Reply *reply) {
    unsigned j = journal_of(other->word);
    Outcome outcome = take_journal(ring, j, reply);
    if (outcome == DONE) journal_release(&ring->control->journals[j]);
    if (outcome == BLOCKED && !is_pending(ring->control, other->word)) outcome = DONE;
    reply->value = other->word;
    return outcome;
}

/* G2: two operations never copy to one slot at once. */
static Outcome resolve_overlaps(Ring *ring, const View *view, const Request *request,
                                const Change *change, Reply *reply) {
    for (unsigned p = 0; p < view->count; p++) {
        const Pending *other = &view->pending[p];
        Outcome outcome = check_overlap(ring, view->table, request, change, other);
        if (outcome == BLOCKED) outcome = see_finished(ring, other, reply);
        if (outcome != DONE) return outcome;
    }
    return DONE;
}

/* G1: a retried batch is appended once. The receipt is up to date once the view's pending appends
 * to it have finished, and any later append makes the caller's compare-and-swap fail. */
static Outcome check_receipt(Ring *ring, const View *view, const Request *request, Reply *reply) {
    if (!request->receipt) return DONE;
    Receipt *receipt;
    Outcome outcome = map_receipt(ring, request->receipt, &receipt);
    for (unsigned p = 0; outcome == DONE && p < view->count; p++)
        if (view->pending[p].change.receipt == request->receipt)
            outcome = see_finished(ring, &view->pending[p], reply);
    if (outcome != DONE) return outcome;

    uint64_t mark = atomic_load(&receipt->mark);
    if (mark < request->mark) return DONE;
    reply->value = atomic_load(&receipt->ticket);
    return mark >> SEQUENCE_BITS == request->mark >> SEQUENCE_BITS ? REPEATED : RECEIPT_EXPIRED;
}

static Outcome check_unedited(const Table *table, const Request *request, const Change *change) {
    if (request->kind != EDIT || request->since == UINT64_MAX) return DONE;
    for (uint64_t row = change->skip; row < request->rows; row++) {
        const Word *stamp = &table->stamps[request->tickets[row] % table->capacity];
        if (atomic_load_explicit(stamp, memory_order_relaxed) > request->since) return CONFLICT;
    }
    return DONE;
}

/* Notes the columns that an edit changes, so that samplers rebuild only if they follow one. The
 * rows are compared once earlier edits of them have finished, and a later one fails the commit. */
static void find_changed(const Table *table, const Request *request, const Change *change,
                         const char *journal, bool *changed) {
    for (size_t c = 0; c < table->count + request->late; c++)
        changed[c] = !request->replaces && !is_unchanged(table, change, journal, c);
    /* A widened key has two columns, and a sampler follows only one of them. */
    for (size_t c = table->count; c < table->count + request->late; c++) {
        size_t integers = table->columns[c].integers;
        if (integers) changed[c] = changed[integers - 1] = changed[c] || changed[integers - 1];
    }
}

/* Runs before the commit, so that a sampler that sees the edit also sees which columns changed. */
static void note_edited(const Table *table, const Request *request, const bool *changed,
                        uint64_t word) {
    for (size_t c = 0; request->kind == EDIT && c < table->count + request->late; c++)
        if (changed[c]) raise_to(edited_word(table, c), number_of(word));
}

/* G4: returns BLOCKED only if another operation is copying to bytes that `change` needs. */
static Outcome make_room(Ring *ring, const View *view, const Change *change, Reply *reply) {
    for (;;) {
        const Pending *awaited = NULL;
        Outcome outcome = extend_arena(ring, view, change->arena.state.head, &awaited, reply);
        if (outcome == BLOCKED) outcome = see_finished(ring, awaited, reply);
        if (outcome != DONE || !awaited) return outcome;
    }
}

/* Writes the descriptor that the view's word does not name, and returns the word that would name
 * it. */
static uint64_t propose(Control *control, unsigned j, const View *view, const State *state,
                        const Change *change) {
    uint64_t base = view->word;
    unsigned spare = journal_of(base) == j && descriptor_of(base) == 0;
    uint64_t word = make_word(number_of(base) + 1, j, spare);
    Descriptor *descriptor = &control->journals[j].descriptors[spare];

    atomic_thread_fence(memory_order_release); /* Release [reuse]. */
    store_words(descriptor->state, state, WORDS_IN(State));
    STEP("describing");
    store_words(descriptor->change, change, CHANGE_WORDS);
    if (view->arena)
        store_words(view->arena->shared->descriptors[j][spare], &change->arena,
                    WORDS_IN(ArenaChange));
    atomic_store(&control->status[j], word | PROPOSED); /* Release [descriptor]. */
    return word;
}

/* The compare-and-swap is the commit point. Until then only the commit word shows that `base` is
 * committed, so the status of `base` is marked COMMITTED first. */
static bool swap(Control *control, uint64_t base, uint64_t word) {
    Word *status = &control->status[journal_of(base)];
    uint64_t unmarked = base | PROPOSED;
    if (atomic_load(status) == unmarked)
        atomic_compare_exchange_strong(status, &unmarked, base | COMMITTED);
    STEP("marked");
    /* Release [descriptor]. */
    return atomic_compare_exchange_strong(&control->commit, &base, word);
}

/* Lock-free: retries only when another writer has committed, so some writer makes progress. */
static Outcome commit(Ring *ring, unsigned j, const Request *request, char *journal, Change *change,
                      uint64_t *word, Reply *reply) {
    View view;
    State state;
    uint64_t checked_at = 0;
    unsigned rechecks = 0;
    bool changed[request->kind == EDIT ? atomic_load(&ring->table)->count + request->late : 1];
    for (;;) {
        Outcome outcome = take_view(ring, &view);
        /* G2: once any operation has written a late column, every later one must keep it right, and
         * the state of the arena that it may have brought. */
        if (outcome == DONE &&
            is_outgrown(ring->control, request->rows ? request->late : view.late))
            outcome = UNBOUND;
        if (outcome == DONE) outcome = check_receipt(ring, &view, request, reply);
        if (outcome == DONE) outcome = plan(&view, request, &state, change);
        /* Only another edit can newly conflict with an edit. Checking on every retry would let fast
         * appends starve a long edit. */
        if (outcome == DONE &&
            (request->kind != EDIT || !rechecks || checked_at != view.state.edits)) {
            if (request->kind == EDIT && rechecks++ == MAX_RECHECKS) return CONTENDED;
            outcome = resolve_overlaps(ring, &view, request, change, reply);
            if (outcome == DONE) outcome = check_unedited(view.table, request, change);
            if (outcome == DONE && request->kind == EDIT)
                find_changed(view.table, request, change, journal, changed);
            checked_at = view.state.edits;
        }
        if (outcome == DONE && view.arena)
            outcome = plan_arena(ring, &view, request, journal, &state, change);
        if (outcome == DONE && change->arena.bytes) outcome = make_room(ring, &view, change, reply);
        if (outcome == DONE && request->claimed)
            outcome = plan_uses(ring, &view, request, journal, &state, change);
        if (outcome == DONE && !break_seal(ring->control, view.word)) outcome = FAILED;
        if (outcome != DONE) return outcome;
        STEP("planned");

        *word = propose(ring->control, j, &view, &state, change);
        note_edited(view.table, request, changed, *word);
        STEP("proposed");
        if (swap(ring->control, view.word, *word)) {
            sound_alarm(ring->control, &state, request->kind);
            return DONE;
        }
        atomic_store(&ring->control->status[j], IDLE);
    }
}

/* G8: checks before staging, so that a blocked writer does not copy a large batch on every
 * retry. */
static Outcome precheck(Ring *ring, const Request *request, Change change, Reply *reply) {
    View view;
    State state;
    Outcome outcome = take_view(ring, &view);
    if (outcome == DONE) outcome = check_receipt(ring, &view, request, reply);
    if (outcome == DONE) outcome = plan(&view, request, &state, &change);
    return outcome == DONE ? resolve_overlaps(ring, &view, request, &change, reply) : outcome;
}

/* Gives the journal's memory, which has room for the request. */
static Outcome prepare(Ring *ring, unsigned j, const Request *request, bool has_values,
                       char **journal, Change *change, Reply *reply) {
    const Table *table = atomic_load(&ring->table); /* Acquire [mapped]. */
    change->bytes =
        request->claimed ? claim_bytes(request->claimed) : journal_bytes(table, request);
    if (has_values) change->bytes = aligned(change->bytes) + value_bytes(request);
    if (change->bytes > atomic_load(&ring->control->journals[j].size)) {
        *reply = (Reply){.value = change->bytes, .detail = j};
        return NEEDS_ROOM;
    }
    Outcome outcome = map_journal(ring, j, change->bytes, journal);
    bool is_large = change->bytes >= PRECHECK_BYTES;
    return outcome == DONE && is_large ? precheck(ring, request, *change, reply) : outcome;
}

static Outcome write_through(Ring *ring, unsigned j, const Request *request, bool shares,
                             Reply *reply) {
    Change change = {.kind = request->kind,
                     .late = (uint16_t)request->late,
                     .receipt = request->receipt,
                     .rows = request->rows};
    char *journal = NULL;
    Arena *arena = atomic_load(&ring->arena);
    if (request->rows) {
        Outcome outcome = prepare(ring, j, request, arena, &journal, &change, reply);
        if (outcome == DONE) stage(atomic_load(&ring->table), request, journal, &change);
        if (outcome == DONE && request->replaces)
            outcome = stage_generations(ring, request, journal);
        if (outcome == DONE && arena)
            outcome = stage_values(ring, request, shares, journal, &change);
        if (outcome != DONE) return outcome;
    } else if (request->claimed) {
        Outcome outcome = prepare(ring, j, request, false, &journal, &change, reply);
        if (outcome != DONE) return outcome;
    }
    STEP("staged");

    uint64_t word;
    Outcome outcome = commit(ring, j, request, journal, &change, &word, reply);
    if (outcome != DONE) return outcome;
    STEP("committed");

    reply->value = request->kind == EDIT ? change.skip : change.first;
    reply->is_committed = true;
    outcome = finish(ring, arena, word, &change);
    if (request->values) leave_hints(arena, request->values, &change);
    return outcome;
}

Outcome ring_write(Ring *ring, const Request *request, Reply *reply) {
    unsigned j;
    *reply = (Reply){0};
    Outcome outcome = take_any_journal(ring, &j, reply);
    if (outcome != DONE) return outcome;
    STEP("locked");

    outcome = write_through(ring, j, request, true, reply);
    if (outcome == STALE) outcome = write_through(ring, j, request, false, reply);
    journal_release(&ring->control->journals[j]);
    return outcome == REPEATED && !request->replaces ? DONE : outcome;
}

/* Returns DONE once every operation up to number `reply->value` is in the ring. */
Outcome ring_settle(Ring *ring, Reply *reply) {
    View view;
    Outcome outcome = take_view(ring, &view);
    for (unsigned p = 0; outcome == DONE && p < view.count; p++)
        outcome = see_finished(ring, &view.pending[p], reply);
    if (outcome == DONE) reply->value = number_of(view.word);
    return outcome;
}
