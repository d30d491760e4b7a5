/* The priorities that all processes share: one atomic word per cell is authoritative, and a log
 * lists updated cells. Nothing takes a lock, so a killed process leaves nothing to repair (G3). */
#ifndef TRL_PRIORITY_H
#define TRL_PRIORITY_H

#include <string.h>

#include "protocol/ring.h"

typedef struct {
    uint64_t count;
    const int64_t *cells;
    const int64_t *generations; /* NULL to update whichever rows are in the cells */
    const float *priorities;
} Update;

static inline float as_float(Priority priority) {
    float value;
    memcpy(&value, &priority, sizeof value);
    return value;
}

static inline Priority as_priority(float value) {
    Priority priority;
    memcpy(&priority, &value, sizeof priority);
    return priority & INT32_MAX; /* -0 is 0 */
}

/* A queue has no use for priorities. There a word with this bit holds a count of uses instead. */
#define USED 0x80000000u
static inline bool has_uses(uint64_t word, uint64_t generation) {
    return word & USED && has_tag(word, generation);
}

/* Returns the position of the first priority that is negative, infinite or NaN, or -1. */
int64_t first_bad_priority(const float *priorities, uint64_t count);

Priority running_maximum(const Table *table, uint64_t restarts);
void raise_maximum(const Table *table, uint64_t word);

/* The steps of an append. */
void stage_priorities(const Table *table, const Request *request, char *journal, size_t offset,
                      Change *change);
void plan_priority(const Table *table, uint64_t restarts, Change *change);
Outcome give_priorities(const Table *table, const Change *change, const char *journal);

/* The steps of a replacement, before and after its rows are copied. */
Outcome replace_priorities(const Table *table, const Change *change, const char *journal);
void log_replaced(const Table *table, const Change *change, const char *journal);

/* Reads the priority of `cell`, whose row of that generation must be live in `view`. In a ranked
 * ring it may be that of a row that has replaced this one since. */
Outcome priority_of(Ring *ring, const View *view, uint64_t cell, uint64_t generation,
                    Priority *priority);
/* A row that has a count of uses gives its negative. */
Outcome read_priorities(Ring *ring, const int64_t *cells, uint64_t count, float *priorities);
Outcome update_priorities(Ring *ring, const Update *update);

/* Returns a log entry's cell, or -1 if the entry is not written yet or has been overwritten. */
int64_t logged_cell(const Table *table, uint64_t position);

#endif
