/* Preloaded, it stands for Linux on a machine with 4096 CPUs, of which we may use three. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>

int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *allowed) {
    if (bytes < 4096 / 8) return errno = EINVAL, -1;
    CPU_ZERO_S(bytes, allowed);
    for (int cpu = 5; cpu < 4096; cpu += 2000) CPU_SET_S(cpu, bytes, allowed);
    return 0;
}
