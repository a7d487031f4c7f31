/* The terminals of an EBNF or Lark grammar. Each function reads one from `*text`, moves `*text` past it, and
 * adds a path for it. */
#pragma once

#include "coordinator/text/grammar/spelling.h"

struct terminal_path {
    struct builder *builder;
    struct rule *rule;
    uint32_t source;
    uint32_t target;
};

/* A quoted text. In Lark, an `i` after it ignores case, and "a".."z" is a range. */
bool ebnf_add_string(const struct terminal_path *path, const char **text, bool is_lark);
/* [a-z], [^"], or a dot for any character. */
bool ebnf_add_class(const struct terminal_path *path, const char **text);
/* Lark's /regex/. */
bool ebnf_add_regex(const struct terminal_path *path, const char **text);

/* A terminal of Lark's `common` library, by its name. */
bool ebnf_add_common(const struct terminal_path *path, const char *name, size_t length);
