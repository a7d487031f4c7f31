/* Words that a reply must not contain, as vLLM bars them: each word is tokenized with and without a space
 * before it, and the last token of either form is barred once the reply ends with the others. A model may
 * still reach the word by other tokens. */
#pragma once

#include "coordinator/text/tokenizer/tokenizer.h"

enum {
    BAD_WORDS_MAX_COUNT = 1024,
    BAD_WORD_MAX_TOKENS = 32,
};

/* All zeros is an empty list. */
struct bad_words {
    ARRAY(struct token_list) forms; /* up to two for each word */
    size_t word_count;
    size_t longest;
};

/* `vocabulary_size` is the model's. */
bool bad_words_add(struct bad_words *words, const struct tokenizer *tokenizer, int32_t vocabulary_size,
                   const char *word, size_t length, struct error *error);
void bad_words_free(struct bad_words *words);

/* One reply's last tokens. It owns nothing. All zeros bars nothing; otherwise set `words`. */
struct bad_words_cursor {
    const struct bad_words *words;
    int32_t recent[BAD_WORD_MAX_TOKENS];
    size_t count;
};

/* Whether the barred tokens depend on the reply so far. */
static inline bool bad_words_vary(const struct bad_words_cursor *cursor)
{
    return cursor->words && cursor->words->longest > 1;
}

void bad_words_accept(struct bad_words_cursor *cursor, int32_t token);
/* Takes the barred tokens out of a mask of `mask_words` words, unless that would leave none. */
void bad_words_narrow(const struct bad_words_cursor *cursor, uint32_t *mask, int32_t mask_words);
