#include "coordinator/api/prompt.h"

#include <stdlib.h>

bool prompt_require_tokenizer(const struct served_model *model, struct error *error)
{
    return model->tokenizer ||
           FAIL(error, "this model has no tokenizer; send token ids, or start the server with --tokenizer");
}

bool prompt_check_tokens(const struct served_model *model, const struct token_list *tokens,
                         struct error *error)
{
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] >= model->vocabulary_size)
            return FAIL(error,
                        "the text has token %d, but the model has only %d; the tokenizer does not match it",
                        tokens->items[i], model->vocabulary_size);
    return true;
}

bool prompt_from_bytes(const struct served_model *model, const struct buffer *text, bool add_special_tokens,
                       struct token_list *out, struct error *error)
{
    return prompt_require_tokenizer(model, error) &&
           tokenizer_encode(model->tokenizer, buffer_text(text), text->length, add_special_tokens, out,
                            error) &&
           prompt_check_tokens(model, out, error);
}

bool prompt_from_text(const struct served_model *model, const cJSON *body, const cJSON *text,
                      struct token_list *out, struct error *error)
{
    bool add_special_tokens = true;
    struct buffer bytes = {0};
    json_unpack_text(&bytes, text->valuestring);
    bool ok = json_read_bool(body, "add_special_tokens", &add_special_tokens, error) &&
              prompt_from_bytes(model, &bytes, add_special_tokens, out, error);
    buffer_free(&bytes);
    return ok;
}

bool prompt_from_ids(const struct served_model *model, const cJSON *list, const char *field,
                     struct token_list *out, struct error *error)
{
    if (!cJSON_IsArray(list))
        return FAIL(error, "%s must be a list of token ids", field);
    size_t index = 0;
    for (const cJSON *item = list->child; item; item = item->next, index++) {
        int64_t token;
        if (!json_to_integer(item, &token))
            return FAIL(error, "%s[%zu] is not a token id; those are integers from 0 to %d", field, index,
                        model->vocabulary_size - 1);
        if (token < 0 || token >= model->vocabulary_size)
            return FAIL(error, "%s[%zu] is %lld; the vocabulary has token ids from 0 to %d", field, index,
                        (long long)token, model->vocabulary_size - 1);
        ARRAY_PUSH(out, (int32_t)token);
    }
    return true;
}

void prompt_to_text(const struct served_model *model, const struct token_list *tokens, struct buffer *out)
{
    if (!model->tokenizer)
        return;
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, model->tokenizer, false, false);
    for (size_t i = 0; i < tokens->count; i++)
        detokenizer_push(&detokenizer, tokens->items[i], out);
    detokenizer_finish(&detokenizer, out);
    detokenizer_free(&detokenizer);
}

void prompt_token_to_text(const struct served_model *model, int32_t token, struct buffer *out)
{
    prompt_to_text(model, &(struct token_list){.items = &token, .count = 1}, out);
}
