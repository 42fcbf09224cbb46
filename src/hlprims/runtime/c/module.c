/* The call path from Python: check that the arrays are exactly as expected, then run kernels.
 *
 * Anything unexpected is declined, not explained: Python converts the arrays or finds the words.
 * _native.pyi documents the interface.
 *
 * Use none of the Py_RETURN macros: since Python 3.12 they take no reference, which 3.11 needs.
 */
#include "module.h"

#include <dlfcn.h>
#include <string.h>

enum { MAX_ARRAYS = 2048 };
enum { INPUT, IN_PLACE_INPUT, OUTPUT };

static PyObject *dtype_name, *data_name, *shape_name;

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

/* What one of the caller's arrays must look like. The shape and the strides are terms. */
typedef struct {
    PyObject *type, *dtype, *channels;
    int role, rank;
    const int64_t *shape, *strides;
} expectation;

typedef struct {
    PyObject ob_base;
    PyObject *description; /* owns the code, the kernels, the constants and the terms */
    int arrays;
    expectation *expected;
    hlp_program program;
    int64_t *measured, arena_bytes; /* the latest; the bytes are negative if there is none */
} Program;

static void *address_of(PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) != 0) return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return address;
}

static int parse_expectation(PyObject *item, expectation *e) {
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(item, "OOOiSS", &e->type, &e->dtype, &e->channels, &e->role, &shape,
                          &strides))
        return 0;
    e->rank = PyBytes_Size(shape) / sizeof(int64_t);
    e->shape = (const int64_t *)PyBytes_AsString(shape);
    e->strides = (const int64_t *)PyBytes_AsString(strides);
    return 1;
}

static int parse_program(Program *self, PyObject *description) {
    PyObject *arrays, *code, *kernels, *constants;
    if (!PyArg_ParseTuple(description, "O!SO!iiO", &PyTuple_Type, &arrays, &code, &PyTuple_Type,
                          &kernels, &self->program.given, &self->program.sizes, &constants))
        return 0;
    self->description = Py_NewRef(description);
    self->program.code = (const int64_t *)PyBytes_AsString(code);
    if ((self->arrays = PyTuple_Size(arrays)) > MAX_ARRAYS)
        return !!PyErr_Format(PyExc_ValueError, "a call takes at most %d arrays", MAX_ARRAYS);

    hlp_pipeline *pipelines = PyMem_Calloc(PyTuple_Size(kernels), sizeof(hlp_pipeline));
    self->program.pipelines = pipelines;
    self->expected = PyMem_Calloc(self->arrays, sizeof(expectation));
    self->measured = PyMem_Calloc(self->program.sizes + 1, sizeof(int64_t));
    self->arena_bytes = -1;
    if (!self->expected || !pipelines || !self->measured) return !!PyErr_NoMemory();
    for (int i = 0; i < self->arrays; i++)
        if (!parse_expectation(PyTuple_GetItem(arrays, i), &self->expected[i])) return 0;
    for (int i = 0; i < PyTuple_Size(kernels); i++)
        if (!(pipelines[i] = PyCapsule_GetPointer(PyTuple_GetItem(kernels, i), "kernel"))) return 0;
    return 1;
}

static PyObject *program_new(PyTypeObject *type, PyObject *description, PyObject *Py_UNUSED(names)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !parse_program((Program *)self, description)) Py_CLEAR(self);
    return self;
}

