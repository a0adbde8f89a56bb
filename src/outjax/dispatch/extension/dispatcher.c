/* Dispatcher: flattens a call, finds the route for its signature, and passes on the leaves used.
 *
 * A signature is words (structure, types, shapes, JAX's configuration) and objects (static values,
 * keys, treedefs). It may be finer than JAX's: Python merges those that trace alike.
 */

#include "dispatch.h"

#define INLINE_ITEMS 96

enum { FAILED = -1 };
/* Any other word that begins an entry is the address of a type. */
enum { STATIC_VALUE = 1, CUSTOM_NODE, OTHER_LEAF };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *hooks; /* the constructor's arguments, which the next eleven borrow from */
    PyObject *find_route, *call_jax, *describe, *flatten, *configuration, *jax_array, *static_names;
    PyObject *static_positions, *current_trace, *no_trace, *key_array;
    PyObject *entries; /* (words, objects) -> (words, objects, positions, callable) */
    PyObject *latest;
    PyObject *configurations, *last_configuration;
    uintptr_t configuration_word;
    PyObject *dict, *weak_references;
} Dispatcher;

static PyObject *aval_name, *implementation_name;
PyObject *words_name;

/* A growing array of words or of objects, which starts on the stack. */
typedef struct {
    Py_ssize_t length, capacity;
    void **items;
    void *first_items[INLINE_ITEMS];
} Stack;

typedef struct {
    Stack words, objects, leaves;
} Call;

static void stack_start(Stack *stack)
{
    stack->length = 0;
    stack->capacity = INLINE_ITEMS;
    stack->items = stack->first_items;
}

static void stack_end(Stack *stack, int owns_objects)
{
    for (Py_ssize_t i = 0; owns_objects && i < stack->length; i++)
        Py_DECREF((PyObject *)stack->items[i]);
    if (stack->items != stack->first_items)
        PyMem_Free(stack->items);
}

static int grow(Stack *stack, Py_ssize_t more)
{
    Py_ssize_t capacity = 2 * (stack->length + more);
    void **items = PyMem_New(void *, capacity);
    if (!items)
        return PyErr_NoMemory(), FAILED;
    memcpy(items, stack->items, stack->length * sizeof *items);
    stack_end(stack, 0);
    stack->items = items;
    stack->capacity = capacity;
    return 0;
}

static inline int reserve(Stack *stack, Py_ssize_t more)
{
    return stack->length + more > stack->capacity ? grow(stack, more) : 0;
}

static inline int push_word(Call *call, uintptr_t word)
{
    if (reserve(&call->words, 1))
        return FAILED;
    call->words.items[call->words.length++] = (void *)word;
    return 0;
}

static inline int push_object(Stack *stack, void *object)
{
    if (reserve(stack, 1))
        return FAILED;
    stack->items[stack->length++] = Py_NewRef((PyObject *)object);
    return 0;
}

/* Word by word: memcmp's wide loads would stall on words that have only just been stored. */
static inline int same_words(const void *first, const void *second, Py_ssize_t count)
{
    void *const *x = first, *const *y = second;
    while (count && x[count - 1] == y[count - 1])
        count--;
    return !count;
}

static int add_other(Dispatcher *self, Call *call, PyObject *tree);

static inline int add_tree(Dispatcher *self, Call *call, PyObject *tree)
{
    PyTypeObject *type = Py_TYPE(tree);
    if (type == &PyFloat_Type || type == &PyLong_Type || type == &PyFloatArrType_Type ||
        type == &PyDoubleArrType_Type || type == &PyBool_Type)
        return push_word(call, (uintptr_t)type) || push_object(&call->leaves, tree) ? FAILED : 0;
    if (type != &PyArray_Type)
        return add_other(self, call, tree);
    PyArrayObject *array = (PyArrayObject *)tree;
    int rank = PyArray_NDIM(array);
    if (reserve(&call->words, 2 + rank))
        return FAILED;
    push_word(call, (uintptr_t)type);
    push_word(call, (uintptr_t)PyArray_TYPE(array) << 8 | rank);
    for (int axis = 0; axis < rank; axis++)
        push_word(call, PyArray_DIM(array, axis));
    return push_object(&call->leaves, tree);
}

