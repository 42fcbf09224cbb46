/* Reads a DLPack capsule. NumPy's own reader lacks bfloat16, and before 2.2.5 it cannot write. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <stdint.h>

/* DLPack's DLTensor, with which an unversioned capsule starts. */
typedef struct {
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} tensor;

/* DLPack's DLManagedTensorVersioned. */
typedef struct {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    tensor tensor;
} versioned;

enum { READ_ONLY = 1 };

static PyObject *numbers(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(values ? count : 0);
    for (int i = 0; tuple && values && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

/* The capsule is not consumed, so it goes on owning the memory. */
PyObject *hlp_describe_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const versioned *managed = NULL;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed && managed->major != 1)
        return PyErr_Format(PyExc_BufferError, "its DLPack version is %u, not 1", managed->major);
    const tensor *t = managed ? &managed->tensor : PyCapsule_GetPointer(capsule, "dltensor");
    if (!t) return NULL;
    return Py_BuildValue("iK(iii)NNN", t->device_type,
                         (unsigned long long)(uintptr_t)t->data + t->byte_offset, t->code, t->bits,
                         t->lanes, numbers(t->shape, t->rank), numbers(t->strides, t->rank),
                         PyBool_FromLong(managed && managed->flags & READ_ONLY));
}
