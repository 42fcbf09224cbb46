/* Memory that grows while a program runs, and shrinks when runs no longer need it.
 *
 * Each room is a mapping of its own. So it grows without a copy, pages that no step reaches cost
 * nothing, and what it gives up goes back to the system.
 */
#define _GNU_SOURCE
#include "runtime.h"

#include <sys/mman.h>
#include <unistd.h>

enum { UNIT = 4096, HUGE_PAGES_FROM = 4 << 20 };
/* Rooms stay as they are if they hold little, or if the latest run needed a fair share of them. */
enum { KEPT_BYTES = 32 << 20, KEPT_FACTOR = 4 };

static int resize(hlp_room *room, size_t bytes) {
    bytes = (bytes + UNIT - 1) / UNIT * UNIT;
    if (bytes == room->bytes) return 1;
    void *memory = !bytes        ? (munmap(room->memory, room->bytes), NULL)
                   : room->bytes ? mremap(room->memory, room->bytes, bytes, MREMAP_MAYMOVE)
                                 : mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 0;
    if (bytes >= HUGE_PAGES_FROM) madvise(memory, bytes, MADV_HUGEPAGE);
    room->memory = memory, room->bytes = bytes;
    return 1;
}

int hlp_fit(hlp_rooms *rooms, int index, size_t bytes, hlp_call *call) {
    hlp_room *room = &rooms->room[index];
    if (bytes > room->bytes) {
        /* The system would promise more than it has, and later end the process. */
        size_t total = bytes, most = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
        for (int i = 0; i < rooms->count; i++) total += i == index ? 0 : rooms->room[i].needed;
        int can_double = 2 * room->bytes > bytes;
        if (total > most || !((can_double && resize(room, 2 * room->bytes)) || resize(room, bytes)))
            return hlp_fail(call, HLP_OUT_OF_MEMORY, "out of memory: this run needs %zu bytes", total);
    }
    if (bytes > room->needed) room->needed = bytes;
    return 0;
}

void hlp_trim(hlp_rooms *rooms) {
    size_t held = 0, needed = 0;
    hlp_room *end = rooms->room + rooms->count;
    for (hlp_room *room = rooms->room; room < end; room++) held += room->bytes, needed += room->needed;
    for (hlp_room *room = rooms->room; room < end; room++->needed = 0)
        if (held > KEPT_BYTES && held / KEPT_FACTOR > needed) resize(room, room->needed);
}

void hlp_free_rooms(hlp_rooms *rooms) {
    for (int i = 0; i < rooms->count; i++) resize(&rooms->room[i], 0);
}