/* Flattening can run Python code that changes a list, so its length is read afresh each time. */
static int add_items(Dispatcher *self, Call *call, PyObject *sequence)
{
    Py_ssize_t length = Py_SIZE(sequence);
    int status = reserve(&call->leaves, length) || reserve(&call->words, length + 1)
        ? FAILED
        : push_word(call, length);
    for (Py_ssize_t i = 0; !status && i < Py_SIZE(sequence); i++)
        status = add_tree(self, call, PySequence_Fast_GET_ITEM(sequence, i));
    return status;
}

/* In order of insertion, which spares sorting the keys. */
static int add_dict(Dispatcher *self, Call *call, PyObject *dict)
{
    PyObject *key, *value;
    int status = push_word(call, PyDict_GET_SIZE(dict));
    for (Py_ssize_t at = 0; !status && PyDict_Next(dict, &at, &key, &value);)
        status = push_object(&call->objects, key) ? FAILED : add_tree(self, call, value);
    return status;
}

/* Takes over the reference to `description`. */
static int add_described(Call *call, PyObject *leaf, PyObject *description)
{
    int failed = !description || push_word(call, OTHER_LEAF) ||
                 push_object(&call->objects, description) || push_object(&call->leaves, leaf);
    Py_XDECREF(description);
    return failed ? FAILED : 0;
}

/* Only JAX's registry knows whether this is a node or a leaf. */
static int add_unknown(Dispatcher *self, Call *call, PyObject *tree)
{
    PyObject *flat = PyObject_CallOneArg(self->flatten, tree);
    if (!flat)
        return FAILED;
    PyObject *leaves = PyTuple_GET_ITEM(flat, 0), *treedef = PyTuple_GET_ITEM(flat, 1);
    int status = FAILED;
    if (PyList_GET_SIZE(leaves) == 1 && PyList_GET_ITEM(leaves, 0) == tree)
        status = add_described(call, tree, PyObject_CallOneArg(self->describe, tree));
    else if (!push_word(call, CUSTOM_NODE) && !push_object(&call->objects, treedef))
        status = add_items(self, call, leaves);
    Py_DECREF(flat);
    return status;
}

static int add_keys(Call *call, PyObject *keys)
{
    PyObject *implementation = PyObject_GetAttr(keys, implementation_name);
    PyObject *words = implementation ? PyObject_GetAttr(keys, words_name) : NULL;
    int failed = !words || push_word(call, (uintptr_t)Py_TYPE(keys)) ||
                 push_object(&call->objects, implementation) ||
                 add_described(call, keys, PyObject_GetAttr(words, aval_name));
    Py_XDECREF(implementation);
    Py_XDECREF(words);
    return failed ? FAILED : 0;
}

static int add_other(Dispatcher *self, Call *call, PyObject *tree)
{
    PyTypeObject *type = Py_TYPE(tree);
    if ((PyObject *)type == self->jax_array)
        return add_described(call, tree, PyObject_GetAttr(tree, aval_name));
    if ((PyObject *)type == self->key_array)
        return add_keys(call, tree);
    if (tree == Py_None)
        return push_word(call, (uintptr_t)type);
    if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
        (type == &PyComplex_Type || PyArray_IsScalar(tree, Generic)))
        return push_word(call, (uintptr_t)type) ? FAILED : push_object(&call->leaves, tree);
    if (Py_EnterRecursiveCall(" while flattening the arguments"))
        return FAILED;
    Py_INCREF(tree);
    int status;
    if (type == &PyTuple_Type || type == &PyList_Type)
        status = push_word(call, (uintptr_t)type) ? FAILED : add_items(self, call, tree);
    else if (type == &PyDict_Type)
        status = push_word(call, (uintptr_t)type) ? FAILED : add_dict(self, call, tree);
    else
        status = add_unknown(self, call, tree);
    Py_DECREF(tree);
    Py_LeaveRecursiveCall();
    return status;
}

/* The type tells 1 from 1.0 and True, which are equal. */
static int add_static(Call *call, PyObject *value)
{
    return push_word(call, STATIC_VALUE) || push_object(&call->objects, Py_TYPE(value))
        ? FAILED
        : push_object(&call->objects, value);
}

/* JAX's configuration comes as a new tuple, nearly always of the same objects as last time. Its word
 * is the address of the first equal tuple, since hashing it on every call would run Python. */
