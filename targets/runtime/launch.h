/* Part of _launcher.c: the type Launch, which allocates a call's outputs and runs its kernels. */
#pragma once

#include <time.h>

#include "host_call.h"
#include "signature.h"

enum { MOST_BUFFERS = 128 };

/* A buffer is an offset from one of these, or from one of the call's arrays: the inputs, then the outputs.
 * After those come the bases that `vary` gives. */
enum { ABSOLUTE, SCRATCH, STATUS, FIRST_ARRAY };

typedef struct {
    PyObject_HEAD
    /* For each: (dtype, shape, strides or None, origin). The origin is None, a function that allocates it, the
     * place of the input that it is, or for a view (that place, an offset in elements, whether it may be written). */
    PyObject *outputs;
    PyObject *allocate; /* makes an array of so many bytes of scratch memory */
    PyObject *report;   /* raises for a step's status; it also keeps the kernels and the constants alive */
    /* NULL, or a function of the call's numbers. It gives None if they need another launch. Otherwise it gives
     * (base, number) pairs, of which each sum is a further base. */
    PyObject *vary;
    parallel_for_t *parallel_for;
    long long in_place, written; /* a bit for each input that an output may lie on, and for each that it changes */
    int is_tuple, keeps_gil;
    Py_ssize_t scratch_bytes, most_kept_bytes, bases, step_count;
    struct step { entry_t *function; Py_ssize_t buffers, count; argument *arguments; int *base; } *step;
} Launch;

static int launch_traverse(PyObject *object, visitproc visit, void *arg) {
    Launch *self = (Launch *)object;
    Py_VISIT(self->outputs);
    Py_VISIT(self->allocate);
    Py_VISIT(self->report);
    Py_VISIT(self->vary);
    return 0;
}

static void launch_dealloc(PyObject *object) {
    Launch *self = (Launch *)object;
    PyObject_GC_UnTrack(self);
    PyObject *owned[] = {self->outputs, self->allocate, self->report, self->vary};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(owned); at++) Py_XDECREF(owned[at]);
    for (Py_ssize_t at = 0; at < self->step_count; at++) PyMem_Free(self->step[at].arguments);
    PyMem_Free(self->step);
    Py_TYPE(self)->tp_free(self);
}

