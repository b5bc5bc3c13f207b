/* The C interface of genericfunc. `genericfunc.get_include()` gives this folder; there is nothing to link.
 *
 * A generic function and a target are the very objects that Python sees, so a call is PyObject_Vectorcall or
 * any of its kin. The conventions are CPython's: the caller holds the GIL, arguments are borrowed, a result is
 * a new reference, and failure is NULL or -1 with an exception set. Strings are UTF-8.
 */
#ifndef GENERICFUNC_H
#define GENERICFUNC_H

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes when anything below does, except that GenericFuncAPI may grow at its end. */
#define GENERICFUNC_ABI_VERSION 1
#define GENERICFUNC_CAPSULE_NAME "genericfunc.API"

/* `args` holds `count` positional arguments, then one for each name in the tuple `keywords`, which may be NULL. */
typedef PyObject *(*GenericFuncBody)(void *data, PyObject *const *args, Py_ssize_t count, PyObject *keywords);

/* What `explain` and the messages say of a function. */
typedef struct {
    const char *module;
    const char *name;
    const char *file;
    int line;
} GenericFuncSource;

/* The keyword arguments of `register`. All zeros gives its defaults. */
typedef struct {
    PyObject *when;
    const char *name;
    int priority;
    int replace; /* override= */
} GenericFuncOptions;

typedef struct {
    /* A callable that runs `body`. `release`, unless NULL, gets `data` when the callable dies or cannot be made. */
    PyObject *(*new_function)(GenericFuncBody body, void *data, void (*release)(void *data),
                              const GenericFuncSource *source);

    PyObject *(*get)(const char *name);
    PyObject *(*define)(const char *name, PyObject *default_function);
    int (*set_default)(PyObject *generic, PyObject *function);
    /* `generic` is a generic function, or as a str the name of one that need not exist yet. `options` may be NULL. */
    int (*register_func)(PyObject *generic, const char *key, PyObject *function, const GenericFuncOptions *options);

    /* `spec` is whatever Target(spec) takes. */
    PyObject *(*new_target)(PyObject *spec);
    /* None if there is no target. */
    PyObject *(*current_target)(void);
    int (*enter_target)(PyObject *target);
    /* May be called with an exception set, which it keeps. */
    int (*leave_target)(PyObject *target);
} GenericFuncAPI;

/* Return the table, which lasts as long as the process. If the installed genericfunc cannot serve this header,
 * raise an ImportError that names `module`, the caller. This handshake is the same in every version. */
static inline const GenericFuncAPI *GenericFunc_Import(const char *module) {
    const GenericFuncAPI *api;
    PyObject *capsule, *native = PyImport_ImportModule("genericfunc.native");
    if (native == NULL) return NULL;
    capsule = PyObject_CallMethod(native, "connect", "sii", module, GENERICFUNC_ABI_VERSION, (int)sizeof *api);
    Py_DECREF(native);
    if (capsule == NULL) return NULL;
    api = (const GenericFuncAPI *)PyCapsule_GetPointer(capsule, GENERICFUNC_CAPSULE_NAME);
    Py_DECREF(capsule);
    return api;
}

#ifdef __cplusplus
}
#endif

#endif
