/* A warm call of an operator, a module or a kernel: encode its signature, look it up, allocate, launch.
 *
 * There is no policy here. native.py says what to launch for each new signature, and whatever this file
 * cannot encode or was told nothing for goes to the same call in Python. This file is the table; its
 * headers hold their functions whole, so that the compiler sees the warm path as one unit. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <stddef.h>

#include "host_function.h"
#include "launch.h"
#include "signature.h"

enum { TABLE_SLOTS = 1024, PROBES = 4 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *slow, *describe;
    PyObject *entries; /* a list, made on first use, of None or (encoding, what describe gave, objects) */
    size_t evictions;
} Table;

static size_t hash_of(const Signature *signature) {
    uint64_t hash = 0;
    for (int at = 0; at < signature->words; at++) hash = (hash << 7 | hash >> 57) + (uint64_t)signature->word[at];
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u;
    return (size_t)(hash >> 40);
}

/* The answer that is kept for a signature, or else NULL. Either way it sets `slot` to where that belongs. */
static PyObject *look_up(Table *self, const Signature *signature, size_t *slot) {
    size_t hash = hash_of(signature);
    Py_ssize_t bytes = signature->words * sizeof(int64_t);
    for (int probe = 0; probe < PROBES; probe++) {
        *slot = (hash + probe) % TABLE_SLOTS;
        PyObject *entry = PyList_GET_ITEM(self->entries, *slot);
        if (entry == Py_None) return NULL;
        PyObject *encoding = PyTuple_GET_ITEM(entry, 0);
        if (PyBytes_GET_SIZE(encoding) == bytes && !memcmp(PyBytes_AS_STRING(encoding), signature->word, bytes))
            return Py_NewRef(PyTuple_GET_ITEM(entry, 1));
    }
    /* Always taking the same probe would let two signatures in use put each other out for ever. */
    *slot = (hash + self->evictions++ % PROBES) % TABLE_SLOTS;
    return NULL;
}

static int remember(Table *self, size_t slot, const Signature *signature, PyObject *answer, PyObject *objects) {
    Py_ssize_t bytes = signature->words * sizeof(int64_t);
    PyObject *entry = Py_BuildValue("y#OO", (const char *)signature->word, bytes, answer, objects);
    return entry == NULL ? -1 : PyList_SetItem(self->entries, slot, entry);
}

/* Asks Python what to launch, and keeps the answer in place of whatever was in `slot`, unless it is
 * NotImplemented. A list has that answer, and one for calls that differ only in their numbers. */
