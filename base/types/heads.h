/* How attention heads lie in a row of activations. */
#pragma once

#include "base/numbers.h"

enum {
    MAX_ATTENTION_KINDS = 4, /* the head geometries of one model, and so of one back end */
};

/* A shard's share of the attention heads. Query head h of the model uses KV head h / group_size, so the first
 * and last groups of a shard may be short. A row of `qkv` holds its query heads, then its keys, then its
 * values. */
struct head_layout {
    struct range queries;
    struct range kv;
    int32_t group_size;
    int32_t head_size; /* even */
};

static inline int32_t qkv_width(const struct head_layout *heads)
{
    return (heads->queries.count + 2 * heads->kv.count) * heads->head_size;
}
