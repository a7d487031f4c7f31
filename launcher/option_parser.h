/* Parses a command line by a table, and prints the same table as help.
 *
 * `_` may stand for `-`, a value follows after a space or `=`, and every switch has a --no- form. Integers
 * take the suffixes k, m, g, t (powers of 1000) and K, M, G, T (powers of 1024). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "common/error.h"

enum option_type {
    OPTION_SWITCH,    /* bool */
    OPTION_INTEGER,   /* int32_t */
    OPTION_AUTOMATIC, /* int32_t, where "auto" and -1 give 0 */
    OPTION_BYTES,     /* int64_t, where "auto" gives 0 */
    OPTION_NUMBER,    /* double */
    OPTION_CHOICE,    /* int32_t: the place in `value_name`, which is "first|second|third=synonym" */
    OPTION_SHARES,    /* struct shares: numbers with commas between */
    OPTION_TEXT,      /* const char * */
    OPTION_TEXTS,     /* struct name_list: all arguments up to the next flag */
};

struct option {
    const char *name; /* without its dashes; NULL makes `help` a heading */
    const char *value_name;
    size_t field;         /* offsetof */
    const char *fallback; /* parsed like a value; NULL leaves zero */
    const char *help;
    double lowest;
    double highest;
    const char *alias; /* with its dashes */
    enum option_type type;
    unsigned commands; /* a bit for each command that takes it; 0 for `serve` alone */
};

struct option_table {
    const struct option *options;
    size_t count;
    unsigned command;
};

/* Fills `target`, whose strings then point into `arguments`. The one argument that is no flag goes to
 * `*operand`. */
bool option_parse(struct option_table table, int count, char **arguments, void *target, const char **operand,
                  struct error *error);
/* Whether two filled targets agree on one option. */
bool option_is_equal(const struct option *option, const void *first, const void *second);
void option_print_help(struct option_table table, FILE *out);

/* How many edits turn one word into the other. */
size_t option_distance(const char *typed, size_t typed_length, const char *known);
