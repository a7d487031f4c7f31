/* gpt-oss: sinks, short windows in every other layer, and biases everywhere. Its experts have a clamped gate,
 * whatever hidden_act says. */
#include "model/families/family.h"

#define DEFAULT_SCALING                                                                                     \
    "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, \"original_max_position_embeddings\": " \
    "4096}"

static bool read_gpt_oss(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct expert_function *function = &settings->experts.function;
    if (!config_read_shape(config, settings, error) || !config_read_window(config, 0, settings, error))
        return false;
    for (int32_t layer = 1; layer < settings->layers; layer += 2)
        settings->slides[layer] = false;
    return config_read_layer_types(config, settings, error) &&
           config_read_rope_or(config, DEFAULT_SCALING, settings, error) &&
           config_read_attention_bias(config, settings, error) &&
           config_read_experts(config, settings, error) &&
           config_read_float(config, "swiglu_limit", 1e-3, 1e9, &function->limit, error) &&
           config_read_float(config, "swiglu_alpha", 1e-3, 1e3, &function->steepness, error);
}

const struct family family_gpt_oss = {
    .architecture = "GptOssForCausalLM",
    .model_type = "gpt_oss",
    .defaults = {.layers = 36,
                 .hidden_size = 2880,
                 .vocabulary_size = 201088,
                 .max_context = 131072,
                 .norms.epsilon = 1e-5,
                 .attention = {.query_heads = 64,
                               .kv_heads = 8,
                               .head_size = 64,
                               .window = 128,
                               .qkv_bias = true,
                               .output_bias = true,
                               .sinks = true},
                 .rope.base = 1.5e5,
                 .mlp.width = 2880,
                 .experts = {.count = 128,
                             .per_token = 4,
                             .function = {EXPERT_CLAMPED_PAIRS, .limit = 7, .steepness = 1.702F},
                             .renormalize = true,
                             .biases = true}},
    .read = read_gpt_oss,
    .names.renames = {{NAME_ROUTER, "mlp.router"}},
    .names.transposed_experts = true,
};
