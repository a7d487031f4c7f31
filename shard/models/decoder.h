/* A decoder-only transformer: one shard's weights, its scratch memory, and the forward pass. An encoder has
 * the same parts, and the forward pass of encoder.h. Shapes are this shard's shares. Every pointer to numbers
 * is device memory, which the back end owns. */
#pragma once

#include "kernels/ops.h"
#include "model/model_config.h"
#include "model/partition.h"
#include "shard/models/head.h"

/* Where each weight's adapters are; unused without --max-loras. */
struct layer_sites {
    struct lora_site qkv;
    struct lora_site attention_output;
    struct lora_site up;
    struct lora_site down;
};

/* What a model's features leave out is NULL. */
struct decoder_layer {
    struct norm attention_norm;
    struct weight *qkv; /* [(query heads + 2 * KV heads) * head size, hidden] */
    float *qkv_bias;    /* [(query heads + 2 * KV heads) * head size] */
    struct head_norms head_norms;
    struct weight *attention_output; /* [hidden, query heads * head size] */
    float *attention_output_bias;    /* [hidden] */

    struct norm mlp_norm;
    struct weight *up;   /* [2 * mlp, hidden] with the gate first; [mlp, hidden] without a gate */
    float *up_bias;      /* [mlp] */
    struct weight *down; /* [hidden, mlp] */
    float *down_bias;    /* [hidden] */

    struct weight *router;   /* [experts, hidden] */
    struct expert *experts;  /* [experts] */
    struct mixture *mixture; /* those two, joined by the back end */

    struct layer_sites sites;
};

struct decoder_weights {
    struct weight *embedding;     /* [vocabulary, hidden] */
    float *embedding_bias;        /* [hidden] in a tower */
    float *positions;             /* [context, hidden] */
    float *token_types;           /* [types, hidden] */
    struct decoder_layer *layers; /* [the model's layers] filled for those of this stage */
    struct norm final_norm;
    struct weight *head; /* [vocabulary, hidden]; the embedding itself when tied */
    struct lora_site embedding_site;
    struct lora_site head_site;
};

struct activations {
    float *residual;  /* [rows, hidden] the same on every shard */
    float *partial;   /* [rows, hidden] this shard's share of the last block's output */
    void *normalized; /* [rows, hidden] */
    void *qkv;        /* [rows, (query heads + 2 * KV heads) * head size] */
    void *attended;   /* [rows, query heads * head size] */
    void *gated;      /* [rows, mlp] */
    void *drawn;      /* [draws, hidden] */
    float *logits;    /* [draws, vocabulary] */
};

/* With R rotated elements in a head. */
struct rotary {
    float *frequencies; /* [R / 2] */
    float *rotations;   /* [rows, R] */
    float amplitude;
};

struct decoder {
    struct backend *backend;
    struct model_config config;
    struct partition partition;
    enum weight_format format; /* --quantization */
    bool exact_sums;           /* --deterministic on a host: see `weight_shape.exact_block` */
    struct decoder_weights weights;
    uint64_t weight_bytes;
    struct rotary rotaries[2]; /* the second for sliding layers, if they have their own */
    struct activations act;
    struct attention_kind *attention; /* NULL in an encoder, as the next is */
    struct kv_pool *kv_pool;
    int32_t supplied_rows; /* the ids after the vocabulary's stand for these */
    float *supplied;       /* [supplied rows, hidden] on the first shard of all; NULL on the others */
    struct head head;      /* of a forward-only task */
};

struct attention_shape decoder_attention_shape(const struct model_config *config,
                                               const struct partition *partition);
struct expert_routing decoder_routing(const struct model_config *config, const struct partition *partition);

/* Raises the limits in `options` to what the model needs. */
void decoder_describe(const struct model_config *config, const struct partition *partition,
                      struct backend_options *options);

/* Allocates `attention`, `rotaries`, `act`, `supplied` and the head's scratch; false if the device is full.
 */
bool decoder_allocate_scratch(struct decoder *model, int32_t max_rows, int32_t max_draws);

/* A `forward_function` of a `struct decoder`. */
void decoder_forward(void *decoder, const struct batch *batch);