/* From (address, arguments): a (base, offset) for each buffer and each scalar that varies, and NumPy's scalars. */
static int read_step(Launch *launch, struct step *step, PyObject *description) {
    unsigned long long address;
    PyObject *given;
    if (!PyArg_ParseTuple(description, "KO!", &address, &PyTuple_Type, &given)) return -1;
    step->function = (entry_t *)(uintptr_t)address;
    step->count = PyTuple_GET_SIZE(given);
    step->arguments = PyMem_Calloc(step->count + 1, sizeof(argument) + sizeof(int));
    if (step->arguments == NULL) return PyErr_NoMemory(), -1;
    step->base = (int *)(step->arguments + step->count);
    for (Py_ssize_t at = 0; at < step->count && !PyErr_Occurred(); at++) {
        PyObject *value = PyTuple_GET_ITEM(given, at);
        long long offset;
        if (PyArray_IsScalar(value, Floating)) {
            step->arguments[at].real = PyFloat_AsDouble(value);
        } else if (!PyTuple_Check(value)) {
            step->arguments[at].integer = PyLong_AsLongLong(value);
        } else if (PyArg_ParseTuple(value, "iL", &step->base[at], &offset)) {
            step->arguments[at].integer = offset, step->buffers = at + 1;
            launch->bases = Py_MAX(launch->bases, step->base[at] + 1);
        }
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* Gives None for a call that is past this file's limits. */
static PyObject *launch_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *outputs, *allocate, *steps, *report, *vary = Py_None;
    unsigned long long parallel_for;
    long long in_place, written = 0;
    Py_ssize_t scratch_bytes, most_kept_bytes;
    int is_tuple, keeps_gil;
    if (!PyArg_ParseTuple(args, "O!pnOnO!KpLO|LO:Launch", &PyTuple_Type, &outputs, &is_tuple, &scratch_bytes, &allocate,
                          &most_kept_bytes, &PyTuple_Type, &steps, &parallel_for, &keeps_gil, &in_place, &report, &written, &vary))
        return NULL;
    if (FIRST_ARRAY + MOST_ARRAYS + PyTuple_GET_SIZE(outputs) > MOST_BUFFERS) Py_RETURN_NONE;
    Launch *self = (Launch *)type->tp_alloc(type, 0);
    if (self == NULL) return NULL;
    self->outputs = Py_NewRef(outputs), self->allocate = Py_NewRef(allocate), self->report = Py_NewRef(report);
    self->vary = vary == Py_None ? NULL : Py_NewRef(vary);
    self->parallel_for = (parallel_for_t *)(uintptr_t)parallel_for;
    self->scratch_bytes = scratch_bytes, self->most_kept_bytes = most_kept_bytes, self->in_place = in_place;
    self->is_tuple = is_tuple, self->keeps_gil = keeps_gil, self->written = written;
    self->step = PyMem_Calloc(PyTuple_GET_SIZE(steps) + 1, sizeof *self->step);
    if (self->step == NULL) return Py_DECREF(self), PyErr_NoMemory();
    self->step_count = PyTuple_GET_SIZE(steps);
    for (Py_ssize_t at = 0; at < self->step_count; at++) {
        if (read_step(self, &self->step[at], PyTuple_GET_ITEM(steps, at)) < 0) return Py_DECREF(self), NULL;
        if (self->step[at].count > MOST_BUFFERS || (self->vary != NULL && self->bases > MOST_BUFFERS)) return Py_DECREF(self), Py_NewRef(Py_None);
    }
    return (PyObject *)self;
}

/* Runs so many steps from `first`, or fewer if one sets the status, and gives the next. */
static Py_ssize_t run_steps(const Launch *launch, Py_ssize_t first, Py_ssize_t most, void *const *bases) {
    argument arguments[MOST_BUFFERS];
    const struct step *step = launch->step + first, *end = step + Py_MIN(most, launch->step_count - first);
    for (; step < end && !*(int32_t *)bases[STATUS]; step++) {
        Py_ssize_t at = 0;
        for (; at < step->buffers; at++) arguments[at].integer = (intptr_t)bases[step->base[at]] + step->arguments[at].integer;
        for (; at < step->count; at++) arguments[at] = step->arguments[at];
        step->function(arguments, launch->parallel_for);
    }
    return step - launch->step;
}

/* Without the GIL. A long run takes it back now and then, so that Ctrl-C is heard. */
static Py_ssize_t run_freely(const Launch *launch, void *const *bases) {
    enum { STEPS_A_LOOK = 8 };
    Py_ssize_t next = 0;
    for (;;) {
        int is_over;
        Py_BEGIN_ALLOW_THREADS
        time_t start = time(NULL);
        do {
            next = run_steps(launch, next, STEPS_A_LOOK, bases);
            is_over = next == launch->step_count || *(int32_t *)bases[STATUS];
        } while (!is_over && time(NULL) == start);
        Py_END_ALLOW_THREADS
        if (is_over) return next;
        if (PyErr_CheckSignals() < 0) return -1;
    }
}

/* The scratch arrays that no call is using. All launches share them. */
static PyObject *spares;

/* A spare that is large enough, else a new array. Spares that are too small are dropped. */
static PyObject *take_scratch(const Launch *launch) {
    for (Py_ssize_t count; (count = PyList_GET_SIZE(spares)) > 0;) {
        PyObject *spare = PyList_GET_ITEM(spares, count - 1);
        Py_SET_SIZE(spares, count - 1); /* The list's reference is now ours. */
        if (PyArray_NBYTES((PyArrayObject *)spare) >= launch->scratch_bytes) return spare;
        Py_DECREF(spare);
    }
    return PyObject_CallFunction(launch->allocate, "n", launch->scratch_bytes);
}

static int keep_scratch(const Launch *launch, PyObject *scratch) {
    Py_ssize_t room = launch->most_kept_bytes - PyArray_NBYTES((PyArrayObject *)scratch);
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(spares); at++) room -= PyArray_NBYTES((PyArrayObject *)PyList_GET_ITEM(spares, at));
    return room < 0 ? 0 : PyList_Append(spares, scratch);
}

