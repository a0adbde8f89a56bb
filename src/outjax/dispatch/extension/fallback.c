/* Fallback: calls a function of jax.jit's, and gives its results as NumPy arrays. */

#define NO_IMPORT_ARRAY
#include "dispatch.h"

/* JAX takes arrays in the machine's byte order only. */
static PyObject *in_native_order(PyObject *leaf)
{
    PyArrayObject *array = (PyArrayObject *)leaf;
    if (!PyArray_CheckExact(leaf) || PyArray_ISNOTSWAPPED(array))
        return Py_NewRef(leaf);
    PyArray_Descr *dtype = PyArray_DescrNewByteorder(PyArray_DESCR(array), NPY_NATIVE);
    return dtype ? PyArray_CastToType(array, dtype, 0) : NULL;
}

/* A writable array on the memory of a result that nobody else can reach, or else a copy. */
static PyObject *adopt(PyObject *result, PyObject *dtype, PyObject *copy)
{
    PyObject *view = dtype == Py_None ? NULL : PyMemoryView_FromObject(result);
    if (!view) {
        PyErr_Clear();
        return PyObject_CallOneArg(copy, result);
    }
    Py_buffer *buffer = PyMemoryView_GET_BUFFER(view);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype),
                                           buffer->ndim, buffer->shape, buffer->strides,
                                           buffer->buf, NPY_ARRAY_WRITEABLE, NULL);
    if (!array)
        Py_DECREF(view);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, view) < 0)
        Py_CLEAR(array);
    return array;
}

/* `parts` is (jitted, dtypes, template, copy). A result whose dtype is None is copied. */
static PyObject *call(PyObject *parts, PyObject *const *leaves, Py_ssize_t count)
{
    PyObject *jitted = PyTuple_GET_ITEM(parts, 0), *dtypes = PyTuple_GET_ITEM(parts, 1);
    PyObject *template = PyTuple_GET_ITEM(parts, 2), *copy = PyTuple_GET_ITEM(parts, 3);
    PyObject *arguments = PyTuple_New(count);
    for (Py_ssize_t i = 0; arguments && i < count; i++)
        if (!(PySequence_Fast_ITEMS(arguments)[i] = in_native_order(leaves[i])))
            Py_CLEAR(arguments);
    PyObject *results = arguments ? PyObject_Call(jitted, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    if (!results)
        return NULL;
    count = PyTuple_GET_SIZE(dtypes);
    PyObject **items = PySequence_Fast_ITEMS(results), *answer = NULL;
    Py_ssize_t done = 0;
    for (; done < count; done++) {
        PyObject *array = adopt(items[done], PyTuple_GET_ITEM(dtypes, done), copy);
        if (!array)
            break;
        Py_SETREF(items[done], array);
    }
    if (done == count)
        answer = build_result(template, items, count);
    Py_DECREF(results);
    return answer;
}

static PyMethodDef definition = {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL};

PyObject *make_fallback(PyObject *Py_UNUSED(module), PyObject *parts)
{
    PyObject *jitted, *dtypes, *template, *copy;
    if (!PyArg_ParseTuple(parts, "OO!OO", &jitted, &PyTuple_Type, &dtypes, &template, &copy))
        return NULL;
    return PyCFunction_New(&definition, parts);
}
