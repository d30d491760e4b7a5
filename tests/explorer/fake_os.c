#include "fake_os.h"

#include <stdlib.h>

#include "fake_files.h"
#include "schedule.h"

typedef struct {
    const Task *holder; /* the last to write a token to the owner word */
    const Task *locker; /* of the mutex */
    bool is_marked;
} Hold;

static Process processes[MAX_TASKS + 1];
static unsigned process_count;
static Hold holds[MAX_JOURNALS];

void reset_os(void) {
    process_count = 0;
    memset(holds, 0, sizeof holds);
}

Process *start_process(void) {
    Process *process = &processes[process_count++];
    *process = (Process){.killed_at = NEVER, .token_freed_at = NEVER};
    process->has_robust_mutexes = !one_in(8);
    process->is_marked_at_death = !one_in(4);
    open_files(&process->ring, process_count - 1);
    return process;
}

/* Each thread's mutexes are marked as it dies. The token goes some time after the last thread. */
void clean_up_after(const Task *task) {
    Process *process = task->process;
    for (Hold *hold = holds; hold < holds + MAX_JOURNALS; hold++) {
        if (hold->locker != task) continue;
        hold->is_marked = process->is_marked_at_death;
        ++*(hold->is_marked ? &totals.marked_deaths : &totals.unmarked_deaths);
    }
    if (!process->live_tasks) process->token_freed_at = now + duration(12);
}

void await_exits(void) {
    for (Process *process = processes; process < processes + process_count; process++)
        if (process->token_freed_at != NEVER && now < process->token_freed_at)
            now = process->token_freed_at;
}

/* G4. */
void record_owner(size_t journal) {
    const Task *before = holds[journal].holder;
    if (before && before != current) {
        require(!before->is_alive, "a live holder lost its journal");
        totals.takeovers++;
    }
    holds[journal].holder = files.control.journals[journal].owner >> TOKEN_SHIFT ? current : NULL;
}

/* A process's place in the table gives both its token and its pid. */
Outcome ring_acquire_token(Ring *ring) {
    ring->token.number = (uint64_t)(current->process - processes) + 1;
    return DONE;
}

bool token_find(const Token *, uint64_t number, uint32_t *pid) {
    step(__LINE__);
    *pid = now < processes[number - 1].token_freed_at ? (uint32_t)number : 0;
    return true;
}

static Hold *hold_of(const pthread_mutex_t *mutex) {
    return &holds[((uintptr_t)mutex - (uintptr_t)files.control.journals) / sizeof(Journal)];
}

bool os_mutex_reset_and_lock(pthread_mutex_t *mutex) {
    if (!current->process->has_robust_mutexes) return false;
    Hold *hold = hold_of(mutex);
    step(__LINE__);
    /* That would break the list of mutexes that the kernel keeps for the live task. */
    require(!hold->locker || !hold->locker->is_alive, "a live task's mutex was reset");
    hold->locker = NULL;
    hold->is_marked = false;
    step(__LINE__);
    hold->locker = current;
    return true;
}

void os_mutex_unlock(pthread_mutex_t *mutex) {
    step(__LINE__);
    hold_of(mutex)->locker = NULL;
}

bool os_mutex_owner_died(pthread_mutex_t *mutex) {
    step(__LINE__);
    return hold_of(mutex)->is_marked;
}

/* Every real sleep is short, so no task depends on being woken. */
void os_sleep_while(_Atomic uint32_t *, uint32_t, double) { sleep_for(duration(12)); }
void os_wake_all(_Atomic uint32_t *) {}

bool os_sync_page(void *) { return true; }
void *os_allocate(size_t length) { return calloc(1, length); }
void os_unmap(void *address, size_t) { free(address); }

Outcome ring_read_parallel(Ring *ring, const Gather *gather, uint64_t *done) {
    return ring_read(ring, gather, done);
}

void os_expect_writes(void *address, size_t length) { (void)address, (void)length; }
