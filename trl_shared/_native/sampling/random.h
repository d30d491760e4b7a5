/* The SplitMix64 generator of Steele, Lea and Flood. Each call of a sampler seeds its own. */
#ifndef TRL_RANDOM_H
#define TRL_RANDOM_H

#include <stdint.h>

static inline uint64_t scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline uint64_t random_bits(uint64_t *seed) { return scramble(*seed += 0x9e3779b97f4a7c15); }

/* Uniform in [0, 1). */
static inline double random_point(uint64_t *seed) {
    return (double)(int64_t)(random_bits(seed) >> 11) * 0x1p-53;
}

/* `count` is far below 2^64, so the remainder's bias is too small to matter. */
static inline uint64_t random_below(uint64_t *seed, uint64_t count) {
    return random_bits(seed) % count;
}

#endif
