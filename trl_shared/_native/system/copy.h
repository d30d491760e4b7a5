/* Copy routines tuned for a ring larger than the CPU cache. They are independent of the
 * protocol. */
#ifndef TRL_COPY_H
#define TRL_COPY_H

#include <stddef.h>
#include <stdint.h>

#define INTERLEAVED 8 /* long items are copied this many at a time */

/* Both positions are in items, not bytes. */
typedef struct {
    uint64_t to, from;
} Move;

void copy_scattered(char *to, const char *from, size_t width, const Move *moves, size_t count);
/* Meanwhile prefetches what follows, which at the end is `next`. */
void copy_before(char *to, const char *from, size_t bytes, const char *next);
void copy_past_cache(char *to, const char *from, size_t bytes);
/* Orders streaming stores with the stores before and after them, which C's fences do not. */
void fence_copies(void);

#endif
