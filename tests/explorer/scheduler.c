#define _GNU_SOURCE 1
#include "scheduler.h"

#include <ucontext.h>

#include "fake_os.h"
#include "sampling/random.h"
#include "schedule.h"

#define STACK_BYTES (256 << 10)
/* Every pause ends and every token is freed in the end, so a longer run would never finish. */
#define MAX_STEPS 1000000

Task *current;
uint64_t now;

static Task tasks[MAX_TASKS], lone_task;
static unsigned task_count;
static alignas(16) char stacks[MAX_TASKS][STACK_BYTES];
static jmp_buf scheduler;
static void (*task_work)(void);
static uint64_t steps_left;

/* Each schedule has odds of its own. It also has a few hot lines of the source, where tasks stop
 * far more often: most races need several tasks to stop at just the right places. */
static struct { uint64_t switching, pausing, killing, hot_line, salt; } odds;

void reset_scheduler(void) {
    now = task_count = 0;
    steps_left = MAX_STEPS;
    odds.switching = 2u << below(9);
    odds.pausing = 32u << below(6);
    odds.killing = one_in(4) ? UINT32_MAX : 256u << below(5);
    odds.hot_line = 4u << below(4);
    odds.salt = below(UINT32_MAX) << 32;
}

void add_task(Process *process) {
    Task *task = &tasks[task_count++];
    if (task->index) index_free(task->index);
    *task = (Task){.process = process, .is_alive = true};
    process->live_tasks++;
}

/* swapcontext would make a system call at each switch, so contexts only start the tasks. */
static void yield(void) {
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

static void end_task(void) {
    current->is_alive = false;
    current->process->live_tasks--;
    clean_up_after(current);
    _longjmp(scheduler, 1);
}

static void enter_task(void) {
    task_work();
    end_task();
}

static void resume(Task *task) {
    current = task;
    if (_setjmp(scheduler)) return;
    if (task->has_started) _longjmp(task->context, 1);

    ucontext_t start;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = stacks[task - tasks], .ss_size = STACK_BYTES};
    start.uc_link = NULL;
    makecontext(&start, enter_task, 0);
    task->has_started = true;
    setcontext(&start);
}

/* The signal reaches the other threads of the process a little later. */
static void kill_current(void) {
    Process *process = current->process;
    if (process->killed_at == NEVER) process->killed_at = now + duration(10);
    end_task();
}

void sleep_for(uint64_t steps) {
    current->wakes_at = now + steps;
    yield();
}

void step(int line) {
    require(steps_left--, "no progress");
    totals.steps++;
    if (current == &lone_task) return;

    now++;
    bool is_hot = (scramble(odds.salt | (uint32_t)line) & (odds.hot_line - 1)) == 0;
    if (one_in(is_hot ? odds.killing / 16 : odds.killing)) kill_current();
    if (one_in(is_hot ? 3 : odds.pausing))
        sleep_for(duration(12));
    else if (one_in(odds.switching))
        yield();
    if (now >= current->process->killed_at) kill_current();
}

/* Any task that is awake, or else the first to wake. */
static Task *choose_task(void) {
    Task *chosen = NULL;
    uint64_t first = below(task_count);
    for (unsigned t = 0; t < task_count; t++) {
        Task *task = &tasks[(first + t) % task_count];
        if (!task->is_alive) continue;
        if (task->wakes_at <= now) return task;
        if (!chosen || task->wakes_at < chosen->wakes_at) chosen = task;
    }
    return chosen;
}

void run_tasks(void (*work)(void), void (*inspect)(void)) {
    task_work = work;
    for (Task *task; (task = choose_task());) {
        if (now < task->wakes_at) now = task->wakes_at;
        resume(task);
        if (one_in(32)) inspect();
    }
}

void run_alone(Process *process, void (*work)(void)) {
    lone_task = (Task){.process = process, .is_alive = true};
    current = &lone_task;
    work();
}
