/* A model's shape and features, from config.json. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/types/activation.h"
#include "base/types/dtype.h"
#include "model/generation_config.h"
#include "model/quantization_config.h"
#include "model/rope_config.h"
#include "model/task_config.h"
#include "model/tower_config.h"

enum {
    MODEL_MAX_LAYERS = 512,
    MODEL_MAX_CONTEXT = 1 << 26,
    MODEL_MAX_EXPERTS = 512,
};

/* Plain data: the coordinator reads it, and it crosses the link as it is. With every feature at zero, it
 * describes a Llama. */
struct model_config {
    int32_t family; /* an index into `families` */
    int32_t layers;
    int32_t hidden_size;
    int32_t mlp_size; /* in a mixture, of one expert */
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t vocabulary_size;
    /* 0, or the rows of the checkpoint's embedding and head, where an adapter has changed their number. */
    int32_t stored_vocabulary_size;
    int32_t max_context;
    enum dtype dtype; /* what the config says the weights are; DTYPE_AUTO if it is silent */
    struct quantization_config quantization;

    /* Forward-only tasks. */
    struct task_config task;
    bool encoder;         /* each token sees all of its sequence, so there is no KV cache */
    bool two_layer_score; /* a decoder's head has a hidden layer */
    int32_t pad_token;    /* -1 for none */

    /* Images. */
    struct tower_config tower;
    bool is_tower; /* see model_config_of_tower */

    /* Embeddings. */
    bool tied_embeddings;
    bool scaled_embeddings; /* by the root of the hidden size */
    bool learned_positions; /* in place of RoPE */
    int32_t
        first_position;  /* above 0, the first row of those that a token takes; padding has the one before */
    int32_t token_types; /* 0 without such embeddings */
    double logit_cap;    /* logits become cap * tanh(logit / cap); 0 for none */

    /* Norms. */
    double norm_epsilon;
    bool layer_norms;    /* they subtract the mean and add a bias; otherwise RMS norms */
    bool norms_from_one; /* a stored weight w stands for 1 + w */
    bool output_norms;   /* after attention and after the MLP too, before the residual is added */
    bool post_norms;     /* a norm's output replaces the residual stream */
    bool head_norms;     /* of each query and key head */

    /* Attention. */
    bool qkv_bias;
    bool attention_output_bias;
    bool scale_falls_with_depth; /* layer i divides its scores by i + 1 */
    double score_divisor;        /* scores are divided by its root */
    double score_cap;            /* as `logit_cap` */
    int32_t window;              /* the positions that a sliding layer sees, its own included */
    bool slides[MODEL_MAX_LAYERS];
    int32_t unrotated; /* how many elements at the end of a head RoPE leaves alone */
    struct rope_config rope;
    bool has_sliding_rope;
    struct rope_config sliding_rope;

    /* The MLP. */
    enum activation activation;
    bool plain_mlp; /* two layers with biases, and no gate */
    int32_t experts;
    int32_t experts_per_token;
    bool renormalize_experts; /* the chosen experts' shares add up to 1 */
};

/* Refuses, by name, an architecture or a setting that would be computed wrongly. */
bool model_config_load(const char *folder, struct model_config *model, struct generation_config *generation,
                       struct error *error);
/* The same with `overrides`, which is --hf-overrides or NULL. */
bool model_config_load_overridden(const char *folder, const char *overrides, struct model_config *model,
                                  struct generation_config *generation, struct error *error);
/* The JSON that it reads. */
struct cJSON *model_config_parse(const char *folder, const char *overrides, struct error *error);

/* A model's tower as an encoder of its own. Its context is a tile's patches, and in place of a vocabulary it
 * has the values of one patch. */
struct model_config model_config_of_tower(const struct model_config *model);

/* Takes --max-model-len, or 0 without it. A LongRoPE model keeps to its original context and its short
 * factors unless more is asked for; then all positions get the long ones. */
bool model_config_choose_context(struct model_config *model, int32_t wanted, struct error *error);
