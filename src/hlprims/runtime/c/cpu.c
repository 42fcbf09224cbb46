/* What this process may use: instruction sets and cores. */
#define _GNU_SOURCE
#include "runtime.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>

static int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int hlp_best_isa(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_SSE4_1)) return HLP_GENERIC;
    if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return HLP_SSE41;

    /* The CPU may have registers that the OS does not save. */
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return HLP_SSE41;
    if (!has(b, bit_AVX2 | bit_BMI | bit_BMI2)) return HLP_SSE41;

    unsigned skylake = bit_AVX512F | bit_AVX512CD | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
    return has(saved, ZMM_STATE) && has(b, skylake) ? HLP_AVX512 : HLP_AVX2;
}
#else
int hlp_best_isa(void) { return HLP_GENERIC; }
#endif

/* Read up to two numbers from a file, and return how many there were. */
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", first, second);
    fclose(file);
    return count;
}

/* One cgroup's quota in whole cores, in the files of version 2 or of version 1. */
static long quota_of(const char *folder) {
    long quota, period, unused;
    int found = read_numbers(folder, "cpu.max", &quota, &period) == 2 ||
                (read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                 read_numbers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
    return found && quota > 0 && period > 0 ? (quota + period - 1) / period : LONG_MAX;
}

int hlp_usable_cores(const char *membership, const char *cgroup_root) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);

    /* Lines read "id:controllers:path", and a quota on any ancestor binds too. */
    FILE *file = fopen(membership, "re");
    char line[1024], folder[PATH_MAX];
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (!path) continue;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/%s%s", cgroup_root, controllers, path);
            long quota = quota_of(folder);
            if (quota < cores) cores = quota;
        }
    }
    if (file) fclose(file);
    return cores < 1 ? 1 : cores > HLP_MAX_THREADS ? HLP_MAX_THREADS : (int)cores;
}
