/* The `post_processor` section of tokenizer.json: the special tokens that go around one text. */
#pragma once

#include "common/json.h"
#include "coordinator/text/tokenizer/tokenizer.h"

/* All zeros adds nothing. */
struct post_processor {
    struct token_list before;
    struct token_list after;
};

/* The caller frees the post-processor whether or not this succeeds. */
bool post_processor_read(struct post_processor *processor, const cJSON *root, struct error *error);
void post_processor_free(struct post_processor *processor);
