/* The memory that the CUDA back end takes for each shape of latent attention, on top of scratch.h. The back
 * end allocates by these sizes, and memory estimates add `cuda_latent_bytes`. This header needs no CUDA
 * toolkit. */
#pragma once

#include "kernels/cuda/team_scratch.h"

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
    STRETCH_PIECES = 32, /* the most runs that share a stretch */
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

/* One token of a stretch: what is cached of it, and each head's key and value. A team's members have equal
 * stretches. */
static inline size_t cuda_expanded_token_bytes(const struct latent_shape *shape)
{
    int32_t heads = MAX(shape->heads, team_most_heads(&shape->team));
    return sizeof(uint16_t) *
           (size_t)(shape->rank + shape->rotated + heads * (shape->unrotated + shape->value_size));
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

/* The team's queries are the absorbed ones, and after all rows of those the model's own. Each piece of a
 * stretch is gathered in whole rounds of the members' pages. */
static inline struct team_shape cuda_latent_team(const struct backend_options *options,
                                                 const struct latent_shape *shape)
{
    struct head_layout cached = latent_cached_heads(shape);
    int32_t members = shape->team.size;
    int32_t tokens = cuda_stretch_tokens(options, shape);
    int32_t pieces = MIN(options->max_rows / CUDA_LEAST_EXPANDED_ROWS, (int32_t)STRETCH_PIECES);
    struct team_shape team = {
        shape->team,
        shape->rank + shape->rotated,
        shape->rank,
        team_all_heads(&shape->team).count * (shape->rank + shape->unrotated + shape->rotated),
        cuda_page_bytes(options, &cached),
        tokens > 0 ? members * (tokens / (members * KV_PAGE_TOKENS) + 2 * pieces + 1) : 0};
    return team;
}

/* What one call of `latent_create` takes. */
static inline uint64_t cuda_latent_bytes(const struct backend_options *options,
                                         const struct latent_shape *shape)
{
    return cuda_absorbed_bytes(options, shape) +
           (size_t)cuda_stretch_tokens(options, shape) * cuda_expanded_token_bytes(shape) +
           (team_divides(&shape->team) ? cuda_team_bytes(options, cuda_latent_team(options, shape)) : 0);
}
