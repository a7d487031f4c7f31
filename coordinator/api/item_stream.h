/* Reads a choice's text into reply items, and tells a dialect as each item begins, grows and ends. The
 * dialects that send a reply item by item write both their streams and their plain replies from it. */
#pragma once

#include "coordinator/api/inference.h"
#include "coordinator/text/tools/parser.h"

/* All zeros is the start. It must not move afterwards. */
struct item_stream {
    struct reply_items items; /* with their whole texts so far */
    struct reply_parser *parser;
    size_t fed;   /* bytes of the choice's text */
    size_t index; /* of the item that is open, or that comes next */
    bool is_open; /* its beginning has been told */
    size_t told;  /* bytes of its text */
};

/* Each gets the stream's dialect, and the buffer for its events. The item is `items[index]`. */
struct item_writer {
    void (*begin)(void *dialect, const struct reply_item *item, struct buffer *out);
    void (*grow)(void *dialect, const struct reply_item *item, const char *text, size_t length,
                 struct buffer *out);
    /* `is_cut` means that a length limit has ended the item. */
    void (*end)(void *dialect, const struct reply_item *item, bool is_cut, struct buffer *out);
};

/* Reads what is new in the choice. Call it no more once the choice has finished. */
void item_stream_read(struct item_stream *stream, const struct choice *choice);
/* Tells what has been read since the last call. */
void item_stream_tell(struct item_stream *stream, const struct choice *choice,
                      const struct item_writer *writer, void *dialect, struct buffer *out);
void item_stream_free(struct item_stream *stream);
