#include "coordinator/api/chat_message.h"

#include <stdlib.h>

#include "base/prefetch.h"

struct chat_message {
    struct reply_items items;
    struct reply_parser *parser;
    const struct request *request;
    size_t first_item;  /* the items before it have been written in full */
    size_t first_call;  /* how many of those are calls */
    size_t begun_calls; /* the calls whose names have been written */
};

struct chat_message *chat_message_create(const struct request *request, const struct buffer *echo)
{
    struct chat_message *message = memory_new(1, sizeof *message);
    struct reply_syntax syntax = request->format.syntax;
    if (request->start.continues && echo->length > 0)
        syntax.reasoning = request->start.before_message;
    message->request = request;
    message->parser = reply_parser_create(syntax, request->format.tools, &message->items);
    if (request->start.continues)
        reply_parser_feed(message->parser, echo->data, echo->length);
    else if (echo->length > 0)
        buffer_append(reply_items_extend(&message->items, ITEM_TEXT), echo->data, echo->length);
    return message;
}

void chat_message_free(struct chat_message *message)
{
    if (!message)
        return;
    reply_parser_free(message->parser);
    reply_items_free(&message->items);
    free(message);
}

void chat_message_prefetch(const struct chat_message *message)
{
    PREFETCH(message);
    if (message->items.count > 0)
        prefetch_buffer_end(&message->items.items[message->items.count - 1].text);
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
    return message->items.call_count > 0;
}

static void write_member(const char *before, const struct buffer *text, struct buffer *out)
{
    buffer_append_string(out, before);
    json_write_bytes(out, text->data, text->length);
}

/* Mistral's templates accept only ids of nine letters and digits. */
static void write_id(bool is_short, struct buffer *out)
{
    static const char symbols[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    buffer_append_string(out, is_short ? "\"id\":\"" : "\"id\":\"call_");
    for (int part = is_short ? 1 : 2; part > 0; part--) {
        uint64_t bits = api_random();
        for (int i = 0; i < 9; i++, bits /= sizeof symbols - 1)
            buffer_append_byte(out, symbols[bits % (sizeof symbols - 1)]);
    }
    buffer_append_byte(out, '"');
}

static void write_calls(struct chat_message *message, bool delta, struct buffer *out)
{
    size_t written = 0;
    size_t next_index = message->first_call;
    for (size_t i = message->first_item; i < message->items.count; i++) {
        const struct reply_item *call = &message->items.items[i];
        if (call->kind != ITEM_CALL)
            continue;
        size_t index = next_index++;
        bool is_new = index >= message->begun_calls;
        if (!is_new && call->text.length == 0)
            continue;
        buffer_append_string(out, written++ ? ",{" : ",\"tool_calls\":[{");
        if (delta)
            buffer_printf(out, "\"index\":%zu,", index);
        if (is_new) {
            write_id(message->request->format.syntax.calls->ids == IDS_SHORT, out);
            buffer_append_string(out, ",\"type\":\"function\",\"function\":{\"name\":");
            json_write_string(out, call->name);
        }
        write_member(is_new ? ",\"arguments\":" : "\"function\":{\"arguments\":", &call->text, out);
        buffer_append_string(out, "}}");
    }
    buffer_append_string(out, written ? "]" : "");
    message->begun_calls = message->items.call_count;
}

/* The new text of one kind. It mostly lies in one item, and is joined in `joined` otherwise. */
static const struct buffer *new_text(const struct chat_message *message, enum item_kind kind,
                                     struct buffer *joined)
{
    const struct reply_items *items = &message->items;
    if (message->first_item + 1 == items->count && items->items[message->first_item].kind == kind)
        return &items->items[message->first_item].text;
    for (size_t i = message->first_item; i < items->count; i++)
        if (items->items[i].kind == kind)
            buffer_append(joined, items->items[i].text.data, items->items[i].text.length);
    return joined;
}

/* Only the last item can grow, so the others are done with. */
static void forget_written(struct chat_message *message)
{
    struct reply_items *items = &message->items;
    for (; message->first_item + 1 < items->count; message->first_item++) {
        message->first_call += items->items[message->first_item].kind == ITEM_CALL;
        buffer_free(&items->items[message->first_item].text);
    }
    if (items->count > 0)
        buffer_truncate(&items->items[message->first_item].text, 0);
}

void chat_message_write(struct chat_message *message, bool delta, struct buffer *out)
{
    struct buffer joined[2] = {0};
    const struct buffer *content = new_text(message, ITEM_TEXT, &joined[0]);
    const struct buffer *reasoning = new_text(message, ITEM_REASONING, &joined[1]);
    if (content->length == 0 && (message->items.call_count > 0 || reasoning->length > 0))
        buffer_append_string(out, "\"content\":null");
    else
        write_member("\"content\":", content, out);
    if (reasoning->length > 0 && message->request->shows_reasoning) { /* clients read one name or the other */
        write_member(",\"reasoning_content\":", reasoning, out);
        write_member(",\"reasoning\":", reasoning, out);
    }
    write_calls(message, delta, out);
    forget_written(message);
    buffer_free(&joined[0]);
    buffer_free(&joined[1]);
}
