/* What Python lends to a run of a model: its memory, and a way to be interrupted. */
#include "module.h"

#include <string.h>

PyTypeObject *hlp_workspace_type;

int hlp_open_rooms(hlp_rooms *rooms, int count) {
    if (count <= rooms->count) return 1;
    hlp_room *more = PyMem_Realloc(rooms->room, count * sizeof *more);
    if (!more) return !!PyErr_NoMemory();
    memset(more + rooms->count, 0, (count - rooms->count) * sizeof *more);
    *rooms = (hlp_rooms){more, count};
    return 1;
}

int hlp_handle_signals(void) {
    PyGILState_STATE state = PyGILState_Ensure();
    int has_raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return has_raised;
}

PyObject *hlp_run_bundle(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long run, model, arrays;
    if (!PyArg_ParseTuple(arguments, "kkk", &run, &model, &arrays)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int code = ((int (*)(void *, void *, hlp_poll *))run)((void *)model, (void *)arrays, hlp_handle_signals);
    PyEval_RestoreThread(thread);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(code);
}

static PyObject *view(Workspace *self, PyObject *argument) {
    long slot = PyLong_AsLong(argument), index = slot < 0 ? HLP_NO_SLOT - slot : 0;
    if (index >= self->rooms.count) return PyErr_Format(PyExc_IndexError, "no room has this slot");
    const hlp_room *room = &self->rooms.room[index];
    return PyErr_Occurred() ? NULL : PyMemoryView_FromMemory(room->memory ?: "", room->bytes, PyBUF_READ);
}

static PyObject *failed_call(Workspace *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromLong(self->failed_call);
}

static void dealloc(Workspace *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    hlp_free_rooms(&self->rooms);
    PyMem_Free(self->rooms.room);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"failed_call", (PyCFunction)failed_call, METH_NOARGS, NULL},
    {"view", (PyCFunction)view, METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec hlp_workspace_spec = {"hlprims.runtime._native.Workspace", sizeof(Workspace), 0,
                                  Py_TPFLAGS_DEFAULT, slots};
