#include "coordinator/api/chat_message.h"

#include <stdlib.h>

#include "base/prefetch.h"

struct chat_message {
    struct reply_parts parts;
    struct reply_parser *parser;
    enum call_format format;
    size_t begun_calls; /* the calls whose names have been written */
};

struct chat_message *chat_message_create(const struct output_format *format, const struct reply_start *start,
                                         const struct buffer *echo)
{
    struct chat_message *message = memory_new(1, sizeof *message);
    struct reply_syntax syntax = format->syntax;
    if (start->continues && echo->length > 0) {
        syntax.reasoning = start->before_message.state;
        syntax.reasoning_matched = start->before_message.matched;
    }
    message->parser = reply_parser_create(syntax, format->tools, &message->parts);
    if (start->continues)
        reply_parser_feed(message->parser, echo->data, echo->length);
    else
        buffer_append(&message->parts.content, echo->data, echo->length);
    message->format = format->syntax.calls;
    return message;
}

void chat_message_free(struct chat_message *message)
{
    if (!message)
        return;
    reply_parser_free(message->parser);
    reply_parts_free(&message->parts);
    free(message);
}

void chat_message_prefetch(const struct chat_message *message)
{
    PREFETCH(message);
    prefetch_buffer_end(&message->parts.content);
    prefetch_bytes(message->parser, CACHE_LINE_BYTES);
}

void chat_message_add(struct chat_message *message, const char *text, size_t length,
                      enum finish_reason finish)
{
    reply_parser_feed(message->parser, text, length);
    if (finish != FINISH_NONE)
        reply_parser_finish(message->parser, finish != FINISH_STOP);
}

bool chat_message_has_calls(const struct chat_message *message)
{
    return message->parts.calls.count > 0;
}

static void write_member(const char *before, const struct buffer *text, struct buffer *out)
{
    buffer_append_string(out, before);
    json_write_bytes(out, text->data, text->length);
}

/* Mistral's templates accept only ids of nine letters and digits. */
static void write_id(enum call_format format, struct buffer *out)
{
    static const char symbols[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    buffer_append_string(out, format == CALLS_MISTRAL ? "\"id\":\"" : "\"id\":\"call_");
    for (int part = format == CALLS_MISTRAL ? 1 : 2; part > 0; part--) {
        uint64_t bits = api_random();
        for (int i = 0; i < 9; i++, bits /= sizeof symbols - 1)
            buffer_append_byte(out, symbols[bits % (sizeof symbols - 1)]);
    }
    buffer_append_byte(out, '"');
}

static void write_calls(struct chat_message *message, bool delta, struct buffer *out)
{
    size_t written = 0;
    /* Only the latest call can have grown. */
    size_t first = message->begun_calls ? message->begun_calls - 1 : 0;
    for (size_t index = first; index < message->parts.calls.count; index++) {
        struct tool_call *call = &message->parts.calls.items[index];
        bool is_new = index >= message->begun_calls;
        if (!is_new && call->arguments.length == 0)
            continue;
        buffer_append_string(out, written++ ? ",{" : ",\"tool_calls\":[{");
        if (delta)
            buffer_printf(out, "\"index\":%zu,", index);
        if (is_new) {
            write_id(message->format, out);
            buffer_append_string(out, ",\"type\":\"function\",\"function\":{\"name\":");
            json_write_string(out, call->name);
        }
        write_member(is_new ? ",\"arguments\":" : "\"function\":{\"arguments\":", &call->arguments, out);
        buffer_append_string(out, "}}");
        buffer_truncate(&call->arguments, 0);
    }
    buffer_append_string(out, written ? "]" : "");
    message->begun_calls = message->parts.calls.count;
}

void chat_message_write(struct chat_message *message, bool delta, struct buffer *out)
{
    struct reply_parts *parts = &message->parts;
    if (parts->content.length == 0 && (parts->calls.count > 0 || parts->reasoning.length > 0))
        buffer_append_string(out, "\"content\":null");
    else
        write_member("\"content\":", &parts->content, out);
    if (parts->reasoning.length > 0) { /* clients read one name or the other, so both are sent */
        write_member(",\"reasoning_content\":", &parts->reasoning, out);
        write_member(",\"reasoning\":", &parts->reasoning, out);
    }
    write_calls(message, delta, out);
    buffer_truncate(&parts->content, 0);
    buffer_truncate(&parts->reasoning, 0);
}
