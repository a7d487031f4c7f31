/* A reply as every dialect sees it: an ordered list of reasoning, text and tool calls. */
#pragma once

#include "base/buffer.h"

enum item_kind {
    ITEM_REASONING,
    ITEM_TEXT,
    ITEM_CALL,
};

struct reply_item {
    enum item_kind kind;
    char *name;         /* of a call's tool */
    struct buffer text; /* for a call, its arguments: JSON, unless the model has damaged them */
};

/* Only the last item grows. A reader may empty the texts between the parser's pieces. */
struct reply_items {
    struct reply_item *items;
    size_t count;
    size_t capacity;
    size_t call_count;
};

/* The text of the last item if that is of this kind, and otherwise of a new one. Not for calls. */
struct buffer *reply_items_extend(struct reply_items *items, enum item_kind kind);
void reply_items_add_call(struct reply_items *items, const char *name, size_t length);
void reply_items_free(struct reply_items *items);
