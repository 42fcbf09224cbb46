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

/* The slots of its steps are the inputs, the outputs, the arena and the packed weights. */
typedef struct {
    hlp_program program;
    int constants;
    const hlp_constant *constant; /* in the order of the file */
    size_t packed_bytes, scratch_bytes;
} hlp_variant;

/* The start of the weights file. The blocks follow it, each a whole number of cache lines. */
typedef struct {
    char magic[8];
    uint64_t format, bytes, sums[2], reserved[3];
} hlp_weights_head;

typedef struct {
    int inputs, outputs, blocks;
    const hlp_port *port;
    const size_t *alignment; /* of each port */
    const size_t *block_bytes;
    hlp_weights_head head;
    const hlp_variant *variant; /* one for each target */
} hlp_network;

extern const hlp_network hlp_the_network;
int hlp_move_argv(void **), hlp_iota_argv(void **), hlp_positions_argv(void **);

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

/* The work behind the functions of the header. */
typedef struct hlp_model hlp_model;
int hlp_create(const char *weights, hlp_model **model);
int hlp_clone(const hlp_model *model, hlp_model **clone);
int hlp_run_model(hlp_model *model, void *const *arrays);
void hlp_destroy(hlp_model *model);
const void *hlp_port_at(int index, int first, int count);

#endif
