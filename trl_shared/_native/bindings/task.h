/* A read that goes on in a thread of its own while Python does. The thread never wants the GIL,
 * which a learner's many small calls would otherwise have to hand back and forth. */
#ifndef TRL_TASK_H
#define TRL_TASK_H

#include "bindings/module.h" /* first, as it includes Python.h */

#include "sampling/index.h"

typedef struct Task Task;
struct Task {
    Outcome (*work)(Task *task);
    void *memory;            /* from PyMem_Malloc; the task frees it */
    _Atomic bool is_dropped; /* nobody wants its result any more */
    Ring *ring;
    Gather gather;
    Index *index;
    SamplerParams params;
    Draw draw;
};

/* Returns a capsule for `finish`, which steals `owners` and keeps them until the work has ended. */
PyObject *start_task(const Task *task, PyObject *owners);

#endif
