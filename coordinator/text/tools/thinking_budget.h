/* A limit on the tokens of a reply's reasoning. Once it is reached, only the closing mark may be sampled. */
#pragma once

#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/reasoning.h"

enum {
    THINKING_MAX_CLOSER_TOKENS = 16
};

/* Owns nothing, so each generation takes a plain copy. */
struct thinking_budget {
    const struct tokenizer *tokenizer;
    struct reasoning_cursor cursor;
    int32_t tokens_left;
    int32_t closer[THINKING_MAX_CLOSER_TOKENS];
    int32_t closer_count;
    int32_t closer_drawn; /* tokens of the closer sampled since the limit was reached */
};

/* Fails if the model, which has `vocabulary_size` tokens, cannot write the closing mark. */
bool thinking_budget_init(struct thinking_budget *budget, int32_t tokens, struct reasoning_cursor start,
                          const struct tokenizer *tokenizer, int32_t vocabulary_size, struct error *error);
/* Takes the token that was sampled. */
void thinking_budget_accept(struct thinking_budget *budget, int32_t token);
/* If the limit is reached, narrows a mask of `words` words to the closing mark's next token. A mask that does
 * not allow that token, such as a grammar's in the middle of a character, is left unchanged. */
void thinking_budget_narrow(const struct thinking_budget *budget, uint32_t *mask, int32_t words);
