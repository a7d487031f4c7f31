/* The `added_tokens` section of tokenizer.json: tokens that are found in the text before the model sees
 * it. */
#pragma once

#include "coordinator/text/tokenizer/normalizer.h"
#include "coordinator/text/tokenizer/pair_map.h"
#include "coordinator/text/tokenizer/token_table.h"

struct added_token {
    int32_t id;
    bool special;
    bool normalized;  /* found in the text after normalizing, not before */
    bool single_word; /* only where no word character touches it */
    bool strip_left;  /* takes the white space before it */
    bool strip_right;
};

/* All zeros has no tokens. */
struct added_tokens {
    ARRAY(struct added_token) tokens;
    struct token_table contents;  /* as in the file */
    struct token_table spellings; /* as they are matched: the same, or normalized */
    struct pair_map positions;    /* (id, 0) to its place in `tokens` */
    struct pair_map tries[2];     /* of places in `tokens`, indexed by `normalized` */
};

/* Tokens that `vocabulary` lacks get ids from `next_id` on. The caller frees `added` whether or not this
 * succeeds. */
bool added_tokens_read(struct added_tokens *added, const cJSON *root, const struct token_table *vocabulary,
                       int32_t next_id, const struct normalizer *normalizer, struct error *error);
void added_tokens_free(struct added_tokens *added);

/* NULL if the id is not that of an added token. */
const struct added_token *added_tokens_find(const struct added_tokens *added, int32_t id);

/* Set the first three members, and leave the others zero. */
struct added_search {
    const struct added_tokens *added;
    bool normalized;
    struct slice text;
    size_t at;         /* where the search goes on */
    size_t start;      /* of the latest match, with the white space that it takes */
    size_t end;        /* likewise */
    size_t spaces_end; /* of the latest white space that was taken to the right */
};

/* Moves to the next match, leftmost and then longest, and returns its id; -1 at the end. */
int32_t added_search_next(struct added_search *search);
