/* The truth: what the ring would hold if each operation happened whole at its commit point.
 * A call is right if it agrees with some snapshot from operation `since`, the last before the call
 * began, up to the latest. */
#ifndef EXPLORER_HISTORY_H
#define EXPLORER_HISTORY_H

#include "protocol/ring.h"
#include "rows.h"

typedef struct {
    uint64_t floor, cursor;
    uint64_t mark;                   /* of the last batch with a receipt */
    Rows rows;                       /* by slot */
    uint64_t replacements[MAX_ROWS]; /* of each slot's row, since the slot was filled */
    uint64_t head, uses[MAX_ROWS];   /* in a queue: the first row that is left, and by slot */
    /* What the operation that led here writes: a bit for each slot, and whether the receipt. */
    unsigned slots;
    bool has_receipt;
    ArenaChange arena; /* as the operation describes it */
} Snapshot;

extern uint64_t last_operation;
const Snapshot *latest(void);

void reset_history(void);
/* The current task has just swapped the commit word. */
void record_commit(void);

void check_state(const State *state, uint64_t operation, uint64_t since);
void check_rows(const Batch *batch, uint64_t since);
void check_dead_slot(const Batch *batch, uint64_t since);
void check_refused_claim(const Request *request);
void check_wait(const Request *request, uint64_t awaited, uint64_t since);

#endif
