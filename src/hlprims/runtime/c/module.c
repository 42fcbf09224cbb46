/* The call path from Python: check that the arrays are exactly as expected, then run kernels.
 *
 * Anything unexpected is declined, not explained: Python converts the arrays or finds the words.
 * _native.pyi documents the interface.
 *
 * Use none of the Py_RETURN macros: since Python 3.12 they take no reference, which 3.11 needs.
 */
#define _GNU_SOURCE
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "runtime.h"

#include <dlfcn.h>

enum { MAX_SLOTS = 2048 };
enum { INPUT, IN_PLACE_INPUT, OUTPUT };

static PyObject *dtype_name, *data_name, *shape_name;

PyObject *hlp_describe_dlpack(PyObject *module, PyObject *capsule);

static void unload(PyObject *kernel) { dlclose(PyCapsule_GetContext(kernel)); }

static PyObject *load(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path;
    const char *symbol;
    if (!PyArg_ParseTuple(arguments, "O&s", PyUnicode_FSConverter, &path, &symbol)) return NULL;
    /* DEEPBIND gives the kernel our halide_malloc even if the process has Halide's too. */
    void *library = dlopen(PyBytes_AsString(path), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
    Py_DECREF(path);
    void *entry = library ? dlsym(library, symbol) : NULL;
    if (!entry) PyErr_Format(PyExc_OSError, "%s", dlerror());
    PyObject *kernel = entry ? PyCapsule_New(entry, "kernel", unload) : NULL;
    if (kernel)
        PyCapsule_SetContext(kernel, library);
    else if (library)
        dlclose(library);
    return kernel;
}

/* What one of the caller's arrays must look like. */
typedef struct {
    PyObject *type, *dtype, *logical_shape;
    int role, rank;
    const Py_ssize_t *shape, *strides;
} expectation;

/* Slots number the caller's arrays, and then the scratch buffers. */
typedef struct {
    PyObject ob_base;
    PyObject *description; /* owns the kernels, the constants, and the shapes below */
    int arrays, scratches, steps;
    expectation *expected;
    size_t *scratch_bytes;
    hlp_step *step;
} Call;

static void *address_of(PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) != 0) return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return address;
}

static int parse_expectation(PyObject *item, expectation *e) {
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(item, "OOOiSS", &e->type, &e->dtype, &e->logical_shape, &e->role, &shape,
                          &strides))
        return 0;
    e->rank = PyBytes_Size(shape) / sizeof(Py_ssize_t);
    e->shape = (const Py_ssize_t *)PyBytes_AsString(shape);
    e->strides = (const Py_ssize_t *)PyBytes_AsString(strides);
    return 1;
}

static int parse_step(PyObject *item, hlp_step *s) {
    PyObject *kernel, *given, *dimensions;
    if (!PyArg_ParseTuple(item, "OO!", &kernel, &PyTuple_Type, &given)) return 0;
    if (!(s->pipeline = (hlp_pipeline)PyCapsule_GetPointer(kernel, "kernel"))) return 0;
    s->count = PyTuple_Size(given);
    hlp_operand *operands = PyMem_Calloc(s->count, sizeof(hlp_operand));
    if (!(s->operands = operands)) return !!PyErr_NoMemory();
    for (hlp_operand *o = operands; o < operands + s->count; o++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(given, o - operands), "ikbbS", &o->slot, &o->offset,
                              &o->type.code, &o->type.bits, &dimensions))
            return 0;
        o->type.lanes = 1;
        o->rank = PyBytes_Size(dimensions) / sizeof(hlp_dimension);
        o->dim = (const hlp_dimension *)PyBytes_AsString(dimensions);
    }
    return 1;
}

