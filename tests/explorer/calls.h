/* The current task's calls of the extension, each checked against the history. */
#ifndef EXPLORER_CALLS_H
#define EXPLORER_CALLS_H

#include "protocol/ring.h"
#include "rows.h"

/* Returns the number of the operation that the state belongs to. */
uint64_t checked_state(State *state);
/* Reads the batch's slots. False if one is dead, or if writers kept coming first. */
bool checked_read(Batch *batch);
/* One attempt. The request needs no bound and no slot. */
Outcome checked_write(Request request, Reply *reply);
/* Tries until the write is made or refused, so one that is blocked for good is no progress. */
void write_or_wait(Request request);

#endif
