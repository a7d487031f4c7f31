/* The input's first byte picks a syntax, and the rest is a model's reply. Its reasoning, content and tool
 * calls are the same whole and byte by byte. */
#include "coordinator/text/tools/parser.h"
#include "tests/fuzz/fuzz.h"

static struct reply_parts parse(struct reply_syntax syntax, const struct buffer *text, size_t piece)
{
    static const char listed[] = "[{\"name\": \"f\"}, {\"name\": \"get_weather\"}]";
    static cJSON *tools;
    struct error error;
    if (!tools)
        tools = json_parse(listed, strlen(listed), &error);
    struct reply_parts parts = {0};
    struct reply_parser *parser = reply_parser_create(syntax, tools, &parts);
    for (size_t at = 0; at < text->length; at += piece)
        reply_parser_feed(parser, text->data + at, piece);
    reply_parser_finish(parser, false);
    reply_parser_free(parser);
    return parts;
}

void fuzz_one(const char *data, size_t size)
{
    if (size < 2)
        return;
    unsigned bits = (unsigned char)data[0];
    struct reply_syntax syntax = {
        .calls = bits % 4, .one_call = bits & 4, .calls_alone = bits & 8, .reasoning = (bits >> 4) % 5};
    struct buffer text = {0};
    utf8_append_lossy(&text, data + 1, size - 1);
    struct reply_parts whole = parse(syntax, &text, text.length);
    struct reply_parts pieces = parse(syntax, &text, 1);

    CHECK(fuzz_equal(&whole.reasoning, &pieces.reasoning) && fuzz_equal(&whole.content, &pieces.content));
    CHECK(whole.calls.count == pieces.calls.count);
    for (size_t i = 0; i < whole.calls.count; i++)
        CHECK(strcmp(whole.calls.items[i].name, pieces.calls.items[i].name) == 0 &&
              fuzz_equal(&whole.calls.items[i].arguments, &pieces.calls.items[i].arguments));
    reply_parts_free(&whole);
    reply_parts_free(&pieces);
    buffer_free(&text);
}
