/* Python bindings for gathering arrays that differ in shape. core.pyi has the details. */
#include "bindings/module.h" /* first, as it includes Python.h */

#include <string.h>

static int arrays_from(PyObject *tuple, Arrays *arrays) {
    if (!PyArg_ParseTuple(tuple, "kkkkk", &arrays->values, &arrays->count, &arrays->rank,
                          &arrays->itemsize, &arrays->shapes))
        return false;
    return arrays->rank - 1 < MAX_RANK || PyErr_Format(PyExc_ValueError, "too many dimensions");
}

/* False if an array is damaged, or with a Python error set. */
static bool measure(const Arrays *arrays, PyObject *sizes, Measures *found) {
    int64_t usual[MAX_RANK];
    for (size_t d = 0; d < arrays->rank; d++) {
        PyObject *size = PyTuple_GetItem(sizes, (Py_ssize_t)d);
        if (!size || ((usual[d] = PyLong_AsLong(size)) == -1 && PyErr_Occurred())) return false;
    }
    return measure_arrays(arrays, usual, found);
}

static PyObject *tuple_of(const int64_t *sizes, size_t count) {
    PyObject *list = list_of((const uint64_t *)sizes, count);
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

static uint64_t bytes_of(const Arrays *arrays) {
    uint64_t bytes = 0;
    for (size_t v = 0; v < arrays->count; v++)
        bytes += arrays->values[v].data.length;
    return bytes;
}

static void gather(const Arrays *arrays, const Measures *measures, const Destination *to) {
    PyThreadState *thread = unlock_for(to->bytes);
    gather_arrays(arrays, measures, to);
    relock(thread);
}

PyObject *ragged_measure(PyObject *Py_UNUSED(module), PyObject *args) {
    Arrays arrays;
    Measures found;
    PyObject *sizes;
    if (!PyArg_ParseTuple(args, "O&O", arrays_from, &arrays, &sizes)) return NULL;
    if (!measure(&arrays, sizes, &found)) return PyErr_Occurred() ? NULL : Py_BuildValue("");
    return Py_BuildValue("y#kNk", &found, (Py_ssize_t)sizeof found, found.differing,
                         tuple_of(found.largest, arrays.rank), bytes_of(&arrays) / arrays.itemsize);
}

PyObject *ragged_gather(PyObject *Py_UNUSED(module), PyObject *args) {
    Arrays arrays;
    Measures measures;
    Destination to;
    PyObject *measured;
    if (!PyArg_ParseTuple(args, "O&SkkIkk", arrays_from, &arrays, &measured, &to.data, &to.bytes,
                          &to.arrangement, &to.padding, &to.offsets))
        return NULL;
    memcpy(&measures, PyBytes_AsString(measured), sizeof measures);
    gather(&arrays, &measures, &to);
    return Py_BuildValue("");
}

typedef struct {
    PyObject *empty, *dtype, *address_of;
    PyObject *adopt; /* or None */
} Library;

/* Where the arrays start, if they are their own concatenation; or 0. */
static uint64_t start_if_adjacent(const Arrays *arrays, int64_t *offsets) {
    uint64_t start = 0, end = 0;
    for (size_t v = 0; v < arrays->count; v++) {
        Extent data = arrays->values[v].data;
        offsets[v + 1] = offsets[v] + arrays->shapes[v * arrays->rank];
        if (!data.length) continue;
        if (!start) start = end = data.place;
        if (data.place != end) return 0;
        end += data.length;
    }
    return start % arrays->itemsize ? 0 : start;
}

static PyObject *concatenated(const Arrays *arrays, const Measures *found, int64_t *offsets,
                              const Library *library) {
    int64_t sizes[MAX_RANK];
    memcpy(sizes, found->largest, sizeof sizes);
    sizes[found->dim] = found->length;
    bool may_adopt = library->adopt != Py_None && !found->dim;
    uint64_t start = may_adopt ? start_if_adjacent(arrays, offsets) : 0;
    if (start) {
        PyObject *adopted = PyObject_CallFunction(library->adopt, "kkNO", start, bytes_of(arrays),
                                                  tuple_of(sizes, arrays->rank), library->dtype);
        if (adopted != Py_None) return adopted;
        Py_DECREF(adopted);
    }
    PyObject *array =
        PyObject_CallFunction(library->empty, "NO", tuple_of(sizes, arrays->rank), library->dtype);
    PyObject *address = array ? PyObject_CallFunction(library->address_of, "(O)", array) : NULL;
    char *data = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    if (PyErr_Occurred())
        Py_CLEAR(array);
    else
        gather(arrays, found, &(Destination){data, bytes_of(arrays), CONCATENATED, NULL, offsets});
    return array;
}

PyObject *ragged_concatenate(PyObject *Py_UNUSED(module), PyObject *args) {
    Arrays arrays;
    Measures found;
    Library library;
    PyObject *sizes, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&OOOOO", arrays_from, &arrays, &sizes, &library.empty,
                          &library.dtype, &library.address_of, &library.adopt))
        return NULL;
    size_t words = arrays.count + 1;
    int64_t *offsets = PyMem_Calloc(words, (1 + arrays.rank) * sizeof *offsets);
    if (!offsets) return PyErr_NoMemory();
    arrays.shapes = offsets + words;
    if (measure(&arrays, sizes, &found) && __builtin_popcountll(found.differing) < 2) {
        PyObject *array = concatenated(&arrays, &found, offsets, &library);
        result = Py_BuildValue("Ny#kll", array, offsets, (Py_ssize_t)(words * sizeof *offsets),
                               found.dim, found.shortest, found.largest[found.dim]);
    }
    PyMem_Free(offsets);
    return result || PyErr_Occurred() ? result : Py_BuildValue("");
}
