/* Olmo 3: norms after the blocks and across all heads. Only its full layers have RoPE's scaling. */
#include "model/families/family.h"

static bool read_ropes(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (json_get(config, "rope_parameters"))
        return !json_get(config, "rope_scaling")
                   ? config_read_two_ropes(config, settings, error)
                   : FAIL(error, "rope_scaling beside rope_parameters is not supported; put its keys under "
                                 "full_attention");
    if (!config_read_one_rope(config, "rope_theta", NULL, json_get(config, "rope_scaling"), settings,
                              &settings->rope, error) ||
        !config_read_one_rope(NULL, "", NULL, NULL, settings, &settings->sliding_rope, error))
        return false;
    return settings->rope.base == settings->sliding_rope.base ||
           FAIL(error,
                "rope_theta is %g, but transformers gives the sliding layers %g; say which is meant in "
                "rope_parameters",
                settings->rope.base, settings->sliding_rope.base);
}

static bool read_olmo3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!config_read_shape(config, settings, error) || !config_read_window(config, 0, settings, error))
        return false;
    for (int32_t layer = 3; layer < settings->layers; layer += 4)
        settings->slides[layer] = false;
    return config_read_layer_types(config, settings, error) && read_ropes(config, settings, error) &&
           config_read_activation(config, "hidden_act", settings, error) &&
           config_read_attention_bias(config, settings, error);
}

const struct family family_olmo3 = {
    .architecture = "Olmo3ForCausalLM",
    .model_type = "olmo3",
    .defaults =
        {.layers = 32,
         .hidden_size = 4096,
         .vocabulary_size = 50304,
         .max_context = 2048,
         .norms = {NORM_AFTER, .epsilon = 1e-5},
         .attention = {.query_heads = 32, .window = 4096, .head_norms = true, .norm_form = NORM_ACROSS_HEADS},
         .rope.base = 5e5,
         .has_sliding_rope = true,
         .sliding_rope.base = 5e5,
         .mlp.width = 11008},
    .read = read_olmo3,
    .names.renames = {{NAME_NORM_AFTER_ATTENTION, "post_attention_layernorm"},
                      {NAME_NORM_AFTER_MLP, "post_feedforward_layernorm"}},
};
