/* GLM-4.5 to 4.7: dense first layers, and then sigmoid routing beside a shared expert. */
#include "model/families/family.h"

static bool read_glm4_moe(const cJSON *config, struct family_settings *settings, struct error *error)
{
    int32_t dense_layers = 1;
    int32_t shared_experts = 1;
    if (!config_read_shape(config, settings, error) || !config_read_rope(config, settings, error) ||
        !config_read_activation(config, "hidden_act", settings, error) ||
        !config_read_sigmoid_experts(config, settings, error) ||
        !json_read_int32(config, "first_k_dense_replace", 0, INT32_MAX, &dense_layers, error) ||
        !json_read_int32(config, "n_shared_experts", 0, CONFIG_MAX_WIDTH / settings->experts.width,
                         &shared_experts, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->dense[layer] = layer < dense_layers;
    settings->experts.shared_width = shared_experts * settings->experts.width;
    return json_read_bool(config, "attention_bias", &settings->attention.qkv_bias, error) &&
           json_read_bool(config, "use_qk_norm", &settings->attention.head_norms, error) &&
           json_read_int32(config, "num_mtp_layers", 0, STACK_MAX_LAYERS, &settings->drafting_layers,
                           error) &&
           json_read_int32(config, "num_nextn_predict_layers", 0, STACK_MAX_LAYERS,
                           &settings->drafting_layers, error);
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
