#include "bindings/task.h" /* first, as it includes Python.h */

#include "system/background.h"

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

/* Returns false in a child that was forked meanwhile, where the work stays half done. */
static bool await_end(Running *running) {
    if (!job_has_ended(&running->job) && running->pid == os_pid()) {
        PyThreadState *thread = PyEval_SaveThread();
        job_wait(&running->job);
        PyEval_RestoreThread(thread);
    }
    return job_has_ended(&running->job);
}

static void free_running(Running *running) {
    if (await_end(running)) Py_XDECREF(running->owners); /* half an index cannot be freed */
    PyMem_Free(running->task.targets);
    PyMem_Free(running);
}

static void free_capsule(PyObject *capsule) { free_running(PyCapsule_GetPointer(capsule, TASK)); }

PyObject *start_task(const Task *task, PyObject *owners) {
    Running *running = owners ? PyMem_Malloc(sizeof *running) : NULL;
    if (!running) {
        Py_XDECREF(owners);
        PyMem_Free(task->targets);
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
    return running ? PyLong_FromLong(await_end(running) ? running->outcome : FAILED) : NULL;
}
