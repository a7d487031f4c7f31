/* The `post_processor` section of tokenizer.json: the special tokens that go around one text, or a pair. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tokenizer/tokenizer.h"

/* All zeros adds nothing, and gives the second text type 1. */
struct pair_layout {
    struct token_list gaps[3]; /* before the first text, between the two, and after the second */
    size_t first_type_between; /* how many tokens of the middle gap have type 0 */
    bool untyped;              /* every token has type 0 */
    bool unsupported;          /* this is an error only when a pair is encoded */
};

/* All zeros adds nothing. */
struct post_processor {
    struct token_list before;
    struct token_list after;
    struct pair_layout pair;
};

/* The caller frees the post-processor whether or not this succeeds. */
bool post_processor_read(struct post_processor *processor, const cJSON *root, struct error *error);
void post_processor_free(struct post_processor *processor);
