/* The fast path of a write: finds the addresses of a batch that has the stored keys and shapes, and
 * makes the usual casts and stacks a list's rows. core.pyi has the details.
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

/* The starts of an array and of its dtype, which are the same in every release of NumPy. */
typedef struct {
    PyObject ob_base;
    PyTypeObject *scalar_type;
    char kind, letter, byte_order, unused;
    int number;
} Descr;

typedef struct {
    PyObject ob_base;
    char *data;
    int ndim;
    const int64_t *shape, *strides;
    PyObject *base;
    const Descr *descr;
    int flags;
} Array;

/* What the `__array_struct__` of an array or of a scalar points to. It takes longer to get. */
typedef struct {
    int two, ndim;
    char kind;
    int itemsize, flags;
    const int64_t *shape, *strides;
    char *data;
} ArrayView;

#define CONTIGUOUS_AND_ALIGNED 0x101
#define NATIVE_ORDER 0x200
#define PLAIN_ARRAY (CONTIGUOUS_AND_ALIGNED | NATIVE_ORDER)
#define MAX_RANK 64
#define CAST_BYTES (1 << 26)
#define BYTES_WORTH_LISTING 256

typedef struct {
    const Exchange *exchange;
    PyObject *array_type, *scalar_type, *tensor_type, *wrapper_type, *wrapped;
    PyObject *owners, *addresses;
    int batched, may_list;
    int64_t rows;  /* -1 until the first value is seen */
    size_t listed; /* how many values each node has: a list's rows, or else 1 */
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

static bool view_struct(PyObject *array, Source *source) {
    const ArrayView *view = array_struct(array, &source->owner);
    if (!view || (view->flags & PLAIN_ARRAY) != PLAIN_ARRAY) return false;
    source->data = view->data;
    source->dtype = (Dtype){view->kind, (size_t)view->itemsize};
    source->ndim = view->ndim;
    source->shape = view->shape;
    return true;
}

static bool view_array(PyObject *object, Source *source) {
    static const unsigned char itemsizes[] = {1, 1, 1, 2, 2, 4, 4,
                                              8, 8, 8, 8, 4, 8}; /* by number */
    const Array *array = (const Array *)object;
    const Descr *descr = array->descr;
    if ((size_t)descr->number >= sizeof itemsizes ||
        (descr->byte_order != '=' && descr->byte_order != '|'))
        return view_struct(object, source);
    *source = (Source){.owner = Py_NewRef(object),
                       .data = array->data,
                       .dtype = {descr->kind, itemsizes[descr->number]},
                       .ndim = array->ndim,
                       .shape = array->shape};
    return (array->flags & CONTIGUOUS_AND_ALIGNED) == CONTIGUOUS_AND_ALIGNED;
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
               view_struct(value, source);
    }
    return !PyErr_Occurred();
}

typedef struct {
    Py_ssize_t number;
    Dtype dtype;
    int rank;
    int64_t shape[MAX_RANK]; /* of one row, without its sizes of 1 */
    size_t elements;
} Target;

static bool parse_target(PyObject *leaf, Target *target) {
    PyObject *shape = PyTuple_GetItem(leaf, SHAPE);
    target->number = PyLong_AsSsize_t(PyTuple_GetItem(leaf, COLUMN));
    target->dtype = (Dtype){(char)PyLong_AsLong(PyTuple_GetItem(leaf, KIND)),
                            PyLong_AsSize_t(PyTuple_GetItem(leaf, ITEMSIZE))};
    target->rank = 0;
    target->elements = 1;
    for (Py_ssize_t i = 0; i < PyTuple_Size(shape); i++) {
        int64_t size = PyLong_AsLong(PyTuple_GetItem(shape, i));
        if (i == MAX_RANK) return false;
        if (size != 1) target->shape[target->rank++] = size;
        target->elements *= (size_t)size;
    }
    return target->elements;
}

/* Sizes of 1 do not count. */
static bool has_shape(Match *match, const Source *source, const Target *target) {
    int dim = match->batched, matched = 0;
    if (source->ndim < dim) return false;
    if (match->rows < 0) match->rows = dim ? source->shape[0] : 1;
    if (!match->rows || (dim && source->shape[0] != match->rows)) return false;
    for (; dim < source->ndim; dim++)
        if (source->shape[dim] != 1 &&
            (matched == target->rank || source->shape[dim] != target->shape[matched++]))
            return false;
    return matched == target->rank;
}

/* Steals `owner`. The list keeps it alive, even if another thread changes the batch meanwhile. */
static bool set_column(Match *match, const Target *target, PyObject *owner, const void *data) {
    if (PyList_SetItem(match->owners, target->number, owner) < 0) return false;
    PyObject *address = PyLong_FromVoidPtr((void *)data);
    return address && PyList_SetItem(match->addresses, target->number, address) == 0;
}

