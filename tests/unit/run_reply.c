/* Drives the reply parser for tests/e2e/test_call_formats.py: run_reply TOKENIZER_FOLDER
 *
 * Each line of input is a JSON object with the members that chosen_format.h reads, and is answered by a line
 * with an `error`, or else with:
 *
 *   calls     whether the format has calls
 *   replies   for each of `texts`, its items as [kind, text] or ["call", name, arguments]. The text follows
 *             `prompt`, and gives the same items in pieces of every size, or with `quick` of one byte
 *   written   the calls in `write`, as the server would write them into a prompt */
#include <stdio.h>

#include "base/numbers.h"
#include "coordinator/text/tools/call_writer.h"
#include "coordinator/text/tools/parser.h"
#include "tests/unit/chosen_format.h"

static void describe(struct reply_syntax syntax, const cJSON *tools, const struct buffer *text, size_t piece,
                     struct buffer *out)
{
    static const char *const kinds[] = {
        [ITEM_REASONING] = "reasoning", [ITEM_TEXT] = "text", [ITEM_CALL] = "call"};
    struct reply_items items = {0};
    struct reply_parser *parser = reply_parser_create(syntax, tools, &items);
    for (size_t at = 0; at < text->length; at += piece)
        reply_parser_feed(parser, text->data + at, MIN(piece, text->length - at));
    reply_parser_finish(parser, false);
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < items.count; i++) {
        const struct reply_item *item = &items.items[i];
        buffer_printf(out, "%s[\"%s\",", i > 0 ? "," : "", kinds[item->kind]);
        if (item->name) {
            json_write_string(out, item->name);
            buffer_append_byte(out, ',');
        }
        json_write_bytes(out, buffer_text(&item->text), item->text.length);
        buffer_append_byte(out, ']');
    }
    buffer_append_byte(out, ']');
    reply_parser_free(parser);
    reply_items_free(&items);
}

static void parse(struct reply_syntax syntax, const cJSON *question, const char *packed, struct buffer *out)
{
    struct buffer text = {0};
    json_unpack_text(&text, packed);
    size_t start = out->length;
    describe(syntax, json_get(question, "tools"), &text, text.length, out);
    for (size_t piece = 1; piece < (json_get(question, "quick") ? 2 : text.length); piece++) {
        struct buffer pieces = {0};
        describe(syntax, json_get(question, "tools"), &text, piece, &pieces);
        CHECK(strcmp(pieces.data, out->data + start) == 0);
        buffer_free(&pieces);
    }
    buffer_free(&text);
}

static void answer(const struct reply_format *format, const cJSON *question, struct buffer *out)
{
    struct reply_syntax syntax = {.text = &format->text,
                                  .calls = reply_format_calls(format) ? &format->calls : NULL};
    const char *prompt = json_get(question, "prompt") ? json_get_string(question, "prompt") : "";
    if (reply_format_reasons(format))
        syntax.reasoning = reasoning_after_prompt(&format->reasoning, prompt, strlen(prompt), 0).cursor;
    buffer_printf(out, "{\"calls\":%s,\"replies\":[", syntax.calls ? "true" : "false");
    for (const cJSON *text = cJSON_GetArrayItem(json_get(question, "texts"), 0); text; text = text->next) {
        parse(syntax, question, text->valuestring, out);
        buffer_append_string(out, text->next ? "," : "");
    }
    struct buffer written = {0};
    if (syntax.calls && json_get(question, "write"))
        call_writer_write(syntax.calls, json_get(question, "write"), &written);
    buffer_append_string(out, "],\"written\":");
    json_write_string(out, buffer_text(&written));
    buffer_append_byte(out, '}');
    buffer_free(&written);
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    struct error error;
    struct tokenizer *tokenizer = tokenizer_load(arguments[1], &error);
    CHECK(tokenizer);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        struct buffer out = {0};
        struct reply_format format;
        cJSON *question = json_parse(line, (size_t)length, &error);
        if (question && choose_format(question, arguments[1], tokenizer, &format, &error)) {
            answer(&format, question, &out);
        } else {
            buffer_append_string(&out, "{\"error\":");
            json_write_string(&out, error.message);
            buffer_append_byte(&out, '}');
        }
        puts(out.data);
        fflush(stdout);
        buffer_free(&out);
        cJSON_Delete(question);
    }
    free(line);
    tokenizer_free(tokenizer);
    return 0;
}
