/* The device memory that a model's forward pass works in. The sizes depend on the server's limits, so a spec
 * says what they grow with. */
#pragma once

#include "base/memory.h"
#include "base/types/dtype.h"

/* What a buffer has one row for. */
enum buffer_rows {
    ROW_PER_TOKEN,      /* of a step */
    ROW_PER_SLOT,       /* one for each running sequence */
    ROW_PER_DRAW,       /* for each token that a step can sample */
    ROW_PER_VECTOR,     /* that a step of a forward-only task can return */
    ROW_PER_SUPPLIED,   /* for each supplied input embedding: of an image, or of a prompt adapter */
    ROW_PER_PATCH,      /* of the vision tower's largest tile */
    ROW_PER_BAND_PATCH, /* of the part of a tile that the tower's products take at once */
    ROW_ONCE,
    BUFFER_ROWS_COUNT,
};

struct buffer_spec {
    enum buffer_rows rows;
    int64_t width;
    enum dtype dtype; /* DTYPE_AUTO for the back end's type of activations */
};

/* A place in a `buffer_list`. Place 0 is unused, so that 0 means none. */
typedef int32_t buffer_id;
typedef ARRAY(struct buffer_spec) buffer_list;

struct buffer_limits {
    int32_t rows[BUFFER_ROWS_COUNT];
};

static inline size_t buffer_spec_bytes(struct buffer_spec spec, const struct buffer_limits *limits,
                                       enum dtype activation_dtype)
{
    return (size_t)limits->rows[spec.rows] * (size_t)spec.width *
           dtype_size(spec.dtype == DTYPE_AUTO ? activation_dtype : spec.dtype);
}

static inline uint64_t buffer_list_bytes(const buffer_list *buffers, const struct buffer_limits *limits,
                                         enum dtype activation_dtype)
{
    uint64_t bytes = 0;
    for (size_t id = 1; id < buffers->count; id++)
        bytes += buffer_spec_bytes(buffers->items[id], limits, activation_dtype);
    return bytes;
}
