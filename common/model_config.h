/* A model's shape and defaults, from config.json and generation_config.json. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/dtype.h"
#include "common/error.h"
#include "common/generation_config.h"

enum rope_type {
    ROPE_DEFAULT,
    ROPE_LINEAR,
    ROPE_LLAMA3,
};

struct rope_config {
    enum rope_type type;
    int32_t original_context; /* llama3 */
    double base;
    double factor;                /* linear, llama3 */
    double low_frequency_factor;  /* llama3 */
    double high_frequency_factor; /* llama3 */
};

/* Plain data: the coordinator reads it, and it crosses the link as it is. */
struct model_config {
    int32_t layers;
    int32_t hidden_size;
    int32_t mlp_size;
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t vocabulary_size;
    int32_t max_context;
    enum dtype dtype; /* what the config says the weights are; DTYPE_AUTO if it is silent */
    bool tied_embeddings;
    double norm_epsilon;
    struct rope_config rope;
};

/* Refuses, by name, an architecture or a setting that would be computed wrongly. */
bool model_config_load(const char *folder, struct model_config *model, struct generation_config *generation,
                       struct error *error);
