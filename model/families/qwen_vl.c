/* Qwen3-VL, dense and with experts. Its text model is a Qwen3 without windows. */
#include "model/families/qwen_vision.h"

#define SHARED_DEFAULTS                                                                        \
    .vocabulary_size = 151936, .max_context = 128000, .norms.epsilon = 1e-6, .rope.base = 5e5, \
    .attention.head_norms = true

static bool read_dense(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_attention_bias(config, settings, error);
}

const struct family family_qwen3_vl = {
    .architecture = "Qwen3VLForConditionalGeneration",
    .model_type = "qwen3_vl",
    .defaults = {SHARED_DEFAULTS, .layers = 32, .hidden_size = 4096, .mlp.width = 22016,
                 .attention.query_heads = 32, .attention.kv_heads = 32, .attention.head_size = 128},
    .read = read_dense,
    .names.prefixes = {QWEN_VISION_PREFIXES},
    QWEN_VISION(qwen3_vl_read_tower),
};

static bool read_moe(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_dense(config, settings, error) && config_read_qwen_experts(config, settings, error);
}

const struct family family_qwen3_vl_moe = {
    .architecture = "Qwen3VLMoeForConditionalGeneration",
    .model_type = "qwen3_vl_moe",
    .defaults = {SHARED_DEFAULTS, .layers = 24, .hidden_size = 2048, .mlp.width = 5632,
                 .attention.query_heads = 16, .attention.kv_heads = 16,
                 .experts = {.count = 60, .per_token = 4, .width = 1408, .renormalize = true}},
    .read = read_moe,
    .names.prefixes = {QWEN_VISION_PREFIXES},
    QWEN_VISION(qwen3_vl_read_tower),
};
