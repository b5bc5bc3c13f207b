/* A warm call of an operator or a module on NumPy's arrays: spell its signature, look it up, allocate, launch.
 *
 * There is no policy here. native.py says what to launch for each new signature, and whatever this file
 * cannot spell or was told nothing for goes to the same call in Python. This file is the table; its two
 * headers hold their functions whole, so that the compiler sees the warm path as one unit. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <stddef.h>

#include "launch.h"
#include "signature.h"

enum { TABLE_SLOTS = 1024, PROBES = 4 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *slow, *describe;
    PyObject *entries; /* a list, made on first use, of None or (spelling, what describe gave, objects) */
    size_t evictions;
} Table;

static size_t hash_of(const Signature *signature) {
    uint64_t hash = 0;
    for (int at = 0; at < signature->words; at++) hash = (hash << 7 | hash >> 57) + (uint64_t)signature->word[at];
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u;
    return (size_t)(hash >> 40);
}

/* Asks Python what to launch, and keeps the answer in place of whatever was in `slot`, unless it is
 * NotImplemented. */
static PyObject *learn(Table *self, size_t slot, const Signature *signature, PyObject *const *args, Py_ssize_t count,
                       PyObject *keywords) {
    PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *objects = PyTuple_New(signature->objects);
    int failed = positional == NULL || named == NULL || objects == NULL;
    for (Py_ssize_t at = 0; !failed && at < count; at++) PyTuple_SET_ITEM(positional, at, Py_NewRef(args[at]));
    for (int at = 0; !failed && at < signature->objects; at++) PyTuple_SET_ITEM(objects, at, Py_NewRef(signature->object[at]));
    for (Py_ssize_t at = 0; !failed && keywords != NULL && at < PyTuple_GET_SIZE(keywords); at++)
        failed = PyDict_SetItem(named, PyTuple_GET_ITEM(keywords, at), args[count + at]) < 0;
    PyObject *launch = failed ? NULL : PyObject_CallFunctionObjArgs(self->describe, positional, named, NULL);
    if (launch != NULL && launch != Py_NotImplemented) {
        Py_ssize_t bytes = signature->words * sizeof(int64_t);
        PyObject *entry = Py_BuildValue("y#OO", (const char *)signature->word, bytes, launch, objects);
        if (entry == NULL || PyList_SetItem(self->entries, slot, entry) < 0) Py_CLEAR(launch);
    }
    Py_XDECREF(positional);
    Py_XDECREF(named);
    Py_XDECREF(objects);
    return launch;
}

/* For a tuple of a launch and its checks: what the last check gives, or the first None. */
static PyObject *checked(PyObject *guarded) {
    PyObject *found = PyObject_CallNoArgs(PyTuple_GET_ITEM(guarded, 1));
    for (Py_ssize_t at = 2; found != NULL && found != Py_None && at < PyTuple_GET_SIZE(guarded); at++)
        Py_SETREF(found, PyObject_CallNoArgs(PyTuple_GET_ITEM(guarded, at)));
    return found;
}

/* Sets `slot` to where the answer is kept. */
static PyObject *find(Table *self, const Signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                      size_t *slot) {
    if (self->entries == NULL) {
        PyObject *entries = PyList_New(TABLE_SLOTS);
        if (entries == NULL) return NULL;
        for (int slot = 0; slot < TABLE_SLOTS; slot++) PyList_SET_ITEM(entries, slot, Py_NewRef(Py_None));
        Py_XSETREF(self->entries, entries);
    }
    size_t hash = hash_of(signature);
    Py_ssize_t bytes = signature->words * sizeof(int64_t);
    for (int probe = 0; probe < PROBES; probe++) {
        *slot = (hash + probe) % TABLE_SLOTS;
        PyObject *entry = PyList_GET_ITEM(self->entries, *slot);
        if (entry == Py_None) return learn(self, *slot, signature, args, count, keywords);
        PyObject *spelling = PyTuple_GET_ITEM(entry, 0);
        if (PyBytes_GET_SIZE(spelling) == bytes && !memcmp(PyBytes_AS_STRING(spelling), signature->word, bytes))
            return Py_NewRef(PyTuple_GET_ITEM(entry, 1));
    }
    /* Always taking the same probe would let two signatures in use put each other out for ever. */
    *slot = (hash + self->evictions++ % PROBES) % TABLE_SLOTS;
    return learn(self, *slot, signature, args, count, keywords);
}

/* Runs a launch that has checks, with the arrays that they give as further inputs. If they fail, Python is asked
 * again. It takes over the reference to `guarded`. */
