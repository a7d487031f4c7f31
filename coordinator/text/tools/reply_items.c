#include "coordinator/text/tools/reply_items.h"

#include <stdlib.h>

struct buffer *reply_items_extend(struct reply_items *items, enum item_kind kind)
{
    if (items->count == 0 || items->items[items->count - 1].kind != kind)
        ARRAY_PUSH(items, (struct reply_item){.kind = kind});
    return &items->items[items->count - 1].text;
}

void reply_items_add_call(struct reply_items *items, const char *name, size_t length)
{
    struct buffer copy = {0};
    buffer_append(&copy, name, length);
    ARRAY_PUSH(items, (struct reply_item){.kind = ITEM_CALL, .name = buffer_release(&copy)});
    items->call_count++;
}

void reply_items_free(struct reply_items *items)
{
    for (size_t i = 0; i < items->count; i++) {
        free(items->items[i].name);
        buffer_free(&items->items[i].text);
    }
    free(items->items);
    *items = (struct reply_items){0};
}
