#include "coordinator/api/item_stream.h"

void item_stream_read(struct item_stream *stream, const struct choice *choice)
{
    const struct output_format *format = &choice->inference->request.format;
    if (!stream->parser)
        stream->parser = reply_parser_create(format->syntax, format->tools, &stream->items);
    reply_parser_feed(stream->parser, buffer_text(&choice->text) + stream->fed,
                      choice->text.length - stream->fed);
    stream->fed = choice->text.length;
    if (choice->finish != FINISH_NONE)
        reply_parser_finish(stream->parser, choice->finish != FINISH_STOP);
}

void item_stream_tell(struct item_stream *stream, const struct choice *choice,
                      const struct item_writer *writer, void *dialect, struct buffer *out)
{
    for (; stream->index < stream->items.count; stream->index++) {
        const struct reply_item *item = &stream->items.items[stream->index];
        if (!stream->is_open)
            writer->begin(dialect, item, out);
        stream->is_open = true;
        if (item->text.length > stream->told)
            writer->grow(dialect, item, item->text.data + stream->told, item->text.length - stream->told,
                         out);
        stream->told = item->text.length;
        bool is_last = stream->index + 1 == stream->items.count;
        if (is_last && choice->finish == FINISH_NONE)
            return;
        writer->end(dialect, item, is_last && choice->finish != FINISH_STOP, out);
        stream->is_open = false;
        stream->told = 0;
    }
}

void item_stream_free(struct item_stream *stream)
{
    reply_parser_free(stream->parser);
    reply_items_free(&stream->items);
}
