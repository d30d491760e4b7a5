/* Runs work in another thread. That thread then waits a moment for more, as starting one takes
 * several times as long as waking one. */
#ifndef TRL_BACKGROUND_H
#define TRL_BACKGROUND_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct Job Job;
struct Job {
    void (*work)(Job *job);
    _Atomic uint32_t phase;
};

/* If no thread can be had, it does the work itself. */
void job_start(Job *job);
bool job_has_ended(Job *job);
/* It may return early. */
void job_wait(Job *job, double seconds);

#endif
