#include "bindings/task.h" /* first, as it includes Python.h */

#include "system/background.h"

#define LOOK_SECONDS 0.05

static const char TASK[] = "trl_shared.task";

typedef struct {
    Job job;
    Task task;
    PyObject *owners;
    uint32_t pid;
    Outcome outcome;
} Running;

static void run(Job *job) {
    Running *running = (Running *)job;
    running->outcome = running->task.work(&running->task);
}

/* In a child that was forked meanwhile, the work stays half done. */
static bool is_lost(Running *running) {
    return !job_has_ended(&running->job) && running->pid != os_pid();
}

static bool await_end(Running *running, double seconds) {
    if (job_has_ended(&running->job)) return true;
    PyThreadState *thread = PyEval_SaveThread();
    job_wait(&running->job, seconds);
    PyEval_RestoreThread(thread);
    return job_has_ended(&running->job);
}

static void free_running(Running *running) {
    atomic_store(&running->task.is_dropped, true);
    if (!is_lost(running)) { /* half an index cannot be freed */
        while (!await_end(running, LOOK_SECONDS)) {
        }
        Py_XDECREF(running->owners);
    }
    PyMem_Free(running->task.memory);
    PyMem_Free(running);
}

static void free_capsule(PyObject *capsule) { free_running(PyCapsule_GetPointer(capsule, TASK)); }

PyObject *start_task(const Task *task, PyObject *owners) {
    Running *running = owners ? PyMem_Malloc(sizeof *running) : NULL;
    if (!running) {
        Py_XDECREF(owners);
        PyMem_Free(task->memory);
        return PyErr_NoMemory();
    }
    *running = (Running){.job.work = run, .task = *task, .owners = owners, .pid = os_pid()};
    job_start(&running->job);
    PyObject *capsule = PyCapsule_New(running, TASK, free_capsule);
    if (!capsule) free_running(running);
    return capsule;
}

PyObject *finish(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Running *running = PyCapsule_GetPointer(capsule, TASK);
    if (!running) return NULL;
    /* G6: even a finished batch is the parent's alone. */
    if (running->pid != os_pid()) return PyLong_FromLong(FAILED);
    return PyLong_FromLong(await_end(running, LOOK_SECONDS) ? running->outcome : BLOCKED);
}
