#include "coordinator/text/grammar/charset.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"

#define MAX_CATEGORY_RUNS 8192

/* Code points in runs of one general category. */
static struct category_run {
    struct code_range range;
    char name[3];
} runs[MAX_CATEGORY_RUNS];
static size_t run_count;

static void find_runs(void)
{
    for (int32_t code = 0, previous = -1; code <= LAST_CODE_POINT; code++) {
        int32_t category = (int32_t)utf8proc_category(code);
        if (category != previous && run_count < MAX_CATEGORY_RUNS) {
            const char *name = utf8proc_category_string(code);
            runs[run_count++] = (struct category_run){{code, code}, {name[0], name[1]}};
        }
        runs[run_count - 1].range.last = code;
        previous = category;
    }
}

void charset_add(struct charset *set, uint32_t first, uint32_t last)
{
    ARRAY_PUSH(set, (struct code_range){first, last});
}

void charset_add_all(struct charset *set, const struct charset *other)
{
    for (size_t i = 0; i < other->count; i++)
        ARRAY_PUSH(set, other->items[i]);
}

bool charset_add_category(struct charset *set, const char *name, size_t length)
{
    static const char *const long_names[][2] = {{"Letter", "L"},
                                                {"Lowercase_Letter", "Ll"},
                                                {"Uppercase_Letter", "Lu"},
                                                {"Mark", "M"},
                                                {"Decimal_Number", "Nd"},
                                                {"Number", "N"},
                                                {"Punctuation", "P"},
                                                {"Symbol", "S"},
                                                {"Separator", "Z"}};
    for (size_t i = 0; i < COUNT_OF(long_names); i++)
        if (length == strlen(long_names[i][0]) && memcmp(name, long_names[i][0], length) == 0) {
            name = long_names[i][1];
            length = strlen(name);
        }

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_runs);
    size_t before = set->count;
    for (size_t i = 0; (length == 1 || length == 2) && i < run_count; i++)
        if (memcmp(runs[i].name, name, length) == 0)
            ARRAY_PUSH(set, runs[i].range);
    return set->count > before;
}

static int compare_ranges(const void *left, const void *right)
{
    return (int)((const struct code_range *)left)->first - (int)((const struct code_range *)right)->first;
}

void charset_normalize(struct charset *set)
{
    if (set->count < 2)
        return;
    qsort(set->items, set->count, sizeof *set->items, compare_ranges);
    struct code_range *kept = set->items;
    for (size_t i = 1; i < set->count; i++)
        if (set->items[i].first > kept->last + 1)
            *++kept = set->items[i];
        else if (set->items[i].last > kept->last)
            kept->last = set->items[i].last;
    set->count = (size_t)(kept - set->items) + 1;
}

void charset_invert(struct charset *set)
{
    charset_normalize(set);
    struct charset gaps = {0};
    uint32_t next = 0;
    for (size_t i = 0; i < set->count; i++) {
        if (set->items[i].first > next)
            charset_add(&gaps, next, set->items[i].first - 1);
        next = set->items[i].last + 1;
    }
    if (next <= LAST_CODE_POINT)
        charset_add(&gaps, next, LAST_CODE_POINT);
    free(set->items);
    *set = gaps;
}

void charset_intersect(struct charset *set, const struct charset *other)
{
    struct charset outside = {0};
    charset_add_all(&outside, other);
    charset_invert(&outside);
    charset_invert(set);
    charset_add_all(set, &outside);
    charset_invert(set);
    free(outside.items);
}

bool charset_has(const struct charset *set, uint32_t code)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (set->items[middle].last < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set->count && set->items[low].first <= code;
}
