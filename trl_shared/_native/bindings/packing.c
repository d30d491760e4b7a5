/* Python bindings for packed bytes, which ring/packed.py explains. */
#include "bindings/module.h" /* first, as it includes Python.h */

#include <string.h>

#define MAX_PIECE (1ull << 48) /* keeps every sum far from overflow */

static uint64_t padded(uint64_t size) { return size + -size % CACHE_LINE; }

/* Returns the sizes, and their padded total or UINT64_MAX. */
static uint64_t *sizes_from(PyObject *list, size_t *count, uint64_t *total) {
    *count = (size_t)PyList_Size(list);
    uint64_t *sizes = words_from(list, *count);
    *total = 0;
    for (size_t i = 0; sizes && i < *count && *total != UINT64_MAX; i++)
        *total =
            sizes[i] < MAX_PIECE && *total < MAX_PIECE ? *total + padded(sizes[i]) : UINT64_MAX;
    return sizes;
}

PyObject *packed_size(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list;
    size_t count;
    uint64_t total, *sizes;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &list) ||
        !(sizes = sizes_from(list, &count, &total)))
        return NULL;
    PyMem_Free(sizes);
    return PyLong_FromUnsignedLong(total);
}

/* Also replaces each address with the address of its piece in `data`. */
static void copy_pieces(char *data, uint64_t *addresses, const uint64_t *sizes, size_t count,
                        bool outward) {
    for (size_t i = 0; i < count; data += padded(sizes[i++])) {
        char *other = (char *)addresses[i];
        if (other) memcpy(outward ? other : data, outward ? data : other, sizes[i]);
        if (!outward) memset(data + sizes[i], 0, padded(sizes[i]) - sizes[i]);
        addresses[i] = (uint64_t)data;
    }
}

PyObject *pack(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *data;
    Py_ssize_t length;
    PyObject *address_list, *size_list, *result = NULL;
    int outward;
    size_t count;
    uint64_t total, *sizes;
    if (!PyArg_ParseTuple(args, "y#OO!p", &data, &length, &address_list, &PyList_Type, &size_list,
                          &outward) ||
        !(sizes = sizes_from(size_list, &count, &total)))
        return NULL;

    uint64_t *addresses = words_from(address_list, count), copied = 0;
    if (addresses && (total != (uint64_t)length || (uintptr_t)data % sizeof(uint64_t))) {
        PyErr_Format(PyExc_ValueError, "expected %lu aligned bytes, but got %zd", total, length);
    } else if (addresses) {
        for (size_t i = 0; i < count; i++)
            copied += addresses[i] ? sizes[i] : 0;
        PyThreadState *thread = unlock_for(copied);
        copy_pieces((char *)data, addresses, sizes, count, outward);
        relock(thread);
        result = list_of(addresses, count);
    }
    PyMem_Free(addresses);
    PyMem_Free(sizes);
    return result;
}

PyObject *view(PyObject *Py_UNUSED(module), PyObject *args) {
    static char nothing;
    uint64_t address;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "kn", &address, &size)) return NULL;
    return PyMemoryView_FromMemory(size ? (char *)address : &nothing, size,
                                   0x200 /* PyBUF_WRITE */);
}
