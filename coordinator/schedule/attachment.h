/* Input rows that do not come from the token table: a soft prompt's vectors, or a tile of an image, which the
 * shards' tower turns into vectors. An attachment never changes, and is known by a hash of its content, so
 * two requests that bring the same one share its work. Any thread. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "comm/link/link.h"

/* SHA-256, so that no client can make its image pass for another's. */
struct digest {
    uint8_t bytes[32];
};

struct attachment {
    atomic_int holders;
    enum attachment_kind kind;
    int32_t rows;    /* the positions that it takes */
    int32_t columns; /* above 0, its rows are a grid of this width to M-RoPE; otherwise they count as text */
    struct digest digest;
    size_t size;
    uint8_t data[];
};

/* The attachment holds a copy of the data, and the caller holds the only reference to the attachment. */
struct attachment *attachment_of_vectors(const float *vectors, int32_t rows, int32_t hidden);
struct attachment *attachment_of_tile(const void *pixels, size_t size, int32_t rows, int32_t columns);
struct attachment *attachment_keep(struct attachment *attachment);
/* Takes NULL too. */
void attachment_release(struct attachment *attachment);

/* Where an attachment stands in a prompt. The prompt still has a token id at each of these positions, and
 * penalties and prompt logprobs use those ids. */
struct span {
    int32_t first_position;
    struct attachment *attachment;
};

static inline int32_t span_end(const struct span *span)
{
    return span->first_position + span->attachment->rows;
}

/* By ascending position, and without overlaps. */
struct span_list {
    const struct span *items;
    int32_t count;
};

/* The copy holds a reference to each attachment. Free it with `span_list_free`. */
struct span_list span_list_copy(struct span_list spans);
void span_list_free(struct span_list spans);

/* The spans that have a row in [first, end). */
struct span_list span_list_within(struct span_list spans, int32_t first, int32_t end);
/* A hash of all supplied rows in [first, end) and of their positions; zeros if there are none. */
struct digest span_list_digest(struct span_list spans, int32_t first, int32_t end);
