/* What this process may use: instruction sets and cores. */
#define _GNU_SOURCE
#include "runtime.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>

hlp_features hlp_cpu_features(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    unsigned w[5] = {0}, unused, saved = 0, vendor = 0;
    __get_cpuid(0, &unused, &vendor, &unused, &unused);
    __get_cpuid(1, &unused, &unused, &w[0], &unused);
    __get_cpuid_count(7, 0, &unused, &w[1], &w[2], &unused);
    __get_cpuid_count(7, 1, &w[3], &unused, &unused, &unused);
    __get_cpuid(0x80000001, &unused, &unused, &w[4], &unused);

    /* The CPU may have registers that the OS does not save. */
    if (w[0] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if ((saved & YMM_STATE) != YMM_STATE) w[0] &= ~bit_AVX;
    if ((saved & ZMM_STATE) != ZMM_STATE) w[1] &= ~bit_AVX512F;
    return (hlp_features){{w[0], w[1], w[2], w[3], w[4], vendor == signature_AMD_ebx}};
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

hlp_features hlp_cpu_features(void) { return (hlp_features){{getauxval(AT_HWCAP)}}; }
#else
hlp_features hlp_cpu_features(void) { return (hlp_features){{0}}; }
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

/* The least quota of a cgroup and its ancestors, in the hierarchy that is mounted as `mount`. */
static long quota_along(const char *root, const char *mount, const char *path) {
    char folder[PATH_MAX];
    long least = LONG_MAX;
    for (int length = strlen(path); length >= 0; length--) {
        if (path[length] && path[length] != '/') continue;
        snprintf(folder, sizeof folder, "%s/%s%.*s", root, mount, length, path);
        long quota = quota_of(folder);
        if (quota < least) least = quota;
    }
    return least;
}

/* Linux refuses a set with room for fewer CPUs than the machine may have, and a cpu_set_t holds
 * only 1024. This is four times the most that Linux can be built for. */
enum { MAX_CPUS = 1 << 15 };
typedef cpu_set_t cpu_mask[MAX_CPUS / CPU_SETSIZE];

/* A bundle must link without -ldl, which an older C library needs for these. */
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlclose

/* If an OpenMP library has bound this thread to one of its places, add all its other places. */
static void add_places(const char *path, cpu_mask allowed) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    int (*places)(void) = dlsym(library, "omp_get_num_places");
    int (*size_of)(int) = dlsym(library, "omp_get_place_num_procs");
    void (*cpus_of)(int, int *) = dlsym(library, "omp_get_place_proc_ids");
    cpu_mask all = {0};
    int bound = 0;
    for (int place = places && size_of && cpus_of ? places() : 0; place--;) {
        cpu_mask one = {0};
        int count = size_of(place), cpus[count + 1];
        cpus_of(place, cpus);
        while (count--) CPU_SET_S(cpus[count], sizeof one, one);
        bound |= CPU_EQUAL_S(sizeof one, one, allowed);
        CPU_OR_S(sizeof all, all, all, one);
    }
    if (bound) memcpy(allowed, all, sizeof all);
    dlclose(library);
}

static int note_openmp(struct dl_phdr_info *object, size_t size, void *path) {
    const char *name = basename(object->dlpi_name);
    (void)size;
    if (!strstr(name, "libgomp") && !strstr(name, "libomp") && !strstr(name, "libiomp")) return 0;
    return snprintf(path, PATH_MAX, "%s", object->dlpi_name);
}

/* This thread's affinity, as it was before OpenMP narrowed it to a single place. */
static int allowed_cpus(cpu_mask allowed) {
    if (sched_getaffinity(0, sizeof(cpu_mask), allowed) != 0) return 0;
    char path[PATH_MAX];
    int binds = getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
                getenv("KMP_AFFINITY");
    if (binds && dlopen && dl_iterate_phdr(note_openmp, path)) add_places(path, allowed);
    return 1;
}

void hlp_unbind(int thread) {
    cpu_mask allowed;
    if (allowed_cpus(allowed)) sched_setaffinity(thread, sizeof allowed, allowed);
}

int hlp_usable_cores(const char *membership, const char *cgroup_root) {
    cpu_mask allowed;
    long cores = allowed_cpus(allowed) ? CPU_COUNT_S(sizeof allowed, allowed)
                                       : sysconf(_SC_NPROCESSORS_ONLN);

    /* Lines read "id:controllers:path". Version 2 lists no controllers. Version 1 may mount the
     * CPU's under any of these names, whatever order the line gives them in. */
    static const char *const mounts[] = {"cpu", "cpu,cpuacct", "cpuacct,cpu"};
    FILE *file = fopen(membership, "re");
    char line[PATH_MAX], listed[256];
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (!path) continue;
        snprintf(listed, sizeof listed, ",%s,", controllers);
        for (int i = 0; i <= (strstr(listed, ",cpu,") ? 3 : 0); i++) {
            long quota = quota_along(cgroup_root, i ? mounts[i - 1] : controllers, path);
            if (quota < cores) cores = quota;
        }
    }
    if (file) fclose(file);
    return cores < 1 ? 1 : cores > HLP_MAX_THREADS ? HLP_MAX_THREADS : (int)cores;
}
