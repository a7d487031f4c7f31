/* What a back end is told of one layer of latent attention; base/types/latent.h has its shape. Pointers to
 * numbers are device memory. */
#pragma once

#include "base/types/latent.h"
#include "kernels/entries.h"

struct kv_pool;
struct weight;

struct latent_layer {
    const float *query_scale;  /* [query rank], of an RMS norm; NULL if that rank is 0 */
    const float *latent_scale; /* [rank], likewise */
    float epsilon;
    float score_scale;
    /* [heads, unrotated + value size, rank], floats and `read_by_heads`: each head's matrix for its key, and
     * then that for its value. */
    const struct weight *expansion;
    const float *rotations; /* [rows, rotated], from `rope_rotations` */
    struct kv_pool *pool;   /* made for `latent_cached_heads`; NULL while warming up */
    int32_t layer;          /* in that pool */
};

/* From a head's unrotated query to its absorbed one. */
static inline struct head_product latent_key_product(const struct latent_shape *shape,
                                                     const struct weight *expansion)
{
    struct head_product product = {
        expansion,   shape->heads, shape->unrotated + shape->value_size, {0, shape->unrotated},
        shape->rank, true};
    return product;
}

/* From a head's weighted sum of latent vectors to its result. */
static inline struct head_product latent_value_product(const struct latent_shape *shape,
                                                       const struct weight *expansion)
{
    struct head_product product = {expansion,
                                   shape->heads,
                                   shape->unrotated + shape->value_size,
                                   {shape->unrotated, shape->value_size},
                                   shape->rank,
                                   false};
    return product;
}
