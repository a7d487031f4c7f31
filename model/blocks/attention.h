/* Multi-head attention, with grouped queries. Shards divide its heads. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum attention_reach {
    REACH_CAUSAL,    /* a query sees its own position and earlier ones, through the KV cache */
    REACH_WHOLE_RUN, /* a query sees its whole sequence, which passes in one step; there is no KV cache */
};

struct attention_spec {
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    /* How many elements at the end of a head RoPE leaves alone. Without RoPE this is the whole head. */
    int32_t unrotated;
    int32_t rope; /* an index into `stack_spec.ropes` */
    enum attention_reach reach;
    int32_t window;              /* above 0, the most positions that a query sees, its own included */
    float scale;                 /* of the scores */
    float score_cap;             /* above 0, a scaled score s becomes cap * tanh(s / cap) */
    bool scale_falls_with_depth; /* layer i also divides its scores by i + 1 */
    bool qkv_bias;
    bool output_bias;
    bool head_norms; /* an RMS norm of each query head and key head */
};

/* Whether two blocks can share a back end's kernels and scratch memory. */
static inline bool attention_same_heads(const struct attention_spec *first,
                                        const struct attention_spec *second)
{
    return first->query_heads == second->query_heads && first->kv_heads == second->kv_heads &&
           first->head_size == second->head_size && first->unrotated == second->unrotated;
}

/* Places in `block_slice.tensors`. Q and K are this shard's query heads and KV heads, times the head size. */
enum attention_tensor {
    ATTENTION_QKV,         /* [Q + 2 * K, hidden] */
    ATTENTION_QKV_BIAS,    /* [Q + 2 * K] */
    ATTENTION_QUERY_NORM,  /* [head size] */
    ATTENTION_KEY_NORM,    /* [head size] */
    ATTENTION_OUTPUT,      /* [hidden, Q] */
    ATTENTION_OUTPUT_BIAS, /* [hidden] */
};

#define NAME_NORM_BEFORE_ATTENTION "input_layernorm"
#define NAME_NORM_AFTER_ATTENTION "attention_output_norm"
#define NAME_QUERY "self_attn.q_proj"
#define NAME_KEY "self_attn.k_proj"
#define NAME_VALUE "self_attn.v_proj"
#define NAME_QUERY_NORM "self_attn.q_norm"
#define NAME_KEY_NORM "self_attn.k_norm"
#define NAME_ATTENTION_OUTPUT "self_attn.o_proj"
