/* Part of _launcher.c: spells a call's arguments as words, which are equal for calls that one launch serves. */
#pragma once

#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <stdint.h>

enum { MOST_WORDS = 256, MOST_ARRAYS = 32, MOST_OBJECTS = 32, DEEPEST = 4 };
enum tag { ARRAY, INTEGER, REAL, SCALAR, OBJECT, TUPLE, LIST };

typedef struct {
    int words, arrays, inputs, objects;
    PyObject *out;
    int64_t word[MOST_WORDS];
    PyArrayObject *array[MOST_ARRAYS]; /* the inputs, then those of out= */
    PyObject *object[MOST_OBJECTS];    /* spelled by their addresses, so an entry has to keep them alive */
} Signature;

static inline int spell_pair(Signature *signature, enum tag tag, int64_t content) {
    signature->word[signature->words++] = tag;
    signature->word[signature->words++] = content;
    return 1;
}

/* Gives 0 for a value that has no spelling. */
static int spell(Signature *signature, PyObject *value, int depth) {
    if (signature->words + 2 > MOST_WORDS) return 0;
    if (PyArray_CheckExact(value)) {
        PyArrayObject *array = (PyArrayObject *)value;
        int rank = PyArray_NDIM(array);
        if (signature->arrays == MOST_ARRAYS || signature->words + 2 + 2 * rank > MOST_WORDS) return 0;
        if (!PyArray_ISALIGNED(array) || PyArray_ISBYTESWAPPED(array)) return 0;
        signature->array[signature->arrays++] = array;
        spell_pair(signature, ARRAY, (int64_t)PyArray_TYPE(array) << 8 | rank);
        for (int axis = 0; axis < rank; axis++) {
            signature->word[signature->words++] = PyArray_DIM(array, axis);
            signature->word[signature->words++] = PyArray_STRIDE(array, axis);
        }
        return 1;
    }
    if (PyFloat_CheckExact(value)) {
        union { double real; int64_t bits; } number = {PyFloat_AS_DOUBLE(value)};
        return spell_pair(signature, REAL, number.bits);
    }
    if (PyLong_CheckExact(value)) {
        int overflows;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflows);
        return !overflows && spell_pair(signature, INTEGER, number);
    }
    /* NumPy's scalars are common too, since its reductions give them. */
    if (Py_IS_TYPE(value, &PyFloatArrType_Type) || Py_IS_TYPE(value, &PyDoubleArrType_Type) ||
        Py_IS_TYPE(value, &PyLongArrType_Type) || Py_IS_TYPE(value, &PyIntArrType_Type)) {
        int64_t bits = 0;
        if (signature->words + 4 > MOST_WORDS) return 0;
        PyArray_ScalarAsCtype(value, &bits);
        return spell_pair(signature, SCALAR, (int64_t)(intptr_t)Py_TYPE(value)) && spell_pair(signature, INTEGER, bits);
    }
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        Py_ssize_t length = PySequence_Fast_GET_SIZE(value);
        spell_pair(signature, PyTuple_CheckExact(value) ? TUPLE : LIST, length);
        for (Py_ssize_t at = 0; at < length; at++)
            if (depth == DEEPEST || !spell(signature, PySequence_Fast_GET_ITEM(value, at), depth + 1)) return 0;
        return 1;
    }
    int is_fixed = value == Py_None || PyBool_Check(value) || PyUnicode_CheckExact(value) || PyType_Check(value) ||
                   PyArray_DescrCheck(value) || PyFunction_Check(value);
    if (!is_fixed || signature->objects == MOST_OBJECTS) return 0;
    signature->object[signature->objects++] = value;
    return spell_pair(signature, OBJECT, (int64_t)(intptr_t)value);
}

static int spell_call(Signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    signature->words = signature->arrays = signature->objects = 0;
    signature->out = NULL;
    spell_pair(signature, TUPLE, count);
    for (Py_ssize_t at = 0; at < count; at++)
        if (!spell(signature, args[at], 0)) return 0;
    for (Py_ssize_t at = 0; keywords != NULL && at < PyTuple_GET_SIZE(keywords); at++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, at), *value = args[count + at];
        if (PyUnicode_CompareWithASCIIString(name, "out") == 0)
            signature->out = value == Py_None ? NULL : value;
        else if (!spell(signature, name, 0) || !spell(signature, value, 0))
            return 0;
    }
    signature->inputs = signature->arrays;
    return signature->out == NULL || spell(signature, signature->out, 0);
}
