/* Qwen2 and 2.5, with a bias on queries, keys and values; Qwen3, with norms on heads; and Qwen3-MoE. */
#include "model/families/family.h"

#define SHARED_DEFAULTS \
    .query_heads = 32, .vocabulary_size = 151936, .max_context = 32768, .norm_epsilon = 1e-6, .rope.base = 1e4
#define DENSE_DEFAULTS SHARED_DEFAULTS, .layers = 32, .hidden_size = 4096, .mlp_size = 22016, .kv_heads = 32

/* A sliding_window alone means nothing. */
static bool read_shared(const cJSON *config, int32_t first_sliding, struct model_config *model,
                        struct error *error)
{
    bool slides = false;
    if (!config_read_shape(config, model, error) || !config_read_rope(config, model, error) ||
        !config_read_activation(config, "hidden_act", model, error) ||
        !json_read_bool(config, "use_sliding_window", &slides, error))
        return false;
    if (json_get(config, "dual_chunk_attention_config"))
        return FAIL(error, "dual_chunk_attention_config is not supported");
    model->window = slides ? 4096 : 0;
    return !slides || config_read_window(config, first_sliding, model, error);
}

static bool read_qwen2(const cJSON *config, struct model_config *model, struct error *error)
{
    int32_t first_sliding = 28;
    return json_read_int32(config, "max_window_layers", 0, INT32_MAX, &first_sliding, error) &&
           read_shared(config, first_sliding, model, error) && config_read_layer_types(config, model, error);
}

const struct family family_qwen2 = {
    .architecture = "Qwen2ForCausalLM",
    .model_type = "qwen2",
    .defaults = {DENSE_DEFAULTS, .qkv_bias = true},
    .read = read_qwen2,
};

static bool read_qwen3(const cJSON *config, struct model_config *model, struct error *error)
{
    return read_qwen2(config, model, error) && config_read_attention_bias(config, model, error);
}

const struct family family_qwen3 = {
    .architecture = "Qwen3ForCausalLM",
    .model_type = "qwen3",
    .defaults = {DENSE_DEFAULTS, .head_size = 128, .head_norms = true},
    .read = read_qwen3,
};

static bool read_qwen3_moe(const cJSON *config, struct model_config *model, struct error *error)
{
    int32_t sparse_step = 1;
    if (!read_shared(config, 0, model, error) || !config_read_attention_bias(config, model, error) ||
        !config_read_experts(config, model, error) ||
        !json_read_bool(config, "norm_topk_prob", &model->renormalize_experts, error) ||
        !json_read_int32(config, "decoder_sparse_step", 1, INT32_MAX, &sparse_step, error))
        return false;
    if (sparse_step > 1 || cJSON_GetArraySize(json_get(config, "mlp_only_layers")) > 0)
        return FAIL(error, "layers without experts (decoder_sparse_step, mlp_only_layers) are not supported");
    model->mlp_size = 768;
    return json_read_int32(config, "moe_intermediate_size", 1, CONFIG_MAX_WIDTH, &model->mlp_size, error);
}

const struct family family_qwen3_moe = {
    .architecture = "Qwen3MoeForCausalLM",
    .model_type = "qwen3_moe",
    .defaults = {SHARED_DEFAULTS, .layers = 24, .hidden_size = 2048, .kv_heads = 4, .head_norms = true,
                 .experts = 128, .experts_per_token = 8},
    .read = read_qwen3_moe,
    .modules = {[MODULE_ROUTER] = "mlp.gate",
                [MODULE_EXPERTS] = "mlp.experts",
                [MODULE_EXPERT_GATE] = "gate_proj",
                [MODULE_EXPERT_UP] = "up_proj",
                [MODULE_EXPERT_DOWN] = "down_proj"},
};
