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
    int32_t head_size;       /* of a query or a key; even */
    int32_t value_shortfall; /* how many elements fewer a value has; even */
};

SHARED_INLINE int32_t head_value_size(const struct head_layout *heads)
{
    return heads->head_size - heads->value_shortfall;
}

static inline int32_t qkv_width(const struct head_layout *heads)
{
    return (heads->queries.count + heads->kv.count) * heads->head_size +
           heads->kv.count * head_value_size(heads);
}

/* A query at position p is multiplied by 1 + slope * ln(1 + floor((p + offset) / period)). */
struct query_temperature {
    float slope; /* 0 for none */
    int32_t period;
    int32_t offset;
};
