/* Sorting and selecting among float32, float64, int64 or uint64. Equal numbers keep their order. */
#include "builtin.h"

#include <math.h>

typedef struct {
    uint64_t key;
    int64_t index;
} entry;

/* Return a key that orders as the numbers do. Both zeros are equal, and NaN is the largest. */
static inline uint64_t key_of(const hlp_buffer *array, int64_t index) {
    const uint64_t sign = (uint64_t)1 << 63;
    if (array->type.code != FLOAT)
        return ((const uint64_t *)array->host)[index] ^ (array->type.code == SIGNED ? sign : 0);
    union { double number; int64_t bits; } real = {
        array->type.bits == 32 ? ((const float *)array->host)[index] : ((const double *)array->host)[index]};
    if (isnan(real.number)) return UINT64_MAX - 1;
    return real.bits < 0 ? -(uint64_t)real.bits : real.bits ^ sign;
}

/* Put an entry among `count` that are sorted. */
static inline void insert(entry *sorted, int64_t count, entry new) {
    for (; count && new.key < sorted[count - 1].key; count--) sorted[count] = sorted[count - 1];
    sorted[count] = new;
}

/* A merge sort, with room in `spare` for half of the entries. */
static void sort(entry *entries, int64_t count, entry *spare) {
    if (count <= 4) {
        for (int64_t i = 1; i < count; i++) insert(entries, i, entries[i]);
        return;
    }
    int64_t half = count / 2;
    sort(entries, half, spare);
    sort(entries + half, count - half, spare);
    if (entries[half - 1].key <= entries[half].key) return;
    memcpy(spare, entries, half * sizeof(entry));
    const entry *left = spare, *right = entries + half, *end = entries + count;
    while (left < spare + half && right < end) {
        int is_right = right->key < left->key; /* No branch could predict this. */
        *entries++ = *(is_right ? right : left);
        right += is_right, left += !is_right;
    }
    memcpy(entries, left, (spare + half - left) * sizeof(entry));
}

enum { FEW = 16, BLOCK = 16 };

/* Find the `k` largest of `count` numbers from `start` on, or with a `sign` of -1 the smallest, and
 * return how many there are. Float32 that is not past `bar` may be left out; with NaN, none is.
 *
 * Candidates collect in `best` until there are twice as many as are wanted. The better half then
 * raises the bar. So `best` has room for 2 k entries, and after those for k more to sort with.
 */
static inline int64_t select_best(const hlp_buffer *array, int64_t start, int64_t count, int64_t k,
                                  float sign, float bar, entry *best) {
    const float *floats = array->type.bits == 32 ? (const float *)array->host + start : NULL;
    uint64_t flip = sign > 0 ? UINT64_MAX : 0;
    int64_t found = 0, has_k = 0;
    for (int64_t first = 0; first < count; first += BLOCK) {
        int64_t end = first + BLOCK < count ? first + BLOCK : count;
        if (floats && end == first + BLOCK) {
            int any = 0; /* The compiler makes vectors of this loop, where most numbers end. */
            for (int i = 0; i < BLOCK; i++) any |= -!(floats[first + i] * sign <= bar);
            if (!any) continue;
        }
        for (int64_t i = first; i < end; i++) {
            if (floats && floats[i] * sign <= bar) continue;
            entry new = {key_of(array, start + i) ^ flip, i};
            if (has_k && new.key >= best[k - 1].key) continue;
            if (k <= FEW) insert(best, found++, new);
            else best[found++] = new;
            if (found < (k <= FEW ? k : 2 * k)) continue;
            if (k > FEW) sort(best, found, best + 2 * k);
            found = k, has_k = 1;
            if (floats) bar = floats[best[k - 1].index] * sign;
        }
    }
    sort(best, found, best + 2 * k);
    return found < k ? found : k;
}
