/* A plugin in C alone. */
#include <genericfunc.h>

static const GenericFuncAPI *api;

/* Calls its argument on the target "reference". */
static PyObject *on_reference(void *data, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *result = NULL, *spec = PyUnicode_FromString((const char *)data);
    PyObject *target = spec == NULL ? NULL : api->new_target(spec);
    if (target != NULL && count == 1 && api->enter_target(target) == 0) {
        result = PyObject_CallNoArgs(args[0]);
        if (api->leave_target(target) < 0) Py_CLEAR(result);
    }
    Py_XDECREF(spec);
    Py_XDECREF(target);
    return result;
}

static int execute(PyObject *module) {
    GenericFuncSource source = {"plain", "on_reference", __FILE__, __LINE__};
    if ((api = GenericFunc_Import("plain")) == NULL) return -1;
    PyObject *generic = api->get("f");
    PyObject *function = generic == NULL ? NULL : api->new_function(on_reference, "reference", NULL, &source);
    int status = function == NULL ? -1 : api->register_func(generic, "npu", function, NULL);
    Py_XDECREF(generic);
    Py_XDECREF(function);
    return status;
}

static PyModuleDef_Slot steps[] = {{Py_mod_exec, execute}, {0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "plain", .m_slots = steps};

PyMODINIT_FUNC PyInit_plain(void) { return PyModuleDef_Init(&definition); }
