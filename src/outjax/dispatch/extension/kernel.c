/* Kernel: converts its arguments, allocates the results, and calls the machine code. */

#define NO_IMPORT_ARRAY
#include "dispatch.h"

#define ALIGNMENT 64
#define LARGEST_STAGED (1 << 20)

/* An entry of the code's table: the address of an array, or an argument that fits. */
typedef union {
    void *address;
    char bytes[8];
} Slot;

typedef struct {
    PyArray_Descr *dtype; /* borrowed from Kernel.specification */
    int type_number;
    Py_ssize_t nbytes;
    Py_ssize_t staging; /* where in the workspace a narrowed copy goes; 0 if there is no room */
} Argument;

typedef struct {
    PyArray_Descr *dtype;
    int rank;
    npy_intp shape[NPY_MAXDIMS];
    PyObject *recent[2]; /* of a scalar; a loop often holds one while it asks for the next */
} Result;

/* A workspace holds the table, the results, the buffers held, staged copies, and scratch memory. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    int (*code)(Slot *, char *);
    int releases_gil;
    Py_ssize_t argument_count, result_count, scratch, workspace_bytes;
    Argument *arguments;
    Result *results;
    void *spare_workspace; /* taken and put back under the GIL */
    PyObject *specification, *template, *fail, *convert, *jax_array, *key_array;
} Kernel;

static Py_ssize_t aligned(Py_ssize_t nbytes) { return (nbytes + ALIGNMENT - 1) & -ALIGNMENT; }

#define NARROW(Wide, Narrow)                                   \
    for (Py_ssize_t i = 0; i < count; i++) {                   \
        Wide value;                                            \
        memcpy(&value, data + i * sizeof value, sizeof value); \
        ((Narrow *)target)[i] = (Narrow)value;                 \
    }

static int pass_as_is(const Argument *argument, void *data, Slot *slot)
{
    if (argument->nbytes > (Py_ssize_t)sizeof *slot)
        slot->address = data;
    else if (argument->nbytes == 4)
        memcpy(slot, data, 4);
    else
        memcpy(slot, data, argument->nbytes);
    return 1;
}

/* Passes contiguous elements of the wanted type, or of the 64-bit type that JAX narrows to it. */
static inline int pass_elements(const Argument *argument, int type_number, char *data,
                                Py_ssize_t nbytes, Slot *slot, char *workspace)
{
    if (type_number == argument->type_number)
        return nbytes == argument->nbytes && pass_as_is(argument, data, slot);
    int by_value = argument->nbytes <= (Py_ssize_t)sizeof *slot;
    if (nbytes != 2 * argument->nbytes || !(by_value || argument->staging))
        return 0;
    Py_ssize_t count = nbytes / 8;
    char *target = by_value ? slot->bytes : (slot->address = workspace + argument->staging);
    if (type_number == NPY_FLOAT64 && argument->type_number == NPY_FLOAT32) {
        NARROW(double, float)
    } else if (type_number == NPY_INT64 && argument->type_number == NPY_INT32) {
        NARROW(int64_t, int32_t)
    } else {
        return 0;
    }
    return 1;
}

#define PASS_SCALAR(TYPE, value) \
    pass_elements(argument, TYPE, (char *)&(value), sizeof(value), slot, workspace)

/* Passes what needs no allocation. Returns whether it did. */
static int pass_directly(const Argument *argument, PyObject *leaf, Slot *slot, char *workspace)
{
    PyTypeObject *type = Py_TYPE(leaf);
    if (type == &PyFloat_Type || type == &PyDoubleArrType_Type)
        return PASS_SCALAR(NPY_FLOAT64, ((PyFloatObject *)leaf)->ob_fval);
    if (type == &PyArray_Type) {
        PyArrayObject *array = (PyArrayObject *)leaf;
        Py_ssize_t nbytes = PyArray_ITEMSIZE(array);
        for (int axis = 0; axis < PyArray_NDIM(array); axis++)
            nbytes *= PyArray_DIM(array, axis);
        return PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array) &&
               pass_elements(argument, PyArray_TYPE(array), PyArray_DATA(array), nbytes, slot,
                             workspace);
    }
    if (type == &PyFloatArrType_Type)
        return PASS_SCALAR(NPY_FLOAT32, PyArrayScalar_VAL(leaf, Float));
    if (type == &PyIntArrType_Type)
        return PASS_SCALAR(NPY_INT, PyArrayScalar_VAL(leaf, Int));
    if (type == &PyLongArrType_Type)
        return PASS_SCALAR(NPY_LONG, PyArrayScalar_VAL(leaf, Long));
    if (type == &PyLong_Type) {
        int overflow;
        int64_t value = PyLong_AsLongLongAndOverflow(leaf, &overflow);
        int fits = !overflow && (argument->type_number == NPY_INT64 || value == (int32_t)value);
        return fits && PASS_SCALAR(NPY_INT64, value);
    }
    if (type == &PyBool_Type) {
        npy_bool value = leaf == Py_True;
        return PASS_SCALAR(NPY_BOOL, value);
    }
    return 0;
}

