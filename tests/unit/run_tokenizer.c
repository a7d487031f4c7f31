/* Lets Python drive the tokenizer: `run_tokenizer FOLDER` answers each line of JSON with another.
 *
 *   {"encode": text, "special": bool}                  {"ids": [...], "seconds": s} or {"error": message}
 *   {"frame": texts, "special", "limit", "left"}       {"ids": [...], "second": i, "dropped": n} or an error
 *   {"decode": ids, "skip": bool, "continues": bool}   {"pieces": [...]}, one for each id and one for the end
 *   {"describe": ids}                                  {"tokens": [[special, bytes in hex, name]...]}
 *   {"split": text, "normalizer", "pre_tokenizer"}     {"pieces": [...]} or {"error": message}
 *
 * Its first line tells of the tokenizer: {"size": n, "end": id, "seconds": s}. Times are CPU time. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/json.h"
#include "coordinator/text/tokenizer/pre_tokenizer.h"
#include "coordinator/text/tokenizer/tokenizer.h"

static double cpu_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

static void write_separator(struct buffer *reply)
{
    if (reply->data[reply->length - 1] != '[')
        buffer_append_byte(reply, ',');
}

/* The JSON writer would hide half a character behind U+FFFD. */
static bool write_piece(void *reply, struct slice piece)
{
    CHECK(utf8_valid_prefix(piece.data, piece.length) == piece.length);
    write_separator(reply);
    json_write_bytes(reply, piece.data, piece.length);
    return true;
}

static void write_error(struct buffer *reply, const struct error *error)
{
    buffer_truncate(reply, 0);
    buffer_append_string(reply, "{\"error\":");
    json_write_string(reply, error->message);
}

static void write_ids(struct buffer *reply, const struct token_list *ids)
{
    buffer_append_string(reply, "\"ids\":[");
    for (size_t i = 0; i < ids->count; i++)
        buffer_printf(reply, i > 0 ? ",%d" : "%d", ids->items[i]);
    buffer_append_byte(reply, ']');
}

static void encode(const struct tokenizer *tokenizer, const cJSON *request, struct buffer *text,
                   struct buffer *reply)
{
    struct token_list ids = {0};
    struct error error;
    json_unpack_text(text, json_get_string(request, "encode"));
    bool special = cJSON_IsTrue(json_get(request, "special"));
    double start = cpu_seconds();
    if (tokenizer_encode(tokenizer, text->data, text->length, special, &ids, &error)) {
        buffer_printf(reply, "{\"seconds\":%g,", cpu_seconds() - start);
        write_ids(reply, &ids);
    } else {
        write_error(reply, &error);
    }
    free(ids.items);
}

static void frame(const struct tokenizer *tokenizer, const cJSON *request, struct buffer *text,
                  struct buffer *reply)
{
    struct token_list ids[2] = {0};
    struct error error;
    size_t count = 0;
    for (const cJSON *item = json_get(request, "frame")->child; item; item = item->next) {
        buffer_truncate(text, 0);
        json_unpack_text(text, item->valuestring);
        CHECK(tokenizer_encode(tokenizer, text->data, text->length, false, &ids[count++], &error));
    }
    struct framing framing = {.limit = (size_t)json_get(request, "limit")->valueint,
                              .cuts_left = cJSON_IsTrue(json_get(request, "left")),
                              .add_special_tokens = cJSON_IsTrue(json_get(request, "special"))};
    struct framed framed = {0};
    if (tokenizer_frame(tokenizer, &ids[0], count == 2 ? &ids[1] : NULL, framing, &framed, &error)) {
        buffer_printf(reply, "{\"second\":%zu,\"dropped\":%zu,", framed.second_type_from, framed.dropped);
        write_ids(reply, &framed.tokens);
    } else {
        write_error(reply, &error);
    }
    free(framed.tokens.items);
    free(ids[0].items);
    free(ids[1].items);
}

