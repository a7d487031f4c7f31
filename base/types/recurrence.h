/* The shape of a recurrent layer, and of the state that it keeps for a sequence.
 *
 * A group has one query and one key for each token, and `group_heads` heads that each have a value. A head's
 * state S is a matrix [key size, value size]. All three first pass a causal convolution and a SiLU, channel
 * by channel. With the head's step t = softplus(its rate + its step bias), a token first multiplies S by
 * exp(-exp(its log decay) * t). Then come the rule's update, and the output S^T query. */
#pragma once

#include <stddef.h>

#include "base/numbers.h"

enum recurrence_rule {
    /* Gated DeltaNet. The query and the key are divided by sqrt(their sum of squares + 1e-6), and the query
     * by sqrt(key size) too. S += key * (sigmoid(the head's strength) * (value - S^T key))^T. A head's output
     * passes an RMS norm, and is then multiplied by silu(gate). */
    RECURRENCE_DELTA,
    /* Mamba-2, whose B, C and x are the key, the query and the value. S += key * (t * value)^T, and the
     * output gains skip * value. It is multiplied by silu(gate), and then a group's outputs pass one RMS
     * norm. */
    RECURRENCE_MAMBA,
};

enum {
    RECURRENCE_MAX_TAPS = 4,
    RECURRENCE_MAX_SIZE = 256, /* of a key or a value */
    RECURRENCE_ALIGNMENT = 16,
};

struct recurrence_shape {
    enum recurrence_rule rule;
    int32_t groups; /* a shard may have none */
    int32_t group_heads;
    int32_t key_size;
    int32_t value_size;
    int32_t taps; /* of the convolution: a token and those before it; from 2 */
};

SHARED_INLINE int32_t recurrence_heads(const struct recurrence_shape *shape)
{
    return shape->groups * shape->group_heads;
}

/* A token's queries, then its keys, then its values. */
SHARED_INLINE int32_t recurrence_channels(const struct recurrence_shape *shape)
{
    return 2 * shape->groups * shape->key_size + recurrence_heads(shape) * shape->value_size;
}

/* Each head's rate, and in RECURRENCE_DELTA then each head's strength. */
SHARED_INLINE int32_t recurrence_rates(const struct recurrence_shape *shape)
{
    return (shape->rule == RECURRENCE_DELTA ? 2 : 1) * recurrence_heads(shape);
}

SHARED_INLINE size_t recurrence_head_floats(const struct recurrence_shape *shape)
{
    return (size_t)shape->key_size * (size_t)ROUND_UP(shape->value_size, RECURRENCE_ALIGNMENT);
}

/* The float32 values of a sequence's state in one layer: each head's S, and the convolution's latest inputs.
 * A back end orders them as it likes. */
SHARED_INLINE size_t recurrence_state_floats(const struct recurrence_shape *shape)
{
    return recurrence_heads(shape) * recurrence_head_floats(shape) +
           (size_t)ROUND_UP((shape->taps - 1) * recurrence_channels(shape), RECURRENCE_ALIGNMENT);
}