/* Gives the column memory of its own, for `count` elements of each listed value. */
static char *new_column(Match *match, const Target *target, size_t count) {
    /* A larger copy would hold the GIL for too long. */
    if (count > CAST_BYTES / target->dtype.size / match->listed) return NULL;
    size_t bytes = match->listed * count * target->dtype.size;
    PyObject *copy = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    char *data = copy ? PyBytes_AsString(copy) : NULL;
    return data && set_column(match, target, copy, data) ? data : NULL;
}

static bool is_as_stored(const Target *target, const Source *source) {
    Dtype stored = target->dtype;
    return source->is_stored_dtype ||
           (stored.kind && stored.kind == source->dtype.kind && stored.size == source->dtype.size);
}

/* A lone value that is as the column stores them stays where it is. Others go to `*rest`. */
static bool conform(Match *match, const Target *target, const Source *source, char **rest) {
    Dtype stored = target->dtype;
    bool is_same = is_as_stored(target, source);
    if (is_same && source->owner && match->listed == 1)
        return set_column(match, target, Py_NewRef(source->owner), source->data);
    size_t count = (size_t)match->rows * target->elements;
    char *place = *rest ? *rest : new_column(match, target, count);
    if (!place) return false;
    *rest = place + count * stored.size;
    return is_same ? memcpy(place, source->data, count * stored.size) != NULL
                   : cast_values(place, stored, source->data, source->dtype, count);
}

/* Leaves a list's values where they are, if none needs a cast. */
static bool list_values(Match *match, PyObject *leaf, const Target *target,
                        PyObject *const *values) {
    Py_ssize_t count = (Py_ssize_t)match->listed;
    PyObject *owners = PyList_New(count);
    PyObject *table = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(void *));
    const void **addresses = owners && table ? (const void **)PyBytes_AsString(table) : NULL;
    bool matches = addresses;
    for (Py_ssize_t v = 0; matches && v < count; v++) {
        Source source = {0};
        matches = view_value(match, leaf, values[v], &source) &&
                  has_shape(match, &source, target) && is_as_stored(target, &source);
        addresses[v] = source.data;
        PyList_SetItem(owners, v, source.owner);
    }
    matches = matches && PyList_Append(owners, table) == 0 &&
              set_column(match, target, Py_NewRef(owners), (void *)((uint64_t)addresses | LISTED));
    Py_XDECREF(owners);
    Py_XDECREF(table);
    return matches;
}

static bool match_leaf(Match *match, PyObject *leaf, PyObject *const *values) {
    Target target;
    char *rest = NULL;
    bool matches = parse_target(leaf, &target);
    if (matches && match->may_list && match->listed > 1 &&
        target.elements * target.dtype.size >= BYTES_WORTH_LISTING) {
        if (list_values(match, leaf, &target, values)) return true;
        if (PyErr_Occurred()) return false;
    }
    for (size_t v = 0; matches && v < match->listed; v++) {
        Source source = {0};
        matches = view_value(match, leaf, values[v], &source) &&
                  has_shape(match, &source, &target) && conform(match, &target, &source, &rest);
        Py_XDECREF(source.owner);
    }
    return matches;
}

/* Returns a new reference to the dict that `data` is or wraps, if it has as many keys as `node`. */
static PyObject *entries_of(const Match *match, PyObject *node, PyObject *data, PyObject *ignored) {
    PyObject *entries = (PyObject *)Py_TYPE(data) == match->wrapper_type
                            ? PyObject_GetAttr(data, match->wrapped)
                            : Py_NewRef(data);
    bool is_dict = entries && PyDict_CheckExact(entries);
    Py_ssize_t extra = is_dict ? PyDict_Size(entries) - PyDict_Size(node) : -1;
    for (Py_ssize_t i = 0; extra > 0 && ignored != Py_None && i < PyTuple_Size(ignored); i++) {
        PyObject *name = PyTuple_GetItem(ignored, i);
        extra -= PyDict_GetItem(entries, name) && !PyDict_GetItem(node, name);
    }
    if (extra) Py_CLEAR(entries);
    return entries;
}

static void release(PyObject **objects, size_t count) {
    for (size_t i = 0; i < count; i++)
        Py_CLEAR(objects[i]);
}

/* Sets `values` to new references. A list's rows tend to have the very same keys in the stored
 * order, and those need no hashing. `positions` are how far each has been read. */
