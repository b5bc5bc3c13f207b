/* A warm call of a generic function: read the scope, look in its table, call.
 *
 * hitpath.py is the same thing in Python, and documents the interface. There is no policy here: whatever is
 * not in the table is asked of the function's `_miss` method.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>

static PyObject *scope_variable;
static PyObject *miss_name;

/* Table */

/* Entries are never replaced or removed one by one, and no stamp is ever used twice, by any table. So while
 * a table has a given stamp, it still owns every callable that was read from it under that stamp. */
typedef struct {
    PyObject_HEAD
    uint64_t stamp;
    PyObject *entries; /* a dict, or NULL when empty */
    PyObject *weak_references;
} Table;

static uint64_t last_stamp;

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Table *self = (Table *)type->tp_alloc(type, 0);
    if (self != NULL) self->stamp = ++last_stamp;
    return (PyObject *)self;
}

static int table_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Table *)self)->entries);
    return 0;
}

static int table_forget(PyObject *object) {
    Table *self = (Table *)object;
    self->stamp = ++last_stamp; /* first, since dropping the entries can run code that makes calls */
    Py_CLEAR(self->entries);
    return 0;
}

static void table_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    if (((Table *)self)->weak_references != NULL) PyObject_ClearWeakRefs(self);
    table_forget(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *table_clear(PyObject *self, PyObject *unused) {
    table_forget(self);
    Py_RETURN_NONE;
}

static PyObject *table_put(PyObject *object, PyObject *args) {
    Table *self = (Table *)object;
    unsigned long long stamp;
    PyObject *function, *bound;
    if (!PyArg_ParseTuple(args, "KOO:put", &stamp, &function, &bound)) return NULL;
    /* Allocating can collect garbage and so switch threads: do it before the stamp is compared. */
    PyObject *entries = PyDict_New();
    if (entries == NULL) return NULL;
    int failed = 0;
    if (stamp == self->stamp) {
        if (self->entries == NULL)
            self->entries = Py_NewRef(entries);
        else
            Py_SETREF(entries, Py_NewRef(self->entries));
        failed = PyDict_SetDefault(entries, function, bound) == NULL;
    }
    Py_DECREF(entries);
    return failed ? NULL : Py_NewRef(Py_None);
}

static Py_ssize_t table_length(PyObject *object) {
    Table *self = (Table *)object;
    return self->entries == NULL ? 0 : PyDict_GET_SIZE(self->entries);
}

static PyObject *table_stamp(PyObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(((Table *)self)->stamp);
}

static PyMethodDef table_methods[] = {
    {"put", table_put, METH_VARARGS, "Keep what a function calls, unless the stamp is out of date."},
    {"clear", table_clear, METH_NOARGS, "Forget every entry and take a new stamp."},
    {NULL},
};

static PyGetSetDef table_properties[] = {{"stamp", table_stamp}, {NULL}};
static PyMappingMethods table_mapping = {.mp_length = table_length};

static PyTypeObject TableType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "genericfunc._hitpath.Table",
    .tp_doc = "What each generic function calls under one set of choices.",
    .tp_basicsize = sizeof(Table),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_weaklistoffset = offsetof(Table, weak_references),
    .tp_new = table_new,
    .tp_dealloc = table_dealloc,
    .tp_traverse = table_traverse,
    .tp_clear = table_forget,
    .tp_methods = table_methods,
    .tp_getset = table_properties,
    .tp_as_mapping = &table_mapping,
};

/* Dispatcher */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    uint64_t last_stamp;  /* of the table that the last hit came from; 0 before any */
    PyObject *last_bound; /* borrowed from that table */
} Dispatcher;

/* The way for a function that was last called under other choices, or never under these. */
static PyObject *look_up(Dispatcher *self, Table *table) {
    if (table->entries != NULL) {
        uint64_t stamp = table->stamp;
        PyObject *entries = Py_NewRef(table->entries);
        PyObject *bound = Py_XNewRef(PyDict_GetItemWithError(entries, (PyObject *)self));
        if (bound != NULL) {
            self->last_stamp = stamp;
            self->last_bound = bound;
        }
        Py_DECREF(entries);
        if (bound != NULL || PyErr_Occurred()) return bound;
    }
    return PyObject_CallMethodNoArgs((PyObject *)self, miss_name);
}

