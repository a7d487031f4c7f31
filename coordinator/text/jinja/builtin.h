/* Filters, tests, methods and global functions. Each is one row of a table, and all are called the same
 * way. */
#pragma once

#include "coordinator/text/jinja/value.h"

enum {
    BUILTIN_MAX_PARAMETERS = 4
};

/* The arguments as written in a call. All zeros means none. */
struct arguments {
    struct list positional;
    struct dict keywords;
};

struct call {
    struct context *context;
    struct value self; /* the value that is filtered or tested, or that precedes the dot */
    int variant;
    struct value arguments[BUILTIN_MAX_PARAMETERS]; /* by parameter; VALUE_MISSING if not passed */
    struct arguments rest; /* all arguments, for a builtin whose parameters are "*" */
};

struct builtin {
    const char *name; /* NULL ends a table */
    struct value (*run)(const struct call *call);
    const char *parameters; /* names separated by spaces, with `?` after the optional ones; or "*" */
    int variant;            /* tells apart the rows that share `run` */
};

extern const struct builtin jinja_scalar_filters[];
extern const struct builtin jinja_sequence_filters[];
extern const struct builtin jinja_tests[];
extern const struct builtin jinja_globals[];

/* These return NULL for an unknown name. */
const struct builtin *jinja_find_builtin(const struct builtin *table, struct text name);
const struct builtin *jinja_find_filter(struct text name);
const struct builtin *jinja_find_test(struct text name);
const struct builtin *jinja_find_method(struct value self, struct text name);
/* Fails with the error that there is no `what` of this name. */
void jinja_unknown(struct context *context, const char *what, struct text name) __attribute__((noreturn));

/* A function value that remembers its `self`. */
struct value jinja_bind(struct context *context, const struct builtin *builtin, struct value self);
struct value jinja_call_builtin(struct context *context, const struct builtin *builtin, struct value self,
                                const struct arguments *arguments);

/* An optional integer argument. */
static inline int64_t integer_argument(const struct call *call, int index, int64_t otherwise)
{
    return is_given(call->arguments[index]) ? jinja_expect_integer(call->context, call->arguments[index])
                                            : otherwise;
}

/* A string that is markup if `self` is. */
static inline struct value like_self(const struct call *call, struct text text)
{
    return (struct value){.kind = VALUE_STRING, .markup = call->self.markup, .text = text};
}