static int parse_call(Call *self, PyObject *description) {
    PyObject *arrays, *constants, *scratches, *steps;
    if (!PyArg_ParseTuple(description, "O!O!O!O!", &PyTuple_Type, &arrays, &PyTuple_Type,
                          &constants, &PyTuple_Type, &scratches, &PyTuple_Type, &steps))
        return 0;
    self->description = Py_NewRef(description);
    self->arrays = PyTuple_Size(arrays);
    self->scratches = PyTuple_Size(scratches);
    if (self->arrays + self->scratches > MAX_SLOTS)
        return !!PyErr_Format(PyExc_ValueError, "a call takes at most %d arrays", MAX_SLOTS);

    self->expected = PyMem_Calloc(self->arrays, sizeof(expectation));
    self->scratch_bytes = PyMem_Calloc(self->scratches, sizeof(size_t));
    self->step = PyMem_Calloc(PyTuple_Size(steps), sizeof(hlp_step));
    if (!self->expected || !self->scratch_bytes || !self->step) return !!PyErr_NoMemory();
    self->steps = PyTuple_Size(steps);
    for (int i = 0; i < self->arrays; i++)
        if (!parse_expectation(PyTuple_GetItem(arrays, i), &self->expected[i])) return 0;
    for (int i = 0; i < self->scratches; i++)
        self->scratch_bytes[i] = PyLong_AsSize_t(PyTuple_GetItem(scratches, i));
    for (int i = 0; i < self->steps; i++)
        if (!parse_step(PyTuple_GetItem(steps, i), &self->step[i])) return 0;
    return !PyErr_Occurred();
}

static PyObject *call_new(PyTypeObject *type, PyObject *description, PyObject *Py_UNUSED(names)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !parse_call((Call *)self, description)) Py_CLEAR(self);
    return self;
}