/* Return a new reference to what the function calls in the current scope. */
static inline PyObject *find_bound(Dispatcher *self) {
    PyObject *scope = NULL;
    if (scope_variable != NULL && PyContextVar_Get(scope_variable, NULL, &scope) < 0) return NULL;
    if (scope == NULL || !PyTuple_CheckExact(scope) || PyTuple_GET_SIZE(scope) == 0 ||
        !Py_IS_TYPE(PyTuple_GET_ITEM(scope, 0), &TableType)) {
        Py_XDECREF(scope);
        PyErr_SetString(PyExc_RuntimeError, "genericfunc's scope variable holds something that is no scope");
        return NULL;
    }
    Table *table = (Table *)PyTuple_GET_ITEM(scope, 0);
    PyObject *bound = table->stamp == self->last_stamp ? Py_NewRef(self->last_bound) : look_up(self, table);
    Py_DECREF(scope);
    return bound;
}

static PyObject *dispatch(PyObject *self, PyObject *const *args, size_t count, PyObject *keywords) {
    PyObject *bound = find_bound((Dispatcher *)self);
    if (bound == NULL) return NULL;
    PyObject *result = NULL;
    if (PyFunction_Check(bound)) {
        result = ((PyFunctionObject *)bound)->vectorcall(bound, args, count, keywords);
    } else if (Py_EnterRecursiveCall(" while calling a generic function") == 0) {
        /* Functions that override each other have no Python frame between them to count the depth. */
        result = PyObject_Vectorcall(bound, args, count, keywords);
        Py_LeaveRecursiveCall();
    }
    Py_DECREF(bound);
    return result;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (self != NULL) self->vectorcall = dispatch;
    return (PyObject *)self;
}

static PyObject *dispatcher_get(PyObject *self, PyObject *instance, PyObject *owner) {
    return instance == NULL || instance == Py_None ? Py_NewRef(self) : PyMethod_New(self, instance);
}

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "genericfunc._hitpath.Dispatcher",
    .tp_doc = "The callable base of GenericFunc.",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = dispatcher_get,
    .tp_new = dispatcher_new,
};

/* The module */

static PyObject *attach(PyObject *module, PyObject *variable) {
    if (!PyContextVar_CheckExact(variable)) return PyErr_Format(PyExc_TypeError, "%R is no ContextVar", variable);
    Py_XSETREF(scope_variable, Py_NewRef(variable));
    Py_RETURN_NONE;
}

/* Before Python 3.12 a class written in Python does not inherit the flag. */
static PyObject *keep_vectorcall(PyObject *module, PyObject *subclass) {
    PyTypeObject *type = (PyTypeObject *)subclass;
    if (!PyType_Check(subclass) || !PyType_IsSubtype(type, &DispatcherType))
        return PyErr_Format(PyExc_TypeError, "%R is no subclass of Dispatcher", subclass);
    if (type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    Py_RETURN_NONE;
}

static PyMethodDef module_functions[] = {
    {"attach", attach, METH_O, "Name the context variable that holds the scope."},
    {"keep_vectorcall", keep_vectorcall, METH_O, "Let a subclass be called without packing its arguments."},
    {NULL},
};

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "genericfunc._hitpath",
    .m_doc = "A warm call of a generic function.",
    .m_size = -1,
    .m_methods = module_functions,
};

PyMODINIT_FUNC PyInit__hitpath(void) {
    miss_name = PyUnicode_InternFromString("_miss");
    if (miss_name == NULL) return NULL;
    PyObject *module = PyModule_Create(&module_definition);
    if (module == NULL) return NULL;
    if (PyModule_AddType(module, &TableType) < 0 || PyModule_AddType(module, &DispatcherType) < 0) Py_CLEAR(module);
    return module;
}
