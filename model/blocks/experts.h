/* A mixture of experts: a router sends each token through a few gated MLPs. Shards divide the width of every
 * expert. */
#pragma once

#include <stdint.h>

#include "base/types/activation.h"

/* The weights with which the chosen experts' outputs are added. */
enum expert_weighting {
    SOFTMAX_OF_ALL_EXPERTS,
    SOFTMAX_OF_CHOSEN_EXPERTS, /* so they add up to 1 */
};

struct experts_spec {
    int32_t count;
    int32_t per_token;
    int32_t width; /* of one expert */
    enum expert_weighting weighting;
    enum activation activation;
};

/* Places in `block_slice.tensors`. W is this shard's part of the width. */
enum experts_tensor {
    EXPERTS_ROUTER, /* [experts, hidden] */
    /* Expert 0's gate and up projections, [2 * W, hidden]. Its down projection, [hidden, W], comes next in
     * the tensor list, and then the same two tensors for each further expert. */
    EXPERTS_FIRST,
};

#define NAME_ROUTER "mlp.gate"
/* Expert 3's gate is NAME_EXPERTS.3.NAME_EXPERT_GATE. */
#define NAME_EXPERTS "mlp.experts"
#define NAME_EXPERT_GATE "gate_proj"
#define NAME_EXPERT_UP "up_proj"
#define NAME_EXPERT_DOWN "down_proj"
/* A checkpoint may instead stack all experts in two tensors, [experts, 2 * width, hidden] and
 * [experts, hidden, width]. These are whole names within a layer: no ".weight" is added. */
#define NAME_STACKED_GATE_UP "mlp.experts.gate_up_proj"
#define NAME_STACKED_DOWN "mlp.experts.down_proj"