/* Fills `held` with the leaf's elements in the wanted type, however much work that takes. */
static int hold_elements(Kernel *self, const Argument *argument, PyObject *leaf, Py_buffer *held)
{
    if ((PyObject *)Py_TYPE(leaf) == self->key_array) {
        PyObject *words = PyObject_GetAttr(leaf, words_name);
        int status = words ? hold_elements(self, argument, words, held) : -1;
        Py_XDECREF(words);
        return status;
    }
    if ((PyObject *)Py_TYPE(leaf) == self->jax_array) {
        if (PyObject_GetBuffer(leaf, held, PyBUF_C_CONTIGUOUS) < 0)
            PyErr_Clear();
        else if (held->len == argument->nbytes)
            return 0;
        else
            PyBuffer_Release(held);
    }
    PyObject *source = PyArray_CheckExact(leaf)
        ? Py_NewRef(leaf)
        : PyObject_CallFunctionObjArgs(self->convert, leaf, argument->dtype, NULL);
    if (!source)
        return -1;
    PyArrayObject *array = (PyArrayObject *)PyArray_FromAny(
        source, (PyArray_Descr *)Py_NewRef(argument->dtype), 0, 0,
        NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_FORCECAST, NULL);
    Py_DECREF(source);
    if (!array)
        return -1;
    int status = -1;
    if (PyArray_NBYTES(array) == argument->nbytes)
        status = PyBuffer_FillInfo(held, (PyObject *)array, PyArray_DATA(array), argument->nbytes,
                                   1, PyBUF_SIMPLE);
    else
        PyErr_SetString(PyExc_ValueError, "an argument changed its size during the call");
    Py_DECREF(array);
    return status;
}

PyObject *build_result(PyObject *template, PyObject **results, Py_ssize_t count)
{
    if (PyLong_CheckExact(template))
        return Py_NewRef(results[PyLong_AsSsize_t(template)]);
    if (template == Py_None)
        return Py_NewRef(template);
    if (PyDict_CheckExact(template)) {
        PyObject *dict = PyDict_Copy(template), *key, *part;
        for (Py_ssize_t at = 0; dict && PyDict_Next(template, &at, &key, &part);) {
            PyObject *value = build_result(part, results, count);
            if (!value || PyDict_SetItem(dict, key, value) < 0)
                Py_CLEAR(dict);
            Py_XDECREF(value);
        }
        return dict;
    }
    int is_function = !PyTuple_CheckExact(template) && !PyList_CheckExact(template);
    Py_ssize_t length = is_function ? count : Py_SIZE(template);
    PyObject *items = PyList_CheckExact(template) ? PyList_New(length) : PyTuple_New(length);
    for (Py_ssize_t i = 0; items && i < length; i++) {
        PyObject *item = is_function
            ? Py_NewRef(results[i])
            : build_result(PySequence_Fast_GET_ITEM(template, i), results, count);
        if (item)
            PySequence_Fast_ITEMS(items)[i] = item;
        else
            Py_CLEAR(items);
    }
    if (items && is_function)
        Py_SETREF(items, PyObject_CallOneArg(template, items));
    return items;
}

