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

/* Terms refer to each other by their indexes in the tree's list. */
struct term {
    enum term_kind kind;
    struct charset set;
    int32_t last_child;
    int32_t previous; /* the previous sibling */
    int32_t least;    /* with `most`, the number of repeats */
    int32_t most;
};

/* A lookahead at the very start of the pattern. */
struct lookahead {
    int32_t term;
    bool negative;
};

struct regex_tree {
    ARRAY(struct term) terms;
    int32_t root;
    ARRAY(struct lookahead) lookaheads;
};

/* Free the tree even if this fails. */
bool regex_parse(struct regex_tree *tree, const char *pattern, enum regex_extent extent,
                 enum regex_reading reading, struct budget *budget);
void regex_tree_free(struct regex_tree *tree);
