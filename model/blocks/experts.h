/* A mixture of experts: a router sends each token through a few MLPs, and perhaps a shared expert takes every
 * token. Shards divide the width of every expert, or else each has some whole experts. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/types/experts.h"
#include "model/blocks/mlp.h"

/* How the shared expert's output joins that of the others. */
enum shared_expert_role {
    SHARED_ADDED,
    SHARED_GATED, /* it is multiplied by the sigmoid of one more product */
    /* As in Gemma 4: the shared expert, the router and the other experts each have a norm of the residual
     * stream for their input, and the two outputs each pass a norm before they are added. Each expert also
     * has a learned factor. */
    SHARED_NORMED_APART,
};

/* `struct expert_routing` in kernels/mixture.h explains the fields that it has too. */
struct experts_spec {
    int32_t count;
    int32_t per_token;
    int32_t width; /* of one expert */
    struct expert_function function;
    enum expert_scoring scoring;
    int32_t groups;
    int32_t chosen_groups;
    float factor;
    int32_t shared_width; /* 0 without a shared expert */
    enum shared_expert_role shared_role;
    int32_t latent_width; /* above 0, the experts work on a projection of this width, and not on the stream */
    int32_t tabled_tokens; /* above 0, a table of so many tokens chooses the experts */
    bool renormalize;
    bool rank_biases;
    bool biases; /* the router and both of an expert's products have them */
    bool scales_input;
};

static inline struct mlp_spec experts_shared_mlp(const struct experts_spec *spec)
{
    struct mlp_spec mlp = {
        spec->shared_width, spec->function.form == EXPERT_PLAIN ? MLP_PLAIN_WITHOUT_BIASES : MLP_GATED,
        spec->function.activation, spec->function.form == EXPERT_GATED ? spec->function.limit : 0};
    return mlp;
}

/* Places in `block_slice.tensors`, after those of the shared expert, which are an MLP's. W is this shard's
 * part of an expert's width, and L is the latent width or else the hidden size. */
enum experts_tensor {
    EXPERTS_ROUTER = MLP_TENSOR_COUNT, /* [experts, hidden] */
    EXPERTS_LOGIT_BIASES,              /* [experts] */
    EXPERTS_RANK_BIASES,               /* [experts] */
    EXPERTS_FACTORS,                   /* [experts] */
    EXPERTS_OF_TOKENS,                 /* [tabled tokens, experts of a token] */
    EXPERTS_UP_BIASES,                 /* [experts, 2 * W] */
    EXPERTS_DOWN_BIASES,               /* [experts, L] */
    EXPERTS_SHARED_GATE,               /* [1, hidden] */
    EXPERTS_TO_LATENT,                 /* [L, hidden] */
    EXPERTS_FROM_LATENT,               /* [hidden, L] */
    /* The scales of SHARED_NORMED_APART, each [hidden]. */
    EXPERTS_NORM_BEFORE_SHARED,
    EXPERTS_NORM_AFTER_SHARED,
    EXPERTS_NORM_BEFORE_ROUTER,
    EXPERTS_NORM_BEFORE_ROUTED,
    EXPERTS_NORM_AFTER_ROUTED,
    /* The first product of this shard's first expert: [2 * W, L], or without a gate [W, L]. Its down
     * projection, [L, W], comes next in the tensor list, and then the same two for each further expert. */
    EXPERTS_FIRST,
};

#define NAME_ROUTER "mlp.gate"
#define NAME_RANK_BIASES "mlp.gate.e_score_correction_bias"
#define NAME_SHARED_GATE "mlp.shared_experts.gate_proj"
#define NAME_SHARED_UP "mlp.shared_experts.up_proj"
#define NAME_SHARED_DOWN "mlp.shared_experts.down_proj"
/* Expert 3's gate is NAME_EXPERTS.3.NAME_EXPERT_GATE. */
#define NAME_EXPERTS "mlp.experts"
#define NAME_EXPERT_GATE "gate_proj"
#define NAME_EXPERT_UP "up_proj"
#define NAME_EXPERT_DOWN "down_proj"
/* A checkpoint may instead stack all experts in two tensors, [experts, 2 * width, hidden] and
 * [experts, hidden, width], or with each expert's matrix transposed. These are whole names within a layer: no
 * ".weight" is added. */
#define NAME_STACKED_GATE_UP "mlp.experts.gate_up_proj"
#define NAME_STACKED_UP "mlp.experts.up_proj"
#define NAME_STACKED_DOWN "mlp.experts.down_proj"
