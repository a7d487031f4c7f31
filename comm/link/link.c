#include "comm/link/link.h"

#include <stddef.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs cross the link as they lie in memory");

size_t link_begin_frame(struct buffer *out, enum link_frame frame)
{
    size_t start = out->length;
    buffer_append(out, &(struct link_header){.frame = frame}, sizeof(struct link_header));
    return start;
}

void link_end_frame(struct buffer *out, size_t start)
{
    size_t payload = out->length - start - sizeof(struct link_header);
    CHECK(payload <= LINK_MAX_PAYLOAD);
    uint32_t length = (uint32_t)payload;
    memcpy(out->data + start + offsetof(struct link_header, length), &length, sizeof length);
}

bool link_read(struct link_reader *reader, void *target, size_t bytes)
{
    if (bytes > reader->left)
        return false;
    memcpy(target, reader->next, bytes);
    reader->next += bytes;
    reader->left -= bytes;
    return true;
}

#define SAMPLE_HEAD_BYTES (sizeof(struct token_logprob) + sizeof(int32_t))

void link_write_sample(struct buffer *out, const struct sample *sample)
{
    buffer_append(out, sample, SAMPLE_HEAD_BYTES);
    if (sample->top_count > 0)
        buffer_append(out, sample->top, (size_t)sample->top_count * sizeof *sample->top);
}

bool link_read_sample(struct link_reader *reader, struct sample *sample)
{
    return link_read(reader, sample, SAMPLE_HEAD_BYTES) && sample->top_count >= 0 &&
           sample->top_count <= SAMPLING_MAX_LOGPROBS &&
           link_read(reader, sample->top, (size_t)sample->top_count * sizeof *sample->top);
}
