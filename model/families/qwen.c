/* Qwen2 and 2.5, with a bias on queries, keys and values; Qwen3, with norms on heads; and Qwen3-MoE. */
#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                                  \
    .attention.query_heads = 32, .vocabulary_size = 151936, .max_context = 32768, .norms.epsilon = 1e-6, \
    .rope.base = 1e4
#define DENSE_DEFAULTS \
    SHARED_DEFAULTS, .layers = 32, .hidden_size = 4096, .mlp.width = 22016, .attention.kv_heads = 32

/* sliding_window counts only if use_sliding_window is true. */
static bool read_shared(const cJSON *config, int32_t first_sliding, struct family_settings *settings,
                        struct error *error)
{
    bool slides = false;
    if (!config_read_shape(config, settings, error) || !config_read_rope(config, settings, error) ||
        !config_read_activation(config, "hidden_act", settings, error) ||
        !json_read_bool(config, "use_sliding_window", &slides, error))
        return false;
    if (json_get(config, "dual_chunk_attention_config"))
        return FAIL(error, "dual_chunk_attention_config is not supported");
    settings->attention.window = slides ? 4096 : 0;
    return !slides || config_read_window(config, first_sliding, settings, error);
}

static bool read_qwen2(const cJSON *config, struct family_settings *settings, struct error *error)
{
    int32_t first_sliding = 28;
    return json_read_int32(config, "max_window_layers", 0, INT32_MAX, &first_sliding, error) &&
           read_shared(config, first_sliding, settings, error) &&
           config_read_layer_types(config, settings, error);
}

const struct family family_qwen2 = {
    .architecture = "Qwen2ForCausalLM",
    .model_type = "qwen2",
    .defaults = {DENSE_DEFAULTS, .attention.qkv_bias = true},
    .read = read_qwen2,
};

static bool read_qwen3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_qwen2(config, settings, error) && config_read_attention_bias(config, settings, error);
}

const struct family family_qwen3 = {
    .architecture = "Qwen3ForCausalLM",
    .model_type = "qwen3",
    .defaults = {DENSE_DEFAULTS, .attention.head_size = 128, .attention.head_norms = true},
    .read = read_qwen3,
};

static bool read_qwen3_moe(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_shared(config, 0, settings, error) && config_read_attention_bias(config, settings, error) &&
           config_read_qwen_experts(config, settings, error) &&
           json_read_bool(config, "norm_topk_prob", &settings->experts.renormalize, error);
}

const struct family family_qwen3_moe = {
    .architecture = "Qwen3MoeForCausalLM",
    .model_type = "qwen3_moe",
    .defaults = {SHARED_DEFAULTS, .layers = 24, .hidden_size = 2048, .attention.kv_heads = 4,
                 .attention.head_norms = true, .mlp.width = 6144,
                 .experts = {.count = 128, .per_token = 8, .width = 768}},
    .read = read_qwen3_moe,
};