/* `bases` has the addresses of the call's arrays in place, up to `end`. `further` is NULL, or what `vary` gave. */
static int run_on(const Launch *launch, void **bases, PyObject *further, void **end) {
    PyObject *scratch = NULL;
    int32_t status = 0;
    if (launch->scratch_bytes && (scratch = take_scratch(launch)) == NULL) return -1;
    bases[ABSOLUTE] = NULL, bases[STATUS] = &status;
    bases[SCRATCH] = scratch == NULL ? NULL : PyArray_DATA((PyArrayObject *)scratch);
    for (Py_ssize_t at = 0; further != NULL && at < PyList_GET_SIZE(further); at++) {
        PyObject *pair = PyList_GET_ITEM(further, at), *number = PyTuple_GET_ITEM(pair, 1);
        argument value;
        if (PyFloat_Check(number)) value.real = PyFloat_AS_DOUBLE(number);
        else value.integer = (int64_t)PyLong_AsUnsignedLongLongMask(number);
        end[at] = (char *)bases[PyLong_AsLong(PyTuple_GET_ITEM(pair, 0))] + value.integer;
    }
    Py_ssize_t next = launch->keeps_gil ? run_steps(launch, 0, launch->step_count, bases) : run_freely(launch, bases);
    if (next >= 0 && scratch != NULL && keep_scratch(launch, scratch) < 0) next = -1;
    Py_XDECREF(scratch);
    if (next >= 0 && status) Py_XDECREF(PyObject_CallFunction(launch->report, "ni", next - 1, status));
    return next < 0 || status ? -1 : 0;
}

/* launch(*addresses), of the inputs and then the outputs, for arrays that a table cannot encode. */
static PyObject *launch_call(PyObject *object, PyObject *args, PyObject *kwargs) {
    Launch *self = (Launch *)object;
    Py_ssize_t count = PyTuple_GET_SIZE(args);
    if (FIRST_ARRAY + count < self->bases) return PyErr_Format(PyExc_TypeError, "%zd addresses are too few", count);
    void **bases = PyMem_Malloc((FIRST_ARRAY + count) * sizeof *bases);
    if (bases == NULL) return PyErr_NoMemory();
    for (Py_ssize_t at = 0; at < count; at++) bases[FIRST_ARRAY + at] = PyLong_AsVoidPtr(PyTuple_GET_ITEM(args, at));
    int failed = PyErr_Occurred() || run_on(self, bases, NULL, NULL) < 0;
    PyMem_Free(bases);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyTypeObject LaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "targets.runtime._launcher.Launch",
    .tp_basicsize = sizeof(Launch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = launch_new,
    .tp_call = launch_call,
    .tp_dealloc = launch_dealloc,
    .tp_traverse = launch_traverse,
};

static void find_span(PyArrayObject *array, char **first, char **end) {
    *first = PyArray_BYTES(array), *end = *first + PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? first : end) += reach;
    }
}

static int are_same_elements(PyArrayObject *a, PyArrayObject *b) {
    size_t bytes = PyArray_NDIM(a) * sizeof(npy_intp);
    return PyArray_DATA(a) == PyArray_DATA(b) && PyArray_ITEMSIZE(a) == PyArray_ITEMSIZE(b) &&
           PyArray_NDIM(a) == PyArray_NDIM(b) &&
           (!bytes || (!memcmp(PyArray_DIMS(a), PyArray_DIMS(b), bytes) && !memcmp(PyArray_STRIDES(a), PyArray_STRIDES(b), bytes)));
}

/* Whether kernels may write straight into the arrays of out=, and into the inputs that they change. */
static int can_write(const Launch *launch, const Signature *signature) {
    for (int out = launch->written ? 0 : signature->inputs; out < signature->arrays; out++) {
        if (out < signature->inputs && !(launch->written >> out & 1)) continue;
        PyArrayObject *written = signature->array[out];
        if (!PyArray_ISWRITEABLE(written)) return 0;
        char *first, *end, *other_first, *other_end;
        find_span(written, &first, &end);
        for (int other = 0; other < Py_MAX(out, signature->inputs); other++) {
            if (other == out) continue;
            find_span(signature->array[other], &other_first, &other_end);
            int is_safe = launch->in_place >> other & 1 && are_same_elements(written, signature->array[other]);
            if (first < other_end && other_first < end && !is_safe) return 0;
        }
    }
    return 1;
}

