/* The input is both a tokenizer.json and its tokenizer_config.json. Its member `text` is then encoded. Ids
 * are in range, and decode to valid text. */
#include "coordinator/text/tokenizer/tokenizer.h"

#include "tests/fuzz/fuzz.h"

static void decode(const struct tokenizer *tokenizer, const struct token_list *tokens, bool plain)
{
    struct buffer text = {0};
    struct buffer spellings = {0};
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, tokenizer, plain, plain);
    for (size_t i = 0; i < tokens->count; i++) {
        detokenizer_push(&detokenizer, tokens->items[i], &text);
        tokenizer_token_bytes(tokenizer, tokens->items[i], &spellings);
        tokenizer_token_name(tokenizer, tokens->items[i], &spellings);
    }
    detokenizer_finish(&detokenizer, &text);
    CHECK(fuzz_is_text(&text));
    detokenizer_free(&detokenizer);
    buffer_free(&spellings);
    buffer_free(&text);
}

void fuzz_one(const char *data, size_t size)
{
    struct error error;
    fuzz_write("tokenizer.json", data, size);
    fuzz_write("tokenizer_config.json", data, size);
    struct tokenizer *tokenizer = tokenizer_load(fuzz_folder(), &error);
    if (!tokenizer)
        return;
    cJSON *root = json_parse(data, size, &error);
    const char *packed = json_get_string(root, "text");
    struct buffer text = {0};
    json_unpack_text(&text, packed ? packed : "");

    struct token_list tokens = {0};
    if (!tokenizer_encode(tokenizer, buffer_text(&text), text.length, true, &tokens, &error))
        CHECK(tokens.count == 0);
    for (size_t i = 0; i < tokens.count; i++)
        CHECK(tokens.items[i] >= 0 && tokens.items[i] < tokenizer_size(tokenizer));
    /* A model may draw any token, and those of its padding too. */
    for (int32_t token = 0; token < MIN(tokenizer_size(tokenizer), 64) + 2; token++)
        ARRAY_PUSH(&tokens, token);
    decode(tokenizer, &tokens, size % 2);

    free(tokens.items);
    buffer_free(&text);
    cJSON_Delete(root);
    tokenizer_free(tokenizer);
}
