/* What the files of module glue share. */
#ifndef NPYSTREAM_GLUE_H
#define NPYSTREAM_GLUE_H

/* One binary serves Python 3.11 and later, except free-threaded builds, which lack this ABI. */
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "native.h"

#define MAPPINGS "npystream.io.native._extension.mappings"
#define REFUSE(...) (PyErr_Format(PyExc_ValueError, __VA_ARGS__), -1)

/* Acquire an array of `size`-byte integers, one-dimensional if `columns` is 0. */
int ns_get_integers(PyObject *object, Py_buffer *view, const char *name, int size, int columns,
                    int flags);

extern PyMethodDef ns_plan_methods[], ns_decode_methods[];

#endif
