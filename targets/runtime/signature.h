/* Part of _launcher.c: encodes a call's arguments as words, which are equal for calls that one launch serves. */
#pragma once

#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <stdint.h>

enum { MOST_WORDS = 256, MOST_ARRAYS = 32, MOST_OBJECTS = 32, MOST_NUMBERS = 16, DEEPEST = 4 };
enum tag { ARRAY, INTEGER, REAL, SCALAR, OBJECT, TUPLE, LIST, SLICE, ANY_NUMBER };

/* By type, a native.Adapter: (read, make, is_on_device). */
static PyObject *adapters;

/* It owns a reference to each array and object, since another thread could take one out of its list. */
typedef struct {
    int words, arrays, inputs, objects, numbers;
    PyObject *out;
    PyObject *adapter;   /* that of the first array, whose kind the outputs take; NULL for NumPy's */
    PyObject *on_device; /* a list of the arrays that lie on a device, or NULL */
    int64_t word[MOST_WORDS];
    PyArrayObject *array[MOST_ARRAYS]; /* the inputs, then those of out= */
    PyObject *object[MOST_OBJECTS];    /* encoded by their addresses, so an entry has to keep them alive */
    uint8_t number[MOST_NUMBERS];      /* where the first of Python's numbers and NumPy's int64 lie among the words */
} Signature;

static void release(Signature *signature) {
    for (int at = 0; at < signature->arrays; at++) Py_DECREF(signature->array[at]);
    for (int at = 0; at < signature->objects; at++) Py_DECREF(signature->object[at]);
    Py_XDECREF(signature->adapter);
    Py_XDECREF(signature->on_device);
}

static inline int encode_pair(Signature *signature, enum tag tag, int64_t content) {
    if (signature->words + 2 > MOST_WORDS) return 0;
    signature->word[signature->words++] = tag;
    signature->word[signature->words++] = content;
    return 1;
}

static inline int encode_number(Signature *signature, enum tag tag, int64_t content) {
    if (signature->numbers < MOST_NUMBERS) signature->number[signature->numbers++] = (uint8_t)signature->words;
    return encode_pair(signature, tag, content);
}

static inline int encode_address(Signature *signature, PyObject *value) {
    if (signature->objects == MOST_OBJECTS) return 0;
    signature->object[signature->objects++] = Py_NewRef(value);
    return encode_pair(signature, OBJECT, (int64_t)(intptr_t)value);
}

static inline int encode_array(Signature *signature, PyArrayObject *array) {
    int rank = PyArray_NDIM(array);
    if (signature->arrays == MOST_ARRAYS || signature->words + 2 + 2 * rank > MOST_WORDS) return 0;
    if (!PyArray_ISALIGNED(array) || PyArray_ISBYTESWAPPED(array)) return 0;
    signature->array[signature->arrays++] = (PyArrayObject *)Py_NewRef(array);
    encode_pair(signature, ARRAY, (int64_t)PyArray_TYPE(array) << 8 | rank);
    for (int axis = 0; axis < rank; axis++) {
        signature->word[signature->words++] = PyArray_DIM(array, axis);
        signature->word[signature->words++] = PyArray_STRIDE(array, axis);
    }
    return 1;
}

static int encode(Signature *signature, PyObject *value, int depth, int is_key);

/* Another library's array, or a structure of arrays: its type, and what its adapter reads from it. */
static int encode_adapted(Signature *signature, PyObject *value, PyObject *adapter, int depth) {
    int is_first = !signature->arrays, is_on_device = PyTuple_GET_ITEM(adapter, 2) == Py_True;
    Py_INCREF(adapter);
    PyObject *reader = PyTuple_GET_ITEM(adapter, 0);
    PyObject *read = PyUnicode_CheckExact(reader) ? PyObject_GetAttr(value, reader) : PyObject_CallOneArg(reader, value);
    int done = read != NULL && read != Py_None && encode_pair(signature, OBJECT, (int64_t)(intptr_t)Py_TYPE(value)) &&
               encode(signature, read, depth, is_on_device);
    if (done && is_on_device) {
        if (signature->on_device == NULL) signature->on_device = PyList_New(0);
        done = signature->on_device != NULL && PyList_Append(signature->on_device, value) == 0;
    }
    if (done && is_first && PyTuple_GET_ITEM(adapter, 1) != Py_None) Py_XSETREF(signature->adapter, Py_NewRef(adapter));
    Py_XDECREF(read);
    Py_DECREF(adapter);
    return done;
}

/* A NumPy array as the adapter's kind of array. */
static PyObject *adapt(PyObject *adapter, PyObject *array) {
    PyObject *reader = PyTuple_GET_ITEM(adapter, 0), *make = PyTuple_GET_ITEM(adapter, 1);
    if (!PyUnicode_CheckExact(reader)) return PyObject_CallOneArg(make, array);
    PyObject *nothing = PyTuple_New(0), *made = PyBaseObject_Type.tp_new((PyTypeObject *)make, nothing, NULL);
    Py_DECREF(nothing);
    if (made != NULL && PyObject_SetAttr(made, reader, array) < 0) Py_CLEAR(made);
    return made;
}

