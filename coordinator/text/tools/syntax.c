#include "coordinator/text/tools/syntax.h"

#include <stdlib.h>

static struct token_list encode(const struct tokenizer *tokenizer, const char *text)
{
    struct token_list tokens = {0};
    struct error ignored;
    tokenizer_encode(tokenizer, text, strlen(text), false, &tokens, &ignored);
    return tokens;
}

int32_t reply_syntax_token_of(const struct tokenizer *tokenizer, const char *text)
{
    struct token_list tokens = encode(tokenizer, text);
    int32_t token = -1;
    for (size_t i = 0; i < tokens.count; i++) { /* some tokenizers put a space first */
        struct buffer bytes = {0};
        tokenizer_token_bytes(tokenizer, tokens.items[i], &bytes);
        token = strcmp(buffer_text(&bytes), text) == 0 ? tokens.items[i] : token;
        buffer_free(&bytes);
    }
    free(tokens.items);
    return token;
}

/* A hole may become the token for unknown text, which is special too, so holes are left out. */
static bool has_special_token(const struct tokenizer *tokenizer, const char *pattern)
{
    struct buffer text = {0};
    pattern_write(pattern, &(struct hole_values){"a", "a", "a", "a", 0}, &text);
    struct token_list tokens = encode(tokenizer, buffer_text(&text));
    bool found = false;
    for (size_t i = 0; i < tokens.count; i++) {
        struct buffer bytes = {0};
        tokenizer_token_bytes(tokenizer, tokens.items[i], &bytes);
        found |= tokenizer_is_special(tokenizer, tokens.items[i]) && strstr(pattern, buffer_text(&bytes));
        buffer_free(&bytes);
    }
    free(tokens.items);
    buffer_free(&text);
    return found;
}

bool reply_syntax_needs_special_tokens(const struct reply_syntax *syntax, const struct tokenizer *tokenizer)
{
    const struct call_format *calls = syntax->calls;
    const char *const patterns[] = {
        syntax->reasoning.state != REASONING_NONE ? reasoning_marks_of(syntax->reasoning)->closer : "",
        syntax->text ? syntax->text->opener : "",
        calls ? calls->opener : "",
        calls ? calls->head : "",
        calls ? calls->key : "",
        calls ? calls->quote : "",
    };
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (*patterns[i] && has_special_token(tokenizer, patterns[i]))
            return true;
    return false;
}
