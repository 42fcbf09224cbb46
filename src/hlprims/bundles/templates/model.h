/* A model's bundle describes it in these tables, and model.c runs it from there. */
#ifndef HLPRIMS_MODEL_H
#define HLPRIMS_MODEL_H

#include "bundle.h"

/* The header's struct for an input or an output has this layout. */
typedef struct {
    const char *name, *dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
} hlp_port;

/* A constant as a target's kernels read it. */
typedef struct {
    int stored;       /* the block of the weights file that it is made from */
    size_t offset;    /* in the packed weights */
    hlp_program packing; /* from slot 0 to slot 1, or with no code if it is a plain copy */
} hlp_constant;

/* A program, whose slots are the inputs, the outputs that are not lent, the arena and the packed
 * weights. */
typedef struct {
    const int64_t *axes;   /* the term of each; null at the end of a list */
    const int64_t *limits; /* the same, but with the most that it can be where data decide */
    const int64_t *places; /* each output's slot, and the term of its offset */
    hlp_program program;
} hlp_case;

/* Sizes that a layer cannot take. */
typedef struct {
    const char *layer; /* null at the end of the list */
    const int *blamed; /* axes, up to a -1 */
    hlp_case where;
} hlp_refusal;

/* An input's axis. Axes are numbered through all the inputs, and then through the outputs. */
typedef struct {
    const char *title, *allowed;
    int64_t least, most, step;
    int first; /* the first axis that shares its size */
} hlp_axis;

/* What one target runs. */
typedef struct {
    const hlp_case *cases;
    int constants;
    const hlp_constant *constant; /* in the order of the file */
    size_t arena_bytes, packed_bytes, scratch_bytes;
} hlp_variant;

/* The start of the weights file. The blocks follow it, each a whole number of cache lines. */
typedef struct {
    char magic[8];
    uint64_t format, bytes, sums[2], reserved[3];
} hlp_weights_head;

typedef struct {
    int inputs, outputs, blocks, input_axes, axes;
    int sizes, rooms;            /* the most that any program has */
    const hlp_port *port;        /* each at its largest */
    const size_t *element_bytes; /* of each port */
    const char *is_lent;         /* whether it stays in the instance, and the caller gets its address */
    const hlp_axis *axis;
    const hlp_refusal *refusal;
    const size_t *block_bytes;
    hlp_weights_head head;
    const hlp_variant *variant; /* one for each target */
} hlp_network;

extern const hlp_network hlp_the_network;
#define NETWORK hlp_the_network

/* Kernels take their scratch from these, one for each thread that is at work. */
typedef struct {
    hlp_call call; /* first, so that the context that kernels pass on leads here */
    int count;
    size_t bytes;
    char *memory;
    atomic_bool *is_taken;
} hlp_stacks;

int hlp_open_stacks(hlp_stacks *stacks, size_t bytes);
void hlp_close_stacks(hlp_stacks *stacks);

/* An instance's present shapes. */
typedef struct {
    hlp_port *port;
    int64_t *axes, *sizes; /* what the ports' shapes point into; a program's table */
    int are_set;
} hlp_shapes;

int hlp_open_shapes(hlp_shapes *shapes);
void hlp_close_shapes(hlp_shapes *shapes);
int hlp_take_shapes(hlp_shapes *shapes, const hlp_case *cases, const int64_t *const *given,
                    hlp_call *call);
/* Measure a program, and tell whether it is for the inputs' shapes. */
int hlp_holds(hlp_shapes *shapes, const hlp_case *tried);
/* Give the outputs the most that any program may write. Return 0 if none holds. */
int hlp_bound_outputs(hlp_shapes *shapes, const hlp_case *cases);
void hlp_settle_outputs(hlp_shapes *shapes, const hlp_case *ran);

/* The work behind the functions of the header. */
typedef struct hlp_model hlp_model;
int hlp_create(const char *weights, hlp_model **model);
int hlp_clone(const hlp_model *model, hlp_model **clone);
int hlp_set_shapes(hlp_model *model, const int64_t *const *given);
const hlp_port *hlp_result(const hlp_model *model, int index);
int hlp_run_model(hlp_model *model, void *const *arrays, hlp_poll *poll);
void hlp_destroy(hlp_model *model);
const void *hlp_port_at(int index, int first, int count);

#endif