static void call_dealloc(Call *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    for (int i = 0; i < self->steps; i++) PyMem_Free((void *)self->step[i].operands);
    PyMem_Free(self->step);
    PyMem_Free(self->scratch_bytes);
    PyMem_Free(self->expected);
    Py_XDECREF(self->description);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int attribute_equals(PyObject *object, PyObject *name, PyObject *expected) {
    PyObject *value = PyObject_GetAttr(object, name);
    int equal = value && PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
    Py_XDECREF(value);
    return equal;
}

static int has_layout(const Py_buffer *view, const expectation *e) {
    if (view->ndim != e->rank || (uintptr_t)view->buf % view->itemsize) return 0;
    if (e->role == OUTPUT && view->readonly) return 0;
    for (int i = 0; i < e->rank; i++)
        if (view->shape[i] != e->shape[i] ||
            (e->shape[i] > 1 && view->len && view->strides[i] != e->strides[i]))
            return 0;
    return 1;
}

/* Take a view of the array if it is as expected. Blocked data keeps its array in `data`. */
static int acquire(PyObject *object, const expectation *e, Py_buffer *view) {
    int blocked = e->logical_shape != Py_None;
    if ((PyObject *)Py_TYPE(object) != e->type) return 0;
    if (blocked && !attribute_equals(object, shape_name, e->logical_shape)) return 0;
    PyObject *array = blocked ? PyObject_GetAttr(object, data_name) : Py_NewRef(object);
    int viewed = array && attribute_equals(array, dtype_name, e->dtype) &&
                 PyObject_GetBuffer(array, view, PyBUF_STRIDES) == 0;
    Py_XDECREF(array);
    if (viewed && has_layout(view, e)) return 1;
    if (viewed) PyBuffer_Release(view);
    return 0;
}

static const char *end_of(const Py_buffer *view) {
    const char *last = view->buf;
    for (int i = 0; i < view->ndim; i++) last += (view->shape[i] - 1) * view->strides[i];
    return last + view->itemsize;
}

static int outputs_stand_alone(const Call *self, const Py_buffer *views) {
    for (int o = 0; o < self->arrays; o++) {
        if (self->expected[o].role != OUTPUT || !views[o].len) continue;
        const char *start = views[o].buf, *end = end_of(&views[o]);
        for (int i = 0; i < o; i++) {
            if (!views[i].len) continue;
            if (views[i].buf == start && self->expected[i].role == IN_PLACE_INPUT) continue;
            if ((const char *)views[i].buf < end && start < end_of(&views[i])) return 0;
        }
    }
    return 1;
}

static int run_steps(const Call *self, const Py_buffer *views, hlp_call *call, double *seconds) {
    void *memory[self->arrays + self->scratches + 1], **scratch = memory + self->arrays;
    for (int i = 0; i < self->arrays; i++) memory[i] = views[i].buf;

    int held = 0, error = 0;
    while (held < self->scratches && (scratch[held] = halide_malloc(call, self->scratch_bytes[held])))
        held++;
    if (held < self->scratches)
        error = hlp_fail(call, HLP_OUT_OF_MEMORY, "out of memory for packed weights");
    if (!error) error = hlp_execute(self->step, self->steps, memory, call, seconds);
    while (held) halide_free(call, scratch[--held]);
    return error;
}

static PyObject *run(Call *self, PyObject *const *arrays, Py_ssize_t count, double *seconds) {
    if (count != self->arrays) return PyBool_FromLong(0);
    Py_buffer views[count + 1];
    int held = 0, error = 0;
    while (held < count && acquire(arrays[held], &self->expected[held], &views[held])) held++;
    int accepted = held == count && outputs_stand_alone(self, views);

    hlp_call call = {ATOMIC_FLAG_INIT, ""};
    if (accepted) {
        PyThreadState *thread = PyEval_SaveThread();
        error = run_steps(self, views, &call, seconds);
        PyEval_RestoreThread(thread);
    } else {
        PyErr_Clear();
    }
    while (held) PyBuffer_Release(&views[--held]);
    if (!error) return PyBool_FromLong(accepted);
    return PyErr_Format(error == HLP_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_RuntimeError, "%s",
                        call.message);
}

static PyObject *call_run(Call *self, PyObject *const *arrays, Py_ssize_t count) {
    return run(self, arrays, count, NULL);
}

static PyObject *call_time(Call *self, PyObject *const *arrays, Py_ssize_t count) {
    double *seconds = count ? address_of(arrays[count - 1]) : NULL;
    return PyErr_Occurred() ? NULL : run(self, arrays, count - 1, seconds);
}

static PyObject *address(PyObject *Py_UNUSED(module), PyObject *array) {
    void *start = address_of(array);
    return PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(start);
}

static PyObject *cpu_features(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    hlp_features found = hlp_cpu_features();
    const uint32_t *w = found.word;
    return Py_BuildValue("IIIIII", w[0], w[1], w[2], w[3], w[4], w[5]);
}

static PyObject *usable_cores(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *membership = "/proc/self/cgroup", *root = "/sys/fs/cgroup";
    if (!PyArg_ParseTuple(arguments, "|ss", &membership, &root)) return NULL;
    return PyLong_FromLong(hlp_usable_cores(membership, root));
}

static PyObject *unbind(PyObject *Py_UNUSED(module), PyObject *argument) {
    long process = PyLong_AsLong(argument);
    if (process == -1 && PyErr_Occurred()) return NULL;
    hlp_unbind((int)process);
    return Py_NewRef(Py_None);
}

static PyObject *get_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(hlp_get_threads());
}

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *argument) {
    long count = PyLong_AsLong(argument);
    if (count == -1 && PyErr_Occurred()) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    hlp_set_threads((int)count);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static PyObject *lend_team(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long start, member;
    int size;
    if (!PyArg_ParseTuple(arguments, "kki", &start, &member, &size)) return NULL;
    hlp_lend_team((hlp_team){(void *)start, (void *)member, size});
    return Py_NewRef(Py_None);
}

static PyMethodDef call_methods[] = {
    {"run", (PyCFunction)(void (*)(void))call_run, METH_FASTCALL, NULL},
    {"time", (PyCFunction)(void (*)(void))call_time, METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot call_slots[] = {
    {Py_tp_new, call_new},
    {Py_tp_dealloc, call_dealloc},
    {Py_tp_methods, call_methods},
    {0},
};

static PyType_Spec call_spec = {"hlprims.runtime._native.Call", sizeof(Call), 0, Py_TPFLAGS_DEFAULT,
                                call_slots};

static PyMethodDef functions[] = {
    {"address", address, METH_O, NULL},
    {"cpu_features", cpu_features, METH_NOARGS, NULL},
    {"describe_dlpack", hlp_describe_dlpack, METH_O, NULL},
    {"get_threads", get_threads, METH_NOARGS, NULL},
    {"lend_team", lend_team, METH_VARARGS, NULL},
    {"load", load, METH_VARARGS, NULL},
    {"set_threads", set_threads, METH_O, NULL},
    {"unbind", unbind, METH_O, NULL},
    {"usable_cores", usable_cores, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    dtype_name = PyUnicode_InternFromString("dtype");
    data_name = PyUnicode_InternFromString("data");
    shape_name = PyUnicode_InternFromString("shape");
    PyObject *module = PyModule_Create(&definition), *call = PyType_FromSpec(&call_spec);
    if (!module || !call || PyModule_AddObjectRef(module, "Call", call) != 0 ||
        PyModule_AddObjectRef(module, "Kernel", (PyObject *)&PyCapsule_Type) != 0 ||
        PyModule_AddIntConstant(module, "MAX_THREADS", HLP_MAX_THREADS) != 0)
        Py_CLEAR(module);
    Py_XDECREF(call);
    return module;
}
