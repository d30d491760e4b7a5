#include "sampling/queue.h"

#include <stdlib.h>

bool find_oldest(const Ring *ring, uint64_t count, Oldest *oldest) {
    State state;
    read_state(ring->control, &state);
    *oldest = (Oldest){first_untaken(&state), count, state.restarts};
    bool has_groups = atomic_load(&ring->control->counters[PRIORITIZED]);
    return !has_groups && count && count <= state.cursor - oldest->first &&
           claim_bytes(count) <= atomic_load(&ring->table)->max_journal;
}

void list_oldest(const Ring *ring, const Oldest *oldest, int64_t *slots) {
    uint64_t capacity = atomic_load(&ring->table)->capacity;
    for (uint64_t row = 0; row < oldest->count; row++)
        slots[row] = (int64_t)((oldest->first + row) % capacity);
}

bool claim_oldest(Ring *ring, const Oldest *oldest, uint32_t uses) {
    uint64_t *tickets = malloc(oldest->count * sizeof *tickets);
    if (!tickets) return false;
    for (uint64_t row = 0; row < oldest->count; row++)
        tickets[row] = oldest->first + row;
    Request request = {.kind = CLAIM,
                       .bound = NO_BOUND,
                       .restarts = oldest->restarts,
                       .tickets = tickets,
                       .claimed = oldest->count,
                       .uses = uses};
    Reply reply;
    ring_write(ring, &request, &reply);
    free(tickets);
    return reply.is_committed;
}