static PyObject *new_output(PyObject *description, const Signature *signature) {
    PyObject *shape = PyTuple_GET_ITEM(description, 1), *steps = PyTuple_GET_ITEM(description, 2);
    PyObject *origin = PyTuple_GET_ITEM(description, 3);
    if (PyLong_CheckExact(origin)) return Py_NewRef(signature->array[PyLong_AsLong(origin)]);
    if (origin != Py_None && !PyTuple_CheckExact(origin)) return PyObject_CallNoArgs(origin);
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyTuple_GET_ITEM(description, 0));
    npy_intp sizes[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    int rank = (int)PyTuple_GET_SIZE(shape);
    for (int axis = 0; axis < rank; axis++) {
        sizes[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
        /* Those of a new array leave no gaps, so the room that NumPy takes for the shape is enough. */
        if (steps != Py_None) strides[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(steps, axis)) * PyDataType_ELSIZE(dtype);
    }
    if (origin == Py_None) return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, sizes, steps == Py_None ? NULL : strides, NULL, 0, NULL);
    PyArrayObject *source = signature->array[PyLong_AsLong(PyTuple_GET_ITEM(origin, 0))];
    char *first = PyArray_BYTES(source) + PyLong_AsSsize_t(PyTuple_GET_ITEM(origin, 1)) * PyDataType_ELSIZE(dtype);
    int flags = PyTuple_GET_ITEM(origin, 2) == Py_True ? PyArray_FLAGS(source) & NPY_ARRAY_WRITEABLE : 0;
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, dtype, rank, sizes, strides, first, flags, NULL);
    if (view != NULL && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(source)) < 0) Py_CLEAR(view);
    return view;
}

/* Gives the result, and puts the address of each output in `buffers`. */
static PyObject *make_result(const Launch *launch, const Signature *signature, void **buffers) {
    Py_ssize_t count = PyTuple_GET_SIZE(launch->outputs);
    if (signature->out != NULL) {
        for (Py_ssize_t at = 0; at < count; at++) buffers[at] = PyArray_DATA(signature->array[signature->inputs + at]);
        return Py_NewRef(signature->out);
    }
    if (!count && !launch->is_tuple) Py_RETURN_NONE;
    PyObject *result = launch->is_tuple ? PyTuple_New(count) : Py_None;
    for (Py_ssize_t at = 0; result != NULL && at < count; at++) {
        PyObject *output = new_output(PyTuple_GET_ITEM(launch->outputs, at), signature);
        if (output != NULL) buffers[at] = PyArray_DATA((PyArrayObject *)output);
        if (output != NULL && signature->adapter != NULL) Py_SETREF(output, adapt(signature->adapter, output));
        if (!launch->is_tuple) return output;
        if (output == NULL) Py_CLEAR(result);
        else PyTuple_SET_ITEM(result, at, output);
    }
    return result;
}

/* Gives NotImplemented, with nothing done, if the call's numbers need another launch. */
static PyObject *run(const Launch *launch, const Signature *signature) {
    void *bases[MOST_BUFFERS], **arrays = bases + FIRST_ARRAY;
    PyObject *further = NULL;
    if (launch->vary != NULL) {
        PyObject *numbers = numbers_of(signature);
        further = numbers == NULL ? NULL : PyObject_CallOneArg(launch->vary, numbers);
        Py_XDECREF(numbers);
        if (further == NULL || further == Py_None) return Py_XDECREF(further), further == NULL ? NULL : Py_NewRef(Py_NotImplemented);
    }
    for (int at = 0; at < signature->inputs; at++) arrays[at] = PyArray_DATA(signature->array[at]);
    PyObject *result = make_result(launch, signature, arrays + signature->inputs);
    void **end = arrays + signature->inputs + PyTuple_GET_SIZE(launch->outputs);
    if (result != NULL && run_on(launch, bases, further, end) < 0) Py_CLEAR(result);
    Py_XDECREF(further);
    return result;
}
