/* Mistral, a Llama whose layers may slide, and Mixtral, its mixture of experts. */
#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                     \
    .layers = 32, .hidden_size = 4096, .mlp_size = 14336, .query_heads = 32, .kv_heads = 8, \
    .vocabulary_size = 32000, .max_context = 131072

static bool read_shared(const cJSON *config, struct model_config *model, struct error *error)
{
    return config_read_shape(config, model, error) && config_read_rope(config, model, error) &&
           config_read_activation(config, "hidden_act", model, error) &&
           config_read_window(config, 0, model, error);
}

static bool read_mistral(const cJSON *config, struct model_config *model, struct error *error)
{
    return read_shared(config, model, error) && config_read_layer_types(config, model, error);
}

const struct family family_mistral = {
    .architecture = "MistralForCausalLM",
    .model_type = "mistral",
    .defaults = {SHARED_DEFAULTS, .norm_epsilon = 1e-6, .rope.base = 1e4, .window = 4096},
    .read = read_mistral,
};

static bool read_mixtral(const cJSON *config, struct model_config *model, struct error *error)
{
    return read_shared(config, model, error) && config_read_experts(config, model, error);
}

const struct family family_mixtral = {
    .architecture = "MixtralForCausalLM",
    .model_type = "mixtral",
    .defaults = {SHARED_DEFAULTS, .norm_epsilon = 1e-5, .rope.base = 1e6, .experts = 8,
                 .experts_per_token = 2, .renormalize_experts = true},
    .read = read_mixtral,
    .modules = {[MODULE_ROUTER] = "block_sparse_moe.gate",
                [MODULE_EXPERTS] = "block_sparse_moe.experts",
                [MODULE_EXPERT_GATE] = "w1",
                [MODULE_EXPERT_UP] = "w3",
                [MODULE_EXPERT_DOWN] = "w2"},
};
