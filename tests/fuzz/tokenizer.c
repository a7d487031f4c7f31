/* The input is both a tokenizer.json and its tokenizer_config.json. Its member `text` is then encoded. Ids
 * are in range, and decode to valid text.
 *
 * With a member `ranks` there is a tiktoken.model in place of tokenizer.json: a line for each single byte,
 * and then that member. An input that is not JSON is also tried as a whole tiktoken.model. */
#include "coordinator/text/tokenizer/tokenizer.h"

#include <stdio.h>

#include "base/file.h"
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

static void write_ranks(const char *data, size_t size)
{
    char *preferred = file_join(fuzz_folder(), "tokenizer.json");
    remove(preferred);
    free(preferred);
    fuzz_write("tiktoken.model", data, size);
}

static void write_ranks_after_bytes(const char *packed)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    struct buffer file = {0};
    for (size_t byte = 0; byte <= UINT8_MAX; byte++)
        buffer_printf(&file, "%c%c== %zu\n", digits[byte / 4], digits[byte % 4 * 16], byte);
    json_unpack_text(&file, packed);
    write_ranks(file.data, file.length);
    buffer_free(&file);
}

static void load_and_use(const char *packed, bool plain)
{
    struct error error;
    struct tokenizer *tokenizer = tokenizer_load(fuzz_folder(), &error);
    if (!tokenizer)
        return;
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
    decode(tokenizer, &tokens, plain);

    free(tokens.items);
    buffer_free(&text);
    tokenizer_free(tokenizer);
}

void fuzz_one(const char *data, size_t size)
{
    static const char kimi[] =
        "{\"tokenizer_class\":\"TikTokenTokenizer\",\"bos_token\":null,\"eos_token\":null}";
    struct error error;
    cJSON *root = json_parse(data, size, &error);
    fuzz_write("tokenizer.json", data, size);
    fuzz_write("tokenizer_config.json", data, size);
    if (json_get_string(root, "ranks"))
        write_ranks_after_bytes(json_get_string(root, "ranks"));
    load_and_use(json_get_string(root, "text"), size % 2);
    if (!root) {
        write_ranks(data, size);
        fuzz_write("tokenizer_config.json", kimi, strlen(kimi));
        load_and_use("The thé, 你好", size % 2);
    }
    cJSON_Delete(root);
}
