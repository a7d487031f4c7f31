/* A parsed regular expression. */
#pragma once

#include "coordinator/text/grammar/regex.h"

enum {
    REGEX_UNBOUNDED = -1,
    NO_TERM = -1,
};

enum term_kind {
    TERM_SET,
    TERM_SEQUENCE,
    TERM_CHOICE,
    TERM_REPEAT,
    TERM_START,
    TERM_END,
};

/* Terms name each other by their places in the tree's list. */
struct term {
    enum term_kind kind;
    struct charset set;
    int32_t last_child;
    int32_t previous; /* sibling */
    int32_t least;    /* repeats */
    int32_t most;
};

/* One at the very start of the pattern. */
struct lookahead {
    int32_t term;
    bool negative;
};

struct regex_tree {
    ARRAY(struct term) terms;
    int32_t root;
    ARRAY(struct lookahead) lookaheads;
};

/* Free the tree either way. */
bool regex_parse(struct regex_tree *tree, const char *pattern, enum regex_extent extent,
                 enum regex_reading reading, struct budget *budget);
void regex_tree_free(struct regex_tree *tree);
