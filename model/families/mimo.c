/* MiMo-V2-Flash: values narrower than keys, and sliding layers with sinks and twice the KV heads.
 *
 * The published config has keys of its own, which transformers ignores. Those that change a tensor's shape
 * are checked by the weights. The others must agree with what transformers takes. */
#include "model/families/family.h"

static bool read_layers(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const names[] = {"sparse", "dense", NULL};
    uint8_t dense[STACK_MAX_LAYERS] = {1};
    int32_t earlier = -1; /* the positions that a query sees before its own */
    if (!config_read_window(config, 0, settings, error) ||
        !json_read_int32(config, "sliding_window_size", 0, MODEL_MAX_CONTEXT, &earlier, error) ||
        !config_read_layer_kinds(config, "mlp_layer_types", names, settings->layers, dense, error))
        return false;
    if (earlier >= 0)
        settings->attention.window = earlier + 1;
    for (int32_t layer = 0; layer < settings->layers; layer++) {
        settings->slides[layer] = layer > 0 && (layer + 1) % 6 != 0;
        settings->dense[layer] = dense[layer];
    }
    return config_read_layer_types(config, settings, error);
}

static bool check_ignored_keys(const cJSON *config, const struct family_settings *settings,
                               struct error *error)
{
    const struct {
        const char *key;
        double taken;
        const char *heeded;
    } keys[] = {{"rope_theta", settings->rope.base, "rope_parameters"},
                {"swa_rope_theta", settings->sliding_rope.base, "rope_parameters"},
                {"partial_rotary_factor", settings->rope.turning_share, "rope_parameters"},
                {"layernorm_epsilon", settings->norms.epsilon, "rms_norm_eps"}};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const cJSON *given = json_get(config, keys[i].key);
        if (cJSON_IsNumber(given) && given->valuedouble != keys[i].taken && !json_get(config, keys[i].heeded))
            return FAIL(error,
                        "%s is %g, but transformers ignores that key and takes %g; say which is meant in %s",
                        keys[i].key, given->valuedouble, keys[i].taken, keys[i].heeded);
    }
    return true;
}

static bool read_mimo(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct attention_spec *attention = &settings->attention;
    int32_t value_size = 128;
    if (config_is_null(config, "attention_value_scale"))
        attention->output_scale = 0;
    if (!config_read_shape(config, settings, error) || !read_layers(config, settings, error) ||
        !config_read_two_ropes(config, settings, error) || !check_ignored_keys(config, settings, error) ||
        !config_read_activation(config, "hidden_act", settings, error) ||
        !config_read_sigmoid_experts(config, settings, error) ||
        !config_refuse_count(config, "n_shared_experts", error) ||
        !config_refuse(config, "add_full_attention_sink_bias", error) ||
        !json_read_bool(config, "attention_bias", &attention->qkv_bias, error) ||
        !config_read_float(config, "attention_value_scale", 1e-6, 1e6, &attention->output_scale, error) ||
        !json_read_int32(config, "v_head_dim", 2, CONFIG_MAX_HEADS, &value_size, error))
        return false;
    attention->value_shortfall = attention->head_size - value_size;
    settings->sliding_attention = *attention;
    settings->sliding_attention.kv_heads *= 2;
    settings->sliding_attention.sinks = true;
    return config_check_heads(&settings->sliding_attention, error);
}

const struct family family_mimo_v2_flash = {
    .architecture = "MiMoV2FlashForCausalLM",
    .model_type = "mimo_v2_flash",
    .defaults = {.layers = 48,
                 .hidden_size = 4096,
                 .vocabulary_size = 152576,
                 .max_context = 131072,
                 .norms.epsilon = 1e-5,
                 .attention = {.query_heads = 64,
                               .kv_heads = 4,
                               .head_size = 192,
                               .window = 129,
                               .output_scale = 0.707F},
                 .rope.base = 5e6,
                 .has_sliding_rope = true,
                 .sliding_rope.base = 1e4,
                 .rotated_share = 0.334,
                 .mlp.width = 16384,
                 .experts = {.count = 256, .per_token = 8, .width = 2048}},
    .read = read_mimo,
    .names.renames = {{NAME_SINKS, "self_attn.attention_sink_bias"}},
    .ignored = {"model.mtp.*"},
};