static PyObject *learn(Table *self, size_t slot, const Signature *signature, PyObject *const *args, Py_ssize_t count,
                       PyObject *keywords) {
    PyObject *positional = PyTuple_New(count), *named = PyDict_New(), *objects = PyTuple_New(signature->objects);
    int failed = positional == NULL || named == NULL || objects == NULL;
    for (Py_ssize_t at = 0; !failed && at < count; at++) PyTuple_SET_ITEM(positional, at, Py_NewRef(args[at]));
    for (int at = 0; !failed && at < signature->objects; at++) PyTuple_SET_ITEM(objects, at, Py_NewRef(signature->object[at]));
    for (Py_ssize_t at = 0; !failed && keywords != NULL && at < PyTuple_GET_SIZE(keywords); at++)
        failed = PyDict_SetItem(named, PyTuple_GET_ITEM(keywords, at), args[count + at]) < 0;
    PyObject *launch = failed ? NULL : PyObject_CallFunctionObjArgs(self->describe, positional, named, NULL);
    if (launch != NULL && PyList_CheckExact(launch)) {
        Signature general;
        size_t other;
        without_numbers(signature, &general);
        Py_XDECREF(look_up(self, &general, &other));
        failed = remember(self, other, &general, PyList_GET_ITEM(launch, 1), objects) < 0;
        Py_SETREF(launch, failed ? NULL : Py_NewRef(PyList_GET_ITEM(launch, 0)));
    }
    if (launch != NULL && launch != Py_NotImplemented && remember(self, slot, signature, launch, objects) < 0) Py_CLEAR(launch);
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

/* Gives NotImplemented, with nothing done, for a call that has to go through Python. */
static PyObject *run_entry(PyObject *entry, const Signature *signature) {
    if (Py_IS_TYPE(entry, &LaunchType)) {
        if (signature->on_device == NULL && can_write((Launch *)entry, signature)) return run((Launch *)entry, signature);
    } else if (signature->on_device != NULL && PyCallable_Check(entry)) {
        return PyObject_CallOneArg(entry, signature->on_device);
    }
    Py_RETURN_NOTIMPLEMENTED;
}

/* Runs an answer, with the arrays that its checks give as further inputs. It takes over the reference. If the checks
 * fail, it sets `is_outdated`. */
static PyObject *run_answer(PyObject *answer, Signature *signature, int *is_outdated) {
    PyObject *outside = PyTuple_CheckExact(answer) ? checked(answer) : NULL, *launch = answer;
    if (PyTuple_CheckExact(answer)) {
        int arrays = signature->arrays, holds = outside != NULL && PyTuple_CheckExact(outside);
        if (holds && PyTuple_GET_SIZE(outside)) {
            holds = signature->out == NULL && encode(signature, outside, 0, 0) && signature->arrays == arrays + PyTuple_GET_SIZE(outside);
            signature->inputs = signature->arrays;
        }
        launch = holds ? PyTuple_GET_ITEM(answer, 0) : Py_None, *is_outdated = outside == Py_None;
    }
    PyObject *result = launch == Py_None && PyErr_Occurred() ? NULL : run_entry(launch, signature);
    Py_XDECREF(outside);
    Py_DECREF(answer);
    return result;
}

static int make_entries(Table *self) {
    PyObject *entries = PyList_New(TABLE_SLOTS);
    if (entries == NULL) return -1;
    for (int slot = 0; slot < TABLE_SLOTS; slot++) PyList_SET_ITEM(entries, slot, Py_NewRef(Py_None));
    Py_XSETREF(self->entries, entries);
    return 0;
}

/* What was learned for this very signature; else for one with other numbers; else what Python now says. */
static PyObject *run_call(Table *self, Signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    size_t slot, other;
    int is_outdated = 0;
    if (self->entries == NULL && make_entries(self) < 0) return NULL;
    PyObject *answer = look_up(self, signature, &slot), *result;
    if (answer != NULL) {
        if ((result = run_answer(answer, signature, &is_outdated)) != Py_NotImplemented || !is_outdated) return result;
        Py_DECREF(result);
    } else if (signature->numbers) {
        Signature general;
        without_numbers(signature, &general);
        if ((answer = look_up(self, &general, &other)) != NULL) {
            if ((result = run_answer(answer, signature, &is_outdated)) != Py_NotImplemented) return result;
            Py_DECREF(result);
            release(signature); /* The checks may have added to it. */
            if (!encode_call(signature, args, count, keywords)) return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
        }
    }
    answer = learn(self, slot, signature, args, count, keywords);
    return answer == NULL ? NULL : run_answer(answer, signature, &is_outdated);
}

static PyObject *table_call(PyObject *object, PyObject *const *args, size_t flagged_count, PyObject *keywords) {
    Table *self = (Table *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Signature signature;
    PyObject *result = NULL;
    if (encode_call(&signature, args, count, keywords)) result = run_call(self, &signature, args, count, keywords);
    else if (!PyErr_Occurred()) result = Py_NewRef(Py_NotImplemented);
    release(&signature);
    if (result == Py_NotImplemented) Py_SETREF(result, PyObject_Vectorcall(self->slow, args, flagged_count, keywords));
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
    .tp_name = "targets.runtime._launcher.Table",
    .tp_basicsize = sizeof(Table),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Table, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = table_new,
    .tp_dealloc = table_dealloc,
    .tp_traverse = table_traverse,
};

static PyMethodDef functions[] = {{"borrow", (PyCFunction)(void (*)(void))borrow, METH_FASTCALL, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "targets.runtime._launcher", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__launcher(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&TableType, &LaunchType, &HostFunctionType};
    for (size_t at = 0; module != NULL && at < Py_ARRAY_LENGTH(types); at++)
        if (PyModule_AddType(module, types[at]) < 0) Py_CLEAR(module);
    if (module != NULL && ((spares = PyList_New(0)) == NULL || (adapters = PyDict_New()) == NULL ||
                           PyModule_AddObjectRef(module, "adapters", adapters) < 0))
        Py_CLEAR(module);
    return module;
}
