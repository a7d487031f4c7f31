/* The memory that the CUDA back end takes for each shape of recurrent layer, on top of scratch.h. The back
 * end allocates by these sizes, and memory estimates add `cuda_recurrence_bytes`. This header needs no CUDA
 * toolkit.
 */
#pragma once

#include "kernels/cuda/scratch.h"

enum {
    CHUNK_ROWS = 16,
    CHUNKED_KEY_SIZE = 128,
    CHUNKED_VALUE_SLICE = 64,   /* of a head's values, for one block */
    CHUNK_FACTORS_BYTES = 1152, /* of a `struct chunk_factors` */
};

static inline bool recurrence_has_chunked_form(struct recurrence_shape shape, enum dtype dtype)
{
    return dtype != DTYPE_FLOAT32 && shape.key_size == CHUNKED_KEY_SIZE &&
           shape.value_size % CHUNKED_VALUE_SLICE == 0;
}

/* The chunked form's roundings depend on where a run starts. */
static inline bool cuda_may_chunk(const struct backend_options *options, struct recurrence_shape shape)
{
    return recurrence_has_chunked_form(shape, cuda_dtype(options)) && !options->compute.deterministic;
}

/* Of a step of so many rows. A run of several may start and end with a short chunk. */
static inline int32_t cuda_most_chunks(const struct backend_options *options, int32_t rows)
{
    return MIN(rows / CHUNK_ROWS + 2 * MIN(options->max_slots, rows / 2), rows);
}

static inline size_t cuda_chunk_factors_bytes(const struct backend_options *options,
                                              struct recurrence_shape shape)
{
    return (size_t)cuda_most_chunks(options, options->max_rows) * (size_t)recurrence_heads(&shape) *
           CHUNK_FACTORS_BYTES;
}

/* In a model this is 0: the channels are a product's outputs, so they fit where a gated product keeps its
 * own. */
static inline size_t cuda_convolved_bytes(const struct backend_options *options,
                                          struct recurrence_shape shape)
{
    int32_t channels = recurrence_channels(&shape);
    return channels <= options->max_linear_outputs
               ? 0
               : sizeof(uint16_t) * (size_t)channels * (size_t)options->max_rows;
}

/* What one call of `recurrence_create` takes. */
static inline uint64_t cuda_recurrence_bytes(const struct backend_options *options,
                                             struct recurrence_shape shape)
{
    return cuda_may_chunk(options, shape)
               ? cuda_chunk_factors_bytes(options, shape) + cuda_convolved_bytes(options, shape)
               : 0;
}
