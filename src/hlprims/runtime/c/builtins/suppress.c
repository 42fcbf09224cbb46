/* Non-maximum suppression. For each image and class, visit the boxes from the best score down, and
 * keep each that overlaps none of those that have been kept. */
#include "ordering.h"

enum { BOXES, SCORES, MOST, OVERLAP, THRESHOLD, ARE_CENTRED, SELECTED, CANDIDATES, KEPT, TOTAL };
enum { LANES = 8 };

typedef struct {
    float low[2], high[2], area;
} box;

/* Boxes side by side, so that the compiler compares a vector of them at once. */
typedef struct {
    float low[2][LANES], high[2][LANES], area[LANES];
} box_group;

static float smaller(float a, float b) { return a < b ? a : b; }
static float larger(float a, float b) { return a > b ? a : b; }

static box box_of(const float *given, int is_centred) {
    box made;
    for (int axis = 0; axis < 2; axis++) {
        float a = given[axis], b = given[axis + 2];
        made.low[axis] = is_centred ? a - b / 2 : smaller(a, b);
        made.high[axis] = is_centred ? a + b / 2 : larger(a, b);
    }
    made.area = (made.high[0] - made.low[0]) * (made.high[1] - made.low[1]);
    return made;
}

static int overlaps(box new, const box_group *group, int64_t count, float limit) {
    int any = 0;
    for (; count > 0 && !any; count -= LANES, group++)
        for (int i = 0; i < LANES; i++) {
            float height = smaller(group->high[0][i], new.high[0]) - larger(group->low[0][i], new.low[0]);
            float width = smaller(group->high[1][i], new.high[1]) - larger(group->low[1][i], new.low[1]);
            float shared = height * width, ratio = shared / (new.area + group->area[i] - shared);
            any |= -(height > 0) & -(width > 0) & -(ratio > limit);
        }
    return any;
}

/* The spare lanes of a group are empty boxes, which overlap nothing. */
static void keep(box new, box_group *groups, int64_t count) {
    box_group *group = groups + count / LANES;
    int lane = count % LANES;
    if (!lane) memset(group, 0, sizeof *group);
    for (int axis = 0; axis < 2; axis++)
        group->low[axis][lane] = new.low[axis], group->high[axis][lane] = new.high[axis];
    group->area[lane] = new.area;
}

int hlp_suppress_argv(void **arguments) {
    int64_t classes = SIZE(SCORES, 1), boxes = SIZE(SCORES, 2), most = *(const int64_t *)DATA(MOST);
    int has_threshold = SIZE(THRESHOLD, 0), are_centred = *(const int64_t *)DATA(ARE_CENTRED);
    float limit = *(const float *)DATA(OVERLAP), bar = has_threshold ? *(const float *)DATA(THRESHOLD) : NAN;
    if (!(limit >= 0 && limit <= 1))
        return hlp_fail(THE_CALL, HLP_ERROR, "iou_threshold is %g, but must be from 0 to 1", limit);
    int32_t (*selected)[3] = DATA(SELECTED);
    entry *candidates = DATA(CANDIDATES);
    int64_t total = 0;
    most = most < boxes ? most : boxes;
    for (int64_t row = 0; most > 0 && row < SIZE(SCORES, 0) * classes; row++) {
        const float (*given)[4] = (const float (*)[4])DATA(BOXES) + row / classes * boxes;
        const float *scores = (const float *)DATA(SCORES) + row * boxes;
        /* Only the best few are sorted at first, since as a rule they give enough. */
        for (int64_t asked = 2 * most, seen = 0, kept = 0;; asked *= 8) {
            asked = asked < boxes ? asked : boxes;
            int64_t found = select_best(ARRAY(SCORES), row * boxes, boxes, asked, 1, bar, candidates);
            for (; seen < found && kept < most; seen++) {
                int64_t index = candidates[seen].index;
                box new = box_of(given[index], are_centred);
                if (has_threshold && !(scores[index] > bar)) continue; /* Either is NaN. */
                if (overlaps(new, DATA(KEPT), kept, limit)) continue;
                keep(new, DATA(KEPT), kept++);
                memcpy(selected[total++], (int32_t[]){row / classes, row % classes, index}, sizeof *selected);
            }
            if (kept == most || found < asked || asked == boxes) break;
        }
    }
    *(int64_t *)DATA(TOTAL) = total;
    return 0;
}