static bool look_up(PyObject *const *entries, Py_ssize_t *positions, size_t count, PyObject *key,
                    PyObject **values) {
    PyObject *same = NULL, *next, *value;
    if (count > 1 && PyDict_Next(entries[0], &positions[0], &same, NULL)) Py_INCREF(same);
    int is_equal = same ? PyObject_RichCompareBool(same, key, Py_EQ) : 0;
    bool has_all = is_equal >= 0;
    for (size_t v = 0; has_all && v < count; v++) {
        if (!(v && is_equal && PyDict_Next(entries[v], &positions[v], &next, &value) &&
              next == same))
            value = PyDict_GetItemWithError(entries[v], key);
        has_all = (values[v] = Py_XNewRef(value));
    }
    Py_XDECREF(same);
    return has_all;
}

/* It goes column by column through a list's rows, so that each leaf is parsed once. */
static bool match_node(Match *match, PyObject *node, PyObject *const *data, PyObject *ignored) {
    if (PyTuple_CheckExact(node)) return match_leaf(match, node, data);

    size_t count = match->listed;
    PyObject **entries = PyMem_Calloc(3 * count, sizeof *entries), *key, *child;
    if (!entries) return false;
    PyObject **values = entries + count;
    Py_ssize_t *positions = (void *)(values + count);
    bool matches = true;
    for (size_t v = 0; matches && v < count; v++)
        matches = (entries[v] = entries_of(match, node, data[v], ignored));
    for (Py_ssize_t position = 0; matches && PyDict_Next(node, &position, &key, &child);) {
        matches = look_up(entries, positions, count, key, values) &&
                  match_node(match, child, values, Py_None);
        release(values, count);
    }
    release(entries, count);
    PyMem_Free(entries);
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

static bool match_plans(Match *match, PyObject *plans, PyObject *const *data, PyObject *ignored) {
    for (Py_ssize_t p = 0; !PyErr_Occurred() && p < PyList_Size(plans); p++) {
        match->rows = -1;
        if (match_node(match, PyList_GetItem(plans, p), data, ignored)) return true;
    }
    return false;
}

static bool match_list(Match *match, PyObject *plans, PyObject *list, PyObject *ignored) {
    match->batched = false;
    match->listed = (size_t)PyList_Size(list);
    PyObject **rows = PyMem_Malloc(match->listed * sizeof *rows);
    if (!rows) return false;
    for (size_t r = 0; r < match->listed; r++)
        rows[r] = Py_NewRef(PyList_GetItem(list, (Py_ssize_t)r));
    bool matches = match_plans(match, plans, rows, ignored);
    release(rows, match->listed);
    PyMem_Free(rows);
    return matches;
}

PyObject *match_batch(PyObject *Py_UNUSED(module), PyObject *args) {
    Match match = {.listed = 1};
    PyObject *capsule, *plans, *data, *ignored;
    Py_ssize_t columns;
    if (!PyArg_ParseTuple(args, "(OOOOOO)OnOpO|p", &match.array_type, &match.scalar_type, &capsule,
                          &match.tensor_type, &match.wrapper_type, &match.wrapped, &plans, &columns,
                          &data, &match.batched, &ignored, &match.may_list))
        return NULL;
    if (!dtype_name && !(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    const char *name = "dlpack_exchange_api";
    const Exchange *found =
        PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    if (found && found->major == 1 && found->view) match.exchange = found;
    match.owners = PyList_New(columns);
    match.addresses = PyList_New(columns);
    bool is_list = match.batched && PyList_CheckExact(data) && PyList_Size(data);
    bool matches = is_list ? match_list(&match, plans, data, ignored)
                           : match_plans(&match, plans, &data, ignored);
    if (matches && fill_gaps(&match, columns))
        return Py_BuildValue("NNl", match.owners, match.addresses,
                             match.rows * (int64_t)match.listed);

    Py_XDECREF(match.owners);
    Py_XDECREF(match.addresses);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL; /* Ctrl-C */
    PyErr_Clear();
    return Py_BuildValue("");
}

PyObject *name_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *fields, *rows;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &fields, &PyList_Type, &rows)) return NULL;
    PyObject *named = PyList_GetSlice(rows, 0, PyList_Size(rows));
    Py_ssize_t count = PyTuple_Size(fields);
    for (Py_ssize_t r = 0; named && r < PyList_Size(named); r++) {
        PyObject *row = PyList_GetItem(named, r);
        if (!PyTuple_CheckExact(row) || PyTuple_Size(row) != count) {
            Py_DECREF(named);
            return Py_BuildValue("");
        }
        /* A copy has room for the keys. */
        PyObject *dict = r ? PyDict_Copy(PyList_GetItem(named, 0)) : PyDict_New();
        for (Py_ssize_t f = 0; dict && f < count; f++)
            if (PyDict_SetItem(dict, PyTuple_GetItem(fields, f), PyTuple_GetItem(row, f)) < 0)
                Py_CLEAR(dict);
        if (!dict || PyList_SetItem(named, r, dict) < 0) Py_CLEAR(named);
    }
    return named;
}
