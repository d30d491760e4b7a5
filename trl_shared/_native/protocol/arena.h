/* The arena holds the values of the columns that have extents. It is a second ring, of bytes, which
 * the same commit word moves and the same journals stage. docs/guarantees.md has the argument.
 *
 * A position counts bytes and only grows. A row's *base* is a position at or below all of its
 * values. Bases rise with tickets, so the oldest row's base is the arena's tail.
 */
#ifndef TRL_ARENA_H
#define TRL_ARENA_H

#include "protocol/ring.h"

/* Marks a position in a journal that counts from the operation's own first byte, as that is not
 * known until the commit. Such a position compares as higher than any that is known. */
#define RELATIVE (1ull << 63)

/* With a budget, rows are evicted only while at most this share of it is displaced. */
#define DISPLACED_SHARE 32

static inline uint64_t first_position(const ArenaChange *change) {
    return change->state.head - change->bytes;
}

static inline uint64_t resolved(const ArenaChange *change, uint64_t position) {
    return position & RELATIVE ? first_position(change) + (position & ~RELATIVE) : position;
}

/* Whether an operation copies to any position from `start` up to `end`. */
static inline bool copies_to(const ArenaChange *change, uint64_t start, uint64_t end) {
    return change->bytes && first_position(change) < end && start < change->state.head;
}

/* arena_blocks.c */
/* For a migration, which is alone. Gives a new arena that state, with its positions in order in its
 * file, from the unit that holds the tail on. Returns the size that the file must have. */
uint64_t adopt_arena(Arena *arena, const ArenaState *state);
/* Makes sure that there are blocks for all positions below `end`. If that needs a block that an
 * operation is copying to, returns BLOCKED and sets `*awaited` to it. */
Outcome extend_arena(Ring *ring, const View *view, uint64_t end, const Pending **awaited,
                     Reply *reply);
/* Finds the byte at `position`, and lowers `*length` to how many follow it in memory. */
Outcome locate(Arena *arena, uint64_t position, char **address, uint64_t *length);

/* arena_journal.c */
size_t value_bytes(const Request *request);
Outcome stage_values(Ring *ring, const Request *request, bool shares, char *journal,
                     Change *change);
uint64_t staged_base(const Change *change, const char *journal, uint64_t row);
const char *staged_value(const Change *change, const char *journal, Extent extent);
Outcome copy_values(Arena *arena, const Table *table, const Change *change, const char *journal);
void leave_hints(const Arena *arena, const Values *values, const Change *change);

/* arena_plan.c */
Outcome plan_arena(Ring *ring, const View *view, const Request *request, const char *journal,
                   State *state, Change *change);

/* arena_read.c: the two steps of reading values, before and after the rows are validated. */
size_t extents_wanted(const Table *table, const Gather *gather);
Extent *copy_extents(Ring *ring, const Table *table, const Gather *gather, const Row *rows,
                     size_t count);
Outcome fetch_values(Ring *ring, const View *view, const Gather *gather, Row *rows, size_t count,
                     Extent *extents);
bool is_intact(Ring *ring, const Pile *pile);

#endif
