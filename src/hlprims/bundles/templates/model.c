/* Loads a model's weights, packs them for this CPU, and runs its steps. */
#define _GNU_SOURCE
#include "model.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define NEW_CALL {ATOMIC_FLAG_INIT, ""}

enum { HUGE_PAGE = 2 << 20 };

/* The packed weights, which an instance shares with its clones. */
typedef struct {
    atomic_int users;
    char *memory;
} weights;

struct hlp_model {
    hlp_stacks stacks;
    const hlp_variant *variant;
    hlp_shapes shapes;
    weights *packed;
    char *arena;
    hlp_rooms rooms;
    atomic_uint runner; /* the generation of the process that is running it, or 0 */
};

/* A run that a fork interrupts never ends in the child, which knows it by its older generation. */
static unsigned generation = 1;
static void count_fork(void) { generation++; }
__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, count_fork); }

static char *allocate(size_t bytes) {
    size_t unit = bytes < HUGE_PAGE ? CACHE_LINE : HUGE_PAGE;
    char *memory = aligned_alloc(unit, (bytes / unit + 1) * unit);
    if (memory && unit == HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static hlp_context context_of(hlp_model *model, void *const *memory, hlp_poll *poll) {
    return (hlp_context){memory, &model->stacks.call, &model->rooms, poll};
}

static int execute(hlp_model *model, const hlp_program *program, hlp_context context, hlp_call *call) {
    model->stacks.call = (hlp_call)NEW_CALL;
    int error = hlp_execute(program, model->shapes.sizes, &context);
    if (!error || error == HLP_BROKEN_GUARD) return error;
    return hlp_fail(call, error == HLP_OUT_OF_MEMORY ? OUT_OF_MEMORY : KERNEL_FAILED, "%s",
                    model->stacks.call.message);
}

/* Fletcher's two sums, of 32-bit words into 64 bits. */
static void add_to_sums(uint64_t sums[2], const uint32_t *words, size_t count) {
    uint64_t first = sums[0], second = sums[1];
    for (size_t i = 0; i < count; i++) second += first += words[i];
    sums[0] = first, sums[1] = second;
}

static int check_head(FILE *file, hlp_call *call) {
    hlp_weights_head head;
    if (!fread(&head, sizeof head, 1, file) || memcmp(head.magic, NETWORK.head.magic, 8))
        return hlp_fail(call, BAD_WEIGHTS, "this is not a weights file, or its start is damaged");
    if (memcmp(&head, &NETWORK.head, sizeof head))
        return hlp_fail(call, BAD_WEIGHTS, "the weights file is another model's, or is damaged");
    return OK;
}

/* One block at a time, so that only the packed form is ever whole in memory. */
static int read_blocks(hlp_model *model, FILE *file, char *block, hlp_call *call) {
    const hlp_constant *next = model->variant->constant, *end = next + model->variant->constants;
    uint64_t sums[2] = {0, 0};
    for (int i = 0; i < NETWORK.blocks; i++) {
        size_t bytes = NETWORK.block_bytes[i];
        if (fread(block, 1, bytes, file) < bytes)
            return hlp_fail(call, BAD_WEIGHTS, "the weights file is truncated");
        add_to_sums(sums, (const uint32_t *)block, bytes / sizeof(uint32_t));
        for (; next < end && next->stored == i; next++) {
            void *memory[] = {block, model->packed->memory + next->offset};
            int error = next->packing.code
                            ? execute(model, &next->packing, context_of(model, memory, NULL), call)
                            : (memcpy(memory[1], block, bytes), OK);
            if (error) return error;
        }
    }
    if (memcmp(sums, NETWORK.head.sums, sizeof sums) || fgetc(file) != EOF)
        return hlp_fail(call, BAD_WEIGHTS, "the weights file is damaged: its checksum is wrong");
    return OK;
}

static int load(hlp_model *model, const char *path, hlp_call *call) {
    FILE *file = fopen(path, "rbe");
    if (!file) return hlp_fail(call, BAD_WEIGHTS, "cannot open the weights (%m): %s", path);
    size_t largest = 0;
    for (int i = 0; i < NETWORK.blocks; i++)
        if (NETWORK.block_bytes[i] > largest) largest = NETWORK.block_bytes[i];
    char *block = allocate(largest);
    if ((model->packed = malloc(sizeof(weights))))
        *model->packed = (weights){1, allocate(model->variant->packed_bytes)};
    int error = block && model->packed && model->packed->memory
                    ? check_head(file, call) ?: read_blocks(model, file, block, call)
                    : hlp_fail(call, OUT_OF_MEMORY, "out of memory for the weights");
    free(block);
    fclose(file);
    return error;
}

static int open_model(const hlp_variant *variant, hlp_model **made, hlp_call *call) {
    hlp_model *model = *made = calloc(1, sizeof(hlp_model));
    if (model && hlp_open_shapes(&model->shapes) && (model->arena = allocate(variant->arena_bytes)) &&
        hlp_open_stacks(&model->stacks, variant->scratch_bytes) &&
        (model->rooms.room = calloc(NETWORK.rooms + 1, sizeof(hlp_room))))
        return model->variant = variant, model->rooms.count = NETWORK.rooms + 1, OK;
    return hlp_fail(call, OUT_OF_MEMORY, "out of memory for an instance");
}

static int close_if_failed(const char *function, hlp_model **model, hlp_call *call, int error) {
    if (error && model) hlp_destroy(*model), *model = NULL;
    return hlp_report(function, call, error);
}

static int do_nothing(void *call, int index, uint8_t *closure) { return 0; }

static int create(int target, const char *path, hlp_model **model, hlp_call *call) {
    int error = open_model(&NETWORK.variant[target], model, call) ?: load(*model, path, call);
    /* This starts the threads, which the first run would otherwise allocate. */
    return error ?: halide_do_par_for(call, do_nothing, 0, 2, NULL);
}

int hlp_create(const char *path, hlp_model **model) {
    hlp_call call = NEW_CALL;
    if (model) *model = NULL;
    int target, error = path && model ? hlp_choose_target(&call, &target)
                                      : hlp_fail(&call, BAD_ARGUMENT, "an argument is null");
    return close_if_failed("create", model, &call, error ?: create(target, path, model, &call));
}

int hlp_clone(const hlp_model *model, hlp_model **clone) {
    hlp_call call = NEW_CALL;
    if (clone) *clone = NULL;
    int error = model && clone ? open_model(model->variant, clone, &call)
                               : hlp_fail(&call, BAD_ARGUMENT, "an argument is null");
    if (!error) ((*clone)->packed = model->packed)->users++;
    return close_if_failed("clone", clone, &call, error);
}

void hlp_destroy(hlp_model *model) {
    if (!model) return;
    if (model->packed && --model->packed->users == 0) {
        free(model->packed->memory);
        free(model->packed);
    }
    hlp_close_stacks(&model->stacks);
    hlp_close_shapes(&model->shapes);
    hlp_free_rooms(&model->rooms);
    free(model->rooms.room);
    free(model->arena);
    free(model);
}

/* Tell whether an array is an output that the instance has lent, which a run would overwrite. */
static int is_within(const hlp_model *model, uintptr_t start) {
    int is_in = start - (uintptr_t)model->arena < (size_t)model->variant->arena_bytes;
    for (const hlp_room *room = model->rooms.room; room < model->rooms.room + model->rooms.count; room++)
        is_in |= start - (uintptr_t)room->memory < room->bytes;
    return is_in;
}

static int check_arrays(const hlp_model *model, void *const *arrays, hlp_call *call) {
    const hlp_port *port = model->shapes.port;
    for (int i = 0; i < NETWORK.inputs + NETWORK.outputs; i++) {
        uintptr_t start = (uintptr_t)arrays[i];
        if ((port[i].bytes || NETWORK.is_lent[i]) && (!start || start % NETWORK.element_bytes[i]))
            return hlp_fail(call, BAD_ARGUMENT, "%s is %s", port[i].name,
                            start ? "not aligned for its type" : "null");
        if (port[i].bytes && is_within(model, start))
            return hlp_fail(call, BAD_ARGUMENT, "%s lies in the instance, so copy it first", port[i].name);
        for (int k = 0; k < i && i >= NETWORK.inputs && port[i].bytes; k++) {
            uintptr_t other = (uintptr_t)arrays[k];
            if (port[k].bytes && other < start + port[i].bytes && start < other + port[k].bytes)
                return hlp_fail(call, BAD_ARGUMENT, "%s overlaps %s", port[i].name, port[k].name);
        }
    }
    return OK;
}

static int occupy(hlp_model *model, hlp_call *call) {
    if (!model) return hlp_fail(call, BAD_ARGUMENT, "the model is null");
    unsigned runner = atomic_exchange(&model->runner, generation);
    if (runner == generation)
        return hlp_fail(call, BAD_ARGUMENT, "another thread is running this instance; clone it");
    for (int i = 0; runner && i < model->stacks.count; i++) model->stacks.is_taken[i] = 0;
    return OK;
}

static int release(hlp_model *model, int error) { return model->runner = 0, error; }

int hlp_set_shapes(hlp_model *model, const int64_t *const *given) {
    hlp_call call = NEW_CALL;
    int error = occupy(model, &call)
                    ?: release(model, hlp_take_shapes(&model->shapes, model->variant->cases, given, &call));
    return hlp_report("set_shapes", &call, error);
}

const hlp_port *hlp_result(const hlp_model *model, int index) {
    int is_known = model && model->shapes.are_set && index >= 0 && index < NETWORK.outputs;
    return is_known ? &model->shapes.port[NETWORK.inputs + index] : NULL;
}

static void lend_outputs(const hlp_case *ran, const int64_t *sizes, const hlp_context *context,
                         void *const *arrays) {
    const int64_t *place = ran->places;
    for (int i = NETWORK.inputs; i < NETWORK.inputs + NETWORK.outputs; i++, place += 2) {
        if (!NETWORK.is_lent[i]) continue;
        const char *start = hlp_slot(context, place[0]);
        *(const void **)arrays[i] = start ? start + hlp_term(place[1], sizes) : NULL;
    }
}

static int run(hlp_model *model, void *const *arrays, hlp_poll *poll, hlp_call *call) {
    hlp_shapes *shapes = &model->shapes;
    if (!shapes->are_set) return hlp_fail(call, BAD_ARGUMENT, "the inputs' shapes have not been set");
    hlp_bound_outputs(shapes, model->variant->cases);
    if (check_arrays(model, arrays, call)) return BAD_ARGUMENT;
    int ports = NETWORK.inputs + NETWORK.outputs, slot = 0, error = HLP_BROKEN_GUARD;
    void *memory[ports + 2];
    for (int i = 0; i < ports; i++)
        if (!NETWORK.is_lent[i]) memory[slot++] = arrays[i];
    memory[slot] = model->arena;
    memory[slot + 1] = model->packed->memory;
    hlp_context context = context_of(model, memory, poll);
    hlp_entropy = 0;
    /* A size that depends on data may show, on the way, that another program is the right one. */
    const hlp_case *each = model->variant->cases;
    for (; each->axes; each++)
        if (hlp_holds(shapes, each) && (error = execute(model, &each->program, context, call)) != HLP_BROKEN_GUARD)
            break;
    hlp_trim(&model->rooms);
    if (error == HLP_BROKEN_GUARD)
        return hlp_fail(call, KERNEL_FAILED,
                        "the sizes that follow from these data are too large, negative, or do not fit together");
    if (!error) hlp_settle_outputs(shapes, each), lend_outputs(each, shapes->sizes, &context, arrays);
    return error;
}

int hlp_run_model(hlp_model *model, void *const *arrays, hlp_poll *poll) {
    hlp_call call = NEW_CALL;
    return hlp_report("run", &call, occupy(model, &call) ?: release(model, run(model, arrays, poll, &call)));
}

const void *hlp_port_at(int index, int first, int count) {
    return index >= 0 && index < count ? &NETWORK.port[first + index] : NULL;
}

/* The interface for Python, in formats 2 and 3, with `clone`, `destroy` and `error` of the header. Later
 * releases load today's bundles through it, so it is frozen. The names get the bundle's as a
 * prefix. */

void hlp_format2_share_pool(hlp_parallel_for *theirs) { hlp_pool = theirs; }

int hlp_format2_create(const char *name, const char *path, hlp_model **model) {
    hlp_call call = NEW_CALL;
    int target = 0;
    while (hlp_targets[target].name && strcmp(hlp_targets[target].name, name)) target++;
    int error = hlp_targets[target].is_built ? create(target, path, model, &call)
                                             : hlp_fail(&call, UNSUPPORTED_CPU, "no code for %s", name);
    return close_if_failed("create", model, &call, error);
}

int hlp_format2_run(hlp_model *model, void *const *arrays) { return hlp_run_model(model, arrays, NULL); }

int hlp_format3_run(hlp_model *model, void *const *arrays, hlp_poll *poll) {
    return hlp_run_model(model, arrays, poll);
}

int hlp_format3_set_shapes(hlp_model *model, const int64_t *const *given) {
    return hlp_set_shapes(model, given);
}

const int64_t *hlp_format3_shape(hlp_model *model, int output) { return hlp_result(model, output)->shape; }
