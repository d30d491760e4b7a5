#ifndef TRL_MATCH_H
#define TRL_MATCH_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *match_batch(PyObject *module, PyObject *args);
PyObject *name_rows(PyObject *module, PyObject *args);
PyObject *address_of(PyObject *module, PyObject *array);

#endif