/* Gives 0 for a value that has no encoding, and after an exception. In a device's key, any object has one. */
static int encode(Signature *signature, PyObject *value, int depth, int is_key) {
    if (PyArray_CheckExact(value)) return encode_array(signature, (PyArrayObject *)value);
    if (PyFloat_CheckExact(value)) {
        union { double real; int64_t bits; } number = {PyFloat_AS_DOUBLE(value)};
        return encode_number(signature, REAL, number.bits);
    }
    if (PyLong_CheckExact(value)) {
        int overflows;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflows);
        return !overflows && encode_number(signature, INTEGER, number);
    }
    /* NumPy's scalars are common too, since its reductions give them. */
    if (Py_IS_TYPE(value, &PyFloatArrType_Type) || Py_IS_TYPE(value, &PyDoubleArrType_Type) ||
        Py_IS_TYPE(value, &PyLongArrType_Type) || Py_IS_TYPE(value, &PyIntArrType_Type)) {
        int64_t bits = 0;
        PyArray_ScalarAsCtype(value, &bits);
        return encode_pair(signature, SCALAR, (int64_t)(intptr_t)Py_TYPE(value)) &&
               (Py_IS_TYPE(value, &PyLongArrType_Type) ? encode_number : encode_pair)(signature, INTEGER, bits);
    }
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        Py_ssize_t length = PySequence_Fast_GET_SIZE(value);
        int done = depth < DEEPEST && encode_pair(signature, PyTuple_CheckExact(value) ? TUPLE : LIST, length);
        for (Py_ssize_t at = 0; done && at < length; at++) {
            PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, at));
            done = encode(signature, item, depth + 1, is_key);
            Py_DECREF(item);
            done = done && PySequence_Fast_GET_SIZE(value) == length; /* An adapter lets other threads run. */
        }
        return done;
    }
    if (PySlice_Check(value)) {
        PySliceObject *slice = (PySliceObject *)value;
        return depth < DEEPEST && encode_pair(signature, SLICE, 0) && encode(signature, slice->start, depth + 1, 0) &&
               encode(signature, slice->stop, depth + 1, 0) && encode(signature, slice->step, depth + 1, 0);
    }
    if (is_key || value == Py_None || value == Py_Ellipsis || PyBool_Check(value) || PyUnicode_CheckExact(value) ||
        PyType_Check(value) || PyFunction_Check(value))
        return encode_address(signature, value);
    PyObject *adapter = PyDict_GetItemWithError(adapters, (PyObject *)Py_TYPE(value));
    if (adapter != NULL) return encode_adapted(signature, value, adapter, depth);
    return !PyErr_Occurred() && PyArray_DescrCheck(value) && encode_address(signature, value);
}

/* Call `release` afterwards, whatever it gives. */
static int encode_call(Signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    signature->words = signature->arrays = signature->objects = signature->numbers = 0;
    signature->out = signature->adapter = signature->on_device = NULL;
    encode_pair(signature, TUPLE, count);
    for (Py_ssize_t at = 0; at < count; at++)
        if (!encode(signature, args[at], 0, 0)) return 0;
    for (Py_ssize_t at = 0; keywords != NULL && at < PyTuple_GET_SIZE(keywords); at++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, at), *value = args[count + at];
        if (value != Py_None && PyUnicode_CompareWithASCIIString(name, "out") == 0) signature->out = value;
        else if (!encode(signature, name, 0, 0) || !encode(signature, value, 0, 0)) return 0;
    }
    signature->inputs = signature->arrays;
    return signature->out == NULL || encode(signature, signature->out, 0, 0);
}

/* What is left of a signature's words if its numbers may be any of their kinds. It owns no references. */
static void without_numbers(const Signature *signature, Signature *general) {
    *general = *signature;
    for (int at = 0; at < signature->numbers; at++) {
        int64_t *pair = general->word + signature->number[at];
        pair[1] = pair[0], pair[0] = ANY_NUMBER;
    }
}

static PyObject *numbers_of(const Signature *signature) {
    PyObject *numbers = PyTuple_New(signature->numbers);
    for (int at = 0; numbers != NULL && at < signature->numbers; at++) {
        const int64_t *pair = signature->word + signature->number[at];
        union { int64_t bits; double real; } content = {pair[1]};
        PyObject *number = pair[0] == REAL ? PyFloat_FromDouble(content.real) : PyLong_FromLongLong(content.bits);
        if (number == NULL) Py_CLEAR(numbers);
        else PyTuple_SET_ITEM(numbers, at, number);
    }
    return numbers;
}

/* borrow(owner, address, nbytes, offset, dtype, shape, strides): an array on `nbytes` of another library's memory, with
 * the offset and the strides in elements. None if it would reach outside them. */
static PyObject *borrow(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 7 || !PyArray_DescrCheck(args[4]) || !PyTuple_Check(args[5]) || !PyTuple_Check(args[6]))
        return PyErr_Format(PyExc_TypeError, "borrow takes an owner, three integers, a dtype and two tuples");
    char *address = PyLong_AsVoidPtr(args[1]);
    npy_intp nbytes = PyLong_AsSsize_t(args[2]), first = PyLong_AsSsize_t(args[3]), last = first;
    npy_intp itemsize = PyDataType_ELSIZE((PyArray_Descr *)args[4]), sizes[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    Py_ssize_t rank = PyTuple_GET_SIZE(args[5]);
    int fits = address != NULL && first >= 0 && itemsize > 0 && rank <= NPY_MAXDIMS && rank == PyTuple_GET_SIZE(args[6]);
    for (Py_ssize_t axis = 0; fits && axis < rank; axis++) {
        npy_intp step = PyLong_AsSsize_t(PyTuple_GET_ITEM(args[6], axis)), reach;
        sizes[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(args[5], axis));
        fits = sizes[axis] > 0 && step >= 0 && !__builtin_mul_overflow(step, itemsize, &strides[axis]) &&
               !__builtin_mul_overflow(sizes[axis] - 1, step, &reach) && !__builtin_add_overflow(last, reach, &last);
    }
    if (PyErr_Occurred()) return NULL;
    if (!fits || last >= nbytes / itemsize) Py_RETURN_NONE;
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(args[4]), (int)rank, sizes, strides,
                                           address + first * itemsize, 0, NULL);
    if (array != NULL && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(args[0])) < 0) Py_CLEAR(array);
    return array;
}