static int add_configuration(Dispatcher *self, Call *call)
{
    PyObject *given = PyObject_CallNoArgs(self->configuration), *last = self->last_configuration;
    if (!given)
        return FAILED;
    Py_ssize_t length = PyTuple_Size(given);
    if (!last || Py_SIZE(last) != length ||
        !same_words(&PyTuple_GET_ITEM(last, 0), &PyTuple_GET_ITEM(given, 0), length)) {
        PyObject *first = length < 0 ? NULL : PyDict_SetDefault(self->configurations, given, given);
        if (!first) {
            Py_DECREF(given);
            return FAILED;
        }
        self->configuration_word = (uintptr_t)first;
    }
    /* With one such tuple always alive, Python's allocator need not set a pool up for the next. */
    Py_XSETREF(self->last_configuration, given);
    return push_word(call, self->configuration_word);
}

static int is_static_position(Dispatcher *self, Py_ssize_t index, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->static_positions); i++) {
        Py_ssize_t position = PyLong_AsSsize_t(PyTuple_GET_ITEM(self->static_positions, i));
        if (position == index || position == index - count)
            return 1;
    }
    return 0;
}

static int add_arguments(Dispatcher *self, Call *call, PyObject *const *args, Py_ssize_t count,
                         PyObject *names)
{
    int status = reserve(&call->leaves, count) || reserve(&call->words, count + 1)
        ? FAILED
        : push_word(call, count);
    for (Py_ssize_t i = 0; !status && i < count; i++)
        status = is_static_position(self, i, count) ? add_static(call, args[i])
                                                    : add_tree(self, call, args[i]);
    for (Py_ssize_t i = 0; !status && names && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i), *value = args[count + i];
        int is_static = PySet_Contains(self->static_names, name);
        if (is_static < 0 || push_object(&call->objects, name))
            return FAILED;
        status = is_static ? add_static(call, value) : add_tree(self, call, value);
    }
    return status ? status : add_configuration(self, call);
}

static int matches(PyObject *entry, Call *call)
{
    PyObject *words = PyTuple_GET_ITEM(entry, 0), *objects = PyTuple_GET_ITEM(entry, 1);
    Py_ssize_t nbytes = call->words.length * sizeof(void *);
    int same = PyBytes_GET_SIZE(words) == nbytes &&
               PyTuple_GET_SIZE(objects) == call->objects.length &&
               same_words(PyBytes_AS_STRING(words), call->words.items, call->words.length);
    for (Py_ssize_t i = 0; same > 0 && i < call->objects.length; i++)
        same = PyObject_RichCompareBool(PyTuple_GET_ITEM(objects, i), call->objects.items[i], Py_EQ);
    if (same < 0)
        PyErr_Clear();
    return same > 0;
}

/* Returns None for a call that has no route. */
static PyObject *find_entry(Dispatcher *self, Call *call, PyObject *const *args, size_t nargsf,
                            PyObject *names)
{
    PyObject *entry = Py_XNewRef(self->latest);
    if (entry && matches(entry, call))
        return entry;
    Py_XDECREF(entry);
    PyObject *objects = PyTuple_New(call->objects.length);
    for (Py_ssize_t i = 0; objects && i < call->objects.length; i++)
        PyTuple_SET_ITEM(objects, i, Py_NewRef((PyObject *)call->objects.items[i]));
    PyObject *key = Py_BuildValue("y#N", (char *)call->words.items,
                                  (Py_ssize_t)(call->words.length * sizeof(void *)), objects);
    if (!key)
        return NULL;
    /* If the key cannot be hashed, Python explains why. */
    entry = Py_XNewRef(PyDict_GetItemWithError(self->entries, key));
    if (!entry) {
        PyErr_Clear();
        PyObject *route = PyObject_Vectorcall(self->find_route, args, nargsf, names);
        entry = !route || route == Py_None ? Py_XNewRef(route) : PySequence_Concat(key, route);
        Py_XDECREF(route);
        if (entry && entry != Py_None && PyDict_SetItem(self->entries, key, entry) < 0)
            Py_CLEAR(entry);
    }
    Py_DECREF(key);
    if (entry && entry != Py_None)
        Py_XSETREF(self->latest, Py_NewRef(entry));
    return entry;
}

