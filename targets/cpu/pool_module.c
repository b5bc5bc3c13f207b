/* The extension `targets.cpu._pool`: the addresses of pool.c's functions, so that it is compiled at install. */

#include <Python.h>
#include <stdint.h>

void gf_parallel_for(void (*task)(const void *, int64_t, int64_t), const void *closure, int64_t extent,
                     int64_t cost, int32_t max_threads);
void gf_set_thread_count(int32_t count);

static int add_address(PyObject *module, const char *name, uintptr_t address) {
    PyObject *number = PyLong_FromUnsignedLongLong(address);
    int status = PyModule_AddObjectRef(module, name, number);
    Py_XDECREF(number);
    return status;
}

static int fill(PyObject *module) {
    if (add_address(module, "parallel_for", (uintptr_t)gf_parallel_for) < 0) return -1;
    return add_address(module, "set_thread_count", (uintptr_t)gf_set_thread_count);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)fill}, {0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "targets.cpu._pool", .m_slots = slots};

PyMODINIT_FUNC PyInit__pool(void) { return PyModuleDef_Init(&definition); }
