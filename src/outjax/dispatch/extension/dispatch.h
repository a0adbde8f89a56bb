/* The hot path of outjax.jit: a Dispatcher finds the route for a call, and a Kernel runs it. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL outjax_numpy_api
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

extern PyTypeObject KernelType;
extern PyObject *words_name; /* the attribute of an array of keys that holds their words */

/* A template is the result's pytree with numbers for leaves, or a function of all the leaves. */
PyObject *build_result(PyObject *template, PyObject **results, Py_ssize_t count);
PyObject *make_fallback(PyObject *module, PyObject *parts);