/* The words have served, so their stack takes the chosen leaves. It has room for every leaf. */
static PyObject *follow(PyObject *entry, Call *call)
{
    PyObject *bytes = PyTuple_GET_ITEM(entry, 2);
    const Py_ssize_t *positions = (const Py_ssize_t *)PyBytes_AS_STRING(bytes);
    Py_ssize_t count = PyBytes_GET_SIZE(bytes) / sizeof *positions;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i >= call->leaves.length || positions[i] >= call->leaves.length)
            return PyErr_Format(PyExc_ValueError, "the arguments changed during the call");
        call->words.items[i] = call->leaves.items[positions[i]];
    }
    return PyObject_Vectorcall(PyTuple_GET_ITEM(entry, 3), (PyObject **)call->words.items, count,
                               NULL);
}

static PyObject *dispatcher_call(PyObject *object, PyObject *const *args, size_t nargsf,
                                 PyObject *names)
{
    Dispatcher *self = (Dispatcher *)object;
    PyObject *trace = PyObject_CallNoArgs(self->current_trace);
    if (!trace)
        return NULL;
    int is_traced = trace != self->no_trace;
    Py_DECREF(trace);
    if (is_traced)
        return PyObject_Vectorcall(self->call_jax, args, nargsf, names);

    Call call;
    stack_start(&call.words);
    stack_start(&call.objects);
    stack_start(&call.leaves);
    int status = add_arguments(self, &call, args, PyVectorcall_NARGS(nargsf), names);
    PyObject *entry = status ? NULL : find_entry(self, &call, args, nargsf, names);
    PyObject *answer = NULL;
    if (entry == Py_None)
        answer = PyObject_Vectorcall(self->call_jax, args, nargsf, names);
    else if (entry)
        answer = follow(entry, &call);
    Py_XDECREF(entry);
    stack_end(&call.words, 0);
    stack_end(&call.objects, 1);
    stack_end(&call.leaves, 1);
    return answer;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = dispatcher_call;
    self->hooks = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "OOOOOOOOOO!O!", &self->find_route, &self->call_jax, &self->describe,
                          &self->flatten, &self->configuration, &self->current_trace,
                          &self->no_trace, &self->jax_array, &self->key_array, &PyTuple_Type,
                          &self->static_positions, &PyFrozenSet_Type, &self->static_names) ||
        !(self->entries = PyDict_New()) || !(self->configurations = PyDict_New()))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg)
{
    Py_VISIT(self->hooks);
    Py_VISIT(self->entries);
    Py_VISIT(self->latest);
    Py_VISIT(self->configurations);
    Py_VISIT(self->dict);
    return 0;
}

/* Any other cycle passes through a dictionary, where the collector can break it. */
static int dispatcher_clear(Dispatcher *self)
{
    Py_CLEAR(self->latest);
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self)
{
    PyObject_GC_UnTrack(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_XDECREF(self->hooks);
    Py_XDECREF(self->entries);
    Py_XDECREF(self->latest);
    Py_XDECREF(self->configurations);
    Py_XDECREF(self->last_configuration);
    Py_XDECREF(self->dict);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *dispatcher_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *dispatcher_repr(PyObject *self)
{
    PyObject *function = PyObject_GetAttrString(self, "__wrapped__");
    if (function)
        Py_SETREF(function, PyUnicode_FromFormat("<outjax.jit of %R>", function));
    return function;
}

static PyGetSetDef dispatcher_attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {NULL},
};

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "outjax.dispatch._dispatch.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_dictoffset = offsetof(Dispatcher, dict),
    .tp_weaklistoffset = offsetof(Dispatcher, weak_references),
    .tp_call = PyVectorcall_Call,
    .tp_new = dispatcher_new,
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_clear = (inquiry)dispatcher_clear,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_descr_get = dispatcher_bind,
    .tp_repr = dispatcher_repr,
    .tp_getset = dispatcher_attributes,
};

static PyMethodDef functions[] = {
    {"fallback", make_fallback, METH_VARARGS, "fallback(jitted, dtypes, template, copy)"}, {NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_dispatch", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__dispatch(void)
{
    import_array();
    aval_name = PyUnicode_InternFromString("aval");
    implementation_name = PyUnicode_InternFromString("_impl");
    words_name = PyUnicode_InternFromString("_base_array");
    PyObject *module = PyErr_Occurred() ? NULL : PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* The latest entry and the spare workspace are guarded by the GIL alone. */
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_USED) < 0)
        Py_CLEAR(module);
#endif
    if (module &&
        (PyModule_AddType(module, &DispatcherType) || PyModule_AddType(module, &KernelType)))
        Py_CLEAR(module);
    return module;
}
