#ifndef TRL_MATCH_H
#define TRL_MATCH_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Marks a column's address as that of its rows' addresses. */
#define LISTED ((uint64_t)1 << 63)

PyObject *match_batch(PyObject *module, PyObject *args);
PyObject *name_rows(PyObject *module, PyObject *args);
PyObject *address_of(PyObject *module, PyObject *array);

#endif
