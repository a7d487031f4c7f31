/* Gemma 4. Its full layers have larger and fewer KV heads than its sliding ones, and may take their values
 * from the keys' projection. Unlike in earlier Gemmas, a norm's scale is what is stored. Only its text model
 * runs. */
#include <math.h>

#include "model/families/family.h"

#define DEFAULTS                                                                                          \
    .layers = 30, .hidden_size = 2304, .vocabulary_size = 262144, .max_context = 131072,                  \
    .embedding.tied = true, .norms = {NORM_BEFORE_AND_AFTER, .epsilon = 1e-6}, .has_layer_factors = true, \
    .attention = {.query_heads = 8,                                                                       \
                  .kv_heads = 4,                                                                          \
                  .head_size = 256,                                                                       \
                  .window = 512,                                                                          \
                  .scale = 1,                                                                             \
                  .head_norms = true,                                                                     \
                  .value_norm = true},                                                                    \
    .rope.base = 1e6, .has_sliding_rope = true, .sliding_rope.base = 1e4,                                 \
    .mlp = {9216, MLP_GATED, ACTIVATION_GELU_TANH}
#define NAMES                                                                    \
    .names.renames = {{NAME_NORM_AFTER_ATTENTION, "post_attention_layernorm"},   \
                      {NAME_NORM_BEFORE_MLP, "pre_feedforward_layernorm"},       \
                      {NAME_NORM_AFTER_MLP, "post_feedforward_layernorm"},       \
                      {NAME_ROUTER, "router.proj"},                              \
                      {NAME_EXPERTS, "experts"},                                 \
                      {"mlp.experts.", "experts."},                              \
                      {"mlp.shared_experts.", "mlp."}},                          \
    .names.prefixes = {{"model.language_model.", ""}, {"model.", ""}, {"", ""}}, \
    .ignored = {"*vision_tower.*", "*embed_vision.*", "*audio_tower.*", "*embed_audio.*"}

/* The small Gemma 4 models have the first two of these. */
static bool refuse_other_mechanisms(const cJSON *config, struct error *error)
{
    if (!json_get(config, "hidden_size_per_layer_input") &&
        !config_is_null(config, "hidden_size_per_layer_input"))
        return FAIL(error, "hidden_size_per_layer_input is 256 by default; only 0 is supported");
    return config_refuse_count(config, "hidden_size_per_layer_input", error) &&
           config_refuse_count(config, "num_kv_shared_layers", error) &&
           config_require_string(config, "use_bidirectional_attention", "vision", error);
}

static bool read_ropes(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!config_read_two_ropes(config, settings, error))
        return false;
    if (!config_rope_scaling(config))
        settings->rope = (struct rope_config){ROPE_PROPORTIONAL, .base = 1e6, .amplitude = 1, .factor = 1,
                                              .turning_share = 0.25};
    return true;
}

/* With per_layer_config, that has the full layers' sizes. */
static bool read_full_attention(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct attention_spec *full = &settings->attention;
    settings->sliding_attention = *full;
    if (!json_read_bool(config, "attention_k_eq_v", &full->keys_are_values, error))
        return false;
    if (cJSON_GetObjectItemCaseSensitive(config, "per_layer_config"))
        return true;
    full->head_size = 512;
    return json_read_int32(config, "global_head_dim", 2, CONFIG_MAX_HEADS, &full->head_size, error) &&
           (!full->keys_are_values || json_read_int32(config, "num_global_key_value_heads", 1,
                                                      CONFIG_MAX_HEADS, &full->kv_heads, error)) &&
           config_check_heads(full, error);
}

static bool read_experts(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct experts_spec *experts = &settings->experts;
    *experts = (struct experts_spec){
        .shared_width = settings->mlp.width, .shared_role = SHARED_NORMED_APART, .renormalize = true};
    return json_read_int32(config, "num_experts", 1, MODEL_MAX_EXPERTS, &experts->count, error) &&
           json_read_int32(config, "top_k_experts", 1, MAX(experts->count, 1), &experts->per_token, error) &&
           json_read_int32(config, "moe_intermediate_size", 1, CONFIG_MAX_WIDTH, &experts->width, error) &&
           ((experts->count && experts->per_token && experts->width) ||
            FAIL(error, "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"));
}

static bool read_gemma4(const cJSON *config, struct family_settings *settings, struct error *error)
{
    bool has_experts = false;
    if (!refuse_other_mechanisms(config, error) || !config_read_shape(config, settings, error) ||
        !config_read_window(config, 0, settings, error))
        return false;
    settings->embedding.scale = sqrtf((float)settings->hidden_size);
    for (int32_t layer = 5; layer < settings->layers; layer += 6)
        settings->slides[layer] = false;
    if (!config_read_layer_types(config, settings, error))
        return false;
    settings->slides[settings->layers - 1] = false;
    return read_ropes(config, settings, error) && config_read_attention_bias(config, settings, error) &&
           read_full_attention(config, settings, error) &&
           config_read_activation(config, "hidden_activation", settings, error) &&
           config_read_float(config, "final_logit_softcapping", 1e-3, 1e6, &settings->logits.cap, error) &&
           json_read_bool(config, "enable_moe_block", &has_experts, error) &&
           (!has_experts || read_experts(config, settings, error));
}

const struct family family_gemma4_text = {
    .architecture = "Gemma4ForCausalLM",
    .model_type = "gemma4_text",
    .defaults = {DEFAULTS},
    .read = read_gemma4,
    NAMES,
};

const struct family family_gemma4 = {
    .architecture = "Gemma4ForConditionalGeneration",
    .model_type = "gemma4",
    .nested_in = "text_config",
    .defaults = {DEFAULTS},
    .read = read_gemma4,
    NAMES,
};
