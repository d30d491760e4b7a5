/* One schedule: every choice in it comes from its seed, so the seed alone repeats a failure. */
#ifndef EXPLORER_SCHEDULE_H
#define EXPLORER_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

/* What all schedules so far have done. A count of 0 means that something went untested. */
typedef struct {
    uint64_t steps, commits, rows_read, draws, outgrown, waits, marked_deaths, unmarked_deaths,
        takeovers, shared_frames, reused_blocks, sweeps, evictions, replaced_rows,
        repeated_replacements, used_rows;
} Totals;
extern Totals totals;

void begin_schedule(uint64_t seed);

uint64_t below(uint64_t count);
bool one_in(uint64_t count);
/* Below 2^bits, with short times as likely as long ones. */
uint64_t duration(unsigned bits);

/* Ends the program with the seed and `fault`, unless `condition` holds. */
void require(bool condition, const char *fault);

#endif
