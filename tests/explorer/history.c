#include "history.h"

#include "fake_files.h"
#include "protocol/arena.h"
#include "schedule.h"
#include "scheduler.h"

#define MAX_OPERATIONS 256

uint64_t last_operation;
static Snapshot snapshots[MAX_OPERATIONS]; /* by operation; the first is the empty ring */

const Snapshot *latest(void) { return &snapshots[last_operation]; }

void reset_history(void) { last_operation = 0; }

static uint64_t source(const Request *request, unsigned column, uint64_t row) {
    return ((const uint64_t *)request->sources[column])[row];
}

static void put_row(Snapshot *ring, uint64_t slot, const Request *request, uint64_t r) {
    set_row(&ring->rows, slot, source(request, ID, r), 0);
    ring->uses[slot] = 0;
    ring->rows.notes[slot] = request->sources[NOTE] ? source(request, NOTE, r) : 0;
}

static void apply_append(Snapshot *ring, const Request *request) {
    for (uint64_t r = 0; r < request->rows; r++) {
        put_row(ring, ring->cursor % table->capacity, request, r);
        if (++ring->cursor - ring->floor > table->capacity) ring->floor++;
    }
}

/* Its writer chose the rows to replace by what they were after operation `since`. */
static void apply_replacement(Snapshot *ring, const Request *request) {
    const Snapshot *seen = &snapshots[request->since];
    require(ring->floor == seen->floor && ring->cursor == seen->cursor,
            "a replacement was planned for other tickets");
    for (uint64_t r = 0; r < request->rows; r++) {
        uint64_t slot = request->tickets[r] % table->capacity;
        bool fills = request->tickets[r] == ring->cursor;
        require(fills || ring->rows.payloads[slot][0] == seen->rows.payloads[slot][0],
                "a row was replaced unseen");
        put_row(ring, slot, request, r);
        ring->replacements[slot] = fills ? 0 : ring->replacements[slot] + 1;
        ring->cursor += fills;
        totals.replaced_rows += !fills;
    }
}

static void apply_receipt(Snapshot *ring, const Request *request) {
    require(request->mark > ring->mark, "a batch with a receipt went in twice");
    ring->mark = request->mark;
}

static void apply_edit(Snapshot *ring, const Request *request) {
    for (uint64_t r = 0; !request->moves && r < request->rows; r++) {
        if (request->tickets[r] < ring->floor) continue;
        uint64_t slot = request->tickets[r] % table->capacity;
        uint64_t version = source(request, VERSION, r);
        require(request->since == UINT64_MAX || version == ring->rows.versions[slot] + 1,
                "an edit was lost");
        set_row(&ring->rows, slot, ring->rows.ids[slot], version);
    }
}

static void apply_restart(Snapshot *ring) {
    while (ring->cursor % table->capacity)
        ring->cursor++;
    ring->head = ring->floor = ring->cursor;
}

static State committed_state(void) {
    uint64_t word = files.control.commit;
    State state;
    memcpy(&state,
           (void *)files.control.journals[journal_of(word)].descriptors[descriptor_of(word)].state,
           sizeof state);
    return state;
}

static bool is_left(const Snapshot *ring, uint64_t ticket) {
    return ring->head <= ticket && ticket < ring->cursor &&
           ring->uses[ticket % table->capacity] < USES;
}

static void apply_claim(Snapshot *ring, const Request *request) {
    for (uint64_t r = 0; r < request->claimed; r++) {
        require(is_left(ring, request->tickets[r]), "a row was given out too often");
        ring->uses[request->tickets[r] % table->capacity]++;
        totals.used_rows++;
    }
    while (request->claimed && ring->head < ring->cursor && !is_left(ring, ring->head))
        ring->head++;
    State state = committed_state();
    require(!request->claimed || first_untaken(&state) == ring->head, "a queue's head is wrong");
}

/* A row that is used up stays so. */
void check_refused_claim(const Request *request) {
    bool are_left = true;
    for (uint64_t r = 0; r < request->claimed; r++)
        are_left &= is_left(latest(), request->tickets[r]);
    require(!are_left, "rows that are left were refused");
}

/* How many rows go depends on where their values lie, so that comes from the descriptor. */
static void apply_eviction(Snapshot *ring) {
    uint64_t floor = committed_state().floor;
    bool is_over = ring->arena.state.head - ring->arena.state.tail > arena->budget;
    require(is_over && floor >= ring->floor && (floor < ring->cursor || floor == ring->floor),
            "rows were evicted with no need");
    totals.evictions += floor > ring->floor;
    ring->floor = floor;
}

