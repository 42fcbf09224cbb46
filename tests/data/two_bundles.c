/* Calls two bundles, first wrongly and then rightly. */
#include <mynet.h>
#include <other.h>

#include <stdio.h>

static float ones[40 * 12 * 9], y[40], mixed[40];

static void report(int code) { printf("%d %s\n", code, mynet_error()); }

int main(void) {
    for (int i = 0; i < 40 * 12 * 9; i++) ones[i] = 1;
    for (int i = 0; i < 40; i++) mixed[i] = 1;

    report(mynet_edge(1, 1, 0, ones, ones, ones, y));
    report(mynet_edge(1, 1 << 20, 1 << 20, ones, ones, ones, y));
    report(mynet_edge(1, 1, 1, ones, ones, NULL, y));
    report(mynet_edge(1, 1, 1, y, ones, ones, y));
    report(mynet_edge_packed(1, 1, 1, ones, ones, ones, y));
    report(mynet_set_num_threads(0));

    int failed = mynet_set_num_threads(3) || other_set_num_threads(2) ||
                 mynet_edge(0, 1, 1, NULL, ones, ones, NULL) ||
                 mynet_edge(1, 1, 1, ones, ones, mixed, y) || other_mix(1, ones, ones, ones, mixed);
    printf("threads %d and %d, y %g, mix %g\n", mynet_get_num_threads(), other_get_num_threads(),
           y[39], mixed[39]);
    return failed || *other_error();
}
