/* The table behind include/genericfunc.h, and the type of a function whose body is in C.
 *
 * There is no second registry and no policy here: all but a successful look-up by name is handed to native.py.
 * Nothing depends on which hit path is in use.
 */
#define PY_SSIZE_T_CLEAN
#include "include/genericfunc.h"

#include <stddef.h>

static PyObject *policy;    /* the module genericfunc.native */
static PyObject *functions; /* the registry's own dict */

/* PyObject_CallMethod would make a new string of the name at each call, and the type cache would keep many alive.
 * The format is always a tuple's. */
static PyObject *call_method(PyObject *object, const char *name, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *key = arguments == NULL ? NULL : PyUnicode_InternFromString(name);
    PyObject *method = key == NULL ? NULL : PyObject_GetAttr(object, key);
    PyObject *result = method == NULL ? NULL : PyObject_Call(method, arguments, NULL);
    Py_XDECREF(method);
    Py_XDECREF(key);
    Py_XDECREF(arguments);
    return result;
}

/* Function */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    GenericFuncBody body;
    void *data;
    void (*release)(void *);
    PyObject *dict;
    PyObject *weak_references;
} Function;

static PyObject *function_call(PyObject *object, PyObject *const *args, size_t count, PyObject *keywords) {
    Function *self = (Function *)object;
    if (keywords != NULL && PyTuple_GET_SIZE(keywords) == 0) keywords = NULL;
    /* Bodies that call each other have no Python frame between them to count the depth. */
    if (Py_EnterRecursiveCall(" while calling a native function") != 0) return NULL;
    PyObject *result = self->body(self->data, args, PyVectorcall_NARGS(count), keywords);
    Py_LeaveRecursiveCall();
    return result;
}

static int function_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Function *)self)->dict);
    return 0;
}

static void function_dealloc(PyObject *object) {
    Function *self = (Function *)object;
    PyObject_GC_UnTrack(object);
    if (self->weak_references != NULL) PyObject_ClearWeakRefs(object);
    Py_CLEAR(self->dict);
    if (self->release != NULL) self->release(self->data);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *function_repr(PyObject *self) { return call_method(policy, "represent", "(O)", self); }

static PyGetSetDef function_properties[] = {{"__dict__", PyObject_GenericGetDict}, {NULL}};

static PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "genericfunc._capi.Function",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Function, vectorcall),
    .tp_dictoffset = offsetof(Function, dict),
    .tp_weaklistoffset = offsetof(Function, weak_references),
    .tp_call = PyVectorcall_Call,
    .tp_dealloc = function_dealloc,
    .tp_traverse = function_traverse,
    .tp_repr = function_repr,
    .tp_getset = function_properties,
};

/* The table */

static int status(PyObject *result) {
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
}

static PyObject *new_function(GenericFuncBody body, void *data, void (*release)(void *),
                              const GenericFuncSource *source) {
    Function *self = (Function *)FunctionType.tp_alloc(&FunctionType, 0);
    if (self == NULL) {
        if (release != NULL) release(data);
        return NULL;
    }
    self->vectorcall = function_call;
    self->body = body;
    self->data = data;
    self->release = release;
    if (status(call_method(policy, "label", "(Ossyi)", self, source->module, source->name, source->file,
                           source->line)) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *get(const char *name) {
    PyObject *key = PyUnicode_FromString(name);
    if (key == NULL) return NULL;
    PyObject *found = Py_XNewRef(PyDict_GetItemWithError(functions, key));
    if (found == NULL && !PyErr_Occurred()) found = call_method(policy, "get", "(O)", key);
    Py_DECREF(key);
    return found;
}

static PyObject *define(const char *name, PyObject *default_function) {
    return call_method(policy, "define", "(sO)", name, default_function);
}

static int set_default(PyObject *generic, PyObject *function) {
    return status(call_method(generic, "set_default", "(O)", function));
}

static int register_func(PyObject *generic, const char *key, PyObject *function, const GenericFuncOptions *options) {
    static const GenericFuncOptions defaults;
    if (options == NULL) options = &defaults;
    return status(call_method(policy, "register_func", "(OsOOsii)", generic, key, function,
                              options->when == NULL ? Py_None : options->when, options->name,
                              options->priority, options->replace));
}

static PyObject *new_target(PyObject *spec) { return call_method(policy, "new_target", "(O)", spec); }

static PyObject *current_target(void) { return call_method(policy, "current_target", "()"); }

static int enter_target(PyObject *target) { return status(call_method(policy, "enter_target", "(O)", target)); }

static int leave_target(PyObject *target) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int result = status(call_method(policy, "leave_target", "(O)", target));
    if (type != NULL) PyErr_Restore(type, value, traceback);
    return result;
}

static const GenericFuncAPI api = {
    .new_function = new_function,
    .get = get,
    .define = define,
    .set_default = set_default,
    .register_func = register_func,
    .new_target = new_target,
    .current_target = current_target,
    .enter_target = enter_target,
    .leave_target = leave_target,
};

/* The module */

static PyObject *open_table(PyObject *module, PyObject *args) {
    PyObject *new_policy, *new_functions;
    if (!PyArg_ParseTuple(args, "OO!:open_table", &new_policy, &PyDict_Type, &new_functions)) return NULL;
    Py_XSETREF(policy, Py_NewRef(new_policy));
    Py_XSETREF(functions, Py_NewRef(new_functions));
    return PyCapsule_New((void *)&api, GENERICFUNC_CAPSULE_NAME, NULL);
}

static PyMethodDef module_functions[] = {
    {"open_table", open_table, METH_VARARGS, "Take the module with the policy and the registry; give the capsule."},
    {NULL},
};

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "genericfunc._capi",
    .m_doc = "The table behind genericfunc.h.",
    .m_size = -1,
    .m_methods = module_functions,
};

PyMODINIT_FUNC PyInit__capi(void) {
    PyObject *module = PyModule_Create(&module_definition);
    if (module == NULL) return NULL;
    if (PyModule_AddType(module, &FunctionType) < 0 ||
        PyModule_AddIntConstant(module, "ABI_VERSION", GENERICFUNC_ABI_VERSION) < 0 ||
        PyModule_AddIntConstant(module, "TABLE_BYTES", sizeof api) < 0)
        Py_CLEAR(module);
    return module;
}
