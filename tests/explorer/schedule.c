#include "schedule.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "sampling/random.h"

Totals totals;
static uint64_t current_seed, generator;

void begin_schedule(uint64_t seed) {
    current_seed = seed;
    generator = scramble(seed);
}

/* It multiplies, because a division at every step would take much of the run. */
uint64_t below(uint64_t count) { return (random_bits(&generator) >> 32) * count >> 32; }

bool one_in(uint64_t count) { return below(count) == 0; }

uint64_t duration(unsigned bits) { return below((uint64_t)2 << below(bits)); }

void require(bool condition, const char *fault) {
    if (condition) return;
    printf("seed %" PRIu64 ": %s\n", current_seed, fault);
    exit(EXIT_FAILURE);
}