static int is_dropped(PyObject *scalar, const Result *result)
{
    PyArrayObject *array = (PyArrayObject *)scalar;
    return scalar && Py_REFCNT(scalar) == 1 && !((PyArrayObject_fields *)array)->weakreflist &&
           PyArray_DESCR(array) == result->dtype && !PyArray_NDIM(array) && PyArray_ISCARRAY(array);
}

/* Making a scalar's array takes longer than a small kernel, so a dropped one serves again. */
static PyObject *new_result(Result *result)
{
    for (int i = 0; i < 2; i++)
        if (is_dropped(result->recent[i], result))
            return Py_NewRef(result->recent[i]);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(result->dtype),
                                           result->rank, result->shape, NULL, NULL, 0, NULL);
    if (array && !result->rank) {
        PyObject *oldest = result->recent[1];
        result->recent[1] = result->recent[0];
        result->recent[0] = Py_NewRef(array);
        Py_XDECREF(oldest);
    }
    return array;
}

/* Whether the code can write straight into the caller's array, and spoil no argument. */
static int is_direct(Kernel *self, const Result *result, PyObject *given, const Slot *table)
{
    PyArrayObject *array = (PyArrayObject *)given;
    if (!PyArray_ISCARRAY(array) || PyArray_TYPE(array) != result->dtype->type_num ||
        PyArray_NDIM(array) != result->rank ||
        !PyArray_CompareLists(PyArray_DIMS(array), result->shape, result->rank))
        return 0;
    uintptr_t start = (uintptr_t)PyArray_DATA(array), end = start + PyArray_NBYTES(array);
    for (Py_ssize_t i = 0; i < self->argument_count; i++) {
        uintptr_t other = (uintptr_t)table[i].address, nbytes = self->arguments[i].nbytes;
        if (nbytes > sizeof(Slot) && other < end && start < other + nbytes)
            return 0;
    }
    return 1;
}

static PyObject *deliver(PyObject *const *given, PyObject **results, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++)
        if (given[i] != results[i] &&
            PyArray_CopyInto((PyArrayObject *)given[i], (PyArrayObject *)results[i]) < 0)
            return NULL;
    Py_RETURN_NONE;
}

static PyObject *kernel_call(PyObject *object, PyObject *const *leaves, size_t nargsf,
                             PyObject *keywords)
{
    Kernel *self = (Kernel *)object;
    Py_ssize_t extra = PyVectorcall_NARGS(nargsf) - self->argument_count;
    PyObject *const *given = extra ? leaves + self->argument_count : NULL;
    if (keywords || (extra && extra != self->result_count))
        return PyErr_Format(PyExc_TypeError, "the kernel takes %zd leaves", self->argument_count);
    void *block = self->spare_workspace;
    self->spare_workspace = NULL;
    if (!block && !(block = PyMem_RawMalloc(self->workspace_bytes + ALIGNMENT)))
        return PyErr_NoMemory();
    char *workspace = (char *)block + (-(uintptr_t)block & (ALIGNMENT - 1));
    Slot *table = (Slot *)workspace;
    PyObject **results = (PyObject **)(table + self->argument_count + self->result_count);
    Py_buffer *held = (Py_buffer *)(results + self->result_count);
    Py_ssize_t held_count = 0, made = 0;
    PyObject *answer = NULL;

    for (Py_ssize_t i = 0; i < self->argument_count; i++) {
        const Argument *argument = &self->arguments[i];
        if (pass_directly(argument, leaves[i], &table[i], workspace))
            continue;
        if (hold_elements(self, argument, leaves[i], &held[held_count]) < 0)
            goto done;
        pass_as_is(argument, held[held_count++].buf, &table[i]);
    }
    for (; made < self->result_count; made++) {
        Result *result = &self->results[made];
        if (given && !PyArray_Check(given[made])) {
            PyErr_SetString(PyExc_TypeError, "results go into NumPy arrays");
            goto done;
        }
        results[made] = given && is_direct(self, result, given[made], table)
            ? Py_NewRef(given[made])
            : new_result(result);
        if (!results[made])
            goto done;
        table[self->argument_count + made].address = PyArray_DATA((PyArrayObject *)results[made]);
    }
    PyThreadState *thread = self->releases_gil ? PyEval_SaveThread() : NULL;
    int code = self->code(table, workspace + self->scratch);
    if (thread)
        PyEval_RestoreThread(thread);
    if (code)
        answer = PyObject_CallFunction(self->fail, "i", code);
    else if (given)
        answer = deliver(given, results, made);
    else
        answer = build_result(self->template, results, made);

done:
    while (made--)
        Py_DECREF(results[made]);
    while (held_count--)
        PyBuffer_Release(&held[held_count]);
    if (self->spare_workspace)
        PyMem_RawFree(block);
    else
        self->spare_workspace = block;
    return answer;
}

