/* Multi-head latent attention, which base/types/latent.h describes. Shards divide its heads. Every shard has
 * the first product whole, and so the whole cache unless a team divides that. */
#pragma once

#include "model/blocks/attention.h"

/* `struct latent_shape` explains the sizes. */
struct latent_spec {
    int32_t heads; /* 0 in a family without latent attention */
    int32_t query_rank;
    int32_t rank;
    int32_t rotated;
    int32_t unrotated;
    int32_t value_size;
    enum rope_pairs pairs;
    float scale;   /* of the scores */
    float epsilon; /* of the norms within */
};

struct block_share;
struct lister;
struct block_slice;

/* `share` is NULL for the whole layer. */
struct latent_shape latent_shape_of(const struct latent_spec *spec, const struct block_share *share);

/* For the blocks that are built on this one. */
void list_latent(struct lister *lister, const struct latent_spec *spec, struct block_slice *block);

/* Places in `block_slice.tensors`. H is this shard's heads. */
enum latent_tensor {
    LATENT_COMPRESSION, /* [query rank + rank + rotated, hidden] */
    LATENT_QUERY_NORM,  /* [query rank] */
    LATENT_NORM,        /* [rank] */
    LATENT_QUERIES,     /* [H * (unrotated + rotated), the query rank or else hidden] */
    LATENT_EXPANSION,   /* [H * (unrotated + value size), rank] */
    LATENT_OUTPUT,      /* [hidden, H * value size] */
    LATENT_TENSOR_COUNT,
};
