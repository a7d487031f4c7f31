/* Which modules a config says are quantized, and in which format. This serves estimates that open no
 * checkpoint; when there is one, its tensors decide. A config may list thousands of modules, so those that
 * differ only in their layer or expert share a rule. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/types/dtype.h"

enum {
    MODULE_MAX_RULES = 40,
    MODULE_RULE_LAYERS = 512,
    MODULE_PATTERN_BYTES = 120,
    MODULE_LAYER_MARK = '#',
};

struct module_rule {
    /* A regular expression for the start of a name, or a shell pattern for some of its dotted parts. In the
     * latter, MODULE_LAYER_MARK stands for any of `layers`. */
    char pattern[MODULE_PATTERN_BYTES];
    uint8_t layers[MODULE_RULE_LAYERS / 8]; /* a bit for each */
    int32_t is_regex;
    enum weight_format format;
};

/* The first rule that matches a module applies. */
struct module_rules {
    uint64_t hash; /* of the rules */
    int32_t count;
    enum weight_format others; /* of a layer's matrix that no rule matches */
    struct module_rule rules[MODULE_MAX_RULES];
};

/* Copies a name that is shorter than `folded`, with the mark in place of its first number and a star in place
 * of each later one. Returns that first number, or -1 if it has none. */
static inline int32_t module_fold_numbers(const char *name, char folded[MODULE_PATTERN_BYTES])
{
    int32_t layer = -1;
    while (*name) {
        size_t length = strcspn(name, ".");
        bool is_number = length > 0 && length <= 6 && strspn(name, "0123456789") == length;
        if (!is_number) {
            memcpy(folded, name, length);
            folded += length;
        } else if (layer >= 0) {
            *folded++ = '*';
        } else {
            *folded++ = MODULE_LAYER_MARK;
            layer = 0;
            for (size_t i = 0; i < length; i++)
                layer = 10 * layer + name[i] - '0';
        }
        name += length;
        if (*name)
            *folded++ = *name++;
    }
    *folded = '\0';
    return layer;
}
