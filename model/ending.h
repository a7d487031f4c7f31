/* What follows a model's last layer. Text generation and the forward-only tasks share everything before it,
 * and `ending_of` is the one place where a shard's work depends on the task. */
#pragma once

#include "model/model_config.h"

enum ending_kind {
    ENDING_SAMPLE, /* the output head, and a token for each sequence */
    ENDING_POOL,   /* poolings of the final hidden states, then small dense layers, and a vector */
};

enum head_layer_source {
    HEAD_CLASSIFIER,    /* a module of the model's checkpoint, which adapters may change or replace */
    HEAD_DENSE_MODULE,  /* a sentence-transformers module, in a folder of its own */
    HEAD_COMPARED_ROWS, /* two tokens' rows of the output head */
};

struct head_layer_spec {
    enum head_layer_source source;
    const char *module;        /* a classifier's whole name */
    struct dense_config shape; /* only a Dense module has a folder, and says whether it has a bias */
};

struct ending {
    enum ending_kind kind;
    bool reads_output_head; /* if so, the ending gives logits, and `model_config.logits` applies to them */
    int32_t logit_count;    /* the logits that are computed for each sampled token */
    /* Shell patterns, up to a NULL, of the heads for other tasks that the checkpoint may have. */
    const char *const *other_heads;

    /* The fields below are zero unless the kind is ENDING_POOL. */
    int32_t vector_width;
    bool vector_per_token; /* a request names positions, so a step may give a vector for each row */
    int32_t pooling_count;
    enum pooling poolings[TASK_MAX_POOLINGS];
    int32_t layer_count;
    struct head_layer_spec layers[TASK_MAX_DENSE_LAYERS];
};

struct ending ending_of(const struct model_config *config);
