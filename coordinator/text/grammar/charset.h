/* Sets of Unicode code points. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LAST_CODE_POINT = 0x10FFFF
};

struct code_range {
    uint32_t first;
    uint32_t last;
};

/* All zeros is empty. Free `items` when done. */
struct charset {
    struct code_range *items;
    size_t count;
    size_t capacity;
};

/* These three may leave the ranges unsorted or overlapping. */
void charset_add(struct charset *set, uint32_t first, uint32_t last);
void charset_add_all(struct charset *set, const struct charset *other);
/* `name` is a general category, such as Lu, L or Letter. False if there is none of that name. */
bool charset_add_category(struct charset *set, const char *name, size_t length);

/* These leave the set normalized: its ranges are sorted and disjoint. */
void charset_normalize(struct charset *set);
void charset_invert(struct charset *set);
void charset_intersect(struct charset *set, const struct charset *other);

/* The set must be normalized. */
bool charset_has(const struct charset *set, uint32_t code);
