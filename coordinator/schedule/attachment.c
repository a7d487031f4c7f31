#include "coordinator/schedule/attachment.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

_Static_assert(sizeof(struct digest) == SHA256_DIGEST_LENGTH, "a digest is one SHA-256");

static struct attachment *create(enum attachment_kind kind, const void *data, size_t size, int32_t rows)
{
    struct attachment *attachment = memory_new(1, sizeof *attachment + size);
    atomic_init(&attachment->holders, 1);
    attachment->kind = kind;
    attachment->rows = rows;
    attachment->size = size;
    memcpy(attachment->data, data, size);
    SHA256(attachment->data, size, attachment->digest.bytes);
    attachment->digest.bytes[0] ^= (uint8_t)kind; /* so that a tile and vectors with the same bytes differ */
    return attachment;
}

struct attachment *attachment_of_vectors(const float *vectors, int32_t rows, int32_t hidden)
{
    return create(ATTACHMENT_VECTORS, vectors, sizeof *vectors * rows * hidden, rows);
}

struct attachment *attachment_of_tile(const void *pixels, size_t size, int32_t rows, int32_t columns)
{
    struct attachment *attachment = create(ATTACHMENT_TILE, pixels, size, rows);
    attachment->columns = columns;
    return attachment;
}

struct attachment *attachment_keep(struct attachment *attachment)
{
    attachment->holders++;
    return attachment;
}

void attachment_release(struct attachment *attachment)
{
    if (attachment && --attachment->holders == 0)
        free(attachment);
}

struct span_list span_list_copy(struct span_list spans)
{
    if (spans.count == 0)
        return (struct span_list){0};
    for (int32_t i = 0; i < spans.count; i++)
        attachment_keep(spans.items[i].attachment);
    return (struct span_list){memory_duplicate(spans.items, (size_t)spans.count, sizeof *spans.items),
                              spans.count};
}

void span_list_free(struct span_list spans)
{
    for (int32_t i = 0; i < spans.count; i++)
        attachment_release(spans.items[i].attachment);
    free((void *)spans.items);
}

struct span_list span_list_within(struct span_list spans, int32_t first, int32_t end)
{
    if (spans.count == 0 || span_end(&spans.items[spans.count - 1]) <= first)
        return (struct span_list){0};
    for (; span_end(spans.items) <= first; spans.count--)
        spans.items++;
    int32_t count = 0;
    while (count < spans.count && spans.items[count].first_position < end)
        count++;
    return (struct span_list){spans.items, count};
}

struct digest span_list_digest(struct span_list spans, int32_t first, int32_t end)
{
    struct digest digest = {{0}};
    spans = span_list_within(spans, first, end);
    for (int32_t i = 0; i < spans.count; i++) {
        struct {
            struct digest before, attachment;
            int32_t place;
        } link = {digest, spans.items[i].attachment->digest, spans.items[i].first_position - first};
        SHA256((const uint8_t *)&link, sizeof link, digest.bytes);
    }
    return digest;
}
