/* The input's first two bytes pick a syntax, and the rest is a model's reply. Its items are the same whole
 * and byte by byte, and their texts are UTF-8. */
#include "coordinator/text/tools/argument_types.h"
#include "coordinator/text/tools/parser.h"
#include "tests/fuzz/formats.h"
#include "tests/fuzz/fuzz.h"

static struct reply_items parse(struct reply_syntax syntax, const struct buffer *text, size_t piece)
{
    static const char listed[] = "[{\"name\": \"f\"}, {\"name\": \"get_weather\", \"parameters\": "
                                 "{\"properties\": {\"city\": {\"type\": "
                                 "\"string\"}, \"days\": {\"type\": [\"array\", \"null\"]}, \"a\": "
                                 "{\"type\": [\"string\", \"number\"]}}}}]";
    static cJSON *tools;
    struct error error;
    if (!tools) {
        tools = json_parse(listed, strlen(listed), &error);
        argument_types_add(tools->child->next, json_get(tools->child->next, "parameters"));
    }
    struct reply_items items = {0};
    struct reply_parser *parser = reply_parser_create(syntax, tools, &items);
    for (size_t at = 0; at < text->length; at += piece)
        reply_parser_feed(parser, text->data + at, piece);
    reply_parser_finish(parser, false);
    reply_parser_free(parser);
    return items;
}

void fuzz_one(const char *data, size_t size)
{
    if (size < 3)
        return;
    unsigned bits = (unsigned char)data[1];
    const struct known_reasoning *reasoning = fuzz_reasoning(bits >> 5);
    struct reply_syntax syntax = {.reasoning = {(bits >> 2 & 7) % 5, 0, &reasoning->marks},
                                  .text = &reasoning->text,
                                  .calls = fuzz_calls((unsigned char)data[0]),
                                  .one_call = bits & 1,
                                  .calls_alone = bits & 2};
    struct buffer text = {0};
    utf8_append_lossy(&text, data + 2, size - 2);
    struct reply_items whole = parse(syntax, &text, text.length);
    struct reply_items pieces = parse(syntax, &text, 1);

    CHECK(whole.count == pieces.count);
    for (size_t i = 0; i < whole.count; i++) {
        const struct reply_item *item = &whole.items[i];
        CHECK(item->kind == pieces.items[i].kind && fuzz_equal(&item->text, &pieces.items[i].text));
        CHECK(!item->name || strcmp(item->name, pieces.items[i].name) == 0);
        CHECK(fuzz_is_text(&item->text));
    }
    reply_items_free(&whole);
    reply_items_free(&pieces);
    buffer_free(&text);
}
