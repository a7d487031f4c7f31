/* The kinds of router and of expert that a mixture may have. */
#pragma once

#include "base/types/activation.h"

/* What turns a router's logits into scores. */
enum expert_scoring {
    SCORING_SOFTMAX, /* over all experts */
    SCORING_SIGMOID,
    SCORING_ROOT_OF_SOFTPLUS,
};

/* What lies between an expert's two products. */
enum expert_form {
    EXPERT_GATED, /* activation(gate) * up, with `limit` as the weight's `gate_limit` */
    EXPERT_PLAIN, /* activation(up); there is no gate */
    /* The outputs of the first product alternate between gate and up. With g = min(gate, limit), and u = up
     * held between -limit and limit, a pair gives (u + 1) * g * sigmoid(steepness * g). */
    EXPERT_CLAMPED_PAIRS,
};

struct expert_function {
    enum expert_form form;
    enum activation activation;
    float limit;
    float steepness;
};
