/* Part of _launcher.c: the type HostFunction, which runs a module's own compiled code for all sizes, loops included. */
#pragma once

#include <Python.h>
#include <time.h>

#include "host_call.h"

#include "arena.h"

typedef struct {
    PyObject_HEAD
    gf_host_function *function;
    parallel_for_t *parallel_for;
    PyObject *kernels, *weights; /* bytes that hold their addresses */
    PyObject *owner;             /* keeps all of those alive */
    Py_ssize_t most_kept_bytes;
    int64_t count;
} HostFunction;

typedef struct Run {
    gf_call call;
    gf_arena arena;
    PyThreadState *thread; /* NULL while it has the GIL */
    time_t second;
    struct Run *next;
} Run;

/* Those that no call is using. All host functions share them, and the GIL guards the list. */
static Run *idle_runs;

static int allocate_block(gf_call *call, gf_block *block, int64_t bytes) {
    return gf_arena_allocate(&((Run *)call)->arena, block, bytes);
}

static void release_block(gf_call *call, gf_block *block) { gf_arena_release(&((Run *)call)->arena, block); }

/* Takes the GIL back once a second, so that Ctrl-C is heard. */
static int is_interrupted(gf_call *call) {
    Run *run = (Run *)call;
    if (run->thread == NULL || time(NULL) == run->second) return 0;
    PyEval_RestoreThread(run->thread);
    int is_raised = PyErr_CheckSignals() < 0;
    run->thread = PyEval_SaveThread(), run->second = time(NULL);
    return is_raised;
}

static Run *take_run(HostFunction *self, argument *values, void **arrays) {
    Run *run = idle_runs;
    if (run != NULL) idle_runs = run->next;
    else if ((run = PyMem_RawCalloc(1, sizeof *run)) == NULL) return (Run *)PyErr_NoMemory();
    gf_arena_reset(&run->arena);
    run->call = (gf_call){values, arrays, (entry_t *const *)PyBytes_AS_STRING(self->kernels),
                          (const void *const *)PyBytes_AS_STRING(self->weights), self->parallel_for,
                          allocate_block, release_block, is_interrupted, &self->count, 0};
    return run;
}

/* An arena that is large is kept only while calls need much of it. */
static void give_back_run(HostFunction *self, Run *run) {
    Py_ssize_t others = 0;
    for (Run *other = idle_runs; other != NULL; other = other->next) others += other->arena.bytes;
    int is_large = others + run->arena.bytes > self->most_kept_bytes;
    if (is_large && (others || run->arena.peak > self->most_kept_bytes || run->arena.bytes > 8 * run->arena.peak)) gf_arena_free(&run->arena);
    run->next = idle_runs, idle_runs = run;
}

static int64_t start_run(HostFunction *self, Run *run, int keeps_gil) {
    run->second = time(NULL), run->thread = keeps_gil ? NULL : PyEval_SaveThread();
    int64_t stop = self->function(&run->call);
    if (run->thread != NULL) PyEval_RestoreThread(run->thread);
    return stop;
}

/* function(values, arrays, finish) gives finish(stop, status), which is called while the arena is whole. The first two
 * are writable buffers. */
static PyObject *host_function_call(PyObject *object, PyObject *args, PyObject *kwargs) {
    HostFunction *self = (HostFunction *)object;
    Py_buffer values, arrays;
    PyObject *finish, *result = NULL;
    if (!PyArg_ParseTuple(args, "w*w*O", &values, &arrays, &finish)) return NULL;
    Run *run = take_run(self, values.buf, arrays.buf);
    if (run != NULL) {
        long long stop = start_run(self, run, 0);
        if (!PyErr_Occurred()) result = PyObject_CallFunction(finish, "Li", stop, run->call.status);
        give_back_run(self, run);
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&arrays);
    return result;
}

static PyObject *host_function_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    unsigned long long function, parallel_for;
    PyObject *kernels, *weights, *owner;
    Py_ssize_t most_kept_bytes;
    if (!PyArg_ParseTuple(args, "KKSSOn:HostFunction", &function, &parallel_for, &kernels, &weights, &owner, &most_kept_bytes)) return NULL;
    HostFunction *self = (HostFunction *)type->tp_alloc(type, 0);
    if (self == NULL) return NULL;
    self->function = (gf_host_function *)(uintptr_t)function, self->parallel_for = (parallel_for_t *)(uintptr_t)parallel_for;
    self->kernels = Py_NewRef(kernels), self->weights = Py_NewRef(weights), self->owner = Py_NewRef(owner);
    self->most_kept_bytes = most_kept_bytes;
    return (PyObject *)self;
}

static void host_function_dealloc(PyObject *object) {
    HostFunction *self = (HostFunction *)object;
    Py_XDECREF(self->kernels);
    Py_XDECREF(self->weights);
    Py_XDECREF(self->owner);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject HostFunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "targets.runtime._launcher.HostFunction",
    .tp_basicsize = sizeof(HostFunction),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = host_function_new,
    .tp_call = host_function_call,
    .tp_dealloc = host_function_dealloc,
};
