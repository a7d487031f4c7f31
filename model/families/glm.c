/* GLM-4.5 to 4.7: dense first layers, and then sigmoid routing beside a shared expert. */
#include "model/families/family.h"

static bool read_glm4_moe(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_deepseek_mlps(config, 1, settings, error) &&
           json_read_bool(config, "attention_bias", &settings->attention.qkv_bias, error) &&
           json_read_bool(config, "use_qk_norm", &settings->attention.head_norms, error);
}

const struct family family_glm4_moe = {
    .architecture = "Glm4MoeForCausalLM",
    .model_type = "glm4_moe",
    .defaults = {.layers = 46,
                 .drafting_layers = 1,
                 .hidden_size = 4096,
                 .vocabulary_size = 151552,
                 .max_context = 131072,
                 .norms.epsilon = 1e-5,
                 .attention = {.query_heads = 96, .kv_heads = 8},
                 .rope.base = 1e4,
                 .rotated_share = 0.5,
                 .mlp.width = 10944,
                 .experts = {.count = 128, .per_token = 8, .width = 1408}},
    .read = read_glm4_moe,
};
