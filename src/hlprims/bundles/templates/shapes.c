/* Checks the shapes of a model's inputs, and finds the programs that hold for them. */
#include "model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void count_bytes(hlp_shapes *shapes) {
    for (int i = 0; i < NETWORK.inputs + NETWORK.outputs; i++) {
        hlp_port *port = &shapes->port[i];
        port->bytes = NETWORK.element_bytes[i];
        for (int axis = 0; axis < port->rank; axis++)
            port->bytes *= port->shape[axis] < 0 ? 0 : port->shape[axis];
    }
}

int hlp_open_shapes(hlp_shapes *shapes) {
    int ports = NETWORK.inputs + NETWORK.outputs;
    shapes->port = calloc(ports + 1, sizeof(hlp_port));
    shapes->axes = calloc(NETWORK.axes + NETWORK.sizes + 1, sizeof(int64_t));
    if (!shapes->port || !shapes->axes) return 0;
    shapes->sizes = shapes->axes + NETWORK.axes;
    for (int i = 0, first = 0; i < ports; first += NETWORK.port[i++].rank) {
        shapes->port[i] = NETWORK.port[i];
        shapes->port[i].shape = shapes->axes + first;
        for (int k = 0; k < NETWORK.port[i].rank; k++) shapes->axes[first + k] = NETWORK.port[i].shape[k];
    }
    shapes->are_set = 1;
    for (int i = 0; i < NETWORK.input_axes; i++)
        shapes->are_set &= NETWORK.axis[i].least == NETWORK.axis[i].most;
    return 1;
}

void hlp_close_shapes(hlp_shapes *shapes) {
    free(shapes->port);
    free(shapes->axes);
}

int hlp_holds(hlp_shapes *shapes, const hlp_case *tried) {
    for (int i = 0; i < NETWORK.input_axes; i++) {
        int64_t term = tried->axes[i];
        if (term & 1) shapes->sizes[term >> 1] = shapes->axes[i];
        if (hlp_term(term, shapes->sizes) != shapes->axes[i]) return 0;
    }
    return hlp_measure(&tried->program, shapes->sizes) >= 0;
}

int hlp_bound_outputs(hlp_shapes *shapes, const hlp_case *cases) {
    int found = 0;
    for (const hlp_case *each = cases; each->axes; each++) {
        if (!hlp_holds(shapes, each)) continue;
        for (int i = NETWORK.input_axes; i < NETWORK.axes; i++) {
            int64_t most = hlp_term(each->limits[i], shapes->sizes);
            if (!found || most > shapes->axes[i]) shapes->axes[i] = most;
        }
        found = 1;
    }
    count_bytes(shapes);
    return found;
}

void hlp_settle_outputs(hlp_shapes *shapes, const hlp_case *ran) {
    for (int i = NETWORK.input_axes; i < NETWORK.axes; i++)
        shapes->axes[i] = hlp_term(ran->axes[i], shapes->sizes);
    count_bytes(shapes);
}

static int check_axis(const int64_t *axes, int index, hlp_call *call) {
    const hlp_axis *axis = &NETWORK.axis[index];
    int64_t size = axes[index], shared = axes[axis->first];
    if (size < axis->least || size > axis->most || (size - axis->least) % axis->step)
        return hlp_fail(call, BAD_ARGUMENT, "%s is %" PRId64 ", but must be %s", axis->title, size,
                        axis->allowed);
    if (size == shared) return OK;
    return hlp_fail(call, BAD_ARGUMENT, "%s is %" PRId64 ", but must equal %s, which is %" PRId64,
                    axis->title, size, NETWORK.axis[axis->first].title, shared);
}

static int refuse(hlp_shapes *shapes, hlp_call *call) {
    const hlp_refusal *refusal = NETWORK.refusal;
    while (refusal->layer && !hlp_holds(shapes, &refusal->where)) refusal++;
    if (!refusal->layer) return hlp_fail(call, BAD_ARGUMENT, "the model cannot take these shapes");
    char text[sizeof call->message] = "";
    for (const int *axis = refusal->blamed; *axis >= 0; axis++)
        snprintf(text + strlen(text), sizeof text - strlen(text), "%s%s is %" PRId64,
                 *text ? " and " : "", NETWORK.axis[*axis].title, shapes->axes[*axis]);
    return hlp_fail(call, BAD_ARGUMENT, "%s cannot run when %s", refusal->layer, text);
}

int hlp_take_shapes(hlp_shapes *shapes, const hlp_case *cases, const int64_t *const *given,
                    hlp_call *call) {
    shapes->are_set = 0;
    for (int i = 0, index = 0; i < NETWORK.inputs; i++) {
        const hlp_port *port = &NETWORK.port[i];
        for (int k = 0; k < port->rank; k++, index++) {
            const hlp_axis *axis = &NETWORK.axis[index];
            if (!given[i] && axis->first == index && axis->least < axis->most)
                return hlp_fail(call, BAD_ARGUMENT, "a shape is null, and so %s is not known", axis->title);
            shapes->axes[index] = given[i] ? given[i][k]
                                  : axis->first < index ? shapes->axes[axis->first] : axis->least;
            if (check_axis(shapes->axes, index, call)) return BAD_ARGUMENT;
        }
    }
    return (shapes->are_set = hlp_bound_outputs(shapes, cases)) ? OK : refuse(shapes, call);
}
