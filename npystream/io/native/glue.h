/* What the files of module glue share. */
#ifndef NPYSTREAM_GLUE_H
#define NPYSTREAM_GLUE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "native.h"

#define MAPPINGS "npystream.io.native._extension.mappings"
#define REFUSE(...) (PyErr_Format(PyExc_ValueError, __VA_ARGS__), -1)

/* Acquire an array of `size`-byte integers, one-dimensional if `columns` is 0. */
int ns_get_integers(PyObject *object, Py_buffer *view, const char *name, int size, int columns,
                    int flags);

extern PyMethodDef ns_plan_methods[], ns_decode_methods[];

#endif
