/* The memory that the CUDA back end takes for each shape of latent attention, on top of scratch.h. The back
 * end allocates by these sizes, and memory estimates add `cuda_latent_bytes`. This header needs no CUDA
 * toolkit. */
#pragma once

#include "kernels/cuda/scratch.h"

/* The one shape that has kernels on the tensor cores. */
enum {
    LATENT_RANK = 512,
    LATENT_ROTATED = 64,
    LATENT_UNROTATED = 128,
    LATENT_VALUE = 128,
};

enum {
    /* Of a run. Expanding a cached token costs as much arithmetic as it saves for 171 rows. */
    CUDA_LEAST_EXPANDED_ROWS = 192,
    CUDA_MOST_EXPANDED_BYTES = 128 << 20,
};

static inline bool cuda_latent_is_tiled(enum dtype dtype, const struct latent_shape *shape)
{
    return dtype != DTYPE_FLOAT32 && shape->rank == LATENT_RANK && shape->rotated == LATENT_ROTATED &&
           shape->unrotated == LATENT_UNROTATED && shape->value_size == LATENT_VALUE;
}

/* The absorbed queries, [rows, heads, rank]. */
static inline size_t cuda_absorbed_bytes(const struct backend_options *options,
                                         const struct latent_shape *shape)
{
    return (size_t)options->max_rows * (size_t)shape->heads * (size_t)shape->rank *
           dtype_size(cuda_dtype(options));
}

/* One token of a stretch: what is cached of it, and each head's key and value. */
static inline size_t cuda_expanded_token_bytes(const struct latent_shape *shape)
{
    return sizeof(uint16_t) *
           (size_t)(shape->rank + shape->rotated + shape->heads * (shape->unrotated + shape->value_size));
}

/* The most tokens that are expanded at once, or 0 if no run ever is. */
static inline int32_t cuda_stretch_tokens(const struct backend_options *options,
                                          const struct latent_shape *shape)
{
    if (!cuda_latent_is_tiled(cuda_dtype(options), shape) || options->compute.deterministic ||
        options->max_rows < CUDA_LEAST_EXPANDED_ROWS)
        return 0;
    return MIN((int32_t)(CUDA_MOST_EXPANDED_BYTES / cuda_expanded_token_bytes(shape)),
               MAX(options->max_context, options->max_rows));
}

/* What one call of `latent_create` takes. */
static inline uint64_t cuda_latent_bytes(const struct backend_options *options,
                                         const struct latent_shape *shape)
{
    return cuda_absorbed_bytes(options, shape) +
           (size_t)cuda_stretch_tokens(options, shape) * cuda_expanded_token_bytes(shape);
}
