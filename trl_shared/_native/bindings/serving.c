/* Python bindings for a server's fast path. core.pyi has the details. */
#include "bindings/module.h" /* first, as it includes Python.h */

#include <string.h>

#include "net/listen.h"

static const char PART[] = "trl_shared.part";

PyObject *use_zeromq(PyObject *Py_UNUSED(module), PyObject *list) {
    uint64_t *functions = words_from(list, sizeof zeromq / sizeof *functions);
    if (!functions) return NULL;
    memcpy(&zeromq, functions, sizeof zeromq);
    PyMem_Free(functions);
    return Py_BuildValue("");
}

/* Returns memory that the caller frees. The tuple keeps the rings mapped. */
static Served *served_from(PyObject *tuple) {
    Served *rings = PyMem_Calloc((size_t)PyTuple_Size(tuple) + 1, sizeof *rings);
    if (!rings) return (void *)PyErr_NoMemory();
    for (Py_ssize_t r = 0; r < PyTuple_Size(tuple); r++) {
        const char *key;
        Py_ssize_t size;
        PyObject *core;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, r), "y#OkkI", &key, &size, &core,
                              &rings[r].columns, &rings[r].most_rows, &rings[r].uses)) {
            PyMem_Free(rings);
            return NULL;
        }
        memcpy(rings[r].key, key, size < KEY_BYTES ? (size_t)size : KEY_BYTES);
        rings[r].ring = ring_of(core);
    }
    return rings;
}

typedef struct {
    Response response;
    PyThreadState *thread;
    PyObject *new_bytes, *payload;
} ArrayResponse;

static char *new_array(Response *response, size_t size) {
    ArrayResponse *own = (ArrayResponse *)response;
    const char *data = NULL;
    Py_ssize_t length;
    relock(own->thread);
    if ((own->payload = PyObject_CallFunction(own->new_bytes, "k", size)))
        PyArg_Parse(own->payload, "y#", &data, &length);
    own->thread = unlock_for(size);
    return (char *)data;
}

PyObject *answer_one(PyObject *Py_UNUSED(module), PyObject *args) {
    ArrayResponse own = {.response.new_payload = new_array};
    PyObject *tuple, *result = NULL;
    const char *header, *payload;
    Py_ssize_t header_size, payload_size;
    if (!PyArg_ParseTuple(args, "O!y#z#O", &PyTuple_Type, &tuple, &header, &header_size, &payload,
                          &payload_size, &own.new_bytes))
        return NULL;
    Served *rings = served_from(tuple);
    if (!rings) return NULL;

    size_t bytes = (size_t)payload_size;
    for (Py_ssize_t r = 0; r < PyTuple_Size(tuple); r++)
        if (atomic_load(&rings[r].ring->arena)) bytes = SIZE_MAX; /* values have any size */
    own.thread = unlock_for(bytes);
    bool is_answered =
        (uintptr_t)payload % sizeof(uint64_t) == 0 &&
        answer(rings, (size_t)PyTuple_Size(tuple), (Span){header, (size_t)header_size},
               (Span){payload, (size_t)payload_size}, &own.response);
    relock(own.thread);
    if (is_answered)
        result = Py_BuildValue("y#O", own.response.header, (Py_ssize_t)own.response.header_size,
                               own.payload ? own.payload : Py_None);
    Py_XDECREF(own.payload);
    PyMem_Free(rings);
    return result || PyErr_Occurred() ? result : Py_BuildValue("");
}

static void free_part(PyObject *capsule) {
    Part *part = PyCapsule_GetPointer(capsule, PART);
    zeromq.msg_close(part);
    PyMem_Free(part);
}

static PyObject *declined(Message *message) {
    Part *payload = PyMem_Malloc(sizeof *payload);
    PyObject *owner = payload ? PyCapsule_New(payload, PART, free_part) : PyErr_NoMemory();
    if (!owner) {
        PyMem_Free(payload);
        return NULL;
    }
    zeromq.msg_init(payload);
    zeromq.msg_move(payload, &message->payload);
    Span header = header_in(&message->start);
    return Py_BuildValue("y#y#Nkk", zeromq.msg_data(&message->peer),
                         (Py_ssize_t)zeromq.msg_size(&message->peer), header.data,
                         (Py_ssize_t)header.size, owner, zeromq.msg_data(payload),
                         zeromq.msg_size(payload));
}

PyObject *answer_all(PyObject *Py_UNUSED(module), PyObject *args) {
    Listener listener;
    PyObject *tuple;
    Py_ssize_t inner_size;
    if (!PyArg_ParseTuple(args, "O!ky#k", &PyTuple_Type, &tuple, &listener.socket,
                          &listener.inner.data, &inner_size, &listener.peers) ||
        !(listener.rings = served_from(tuple)))
        return NULL;
    listener.inner.size = (size_t)inner_size;
    listener.count = (size_t)PyTuple_Size(tuple);

    Message message;
    Part *parts[] = {&message.peer, &message.start, &message.payload};
    for (size_t p = 0; p < 3; p++)
        zeromq.msg_init(parts[p]);
    PyThreadState *thread = PyEval_SaveThread();
    Interruption cause = keep_answering(&listener, &message);
    PyEval_RestoreThread(thread);
    PyObject *result = cause == BROKEN     ? PyErr_SetFromErrno(PyExc_OSError)
                       : cause == DECLINED ? declined(&message)
                                           : Py_BuildValue("");
    for (size_t p = 0; p < 3; p++)
        zeromq.msg_close(parts[p]);
    PyMem_Free((void *)listener.rings);
    return result;
}
