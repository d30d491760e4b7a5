/* Splits a large read among threads, because one core cannot use the full memory bandwidth.
 *
 * The threads exit before the read returns, so there is no thread pool for a fork to break.
 */
#include <errno.h>

#include "protocol/ring.h"

#define MAX_THREADS 8

typedef struct {
    Ring *ring;
    Gather gather;
    uint64_t done;
    Outcome outcome;
    int error;
    bool has_thread;
    pthread_t thread;
} Share;

static void *read_share(void *argument) {
    Share *share = argument;
    share->outcome = ring_read(share->ring, &share->gather, &share->done);
    share->error = errno;
    return NULL;
}

/* malloc backs large outputs with fresh pages, whose page faults take longer than the copy. */
static void prepare_targets(const Table *table, const Gather *gather, uint64_t done) {
    for (size_t c = 0; c < table->count + gather->late; c++) {
        size_t width = target_width(table, gather, c);
        size_t bytes = (gather->count - done) * width;
        if (gather->targets[c] && bytes >= BYTES_WORTH_A_THREAD)
            os_expect_writes(gather->targets[c] + done * width, bytes);
    }
}

Outcome ring_read_parallel(Ring *ring, const Gather *gather, uint64_t *done) {
    prepare_targets(atomic_load(&ring->table), gather, *done);
    uint64_t left = gather->count - *done;
    uint64_t count =
        left * bytes_per_part(atomic_load(&ring->table), gather) / BYTES_WORTH_A_THREAD;
    if (count > gather->threads) count = gather->threads;
    if (count > MAX_THREADS) count = MAX_THREADS;
    if (count > left) count = left;
    if (count < 2) return ring_read(ring, gather, done);

    Share shares[MAX_THREADS];
    for (uint64_t s = 0; s < count; s++) {
        shares[s] = (Share){.ring = ring, .gather = *gather, .done = *done + left * s / count};
        shares[s].gather.count = *done + left * (s + 1) / count;
        shares[s].has_thread = s && os_start_thread(&shares[s].thread, read_share, &shares[s]);
    }
    for (Share *share = shares; share < shares + count; share++)
        if (share->has_thread)
            pthread_join(share->thread, NULL);
        else
            read_share(share);

    /* G2: only the rows before the first unread row count as done. */
    const Share *share = shares;
    while (share + 1 < shares + count && share->done == share->gather.count)
        share++;
    *done = share->done;
    errno = share->error;
    return share->outcome;
}
