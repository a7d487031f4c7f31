/* Parses a command line by a table, and prints the same table as help.
 *
 * `_` may stand for `-`, a value follows after a space or `=`, and every switch has a --no- form. Integers
 * take the suffixes k, m, g, t (powers of 1000) and K, M, G, T (powers of 1024). A text whose
 * value is named JSON can also be given key by key, as in --flag.key.inner value. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/name_list.h"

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

/* Which replies a flag changes by more than the last bits. `run-batch` resumes only if the flags that affect
 * a reply are unchanged. */
enum option_changes {
    CHANGES_NO_REPLY,
    CHANGES_ALL_REPLIES,
    CHANGES_TEMPLATED_REPLIES, /* all but plain completions */
    CHANGES_TOOL_REPLIES,      /* to requests with tools */
    CHANGES_COUNT,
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
    /* Only for a text, a switch that is off by default, or a choice whose default is its first word. */
    enum option_changes changes;
    unsigned commands; /* a bit for each command that takes it; 0 for `serve` alone */
    /* The flag has no effect, for the reason in `help`, and `field` is a `struct option_notes`. */
    bool ignored;
    /* An empty value in a config file sets this flag to "". For other flags, an empty value leaves the
     * default. */
    bool keeps_empty;
    /* For an ignored flag: NULL, or the only values (or JSON keys) that are accepted, as "first|second".
     * After a leading "!" they are the ones that are refused. */
    const char *harmless;
};

/* The ignored flags that were given, each once. */
struct option_notes {
    const struct option *items[384];
    int32_t count;
};

struct option_rows {
    ARRAY(struct option) list;
};

/* Whether one of the rows is the flag `name`, which may be NULL. */
bool option_rows_have(const struct option *rows, size_t count, const char *name);

struct option_table {
    const struct option *options;
    size_t count;
    unsigned command;
};

/* Fills `target`, whose strings then point into `arguments`. The one argument that is no flag goes to
 * `*operand`. */
bool option_parse(struct option_table table, int count, char **arguments, void *target, const char **operand,
                  struct error *error);
/* The two halves of `option_parse`. */
void option_set_defaults(struct option_table table, void *target);
bool option_take_arguments(struct option_table table, int count, char **arguments, void *target,
                           const char **operand, struct error *error);

/* The first `length` bytes of `flag` are its name, with the dashes. */
const struct option *option_find(struct option_table table, const char *flag, size_t length, bool *negated,
                                 struct error *error);
/* Only OPTION_TEXTS takes several values. They must outlive `target`. */
bool option_set(const struct option *option, struct name_list values, void *target, struct error *error);
bool option_takes_json(const struct option *option);
/* Takes ownership of heap memory that a target points to, and keeps it for as long as the arguments last. */
void *option_keep(void *block);

/* Whether two filled targets agree on one option. */
bool option_is_equal(const struct option *option, const void *first, const void *second);
/* The flags that are ignored or refused are listed only with `all`. */
void option_print_help(struct option_table table, bool all, FILE *out);

/* How many edits turn one word into the other; SIZE_MAX if it takes more than a slip of the hand explains. */
size_t option_distance(const char *typed, size_t typed_length, const char *known);
