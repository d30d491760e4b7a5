/* The fast path of a write: finds the addresses of a batch whose layout matches the stored one.
 * core.pyi has the details.
 *
 * Tensors are inspected through DLPack's C interface, so no torch header or library is needed. Any
 * unexpected input or error means "no match"; Python's slow path then converts or raises.
 */
#include "bindings/match.h"

#include <stdbool.h>
#include <stdint.h>

/* The subset of DLPack 1's ABI that is used here. */
#define DLPACK_CPU 1

typedef struct {
    char *data;
    int32_t device_type, device_number, ndim;
    uint32_t dtype;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} TensorView;

typedef struct {
    uint32_t major, minor;
    void *older, *unused[3];
    int (*view)(void *tensor, TensorView *view);
} Exchange;

typedef struct {
    const Exchange *exchange;
    PyObject *tensor_type, *wrapper_type, *wrapped, *convert;
    PyObject *tensors, *addresses;
    int batched;
    int64_t rows; /* -1 until the first tensor is seen */
} Match;

static PyObject *dtype_name;

/* Steals `found`, which is a new reference, or NULL after an error. */
static bool is_same_object(PyObject *found, PyObject *expected) {
    Py_XDECREF(found);
    return found == expected;
}

static bool has_layout(Match *match, const TensorView *view, PyObject *shape) {
    if (view->device_type != DLPACK_CPU || view->ndim != match->batched + PyTuple_Size(shape))
        return false;
    if (match->rows < 0) match->rows = match->batched ? view->shape[0] : 1;

    int64_t stride = 1;
    for (int dim = view->ndim - 1; dim >= 0; dim--) {
        int64_t size = dim < match->batched
                           ? match->rows
                           : PyLong_AsLong(PyTuple_GetItem(shape, dim - match->batched));
        if (view->shape[dim] != size || (size > 1 && view->strides[dim] != stride)) return false;
        stride *= size;
    }
    return stride;
}

/* A view of freed storage has only its offset for an address, so few tensors need the call. */
static bool has_memory(PyObject *tensor, const TensorView *view) {
    uint64_t address = (uint64_t)view->data + view->byte_offset, bits = view->dtype >> 8 & 255;
    if (address >> 40) return true;
    PyObject *offset = PyObject_CallMethod(tensor, "storage_offset", NULL);
    bool has_some = offset && address != PyLong_AsUnsignedLongLong(offset) * bits / 8;
    Py_XDECREF(offset);
    return has_some;
}

static bool match_tensor(Match *match, PyObject *leaf, PyObject *value) {
    Py_ssize_t column = PyLong_AsSsize_t(PyTuple_GetItem(leaf, 0));
    PyObject *dtype = PyTuple_GetItem(leaf, 1);
    PyObject *tensor = (PyObject *)Py_TYPE(value) == match->tensor_type
                           ? Py_NewRef(value)
                           : PyObject_CallFunctionObjArgs(match->convert, value, dtype, NULL);
    /* The list keeps the tensor alive, even if another thread changes the batch during the copy. */
    if (!tensor || PyList_SetItem(match->tensors, column, tensor) < 0) return false;
    if ((PyObject *)Py_TYPE(tensor) != match->tensor_type ||
        !is_same_object(PyObject_GetAttr(tensor, dtype_name), dtype))
        return false;
    for (Py_ssize_t i = 3; i < PyTuple_Size(leaf); i++)
        if (!is_same_object(PyObject_CallFunctionObjArgs(PyTuple_GetItem(leaf, i), tensor, NULL),
                            Py_False))
            return false;

    TensorView view;
    if (match->exchange->view(tensor, &view) != 0 ||
        !has_layout(match, &view, PyTuple_GetItem(leaf, 2)) || !has_memory(tensor, &view))
        return false;
    PyObject *address = PyLong_FromVoidPtr(view.data + view.byte_offset);
    return address && PyList_SetItem(match->addresses, column, address) == 0;
}

static bool match_node(Match *match, PyObject *node, PyObject *data, PyObject *ignored) {
    if (PyTuple_CheckExact(node)) return match_tensor(match, node, data);

    PyObject *entries = (PyObject *)Py_TYPE(data) == match->wrapper_type
                            ? PyObject_GetAttr(data, match->wrapped)
                            : Py_NewRef(data);
    bool matches = entries && PyDict_CheckExact(entries);
    if (matches) {
        Py_ssize_t extra = PyDict_Size(entries) - PyDict_Size(node);
        matches = !extra || (extra == 1 && ignored != Py_None && PyDict_GetItem(entries, ignored) &&
                             !PyDict_GetItem(node, ignored));
    }
    PyObject *key, *child;
    for (Py_ssize_t position = 0; matches && PyDict_Next(node, &position, &key, &child);) {
        PyObject *value = Py_XNewRef(PyDict_GetItem(entries, key));
        matches = value && match_node(match, child, value, Py_None);
        Py_XDECREF(value);
    }
    Py_XDECREF(entries);
    return matches;
}

/* A widened column's integers are in no plan. */
static bool fill_gaps(Match *match, Py_ssize_t columns) {
    for (Py_ssize_t c = 0; c < columns; c++)
        if (!PyList_GetItem(match->tensors, c) &&
            (PyList_SetItem(match->tensors, c, Py_BuildValue("")) < 0 ||
             PyList_SetItem(match->addresses, c, PyLong_FromLong(0)) < 0))
            return false;
    return true;
}

PyObject *match_batch(PyObject *Py_UNUSED(module), PyObject *args) {
    Match match = {.rows = -1};
    PyObject *capsule, *root, *data, *ignored;
    Py_ssize_t columns;
    if (!PyArg_ParseTuple(args, "(OOOOO)OnOpO", &capsule, &match.tensor_type, &match.wrapper_type,
                          &match.wrapped, &match.convert, &root, &columns, &data, &match.batched,
                          &ignored))
        return NULL;
    if (!dtype_name && !(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    match.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    match.tensors = PyList_New(columns);
    match.addresses = PyList_New(columns);
    if (match.exchange && match.exchange->major == 1 && match.exchange->view && match.tensors &&
        match.addresses && match_node(&match, root, data, ignored) && fill_gaps(&match, columns))
        return Py_BuildValue("NNl", match.tensors, match.addresses, match.rows);

    Py_XDECREF(match.tensors);
    Py_XDECREF(match.addresses);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL; /* Ctrl-C */
    PyErr_Clear();
    return Py_BuildValue("");
}
