/* The shape of multi-head latent attention.
 *
 * A token has one latent vector and one rotated key for all heads, and only those are cached. A head's key is
 * a product of the latent vector followed by the rotated key, and its value is another such product. */
#pragma once

#include <stdbool.h>

#include "base/types/heads.h"
#include "base/types/team.h"

struct latent_shape {
    int32_t heads;      /* this shard's */
    int32_t query_rank; /* of the vector that queries are made from; 0 if they come from the stream itself */
    int32_t rank;       /* of the latent vector; even */
    int32_t rotated;    /* even */
    int32_t unrotated;  /* the rest of a query or a key */
    int32_t value_size;
    bool adjacent_pairs; /* as in `struct attention_shape` */
    struct team team;    /* likewise */
};

/* What a KV pool is told: one KV head whose key is all that is cached, and whose value is empty. */
static inline struct head_layout latent_cached_heads(const struct latent_shape *shape)
{
    int32_t size = shape->rotated + shape->rank;
    struct head_layout heads = {{0, shape->heads}, {0, 1}, shape->heads, size, size};
    return heads;
}

/* A row of the first product: the query's vector, then the latent vector, then the key to be rotated. */
SHARED_INLINE int32_t latent_compressed_width(const struct latent_shape *shape)
{
    return shape->query_rank + shape->rank + shape->rotated;
}
