/* The current task's calls of the extension, each checked against the history. */
#ifndef EXPLORER_CALLS_H
#define EXPLORER_CALLS_H

#include "protocol/ring.h"
#include "rows.h"

/* Holds the values that this schedule has read, even for tasks that were killed. */
extern Pile pile;
void reset_calls(void);

/* Returns the number of the operation that the state belongs to. */
uint64_t checked_state(State *state);
/* Points `targets` at the batch, and returns how many late columns they cover. */
size_t aim_at(Batch *batch, char **targets);
/* Checks what was read to those targets. False if there are more late columns by now. */
bool accept_rows(Batch *batch, size_t late, uint64_t since);
/* Reads the batch's slots. False if one is dead, or if writers kept coming first. */
bool checked_read(Batch *batch);
/* One attempt. The request needs no bound and no slot. */
Outcome checked_write(Request request, Reply *reply);
/* Tries until the write is made or refused, so one that is blocked for good is no progress. */
void write_or_wait(Request request);

#endif
