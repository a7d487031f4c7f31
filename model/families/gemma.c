/* Gemma 2 and 3: a norm on both sides of each block, and sliding layers between the full ones. */
#include <math.h>

#include "model/families/family.h"

#define SHARED_DEFAULTS                                                                                   \
    .layers = 26, .hidden_size = 2304, .mlp.width = 9216, .attention.query_heads = 8,                     \
    .attention.kv_heads = 4, .attention.head_size = 256, .attention.window = 4096, .norms.epsilon = 1e-6, \
    .mlp.activation = ACTIVATION_GELU_TANH, .embedding.tied = true, .norms.counts_from_one = true,        \
    .norms.placement = NORM_BEFORE_AND_AFTER
#define GEMMA3_DEFAULTS                                                                              \
    SHARED_DEFAULTS, .vocabulary_size = 262208, .max_context = 131072, .attention.head_norms = true, \
                     .rope.base = 1e6, .has_sliding_rope = true, .sliding_rope.base = 1e4
#define NORM_NAMES                                           \
    {NAME_NORM_AFTER_ATTENTION, "post_attention_layernorm"}, \
        {NAME_NORM_BEFORE_MLP, "pre_feedforward_layernorm"}, \
    {                                                        \
        NAME_NORM_AFTER_MLP, "post_feedforward_layernorm"    \
    }

static bool read_cap(const cJSON *config, const char *key, float *cap, struct error *error)
{
    if (config_is_null(config, key))
        *cap = 0;
    return config_read_float(config, key, 1e-3, 1e6, cap, error);
}

/* The last of every `period` layers has full attention, and the others slide. */
static bool read_shared(const cJSON *config, int32_t period, struct family_settings *settings,
                        struct error *error)
{
    double score_divisor = 256;
    if (!config_read_shape(config, settings, error) || !config_read_window(config, 0, settings, error) ||
        !json_read_number(config, "query_pre_attn_scalar", 1e-3, 1e9, &score_divisor, error))
        return false;
    settings->attention.scale = 1 / sqrtf((float)score_divisor);
    settings->embedding.scale = sqrtf((float)settings->hidden_size);
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->slides[layer] = (layer + 1) % period != 0;
    return config_read_layer_types(config, settings, error) &&
           config_read_activation(config, "hidden_activation", settings, error) &&
           config_read_attention_bias(config, settings, error) &&
           config_refuse(config, "use_bidirectional_attention", error) &&
           read_cap(config, "attn_logit_softcapping", &settings->attention.score_cap, error) &&
           read_cap(config, "final_logit_softcapping", &settings->logits.cap, error);
}

static bool read_gemma2(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_shared(config, 2, settings, error) && config_read_rope(config, settings, error);
}

const struct family family_gemma2 = {
    .architecture = "Gemma2ForCausalLM",
    .model_type = "gemma2",
    .defaults = {SHARED_DEFAULTS, .vocabulary_size = 256000, .max_context = 8192, .rope.base = 1e4,
                 .attention.score_cap = 50, .logits.cap = 30},
    .read = read_gemma2,
    .names.renames = {NORM_NAMES},
};

static bool read_gemma3(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *ropes = json_get(config, "rope_parameters");
    const cJSON *full = json_get(ropes, "full_attention");
    const cJSON *sliding = json_get(ropes, "sliding_attention");
    int32_t period = 6;
    if (!json_read_int32(config, "sliding_window_pattern", 1, INT32_MAX, &period, error) ||
        !read_shared(config, period, settings, error))
        return false;
    /* transformers reads this key and then ignores it, so there is no telling whether the model expects the
     * cap. */
    if (settings->attention.score_cap > 0)
        return FAIL(error, "attn_logit_softcapping is not supported in Gemma 3");
    if (ropes && !full && !sliding)
        return FAIL(error, "rope_parameters must have the keys full_attention and sliding_attention");
    return config_read_one_rope(config, "rope_theta", full, json_get(config, "rope_scaling"), settings,
                                &settings->rope, error) &&
           config_read_one_rope(config, "rope_local_base_freq", sliding, NULL, settings,
                                &settings->sliding_rope, error) &&
           (settings->sliding_rope.type != ROPE_LONG ||
            FAIL(error, "longrope is not supported in sliding layers"));
}

const struct family family_gemma3 = {
    .architecture = "Gemma3ForCausalLM",
    .model_type = "gemma3_text",
    .defaults = {GEMMA3_DEFAULTS},
    .read = read_gemma3,
    .names.renames = {NORM_NAMES},
};

static bool read_gemma3_vision(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_gemma3(config, settings, error) &&
           (settings->logits.cap == 0 ||
            FAIL(error, "final_logit_softcapping is not supported in a Gemma 3 with a vision tower"));
}

/* Only its text model runs. */
const struct family family_gemma3_vision = {
    .architecture = "Gemma3ForConditionalGeneration",
    .model_type = "gemma3",
    .nested_in = "text_config",
    .defaults = {GEMMA3_DEFAULTS},
    .read = read_gemma3_vision,
    .names.renames = {NORM_NAMES},
    .names.prefixes = {{"language_model.model.", "language_model."}, {"model.language_model.", ""}},
    .ignored = {"*vision_tower.*", "*multi_modal_projector.*"},
};
