/* The usual read of a queue: a whole batch of its oldest rows. ring/admission.py has the others. */
#ifndef TRL_QUEUE_H
#define TRL_QUEUE_H

#include "protocol/ring.h"

typedef struct {
    uint64_t first, count; /* tickets */
    uint64_t restarts;
} Oldest;

/* False if fewer are waiting, or if some process takes rows out of order. */
bool find_oldest(const Ring *ring, uint64_t count, Oldest *oldest);
void list_oldest(const Ring *ring, const Oldest *oldest, int64_t *slots);
/* G3: the claim comes after the copy, which is right only if it succeeds. */
bool claim_oldest(Ring *ring, const Oldest *oldest, uint32_t uses);

#endif
