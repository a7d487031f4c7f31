/* The patterns that the reply parser looks for in each of its stages, and what each one means. They are put
 * together from a reply's syntax, each as far as it takes to be sure: a call's head counts only together with
 * the start of its arguments. */
#pragma once

#include "coordinator/text/tools/syntax.h"

enum stage {
    IN_TEXT,
    IN_TAGGED_VALUE,
    AFTER_LITERAL,
    AFTER_JSON, /* before the call's tail */
    AFTER_CALL,
    /* The rest await no pattern. */
    IN_REASONING, /* or in any other state of the reasoning cursor before the answer */
    IN_OBJECT,
    IN_JSON,
    IN_LITERAL,
    STAGE_COUNT,
};

/* A pattern that has a name in it also starts a call. */
enum meaning {
    MEANS_NOTHING, /* it is dropped from the text */
    MEANS_REASONING,
    MEANS_OBJECT,
    MEANS_JSON,
    MEANS_STRING,
    MEANS_VALUE,
    MEANS_END_OF_CALL,
    MEANS_END_OF_RUN,
};

struct awaited {
    char *pattern;
    enum meaning meaning;
    bool only_at_start; /* it could be ordinary text, so it counts only where a message starts */
    struct pattern_match match;
    bool is_alive;
};

struct awaited_list {
    struct awaited *items;
    size_t count;
    size_t capacity;
};

/* The lists must be empty. Of two patterns that match the same text, the earlier one counts. */
void awaited_build(struct awaited_list lists[STAGE_COUNT], const struct reply_syntax *syntax);
void awaited_free(struct awaited_list lists[STAGE_COUNT]);