/* Reads tuples of (dtype, nbytes) and of (dtype, shape), and lays the workspace out. */
static int describe_slots(Kernel *self, PyObject *arguments, PyObject *results)
{
    Py_ssize_t inputs = self->argument_count = PyTuple_GET_SIZE(arguments);
    Py_ssize_t outputs = self->result_count = PyTuple_GET_SIZE(results);
    self->arguments = PyMem_Calloc(inputs + 1, sizeof(Argument));
    self->results = PyMem_Calloc(outputs + 1, sizeof(Result));
    if (!self->arguments || !self->results)
        return PyErr_NoMemory(), -1;
    self->scratch = aligned((inputs + 2 * outputs) * sizeof(Slot) + inputs * sizeof(Py_buffer));
    for (Py_ssize_t i = 0; i < inputs; i++) {
        Argument *argument = &self->arguments[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(arguments, i), "O!n", &PyArrayDescr_Type,
                              &argument->dtype, &argument->nbytes))
            return -1;
        argument->type_number = argument->dtype->type_num;
        if (argument->nbytes > (Py_ssize_t)sizeof(Slot) && argument->nbytes <= LARGEST_STAGED) {
            argument->staging = self->scratch;
            self->scratch += aligned(argument->nbytes);
        }
    }
    for (Py_ssize_t i = 0; i < outputs; i++) {
        Result *result = &self->results[i];
        PyObject *shape;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(results, i), "O!O", &PyArrayDescr_Type,
                              &result->dtype, &shape) ||
            (result->rank = PyArray_IntpFromSequence(shape, result->shape, NPY_MAXDIMS)) < 0)
            return -1;
    }
    return 0;
}

static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    unsigned long long address;
    Py_ssize_t scratch_bytes;
    int releases_gil;
    PyObject *arguments, *results, *template, *fail, *owner, *convert, *jax_array, *key_array;
    if (!PyArg_ParseTuple(args, "KnpO!O!OOOOOO", &address, &scratch_bytes, &releases_gil,
                          &PyTuple_Type, &arguments, &PyTuple_Type, &results, &template, &fail,
                          &owner, &convert, &jax_array, &key_array))
        return NULL;
    Kernel *self = (Kernel *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = kernel_call;
    self->code = (int (*)(Slot *, char *))(uintptr_t)address;
    self->releases_gil = releases_gil;
    self->specification = Py_NewRef(args); /* keeps all the rest alive */
    self->template = template;
    self->fail = fail;
    self->convert = convert;
    self->key_array = key_array;
    self->jax_array = jax_array;
    if (describe_slots(self, arguments, results) < 0) {
        Py_DECREF(self);
        return NULL;
    }
    self->workspace_bytes = self->scratch + scratch_bytes;
    return (PyObject *)self;
}

static int kernel_traverse(Kernel *self, visitproc visit, void *arg)
{
    Py_VISIT(self->specification);
    return 0;
}

static void kernel_dealloc(Kernel *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->specification);
    for (Py_ssize_t i = 0; self->results && i < self->result_count; i++) {
        Py_XDECREF(self->results[i].recent[0]);
        Py_XDECREF(self->results[i].recent[1]);
    }
    PyMem_Free(self->arguments);
    PyMem_Free(self->results);
    PyMem_RawFree(self->spare_workspace);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject KernelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "outjax.dispatch._dispatch.Kernel",
    .tp_doc = "Kernel(*specification, convert, jax_array, key_array); see outjax.dispatch.calling.",
    .tp_basicsize = sizeof(Kernel),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Kernel, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = kernel_new,
    .tp_traverse = (traverseproc)kernel_traverse,
    .tp_dealloc = (destructor)kernel_dealloc,
};
