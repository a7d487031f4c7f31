/* The nonlinearity of an MLP, or of a layer of a head. */
#pragma once

#include "base/numbers.h"

/* These values are part of the link protocol. */
enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU,
    ACTIVATION_RELU,
    ACTIVATION_TANH,
    ACTIVATION_SIGMOID,
    ACTIVATION_RELU_SQUARED,
};

static inline bool activation_can_gate(enum activation activation)
{
    return activation == ACTIVATION_SILU || activation == ACTIVATION_GELU_TANH;
}

/* Every activation that can gate an MLP is x * sigmoid(x * (linear + cubic * x^2)), so one kernel computes
 * them all. */
struct activation_terms {
    float linear;
    float cubic;
};

SHARED_INLINE struct activation_terms activation_terms_of(enum activation activation)
{
    struct activation_terms silu = {1, 0};
    struct activation_terms gelu = {1.5957691216F, 0.0713548163F}; /* sqrt(8 / pi), and 0.044715 times it */
    return activation == ACTIVATION_SILU ? silu : gelu;
}
