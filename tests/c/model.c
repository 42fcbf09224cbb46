/* Runs the bundle "net" from several threads, and counts allocations. Link with --wrap for each. */
#include <net.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "%s: %s\n", #claim, net_error()), exit(1)))

enum { THREADS = 3, SIZE = 2 * 3 * 40 * 40 };

static atomic_int allocations;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t n) { return allocations++, __real_malloc(n); }
void *__wrap_calloc(size_t n, size_t m) { return allocations++, __real_calloc(n, m); }
void *__wrap_aligned_alloc(size_t n, size_t m) { return allocations++, __real_aligned_alloc(n, m); }

static float image[SIZE], expected[2 * 4 * 40 * 40];

static void *run_often(void *model) {
    float found[sizeof expected / sizeof(float)];
    for (int i = 0; i < 30; i++) {
        memset(found, 0xFF, sizeof found);
        CHECK(net_run(model, image, found) == NET_OK);
        CHECK(memcmp(found, expected, sizeof found) == 0);
    }
    return NULL;
}

int main(int argc, char **argv) {
    for (int i = 0; i < SIZE; i++) image[i] = i % 7 - 3;
    net_model *first, *clones[THREADS];
    CHECK(argc == 2 && net_set_num_threads(2) == NET_OK);
    CHECK(net_create(argv[0], &first) == NET_BAD_WEIGHTS && !first);
    CHECK(net_create(NULL, &first) == NET_BAD_ARGUMENT);
    CHECK(net_create(argv[1], &first) == NET_OK);
    CHECK(net_input(0)->bytes == sizeof image && net_output(0)->shape[1] == 4 && !net_input(1));
    CHECK(net_run(first, NULL, expected) == NET_BAD_ARGUMENT);
    CHECK(net_run(first, image, image + 1) == NET_BAD_ARGUMENT && strstr(net_error(), "overlaps"));
    CHECK(net_run(NULL, image, expected) == NET_BAD_ARGUMENT);

    for (int i = 0; i < THREADS; i++) CHECK(net_clone(first, &clones[i]) == NET_OK);
    CHECK(atomic_exchange(&allocations, 0) > 0);
    CHECK(net_run(first, image, expected) == NET_OK);
    net_destroy(first);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run_often, clones[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    CHECK(allocations == 0);

    CHECK(net_set_num_threads(16) == NET_OK); /* more than it has stacks for */
    run_often(clones[0]);
    for (int i = 0; i < THREADS; i++) net_destroy(clones[i]);
    fwrite(expected, sizeof expected, 1, stdout);
}
