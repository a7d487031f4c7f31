/* Multi-head attention, with grouped queries. Shards divide its heads. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/types/heads.h"

enum attention_reach {
    REACH_CAUSAL,    /* a query sees its own position and earlier ones, through the KV cache */
    REACH_WHOLE_RUN, /* a query sees its whole sequence, which passes in one step; there is no KV cache */
};

enum window_form {
    WINDOW_SLIDES,
    WINDOW_IN_CHUNKS, /* a query sees back to the last multiple of the window */
};

/* Which two of the R rotated elements RoPE turns together. */
enum rope_pairs {
    PAIRS_BY_HALVES, /* i and i + R / 2 */
    PAIRS_ADJACENT,
};

/* The RMS norms of queries and keys. */
enum head_norm_form {
    NORM_OF_EACH_HEAD,
    NORM_WITHOUT_WEIGHTS, /* of each head too */
    NORM_ACROSS_HEADS,    /* one over all of a token's queries, and one over its keys */
};

struct attention_spec {
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t value_shortfall; /* how many elements fewer than `head_size` a value has */
    /* How many elements at the end of a head RoPE leaves alone. Without RoPE this is the whole head. */
    int32_t unrotated;
    int32_t rope; /* an index into `stack_spec.ropes` */
    enum rope_pairs pairs;
    enum attention_reach reach;
    int32_t window; /* above 0, the most positions that a query sees, its own included */
    enum window_form window_form;
    struct query_temperature temperature;
    enum head_norm_form norm_form;
    float output_scale;          /* above 0, multiplies the heads' results */
    float scale;                 /* of the scores */
    float score_cap;             /* above 0, a scaled score s becomes cap * tanh(s / cap) */
    bool scale_falls_with_depth; /* layer i also divides its scores by i + 1 */
    bool qkv_bias;
    bool output_bias;
    bool head_norms;      /* of `norm_form` */
    bool value_norm;      /* an RMS norm of each value, without weights */
    bool keys_are_values; /* both start from the keys' projection */
    bool sinks;           /* each query head has a learned score that joins its softmax */
    /* The query projection has a gate's rows after each head's, and the sigmoid of those multiplies the
     * head's result. */
    bool gated_output;
};

/* Whether two blocks can share a back end's kernels and scratch memory. */
static inline bool attention_same_heads(const struct attention_spec *first,
                                        const struct attention_spec *second)
{
    return first->query_heads == second->query_heads && first->kv_heads == second->kv_heads &&
           first->head_size == second->head_size && first->value_shortfall == second->value_shortfall &&
           first->unrotated == second->unrotated && first->pairs == second->pairs;
}

/* Places in `block_slice.tensors`. Q, K and V are the elements of this shard's queries, keys and values, and
 * R those of its heads' results. */
enum attention_tensor {
    ATTENTION_QKV,         /* [Q + K + V, hidden] */
    ATTENTION_QKV_BIAS,    /* [Q + K + V] */
    ATTENTION_QUERY_NORM,  /* [head size], or across heads [Q] */
    ATTENTION_KEY_NORM,    /* [head size], or across heads [K] */
    ATTENTION_VALUE_NORM,  /* [value size] */
    ATTENTION_SINKS,       /* [query heads] */
    ATTENTION_KEY_SCALE,   /* [1], if the checkpoint has one for an FP8 cache */
    ATTENTION_VALUE_SCALE, /* likewise */
    ATTENTION_GATE,        /* [R, hidden] */
    ATTENTION_GATE_BIAS,   /* [R] */
    ATTENTION_OUTPUT,      /* [hidden, R] */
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
#define NAME_VALUE_NORM "self_attn.v_norm"
#define NAME_SINKS "self_attn.sinks"
