/* What the files of the Python module share. _native.pyi documents its interface. */
#define _GNU_SOURCE
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "runtime.h"

typedef struct {
    PyObject ob_base;
    hlp_rooms rooms; /* the first is the arena */
    int failed_call;
} Workspace;

extern PyType_Spec hlp_workspace_spec;
extern PyTypeObject *hlp_workspace_type;

/* Have at least so many, or raise and return 0. */
int hlp_open_rooms(hlp_rooms *rooms, int count);
/* Run Python's signal handlers from a thread that has released the GIL. */
hlp_poll hlp_handle_signals;

PyObject *hlp_run_bundle(PyObject *module, PyObject *arguments);
PyObject *hlp_describe_dlpack(PyObject *module, PyObject *capsule);