static void program_dealloc(Program *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyMem_Free((void *)self->program.pipelines);
    PyMem_Free(self->expected);
    PyMem_Free(self->measured);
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

static int has_channels(PyObject *blocked, PyObject *expected) {
    PyObject *shape = PyObject_GetAttr(blocked, shape_name);
    PyObject *channels = shape ? PyTuple_GetItem(shape, 1) : NULL;
    int equal = channels && PyObject_RichCompareBool(channels, expected, Py_EQ) == 1;
    Py_XDECREF(shape);
    return equal;
}

static int has_layout(const Py_buffer *view, const expectation *e, const int64_t *sizes) {
    for (int i = 0; i < e->rank; i++)
        if (view->shape[i] != hlp_term(e->shape[i], sizes) ||
            (view->shape[i] > 1 && view->len && view->strides[i] != hlp_term(e->strides[i], sizes)))
            return 0;
    return 1;
}

/* Take a view of the array if it is of the right kind. Blocked data keeps its array in `data`. */
static int acquire(PyObject *object, const expectation *e, Py_buffer *view) {
    int blocked = e->channels != Py_None;
    if ((PyObject *)Py_TYPE(object) != e->type) return 0;
    if (blocked && !has_channels(object, e->channels)) return 0;
    PyObject *array = blocked ? PyObject_GetAttr(object, data_name) : Py_NewRef(object);
    int viewed = array && attribute_equals(array, dtype_name, e->dtype) &&
                 PyObject_GetBuffer(array, view, PyBUF_STRIDES) == 0;
    Py_XDECREF(array);
    if (viewed && view->ndim == e->rank && !((uintptr_t)view->buf & (view->itemsize - 1)) &&
        !(e->role == OUTPUT && view->readonly))
        return 1;
    if (viewed) PyBuffer_Release(view);
    return 0;
}

static const char *end_of(const Py_buffer *view) {
    const char *last = view->buf;
    for (int i = 0; i < view->ndim; i++) last += (view->shape[i] - 1) * view->strides[i];
    return last + view->itemsize;
}

static int outputs_stand_alone(const Program *self, const Py_buffer *views, int count) {
    for (int o = 0; o < count; o++) {
        if (self->expected[o].role != OUTPUT || !views[o].len) continue;
        const char *start = views[o].buf, *end = end_of(&views[o]);
        for (int i = 0; i < o; i++) {
            if (!views[i].len) continue;
            int is_same = views[i].buf == start && views[i].len == views[o].len;
            if (is_same && self->expected[i].role == IN_PLACE_INPUT) continue;
            if ((const char *)views[i].buf < end && start < end_of(&views[i])) return 0;
        }
    }
    return 1;
}

static void release(Py_buffer *views, int count) {
    while (count) PyBuffer_Release(&views[--count]);
}

/* Most calls have the sizes of the one before. The GIL guards what is kept of that. */
static int64_t measure_if_new(Program *self, int64_t *sizes) {
    size_t bytes = self->program.sizes * sizeof *sizes;
    if (self->arena_bytes >= 0 && !memcmp(sizes, self->measured, self->program.given * sizeof *sizes))
        return memcpy(sizes, self->measured, bytes), self->arena_bytes;
    self->arena_bytes = hlp_measure(&self->program, sizes);
    return memcpy(self->measured, sizes, bytes), self->arena_bytes;
}

/* Measure the program at the sizes of its first arrays, and hold them if they are as expected. */
static int64_t accept(Program *self, PyObject *const *arrays, int count, Py_buffer *views,
                      int64_t *sizes) {
    int held = 0;
    for (; held < count && acquire(arrays[held], &self->expected[held], &views[held]); held++)
        for (int axis = 0; axis < views[held].ndim; axis++) {
            int64_t term = self->expected[held].shape[axis];
            if (term & 1 && term >> 1 < self->program.given) sizes[term >> 1] = views[held].shape[axis];
        }
    int64_t bytes = held < count ? HLP_BROKEN_GUARD : measure_if_new(self, sizes);
    int fits = bytes >= 0;
    for (int i = 0; i < count && fits; i++) fits = has_layout(&views[i], &self->expected[i], sizes);
    if (fits && outputs_stand_alone(self, views, count)) return bytes;
    PyErr_Clear();
    release(views, held);
    return HLP_BROKEN_GUARD;
}

static int execute_in_scratch(Program *self, int64_t *sizes, hlp_context *context, void **arena,
                              int64_t bytes) {
    if (!(*arena = bytes ? halide_malloc(context->call, bytes) : NULL) && bytes)
        return hlp_fail(context->call, HLP_OUT_OF_MEMORY, "out of memory for packed weights");
    int error = hlp_execute(&self->program, sizes, context);
    if (bytes) halide_free(context->call, *arena);
    return error;
}

static int execute_in_rooms(Program *self, int64_t *sizes, hlp_context *context, void **arena,
                            int64_t bytes) {
    int error = hlp_fit(context->rooms, 0, bytes, context->call);
    *arena = context->rooms->room[0].memory;
    error = error ?: hlp_execute(&self->program, sizes, context);
    /* A program that was the wrong one says nothing of what the right one will need. */
    if (error != HLP_BROKEN_GUARD) hlp_trim(context->rooms);
    return error;
}

static PyObject *run(Program *self, PyObject *const *arrays, Py_ssize_t count, int64_t *sizes,
                     Workspace *space, double *seconds) {
    Py_buffer views[self->arrays + 1];
    if (count != self->arrays) return Py_NewRef(Py_False);
    int64_t bytes = accept(self, arrays, count, views, sizes);
    if (bytes < 0) return Py_NewRef(Py_False);
    void *memory[count + 1];
    for (int i = 0; i < count; i++) memory[i] = views[i].buf;

    hlp_call call = {ATOMIC_FLAG_INIT, ""};
    hlp_context context = {memory, &call, space ? &space->rooms : NULL, hlp_handle_signals, seconds, -1};
    PyThreadState *thread = PyEval_SaveThread();
    int error = (space ? execute_in_rooms : execute_in_scratch)(self, sizes, &context, &memory[count], bytes);
    PyEval_RestoreThread(thread);
    release(views, count);
    if (space) space->failed_call = context.failed_call;
    if (!error || error == HLP_BROKEN_GUARD) return PyBool_FromLong(!error);
    if (error == HLP_INTERRUPTED) return NULL;
    return PyErr_Format(error == HLP_OUT_OF_MEMORY ? PyExc_MemoryError
                        : error == HLP_BAD_SIZES   ? PyExc_ValueError
                                                   : PyExc_RuntimeError,
                        "%s", call.message);
}

static PyObject *program_run(Program *self, PyObject *const *arrays, Py_ssize_t count) {
    int64_t sizes[self->program.sizes + 1];
    memset(sizes, 0, sizeof sizes);
    return run(self, arrays, count, sizes, NULL, NULL);
}

static PyObject *program_run_in(Program *self, PyObject *const *given, Py_ssize_t count) {
    if (count < 3 || Py_TYPE(given[1]) != hlp_workspace_type)
        return PyErr_Format(PyExc_TypeError, "it takes sizes, a workspace and seconds");
    Workspace *space = (Workspace *)given[1];
    space->failed_call = -1;
    void *sizes = address_of(given[0]), *seconds = given[2] == Py_None ? NULL : address_of(given[2]);
    if (PyErr_Occurred() || !hlp_open_rooms(&space->rooms, 1 + self->program.code[HLP_ROOMS])) return NULL;
    return run(self, given + 3, count - 3, sizes, space, seconds);
}

static PyObject *program_measure(Program *self, PyObject *const *given, Py_ssize_t count) {
    if (count < 1 || count > self->arrays + 1) return PyLong_FromLong(HLP_BROKEN_GUARD);
    int64_t *sizes = address_of(given[0]);
    if (!sizes) return NULL;
    Py_buffer views[count];
    int64_t bytes = accept(self, given + 1, count - 1, views, sizes);
    if (bytes >= 0) release(views, count - 1);
    return PyLong_FromLongLong(bytes);
}

static PyObject *address(PyObject *Py_UNUSED(module), PyObject *array) {
    void *start = address_of(array);
    return PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(start);
}

static PyObject *evict(PyObject *Py_UNUSED(module), PyObject *array) {
    enum { LINE = 64 };
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) != 0) return NULL;
    for (char *at = view.buf; at < (char *)view.buf + view.len; at += LINE) {
#if defined(__x86_64__)
        __builtin_ia32_clflush(at);
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" : : "r"(at) : "memory");
#endif
    }
    __sync_synchronize();
    PyBuffer_Release(&view);
    return Py_NewRef(Py_None);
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

