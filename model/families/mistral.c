/* Mistral, a Llama whose layers may slide, and Mixtral, its mixture of experts. */
#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                 \
    .layers = 32, .hidden_size = 4096, .mlp.width = 14336, .attention.query_heads = 32, \
    .attention.kv_heads = 8, .vocabulary_size = 32000, .max_context = 131072

static bool read_shared(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_window(config, 0, settings, error);
}

static bool read_mistral(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_shared(config, settings, error) && config_read_layer_types(config, settings, error);
}

const struct family family_mistral = {
    .architecture = "MistralForCausalLM",
    .model_type = "mistral",
    .defaults = {SHARED_DEFAULTS, .norms.epsilon = 1e-6, .rope.base = 1e4, .attention.window = 4096},
    .read = read_mistral,
};

static bool read_mixtral(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_shared(config, settings, error) && config_read_experts(config, settings, error);
}

const struct family family_mixtral = {
    .architecture = "MixtralForCausalLM",
    .model_type = "mixtral",
    .defaults = {SHARED_DEFAULTS, .norms.epsilon = 1e-5, .rope.base = 1e6, .experts.count = 8,
                 .experts.per_token = 2, .experts.weighting = SOFTMAX_OF_CHOSEN_EXPERTS},
    .read = read_mixtral,
    .names.renames = {{NAME_ROUTER, "block_sparse_moe.gate"},
                      {NAME_EXPERTS, "block_sparse_moe.experts"},
                      {NAME_EXPERT_GATE, "w1"},
                      {NAME_EXPERT_UP, "w3"},
                      {NAME_EXPERT_DOWN, "w2"}},
};
