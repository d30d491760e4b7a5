#include "system/background.h"

#include <stdlib.h>

#include "system/os.h"

#define IDLE_SECONDS 0.25

enum { RUNNING, AWAITED, ENDED };

typedef struct {
    uint32_t pid; /* a forked child has the struct, but not the thread */
    _Atomic uint32_t has_job;
    Job *job;
} Worker;

/* Whoever takes a worker out of here gives it a job. Only the worker itself puts it in. */
static _Atomic(Worker *) idle;

static void run(Job *job) {
    job->work(job);
    /* The job may be freed from here on. A futex wakes by address, and reads nothing there. */
    if (atomic_exchange(&job->phase, ENDED) == AWAITED) os_wake_all(&job->phase);
}

static bool await_job(Worker *worker) {
    atomic_store(&worker->has_job, false);
    if (!atomic_compare_exchange_strong(&idle, &(Worker *){NULL}, worker)) return false;
    while (!atomic_load(&worker->has_job)) {
        os_sleep_while(&worker->has_job, false, IDLE_SECONDS);
        if (!atomic_load(&worker->has_job) &&
            atomic_compare_exchange_strong(&idle, &(Worker *){worker}, NULL))
            return false;
    }
    return true;
}

static void *work(void *argument) {
    Worker *worker = argument;
    do
        run(worker->job);
    while (await_job(worker));
    free(worker);
    return NULL;
}

void job_start(Job *job) {
    atomic_store(&job->phase, RUNNING);
    Worker *worker = atomic_exchange(&idle, NULL);
    if (worker && worker->pid == os_pid()) {
        worker->job = job;
        atomic_store(&worker->has_job, true);
        os_wake_all(&worker->has_job);
        return;
    }
    pthread_t thread;
    if (worker || (worker = malloc(sizeof *worker))) {
        *worker = (Worker){.pid = os_pid(), .job = job};
        if (os_start_thread(&thread, work, worker)) {
            pthread_detach(thread);
            return;
        }
    }
    free(worker);
    run(job);
}

bool job_has_ended(Job *job) { return atomic_load(&job->phase) == ENDED; }

void job_wait(Job *job, double seconds) {
    atomic_compare_exchange_strong(&job->phase, &(uint32_t){RUNNING}, AWAITED);
    os_sleep_while(&job->phase, AWAITED, seconds);
}
