#include "coordinator/text/tools/thinking_budget.h"

#include <stdlib.h>
#include <string.h>

bool thinking_budget_init(struct thinking_budget *budget, int32_t tokens, struct reasoning_cursor start,
                          const struct tokenizer *tokenizer, int32_t vocabulary_size, struct error *error)
{
    *budget = (struct thinking_budget){.tokenizer = tokenizer, .cursor = start, .tokens_left = tokens};
    const char *mark = reasoning_marks_of(start)->closer;
    struct token_list closer = {0};
    struct buffer spelled = {0};
    bool ok = tokenizer_encode(tokenizer, mark, strlen(mark), false, &closer, error) &&
              closer.count <= THINKING_MAX_CLOSER_TOKENS;
    for (size_t i = 0; ok && i < closer.count; i++) {
        budget->closer[budget->closer_count++] = closer.items[i];
        tokenizer_token_bytes(tokenizer, closer.items[i], &spelled);
        ok = closer.items[i] < vocabulary_size;
    }
    ok = ok && strstr(buffer_text(&spelled), mark);
    buffer_free(&spelled);
    free(closer.items);
    return ok || FAIL(error, "this model's vocabulary cannot spell %s", mark);
}

static bool is_spent(const struct thinking_budget *budget)
{
    return budget->tokens_left == 0 && reasoning_is_inside(budget->cursor) &&
           budget->closer_drawn < budget->closer_count;
}

void thinking_budget_accept(struct thinking_budget *budget, int32_t token)
{
    if (budget->cursor.state == REASONING_NONE)
        return;
    if (is_spent(budget))
        budget->closer_drawn = token == budget->closer[budget->closer_drawn] ? budget->closer_drawn + 1 : 0;
    else if (reasoning_is_inside(budget->cursor) && budget->tokens_left > 0)
        budget->tokens_left--;
    struct buffer bytes = {0};
    tokenizer_token_bytes(budget->tokenizer, token, &bytes);
    for (size_t i = 0; i < bytes.length; i++)
        reasoning_advance(&budget->cursor, bytes.data[i]);
    buffer_free(&bytes);
}

void thinking_budget_narrow(const struct thinking_budget *budget, uint32_t *mask, int32_t words)
{
    if (!is_spent(budget))
        return;
    int32_t token = budget->closer[budget->closer_drawn];
    uint32_t bit = 1U << token % 32;
    if (mask[token / 32] & bit) {
        memset(mask, 0, (size_t)words * sizeof *mask);
        mask[token / 32] = bit;
    }
}
