/* The `pre_tokenizer` section of tokenizer.json: steps that cut a text into words, and may respell them. */
#pragma once

#include "coordinator/text/tokenizer/normalizer.h"

/* All zeros takes the whole text as one word. */
struct pre_tokenizer {
    ARRAY(struct word_step) steps;
};

/* The caller frees the pre-tokenizer whether or not this succeeds. */
bool pre_tokenizer_read(struct pre_tokenizer *pre_tokenizer, const cJSON *root, struct error *error);
void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer);

/* One thread's use of a pre-tokenizer. Set the first four members, and leave the others zero. */
struct word_splitter {
    const struct pre_tokenizer *pre_tokenizer;
    bool (*take_word)(void *context, struct slice word); /* never given an empty one */
    void *context;
    struct error *error;
    struct buffer *texts; /* one for each step */
    struct text_matcher matcher;
};

/* Hands over the words in order, and stops at the first that is refused. */
bool word_splitter_run(struct word_splitter *splitter, struct passage passage);
void word_splitter_free(struct word_splitter *splitter);
