/* A model, as config.json describes it: an embedding, a stack of layers, what follows them, and perhaps a
 * vision tower. */
#pragma once

#include "base/types/dtype.h"
#include "model/drafter_spec.h"
#include "model/generation_config.h"
#include "model/quantization_config.h"
#include "model/stack_spec.h"
#include "model/task_config.h"
#include "model/tower_config.h"

enum {
    MODEL_MAX_CONTEXT = 1 << 26,
    MODEL_MAX_EXPERTS = 4096,
};

struct embedding_spec {
    bool tied;                 /* the output head is the token embedding */
    float scale;               /* above 0, multiplies the tokens' embeddings */
    bool scales_supplied_rows; /* `scale` also multiplies supplied rows, such as a prompt adapter's */
    bool learned_positions;    /* a table of positions is added */
    /* Above 0, the first row of that table that a token takes. Padding tokens take the row before. */
    int32_t first_position;
    int32_t token_types; /* the rows of a table of token types; 0 without one */
};

/* What is done to the output head's logits, in this order. */
struct logit_spec {
    float scale; /* above 0, multiplies them */
    float cap;   /* above 0, a logit x becomes cap * tanh(x / cap) */
};

/* Plain data: the coordinator reads it, and it crosses the link as it is. */
struct model_config {
    int32_t family; /* an index into FOR_EACH_FAMILY */
    int32_t vocabulary_size;
    /* 0, or the rows of the checkpoint's embedding and head, if an adapter has resized the vocabulary. */
    int32_t stored_vocabulary_size;
    int32_t max_context;
    int32_t pad_token; /* -1 for none */
    enum dtype dtype;  /* what the config says the weights are; DTYPE_AUTO if it is silent */
    struct quantization_config quantization;

    struct embedding_spec embedding;
    struct stack_spec stack;
    int32_t drafting_layers;     /* saved after the last layer, to predict further tokens */
    bool lends_embedding;        /* a drafter on the last pipeline stage may read the token embedding */
    struct drafter_spec drafter; /* all zeros unless this model drafts for another */
    /* --enable-expert-parallel: shards hold whole experts, even if those are wide enough to be split. */
    bool expert_parallel;
    bool encoder; /* each token sees all of its sequence, so there is no KV cache */

    struct task_config task;
    struct logit_spec logits;
    bool two_layer_score; /* a decoder's classifier has a hidden layer */

    struct tower_config tower;
};

/* Refuses, by name, an architecture or a setting that would be computed wrongly. */
bool model_config_load(const char *folder, struct model_config *model, struct generation_config *generation,
                       struct error *error);
/* The same with `overrides`, which is --hf-overrides or NULL. */
bool model_config_load_overridden(const char *folder, const char *overrides, struct model_config *model,
                                  struct generation_config *generation, struct error *error);
/* The same from an object that is like config.json, but for any quantization. */
bool model_config_read(const struct cJSON *root, struct model_config *model, struct error *error);
/* Returns config.json with the overrides applied. */
struct cJSON *model_config_parse(const char *folder, const char *overrides, struct error *error);

/* The most shards that a pipeline stage can have. */
int32_t model_config_most_shards(const struct model_config *model);

/* Whether RoPE tells an image's rows from its columns: M-RoPE. Text alone has no need of it. */
bool model_config_has_coordinates(const struct model_config *model);

/* `wanted` is --max-model-len, or 0 without that flag. A LongRoPE model keeps its original context and its
 * short factors unless a longer context is wanted; then all positions get the long factors. */
bool model_config_choose_context(struct model_config *model, int32_t wanted, struct error *error);