static PyObject *forget_entropy(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    hlp_entropy = 0;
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

static PyObject *set_own_threads(PyObject *Py_UNUSED(module), PyObject *argument) {
    long count = PyLong_AsLong(argument);
    if (count == -1 && PyErr_Occurred()) return NULL;
    return PyLong_FromLong(hlp_set_own_threads((int)count));
}

static PyObject *lend_team(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long start, member;
    int size;
    if (!PyArg_ParseTuple(arguments, "kki", &start, &member, &size)) return NULL;
    hlp_lend_team((hlp_team){(void *)start, (void *)member, size});
    return Py_NewRef(Py_None);
}

static PyMethodDef program_methods[] = {
    {"measure", (PyCFunction)(void (*)(void))program_measure, METH_FASTCALL, NULL},
    {"run", (PyCFunction)(void (*)(void))program_run, METH_FASTCALL, NULL},
    {"run_in", (PyCFunction)(void (*)(void))program_run_in, METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot program_slots[] = {
    {Py_tp_new, program_new},
    {Py_tp_dealloc, program_dealloc},
    {Py_tp_methods, program_methods},
    {0},
};

static PyType_Spec program_spec = {"hlprims.runtime._native.Program", sizeof(Program), 0,
                                   Py_TPFLAGS_DEFAULT, program_slots};

static PyMethodDef functions[] = {
    {"address", address, METH_O, NULL},
    {"evict", evict, METH_O, NULL},
    {"cpu_features", cpu_features, METH_NOARGS, NULL},
    {"describe_dlpack", hlp_describe_dlpack, METH_O, NULL},
    {"forget_entropy", forget_entropy, METH_NOARGS, NULL},
    {"get_threads", get_threads, METH_NOARGS, NULL},
    {"lend_team", lend_team, METH_VARARGS, NULL},
    {"load", load, METH_VARARGS, NULL},
    {"set_own_threads", set_own_threads, METH_O, NULL},
    {"run_bundle", hlp_run_bundle, METH_VARARGS, NULL},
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
    PyObject *module = PyModule_Create(&definition), *program = PyType_FromSpec(&program_spec);
    hlp_workspace_type = (PyTypeObject *)PyType_FromSpec(&hlp_workspace_spec);
    if (!module || !program || PyModule_AddObjectRef(module, "Program", program) != 0 ||
        PyModule_AddObjectRef(module, "Workspace", (PyObject *)hlp_workspace_type) != 0 ||
        PyModule_AddObjectRef(module, "Kernel", (PyObject *)&PyCapsule_Type) != 0 ||
        PyModule_AddIntConstant(module, "MAX_THREADS", HLP_MAX_THREADS) != 0)
        Py_CLEAR(module);
    Py_XDECREF(program);
    return module;
}
