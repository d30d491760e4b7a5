#include "history.h"

#include "fake_files.h"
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

static void apply_append(Snapshot *ring, const Request *request) {
    for (uint64_t r = 0; r < request->rows; r++) {
        set_row(&ring->rows, ring->cursor % table->capacity, source(request, ID, r), 0);
        uint64_t note = request->sources[NOTE] ? source(request, NOTE, r) : 0;
        ring->rows.notes[ring->cursor % table->capacity] = note;
        if (++ring->cursor - ring->floor > table->capacity) ring->floor++;
    }
    if (!request->receipt) return;
    require(request->mark > ring->mark, "a batch with a receipt went in twice");
    ring->mark = request->mark;
}

static void apply_edit(Snapshot *ring, const Request *request) {
    for (uint64_t r = 0; r < request->rows; r++) {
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
    ring->floor = ring->cursor;
}

static void apply_eviction(Snapshot *ring, const Request *request) {
    while (ring->floor < request->ticket && ring->floor < ring->cursor)
        ring->floor++;
}

/* It has no default, so a new kind of operation does not compile until it has a case here. */
static void apply(Snapshot *ring, const Request *request) {
    switch (request->kind) {
    case APPEND: apply_append(ring, request); break;
    case EDIT: apply_edit(ring, request); break;
    case RESTART: apply_restart(ring); break;
    case EVICT: apply_eviction(ring, request); break;
    case CLAIM:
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
    current->commits++;
    totals.commits++;
}

void check_state(const State *state, uint64_t operation, uint64_t since) {
    require(since <= operation && operation <= last_operation, "a state is stale");
    const Snapshot *truth = &snapshots[operation];
    require(state->floor == truth->floor && state->cursor == truth->cursor, "a state is torn");
}

static bool has_row(const Snapshot *ring, const Batch *batch, uint64_t r) {
    uint64_t slot = (uint64_t)batch->slots[r];
    uint64_t ticket = (uint64_t)batch->generations[r] * table->capacity + slot;
    return ring->floor <= ticket && ticket < ring->cursor &&
           ring->rows.ids[slot] == batch->rows.ids[r] &&
           ring->rows.notes[slot] == batch->rows.notes[r] &&
           ring->rows.versions[slot] == batch->rows.versions[r];
}

/* G2. */
void check_rows(const Batch *batch, uint64_t since) {
    for (uint64_t r = 0; r < batch->count; r++) {
        require(is_whole(&batch->rows, r), "a row is torn");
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

/* G4: a write waits only for an operation that it would follow to the same slot or receipt. */
void check_wait(const Request *request, uint64_t awaited, uint64_t since) {
    const Snapshot *other = &snapshots[awaited];
    bool is_needed = request->receipt && other->has_receipt;
    for (uint64_t n = since > awaited ? since : awaited; n <= last_operation; n++)
        is_needed |= slots_written(&snapshots[n], request) & other->slots;
    require(is_needed, "a write waited for slots that it does not need");
    totals.waits++;
}
