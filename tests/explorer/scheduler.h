/* Runs tasks as coroutines, and switches, pauses and kills them at random. Time counts steps. */
#ifndef EXPLORER_SCHEDULER_H
#define EXPLORER_SCHEDULER_H

#include <setjmp.h>

#include "sampling/index.h"

#define MAX_TASKS 6

typedef struct {
    Ring ring;
    unsigned live_tasks;
    bool has_robust_mutexes; /* qemu-user has none */
    bool is_marked_at_death; /* a process whose memory is reaped first is not */
    uint64_t killed_at;      /* or NEVER */
    uint64_t token_freed_at; /* or NEVER */
} Process;

#define NEVER UINT64_MAX

/* A thread. */
typedef struct {
    Process *process;
    bool is_alive, has_started;
    uint64_t wakes_at;
    jmp_buf context;
    const Request *request; /* of its write in progress */
    unsigned commits;       /* by that write */
    Index *index;
} Task;

extern Task *current;
extern uint64_t now;

void reset_scheduler(void);
void add_task(Process *process);
/* Returns once every task has finished `work` or died. `inspect` runs now and then meanwhile. */
void run_tasks(void (*work)(void), void (*inspect)(void));
/* Runs `work` in `process` while every task stays where it is. */
void run_alone(Process *process, void (*work)(void));

/* Comes before each access to shared state. `line` tells one place in the source from another. */
void step(int line);
void sleep_for(uint64_t steps);

#endif
