/* A Jinja interpreter that renders as transformers' sandboxed environment does. docs/chat-templates.md lists
 * what it supports. Anything else is an error with a line number. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/json.h"

/* The limits that stop a runaway template. */
struct jinja_limits {
    uint64_t steps; /* one for each node evaluated, element visited, or few bytes scanned */
    size_t memory;  /* every byte allocated, the output included */
    int32_t depth;  /* of nested nodes, macro calls and values together; bounds the C stack */
};

#define JINJA_DEFAULT_LIMITS ((struct jinja_limits){.steps = 200000000, .memory = 512 << 20, .depth = 1500})

/* Immutable once compiled, so any number of threads may render it at once. */
struct jinja_template;

/* Keeps no pointer to `source`. */
struct jinja_template *jinja_compile(const char *source, size_t length, struct error *error);
const char *jinja_source(const struct jinja_template *template);
void jinja_free(struct jinja_template *template);

/* The members of the object `variables` are the template's variables. Appends to `out` only on success. */
bool jinja_render(const struct jinja_template *template, const cJSON *variables, struct jinja_limits limits,
                  struct buffer *out, struct error *error);
