/* The fast path of a write: finds the addresses of a batch that has the stored keys and shapes, and
 * makes the usual casts. core.pyi has the details.
 *
 * Tensors are inspected through DLPack's C interface, and arrays through NumPy's, so no header or
 * library of theirs is needed. Any unexpected input or error means "no match"; Python's slow path
 * then converts or raises.
 */
#include "bindings/match.h"

#include <stdint.h>
#include <string.h>

#include "values/casts.h"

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

/* What an array's `__array_struct__` points to. */
typedef struct {
    int two, ndim;
    char kind;
    int itemsize, flags;
    const int64_t *shape, *strides;
    char *data;
} ArrayView;

#define PLAIN_ARRAY 0x301 /* contiguous, aligned and in the machine's byte order */
#define CAST_BYTES (1 << 26)

typedef struct {
    const Exchange *exchange;
    PyObject *array_type, *scalar_type, *tensor_type, *wrapper_type, *wrapped;
    PyObject *owners, *addresses;
    int batched;
    int64_t rows; /* -1 until the first value is seen */
} Match;

/* A contiguous value. */
typedef struct {
    PyObject *owner; /* a new reference, which keeps its memory and its shape alive */
    const void *data;
    Dtype dtype;
    bool is_stored_dtype; /* known to be, even if NumPy lacks it */
    int ndim;
    const int64_t *shape;
    union {
        double real;
        int64_t integer;
        bool flag;
    } number;
} Source;

enum { COLUMN, DTYPE, KIND, ITEMSIZE, SHAPE, VETOES }; /* the items of a leaf */

static PyObject *dtype_name, *array_struct_name;

/* Steals `found`, which is a new reference, or NULL after an error. */
static bool is_same_object(PyObject *found, PyObject *expected) {
    Py_XDECREF(found);
    return found == expected;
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

static bool view_tensor(const Match *match, PyObject *leaf, PyObject *tensor, Source *source) {
    for (Py_ssize_t i = VETOES; i < PyTuple_Size(leaf); i++)
        if (!is_same_object(PyObject_CallFunctionObjArgs(PyTuple_GetItem(leaf, i), tensor, NULL),
                            Py_False))
            return false;
    TensorView view;
    if (!match->exchange || match->exchange->view(tensor, &view) != 0 ||
        view.device_type != DLPACK_CPU || !has_memory(tensor, &view))
        return false;
    for (int64_t dim = view.ndim - 1, stride = 1; dim >= 0; stride *= view.shape[dim--])
        if (view.shape[dim] > 1 && view.strides[dim] != stride) return false;

    static const char kinds[] = {'i', 'u', 'f', [6] = 'b'}; /* by DLPack's code */
    uint32_t code = view.dtype & 255, bits = view.dtype >> 8 & 255;
    *source = (Source){.owner = Py_NewRef(tensor),
                       .data = view.data + view.byte_offset,
                       .dtype = {code < sizeof kinds && bits >= 8 ? kinds[code] : 0, bits / 8},
                       .is_stored_dtype = is_same_object(PyObject_GetAttr(tensor, dtype_name),
                                                         PyTuple_GetItem(leaf, DTYPE)),
                       .ndim = view.ndim,
                       .shape = view.shape};
    return !PyErr_Occurred();
}

/* The view lasts as long as `*owner`. */
static const ArrayView *array_struct(PyObject *array, PyObject **owner) {
    if (!array_struct_name) array_struct_name = PyUnicode_InternFromString("__array_struct__");
    *owner = array_struct_name ? PyObject_GetAttr(array, array_struct_name) : NULL;
    return *owner ? PyCapsule_GetPointer(*owner, NULL) : NULL;
}

PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *array) {
    PyObject *owner;
    const ArrayView *view = array_struct(array, &owner);
    PyObject *address = view ? PyLong_FromVoidPtr(view->data) : NULL;
    Py_XDECREF(owner);
    return address;
}

static bool view_array(PyObject *array, Source *source) {
    const ArrayView *view = array_struct(array, &source->owner);
    if (!view || (view->flags & PLAIN_ARRAY) != PLAIN_ARRAY) return false;
    source->data = view->data;
    source->dtype = (Dtype){view->kind, (size_t)view->itemsize};
    source->ndim = view->ndim;
    source->shape = view->shape;
    return true;
}

/* Subclasses of arrays, such as masked ones, may mean more than their memory. */
static bool view_value(const Match *match, PyObject *leaf, PyObject *value, Source *source) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type == match->tensor_type) return view_tensor(match, leaf, value, source);
    if (type == match->array_type) return view_array(value, source);
    source->data = &source->number;
    if (PyFloat_CheckExact(value)) {
        source->dtype = (Dtype){'f', sizeof(double)};
        source->number.real = PyFloat_AsDouble(value);
    } else if (PyBool_Check(value)) {
        source->dtype = (Dtype){'b', 1};
        source->number.flag = value == Py_True;
    } else if (PyLong_CheckExact(value)) {
        source->dtype = (Dtype){'i', sizeof(int64_t)};
        source->number.integer = PyLong_AsLongLong(value);
    } else {
        return PyObject_TypeCheck(value, (PyTypeObject *)match->scalar_type) &&
               view_array(value, source);
    }
    return !PyErr_Occurred();
}