static void decode(const struct tokenizer *tokenizer, const cJSON *request, struct buffer *text,
                   struct buffer *reply)
{
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, tokenizer, cJSON_IsTrue(json_get(request, "skip")),
                     cJSON_IsTrue(json_get(request, "continues")));
    buffer_append_string(reply, "{\"pieces\":[");
    for (const cJSON *id = json_get(request, "decode")->child; id; id = id->next) {
        detokenizer_push(&detokenizer, id->valueint, text);
        write_piece(reply, slice_of(text));
        buffer_truncate(text, 0);
    }
    detokenizer_finish(&detokenizer, text);
    write_piece(reply, slice_of(text));
    buffer_append_byte(reply, ']');
    detokenizer_free(&detokenizer);
}

static void describe(const struct tokenizer *tokenizer, const cJSON *request, struct buffer *text,
                     struct buffer *reply)
{
    buffer_append_string(reply, "{\"tokens\":[");
    for (const cJSON *id = json_get(request, "describe")->child; id; id = id->next) {
        write_separator(reply);
        buffer_printf(reply, "[%s,\"", tokenizer_is_special(tokenizer, id->valueint) ? "true" : "false");
        buffer_truncate(text, 0);
        tokenizer_token_bytes(tokenizer, id->valueint, text);
        for (size_t i = 0; i < text->length; i++)
            buffer_printf(reply, "%02x", (unsigned char)text->data[i]);
        buffer_append_byte(reply, '"');
        buffer_truncate(text, 0);
        tokenizer_token_name(tokenizer, id->valueint, text);
        write_piece(reply, slice_of(text));
        buffer_append_byte(reply, ']');
    }
    buffer_append_byte(reply, ']');
}

static void split(const cJSON *request, struct buffer *text, struct buffer *reply)
{
    struct error error;
    struct normalizer normalizer = {0};
    struct normalizer_scratch scratch = {0};
    struct pre_tokenizer pre_tokenizer = {0};
    struct word_splitter splitter = {
        .pre_tokenizer = &pre_tokenizer, .take_word = write_piece, .context = reply, .error = &error};
    json_unpack_text(text, json_get_string(request, "split"));
    struct passage passage = {slice_of(text), 0};
    buffer_append_string(reply, "{\"pieces\":[");
    if (normalizer_read(&normalizer, request, &error) &&
        pre_tokenizer_read(&pre_tokenizer, request, &error) &&
        normalizer_apply(&normalizer, &passage, &scratch, &error) && word_splitter_run(&splitter, passage))
        buffer_append_byte(reply, ']');
    else
        write_error(reply, &error);
    word_splitter_free(&splitter);
    pre_tokenizer_free(&pre_tokenizer);
    normalizer_scratch_free(&scratch);
    normalizer_free(&normalizer);
}

static void answer(const struct tokenizer *tokenizer, const char *line, size_t length)
{
    struct error error;
    struct buffer text = {0};
    struct buffer reply = {0};
    cJSON *request = json_parse(line, length, &error);
    CHECK(request);
    if (json_get(request, "encode"))
        encode(tokenizer, request, &text, &reply);
    else if (json_get(request, "frame"))
        frame(tokenizer, request, &text, &reply);
    else if (json_get(request, "decode"))
        decode(tokenizer, request, &text, &reply);
    else if (json_get(request, "describe"))
        describe(tokenizer, request, &text, &reply);
    else
        split(request, &text, &reply);
    printf("%s}\n", buffer_text(&reply));
    cJSON_Delete(request);
    buffer_free(&text);
    buffer_free(&reply);
}

int main(int count, char **arguments)
{
    if (count != 2) {
        fprintf(stderr, "usage: run_tokenizer FOLDER\n");
        return 2;
    }
    struct error error;
    double start = cpu_seconds();
    struct tokenizer *tokenizer = tokenizer_load(arguments[1], &error);
    if (!tokenizer) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    printf("{\"size\":%d,\"end\":%d,\"seconds\":%g}\n", tokenizer_size(tokenizer),
           tokenizer_end_token(tokenizer), cpu_seconds() - start);

    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;)
        answer(tokenizer, line, (size_t)length);
    free(line);
    tokenizer_free(tokenizer);
    return 0;
}