static void record_arena(Snapshot *ring, const Request *request) {
    uint64_t word = files.control.commit;
    ArenaState before = ring->arena.state, *after = &ring->arena.state;
    memcpy(&ring->arena, (void *)files.arena.descriptors[journal_of(word)][descriptor_of(word)],
           sizeof ring->arena);
    require(after->head == before.head + ring->arena.bytes && after->tail >= before.tail,
            "the arena went back");
    totals.sweeps += request->moves && !after->sweep;
}

/* It has no default, so a new kind of operation does not compile until it has a case here. */
static void apply(Snapshot *ring, const Request *request) {
    switch (request->kind) {
    case APPEND: apply_append(ring, request); break;
    case EDIT: (request->replaces ? apply_replacement : apply_edit)(ring, request); break;
    case RESTART: apply_restart(ring); break;
    case EVICT: apply_eviction(ring); break;
    case CLAIM: apply_claim(ring, request); break;
    case SHUTDOWN: break;
    }
}

static unsigned slots_written(const Snapshot *before, const Request *request) {
    unsigned slots = 0;
    for (uint64_t r = 0; r < request->rows; r++) {
        uint64_t ticket = request->kind == APPEND ? before->cursor + r : request->tickets[r];
        if (ticket >= before->floor) slots |= 1u << ticket % table->capacity;
    }
    return slots;
}

/* G1. */
void record_commit(void) {
    const Snapshot *before = latest();
    require(number_of(files.control.commit) == ++last_operation, "operations are out of order");
    require(last_operation < MAX_OPERATIONS, "the history is full");

    Snapshot *after = &snapshots[last_operation];
    *after = *before;
    after->slots = slots_written(before, current->request);
    after->has_receipt = current->request->receipt;
    apply(after, current->request);
    if (after->has_receipt) apply_receipt(after, current->request);
    if (arena) record_arena(after, current->request);
    current->commits++;
    totals.commits++;
}

void check_state(const State *state, uint64_t operation, uint64_t since) {
    require(since <= operation && operation <= last_operation, "a state is stale");
    const Snapshot *truth = &snapshots[operation];
    require(state->floor == truth->floor && state->cursor == truth->cursor, "a state is torn");
}

static bool has_row(const Snapshot *ring, const Batch *batch, uint64_t r) {
    uint64_t slot = (uint64_t)batch->slots[r], generation = (uint64_t)batch->generations[r];
    uint64_t ticket = generation % REPLACEMENT * table->capacity + slot;
    return ring->floor <= ticket && ticket < ring->cursor &&
           ring->replacements[slot] == generation / REPLACEMENT &&
           ring->rows.ids[slot] == batch->rows.ids[r] &&
           ring->rows.notes[slot] == batch->rows.notes[r] &&
           ring->rows.versions[slot] == batch->rows.versions[r];
}

/* G2. */
void check_rows(const Batch *batch, uint64_t since) {
    for (uint64_t r = 0; r < batch->count; r++) {
        require(is_whole(&batch->rows, r), "a row is torn");
        require(!arena || has_its_values(&batch->rows, r), "a row has other values");
        bool was_there = false;
        for (const Snapshot *ring = &snapshots[since]; ring <= latest(); ring++)
            was_there |= has_row(ring, batch, r);
        require(was_there, "a row is stale, or has the wrong generation");
        totals.rows_read++;
    }
}

static bool is_live(const Snapshot *ring, uint64_t slot) {
    uint64_t capacity = table->capacity;
    return (slot + capacity - ring->floor % capacity) % capacity < ring->cursor - ring->floor;
}

void check_dead_slot(const Batch *batch, uint64_t since) {
    bool was_dead = false;
    for (const Snapshot *ring = &snapshots[since]; ring <= latest(); ring++)
        for (uint64_t r = 0; r < batch->count; r++)
            was_dead |= !is_live(ring, (uint64_t)batch->slots[r]);
    require(was_dead, "a live row could not be read");
}

/* G4: a write waits only for an operation that it would follow to the same slot, receipt or block.
 */
void check_wait(const Request *request, uint64_t awaited, uint64_t since) {
    const Snapshot *other = &snapshots[awaited];
    bool is_needed = request->receipt && other->has_receipt;
    for (uint64_t n = since > awaited ? since : awaited; n <= last_operation; n++)
        is_needed |= slots_written(&snapshots[n], request) & other->slots;
    is_needed |= other->arena.bytes && first_position(&other->arena) < latest()->arena.state.tail;
    require(is_needed, "a write waited for slots that it does not need");
    totals.waits++;
}
