#include "system/copy.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "protocol/layout.h"

#define AHEAD_BYTES 8192 /* the approximate prefetch distance for short items */
#define SECOND_LEVEL 2   /* L2 allows more outstanding cache misses than L1 */
#define PIECE_BYTES 16
#define LONG_BYTES 256
#define LEAD_BYTES 512
#define PAGE_BYTES 4096
#define STREAMING_BYTES 4096

/* Unless this is inlined first, GCC decides that it has no effect and removes the call. */
__attribute__((always_inline)) static inline void prefetch(const char *item, size_t width) {
    size_t bytes = width < LONG_BYTES ? width : LONG_BYTES;
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(item + offset, 0, SECOND_LEVEL);
    if (bytes > sizeof(uint64_t)) __builtin_prefetch(item + bytes - 1, 0, SECOND_LEVEL);
}

/* A call to memcpy would take longer than these few moves, of which the last may overlap. */
static inline void copy_item(char *to, const char *from, size_t width) {
    if (width < PIECE_BYTES || width >= LONG_BYTES) {
        memcpy(to, from, width);
        return;
    }
    for (size_t offset = 0; offset + PIECE_BYTES < width; offset += PIECE_BYTES)
        memcpy(to + offset, from + offset, PIECE_BYTES);
    memcpy(to + width - PIECE_BYTES, from + width - PIECE_BYTES, PIECE_BYTES);
}

static inline void copy_sequentially(char *to, const char *from, size_t width, const Move *moves,
                                     size_t count) {
    size_t ahead = 2 + AHEAD_BYTES / (width + 2 * CACHE_LINE);
    for (size_t m = 0; m < count && m < ahead; m++)
        prefetch(from + moves[m].from * width, width);
    for (size_t m = 0; m < count; m++) {
        if (m + ahead < count) prefetch(from + moves[m + ahead].from * width, width);
        copy_item(to + moves[m].to * width, from + moves[m].from * width, width);
    }
}

/* Copies a cache line of each item in turn: a core reads several streams from memory faster than
 * one. The `next` items are prefetched as the current ones end. */
static void copy_interleaved(char *to, const char *from, size_t width, const Move *moves,
                             const Move *next) {
    size_t lead = width < LEAD_BYTES ? width : LEAD_BYTES, last = width - CACHE_LINE;
    for (size_t offset = 0; offset < width; offset += CACHE_LINE) {
        const Move *coming = offset + lead < width ? moves : next;
        size_t soon = offset + lead - (offset + lead < width ? 0 : width);
        size_t now = offset < last ? offset : last;
        for (size_t m = 0; m < INTERLEAVED; m++) {
            __builtin_prefetch(from + coming[m].from * width + soon);
            memcpy(to + moves[m].to * width + now, from + moves[m].from * width + now, CACHE_LINE);
        }
    }
}

void copy_scattered(char *to, const char *from, size_t width, const Move *moves, size_t count) {
    for (; width >= LONG_BYTES && count >= INTERLEAVED; moves += INTERLEAVED, count -= INTERLEAVED)
        copy_interleaved(to, from, width, moves,
                         count >= 2 * INTERLEAVED ? moves + INTERLEAVED : moves);

    switch (width) { /* a constant width turns memcpy into one move */
    case 1: copy_sequentially(to, from, 1, moves, count); break;
    case 4: copy_sequentially(to, from, 4, moves, count); break;
    case 8: copy_sequentially(to, from, 8, moves, count); break;
    default: copy_sequentially(to, from, width, moves, count);
    }
}

/* The processor's own prefetching stops at the end of each page. */
void copy_before(char *to, const char *from, size_t bytes, const char *next) {
    size_t lead = bytes < PAGE_BYTES ? bytes : PAGE_BYTES, done = 0;
    for (; done + CACHE_LINE <= bytes; done += CACHE_LINE) {
        size_t soon = done + lead;
        __builtin_prefetch(soon < bytes ? from + soon : next + (soon - bytes), 0, SECOND_LEVEL);
        memcpy(to + done, from + done, CACHE_LINE);
    }
    memcpy(to + done, from + done, bytes - done);
}

/* Streaming stores save the processor from fetching each cache line before overwriting it,
 * which offsets the journal's copy. They would slow the first use of a sample, so it has none. */
void copy_past_cache(char *to, const char *from, size_t bytes) {
#ifdef __SSE2__
    if (bytes >= STREAMING_BYTES) {
        size_t done = -(uintptr_t)to % CACHE_LINE, end = bytes - (bytes - done) % CACHE_LINE;
        memcpy(to, from, done);
        for (; done < end; done += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + done),
                             _mm_loadu_si128((const __m128i *)(from + done)));
        memcpy(to + end, from + end, bytes - end);
        return;
    }
#endif
    memcpy(to, from, bytes);
}

void fence_copies(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}