static PyObject *call_guarded(Table *self, size_t slot, PyObject *guarded, Signature *signature, PyObject *const *args,
                              size_t flagged_count, PyObject *keywords) {
    PyObject *outside = checked(guarded);
    if (outside == Py_None) {
        Py_SETREF(guarded, learn(self, slot, signature, args, PyVectorcall_NARGS(flagged_count), keywords));
        if (guarded == NULL) Py_CLEAR(outside);
        else if (PyTuple_CheckExact(guarded)) Py_SETREF(outside, checked(guarded));
    }
    PyObject *result = NULL;
    if (outside != NULL) {
        int arrays = signature->arrays, inputs = signature->inputs, is_native = PyTuple_CheckExact(outside);
        if (is_native && PyTuple_GET_SIZE(outside)) {
            is_native = signature->out == NULL && spell(signature, outside, 0) &&
                        signature->arrays == arrays + PyTuple_GET_SIZE(outside);
            signature->inputs = signature->arrays;
        }
        PyObject *launch = is_native ? PyTuple_GET_ITEM(guarded, 0) : Py_None;
        is_native = Py_IS_TYPE(launch, &LaunchType) && can_write((Launch *)launch, signature);
        result = is_native ? run((Launch *)launch, signature) : PyObject_Vectorcall(self->slow, args, flagged_count, keywords);
        signature->arrays = arrays, signature->inputs = inputs;
    }
    Py_XDECREF(outside);
    Py_XDECREF(guarded);
    return result;
}

static PyObject *call_spelled(Table *self, Signature *signature, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    /* Another thread could take one out of its list while the GIL is free. */
    for (int at = 0; at < signature->arrays; at++) Py_INCREF(signature->array[at]);
    size_t slot;
    PyObject *launch = find(self, signature, args, PyVectorcall_NARGS(flagged_count), keywords, &slot), *result = NULL;
    if (launch != NULL && PyTuple_CheckExact(launch)) {
        result = call_guarded(self, slot, launch, signature, args, flagged_count, keywords);
    } else if (launch != NULL) {
        int is_native = Py_IS_TYPE(launch, &LaunchType) && can_write((Launch *)launch, signature);
        result = is_native ? run((Launch *)launch, signature) : PyObject_Vectorcall(self->slow, args, flagged_count, keywords);
        Py_DECREF(launch);
    }
    for (int at = 0; at < signature->arrays; at++) Py_DECREF(signature->array[at]);
    return result;
}

/* By the type of a structure of arrays, such as a sparse matrix: a function that gives it as a tuple. */
static PyObject *structures;

/* The arguments with each structure as its tuple; None if there is no structure among them. */
static PyObject *taken_apart(PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t first = 0;
    while (first < count && PyDict_GetItem(structures, (PyObject *)Py_TYPE(args[first])) == NULL) first++;
    if (first == count) Py_RETURN_NONE;
    PyObject *parts = PyTuple_New(count);
    for (Py_ssize_t at = 0; parts != NULL && at < count; at++) {
        PyObject *function = PyDict_GetItem(structures, (PyObject *)Py_TYPE(args[at]));
        PyObject *part = function == NULL ? Py_NewRef(args[at]) : PyObject_CallOneArg(function, args[at]);
        if (part == NULL) Py_CLEAR(parts);
        else PyTuple_SET_ITEM(parts, at, part);
    }
    return parts;
}

static PyObject *table_call(PyObject *object, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    Table *self = (Table *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Signature signature;
    if (spell_call(&signature, args, count, keywords)) return call_spelled(self, &signature, args, flagged_count, keywords);
    PyObject *parts = taken_apart(args, count + (keywords == NULL ? 0 : PyTuple_GET_SIZE(keywords)));
    if (parts == NULL) return NULL;
    int is_spelled = parts != Py_None && spell_call(&signature, PySequence_Fast_ITEMS(parts), count, keywords);
    PyObject *result = is_spelled ? call_spelled(self, &signature, args, flagged_count, keywords)
                                  : PyObject_Vectorcall(self->slow, args, flagged_count, keywords);
    Py_DECREF(parts);
    return result;
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *slow, *describe;
    if (!PyArg_ParseTuple(args, "OO:Table", &slow, &describe)) return NULL;
    Table *self = (Table *)type->tp_alloc(type, 0);
    if (self != NULL) self->vectorcall = table_call, self->slow = Py_NewRef(slow), self->describe = Py_NewRef(describe);
    return (PyObject *)self;
}

static int table_traverse(PyObject *object, visitproc visit, void *arg) {
    Table *self = (Table *)object;
    Py_VISIT(self->slow);
    Py_VISIT(self->describe);
    Py_VISIT(self->entries);
    return 0;
}

static void table_dealloc(PyObject *object) {
    Table *self = (Table *)object;
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->slow);
    Py_XDECREF(self->describe);
    Py_XDECREF(self->entries);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject TableType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "topi.dispatch._launcher.Table",
    .tp_basicsize = sizeof(Table),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Table, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = table_new,
    .tp_dealloc = table_dealloc,
    .tp_traverse = table_traverse,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "topi.dispatch._launcher", .m_size = -1};

PyMODINIT_FUNC PyInit__launcher(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && (PyModule_AddType(module, &TableType) < 0 || PyModule_AddType(module, &LaunchType) < 0)) Py_CLEAR(module);
    if (module != NULL && ((structures = PyDict_New()) == NULL || PyModule_AddObjectRef(module, "structures", structures) < 0))
        Py_CLEAR(module);
    return module;
}
