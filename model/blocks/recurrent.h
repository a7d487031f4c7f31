/* A recurrent layer: Gated DeltaNet or Mamba-2, which base/types/recurrence.h describes. Shards divide its
 * groups of heads. */
#pragma once

#include "base/types/recurrence.h"

/* How a checkpoint orders the rows of the projections. The convolution's channels are always in the order of
 * the first projection named here, without what is not convolved. */
enum recurrent_order {
    /* in_proj_qkv has all queries, all keys and all values; in_proj_z, in_proj_a and in_proj_b have the
     * gates, the rates and the strengths. */
    ORDER_APART,
    /* For each group in turn, in_proj_qkvz has its query, key, values and gates, and in_proj_ba its strengths
     * and rates. The convolution is as in ORDER_APART. */
    ORDER_BY_GROUP,
    /* in_proj has all gates, values, keys, queries and rates. */
    ORDER_MAMBA,
};

enum recurrent_biases {
    BIASES_NOWHERE,
    BIASES_IN_CONVOLUTION,
};

struct recurrent_spec {
    struct recurrence_shape shape; /* with all of the model's groups */
    enum recurrent_order order;
    enum recurrent_biases biases;
    float least_step;
    float most_step;
};

static inline struct recurrence_shape recurrent_shape_of(const struct recurrent_spec *spec, int32_t groups)
{
    struct recurrence_shape shape = spec->shape;
    shape.groups = groups;
    return shape;
}

/* Places in `block_slice.tensors`. All sizes are this shard's, and V is heads times the value size. */
enum recurrent_tensor {
    RECURRENT_CHANNELS, /* [channels, hidden] */
    RECURRENT_GATES,    /* [V, hidden] */
    RECURRENT_RATES,    /* [rates, hidden] */
    /* These six are as in `struct recurrence_weights`. */
    RECURRENT_TAPS,
    RECURRENT_TAP_BIASES,
    RECURRENT_LOG_DECAYS,
    RECURRENT_STEP_BIASES,
    RECURRENT_SKIPS,
    RECURRENT_NORM,
    RECURRENT_OUTPUT, /* [hidden, V] */
};

#define NAME_RECURRENT "linear_attn."
