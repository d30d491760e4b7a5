/* Counts how often a queue has given out each row. Rows before its head are used up; for a later
 * one, the count lies in the word of its priority.
 *
 * A claim of rows stages its tickets and their new counts, so it is atomic (G3). Counts and tags
 * only grow, and so a late copy does no harm. Nobody waits for it (G4).
 */
#include "sampling/priority.h"

static Word *word_of(const Table *table, uint64_t ticket) {
    return &table->priorities->cells[ticket % table->capacity];
}

static uint64_t staged(const char *journal, uint64_t position) {
    return atomic_load_explicit((const Word *)journal + position, memory_order_relaxed);
}

/* 0 if the claim does not have the row. */
static uint32_t staged_uses(const Change *change, const char *journal, uint64_t ticket) {
    for (uint64_t low = change->skip, high = change->rows; low < high;) {
        uint64_t middle = low + (high - low) / 2, found = staged(journal, middle);
        if (found == ticket) return (uint32_t)staged(journal, change->rows + middle) & ~USED;
        if (found < ticket)
            low = middle + 1;
        else
            high = middle;
    }
    return 0;
}

/* The word is read last, so it has the count of any claim that has left its journal. */
Outcome uses_of(Ring *ring, const View *view, uint64_t ticket, uint32_t *uses) {
    *uses = 0;
    for (const Pending *pending = view->pending; pending < view->pending + view->count; pending++) {
        if (pending->change.kind != CLAIM) continue;
        char *journal;
        Outcome outcome =
            map_journal(ring, journal_of(pending->word), pending->change.bytes, &journal);
        if (outcome != DONE) return outcome;
        uint32_t found = staged_uses(&pending->change, journal, ticket);
        atomic_thread_fence(memory_order_acquire); /* Acquire [reuse]. */
        if (found > *uses && is_pending(ring->control, pending->word)) *uses = found;
    }
    uint64_t word = atomic_load(word_of(view->table, ticket));
    if (has_uses(word, ticket / view->table->capacity) && ((uint32_t)word & ~USED) > *uses)
        *uses = (uint32_t)word & ~USED;
    return DONE;
}

/* A count may be that of a later claim, but then the caller's compare-and-swap fails. */
Outcome plan_uses(Ring *ring, const View *view, const Request *request, char *journal, State *state,
                  Change *change) {
    const uint64_t *tickets = request->tickets, count = request->claimed;
    uint64_t head = first_untaken(state), *words = (uint64_t *)journal;
    if (state->restarts != request->restarts || tickets[0] < head ||
        tickets[count - 1] >= state->cursor)
        return LIMITED;

    atomic_thread_fence(memory_order_release); /* Release [reuse]. */
    uint32_t uses;
    for (uint64_t row = 0; row < count; row++) {
        Outcome outcome = uses_of(ring, view, tickets[row], &uses);
        if (outcome != DONE) return outcome;
        if (uses >= request->uses) return LIMITED;
        words[row] = tickets[row];
        words[count + row] = uses + 1;
    }

    change->rows = count;
    for (; head < state->cursor; head++, state->taken++) {
        bool is_claimed = change->skip < count && tickets[change->skip] == head;
        Outcome outcome = is_claimed ? DONE : uses_of(ring, view, head, &uses);
        if (outcome != DONE) return outcome;
        if ((is_claimed ? words[count + change->skip] : uses) < request->uses) break;
        change->skip += is_claimed;
    }
    return DONE;
}

Outcome store_uses(const Table *table, const Change *change, const char *journal) {
    for (uint64_t row = change->skip; row < change->rows; row++) {
        uint64_t ticket = staged(journal, row);
        uint32_t uses = (uint32_t)staged(journal, change->rows + row);
        raise_to(word_of(table, ticket), tagged(ticket / table->capacity, USED | uses));
        STEP("counting");
    }
    return DONE;
}