/* Returns how many elements it has, or 0 if they are not the column's. Sizes of 1 do not count. */
static size_t count_elements(Match *match, const Source *source, PyObject *shape) {
    int dim = match->batched;
    if (source->ndim < dim) return 0;
    if (match->rows < 0) match->rows = dim ? source->shape[0] : 1;
    if (dim && source->shape[0] != match->rows) return 0;

    size_t count = (size_t)match->rows;
    for (Py_ssize_t i = 0, rank = PyTuple_Size(shape); i <= rank; i++) {
        while (dim < source->ndim && source->shape[dim] == 1)
            dim++;
        int64_t size = i < rank ? PyLong_AsLong(PyTuple_GetItem(shape, i)) : 1;
        if (size != 1 && (dim == source->ndim || source->shape[dim++] != size)) return 0;
        count *= (size_t)size;
    }
    return dim == source->ndim ? count : 0;
}

/* Afterwards `source` has an owner, and its data are as the column stores them. */
static bool conform(PyObject *leaf, Source *source, size_t count) {
    Dtype stored = {(char)PyLong_AsLong(PyTuple_GetItem(leaf, KIND)),
                    PyLong_AsSize_t(PyTuple_GetItem(leaf, ITEMSIZE))};
    bool is_same = source->is_stored_dtype || (stored.kind && stored.kind == source->dtype.kind &&
                                               stored.size == source->dtype.size);
    if (is_same && source->owner) return true;
    if (count > CAST_BYTES / stored.size) return false; /* it would hold the GIL for too long */

    PyObject *copy = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * stored.size));
    char *data = copy ? PyBytes_AsString(copy) : NULL;
    bool is_done =
        data && (is_same ? memcpy(data, source->data, stored.size) != NULL
                         : cast_values(data, stored, source->data, source->dtype, count));
    Py_XDECREF(source->owner);
    source->owner = copy;
    source->data = data;
    return is_done;
}

static bool match_leaf(Match *match, PyObject *leaf, PyObject *value) {
    Source source = {0};
    size_t count = view_value(match, leaf, value, &source)
                       ? count_elements(match, &source, PyTuple_GetItem(leaf, SHAPE))
                       : 0;
    bool matches = count && conform(leaf, &source, count);
    /* The list keeps the memory alive, even if another thread changes the batch during the copy. */
    Py_ssize_t column = PyLong_AsSsize_t(PyTuple_GetItem(leaf, COLUMN));
    if (source.owner && PyList_SetItem(match->owners, column, source.owner) < 0) return false;
    PyObject *address = matches ? PyLong_FromVoidPtr((void *)source.data) : NULL;
    return address && PyList_SetItem(match->addresses, column, address) == 0;
}

static bool match_node(Match *match, PyObject *node, PyObject *data, PyObject *ignored) {
    if (PyTuple_CheckExact(node)) return match_leaf(match, node, data);

    PyObject *entries = (PyObject *)Py_TYPE(data) == match->wrapper_type
                            ? PyObject_GetAttr(data, match->wrapped)
                            : Py_NewRef(data);
    bool matches = entries && PyDict_CheckExact(entries);
    if (matches) {
        Py_ssize_t extra = PyDict_Size(entries) - PyDict_Size(node);
        for (Py_ssize_t i = 0; extra > 0 && ignored != Py_None && i < PyTuple_Size(ignored); i++) {
            PyObject *name = PyTuple_GetItem(ignored, i);
            extra -= PyDict_GetItem(entries, name) && !PyDict_GetItem(node, name);
        }
        matches = !extra;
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
        if (!PyList_GetItem(match->owners, c) &&
            (PyList_SetItem(match->owners, c, Py_BuildValue("")) < 0 ||
             PyList_SetItem(match->addresses, c, PyLong_FromLong(0)) < 0))
            return false;
    return true;
}

PyObject *match_batch(PyObject *Py_UNUSED(module), PyObject *args) {
    Match match = {0};
    PyObject *capsule, *plans, *data, *ignored;
    Py_ssize_t columns;
    if (!PyArg_ParseTuple(args, "(OOOOOO)OnOpO", &match.array_type, &match.scalar_type, &capsule,
                          &match.tensor_type, &match.wrapper_type, &match.wrapped, &plans, &columns,
                          &data, &match.batched, &ignored))
        return NULL;
    if (!dtype_name && !(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    const char *name = "dlpack_exchange_api";
    const Exchange *found =
        PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    if (found && found->major == 1 && found->view) match.exchange = found;
    match.owners = PyList_New(columns);
    match.addresses = PyList_New(columns);
    for (Py_ssize_t p = 0; !PyErr_Occurred() && p < PyList_Size(plans); p++) {
        match.rows = -1;
        if (match_node(&match, PyList_GetItem(plans, p), data, ignored) &&
            fill_gaps(&match, columns))
            return Py_BuildValue("NNl", match.owners, match.addresses, match.rows);
    }

    Py_XDECREF(match.owners);
    Py_XDECREF(match.addresses);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL; /* Ctrl-C */
    PyErr_Clear();
    return Py_BuildValue("");
}
