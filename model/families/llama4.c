/* Llama 4: most layers see only their own chunk, and the others have no RoPE. A token's one expert takes its
 * input times a sigmoid, beside a shared expert. Only its text model runs. */
#include "model/families/family.h"

#define DEFAULTS                                                                         \
    .layers = 48, .hidden_size = 5120, .vocabulary_size = 202048, .max_context = 131072, \
    .norms.epsilon = 1e-5, .rope.base = 5e5, .mlp.width = 8192,                          \
    .attention = {.query_heads = 40,                                                     \
                  .kv_heads = 8,                                                         \
                  .head_size = 128,                                                      \
                  .pairs = PAIRS_ADJACENT,                                               \
                  .window = 8192,                                                        \
                  .window_form = WINDOW_IN_CHUNKS,                                       \
                  .head_norms = true,                                                    \
                  .norm_form = NORM_WITHOUT_WEIGHTS},                                    \
    .temperature_without_rope = {.slope = 0.1F, .period = 8192, .offset = 1},            \
    .experts = {.count = 16, .per_token = 1, .scoring = SCORING_SIGMOID, .scales_input = true}
#define NAMES                                                                                   \
    .names.renames = {{NAME_ROUTER, "feed_forward.router"},                                     \
                      {"mlp.shared_experts.", "feed_forward.shared_expert."},                   \
                      {"mlp.", "feed_forward."}},                                               \
    .names.prefixes = {{"language_model.model.", "language_model."}, {"model.", ""}, {"", ""}}, \
    .names.transposed_experts = true, .ignored = {"*vision_model.*", "*multi_modal_projector.*"}

/* Despite its name, no_rope_layers has a 1 for each layer that has RoPE. */
static bool read_rope_layers(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *list = json_get(config, "no_rope_layers");
    const cJSON *item = cJSON_GetArrayItem(list, 0);
    int32_t period = 4;
    if (!json_read_int32(config, "no_rope_layer_interval", 1, INT32_MAX, &period, error))
        return false;
    if (list && (!cJSON_IsArray(list) || (item && cJSON_GetArraySize(list) < settings->layers)))
        return FAIL(error, "no_rope_layers must be empty, or list a 0 or a 1 for each of the %d layers",
                    settings->layers);
    for (int32_t layer = 0; layer < settings->layers; layer++, item = item ? item->next : NULL)
        settings->lacks_rope[layer] = item ? item->valueint == 0 : (layer + 1) % period == 0;
    return true;
}

static bool read_chunks(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const names[] = {"full_attention", "chunked_attention", NULL};
    uint8_t chunked[STACK_MAX_LAYERS];
    if (config_is_null(config, "attention_chunk_size"))
        settings->attention.window = 0;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        chunked[layer] = !settings->lacks_rope[layer];
    if (!json_read_int32(config, "attention_chunk_size", 1, MODEL_MAX_CONTEXT, &settings->attention.window,
                         error) ||
        !config_read_layer_kinds(config, "layer_types", names, settings->layers, chunked, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->slides[layer] = chunked[layer] && settings->attention.window > 0;
    return true;
}

/* The first configs have a number for attn_temperature_tuning. */
static bool read_temperature(const cJSON *config, struct query_temperature *temperature, struct error *error)
{
    const cJSON *tuning = json_get(config, "attn_temperature_tuning");
    if (cJSON_IsFalse(tuning) || (cJSON_IsNumber(tuning) && tuning->valuedouble == 0)) {
        *temperature = (struct query_temperature){0};
        return true;
    }
    return config_read_float(config, "attn_scale", 0, 1e3, &temperature->slope, error) &&
           json_read_int32(config, "floor_scale", 1, INT32_MAX, &temperature->period, error);
}

/* intermediate_size is that of an expert. */
static bool read_experts(const cJSON *config, struct family_settings *settings, struct error *error)
{
    int32_t period = 1;
    settings->experts.width = settings->experts.shared_width = settings->mlp.width;
    settings->mlp.width = 16384;
    if (!json_read_int32(config, "interleave_moe_layer_step", 1, INT32_MAX, &period, error))
        return false;
    bool is_listed = json_get(config, "moe_layers");
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->dense[layer] = is_listed || (layer + 1) % period != 0;
    return config_read_layer_numbers(config, "moe_layers", settings->layers, false, settings->dense, error) &&
           json_read_int32(config, "intermediate_size_mlp", 1, CONFIG_MAX_WIDTH, &settings->mlp.width,
                           error) &&
           config_read_experts(config, settings, error);
}

static bool read_llama4(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!family_llama.read(config, settings, error) ||
        !json_read_bool(config, "use_qk_norm", &settings->attention.head_norms, error))
        return false;
    /* The model normalizes after RoPE, which undoes any amplitude. The kernels normalize before it. */
    if (settings->attention.head_norms)
        settings->rope.amplitude = 1;
    return read_rope_layers(config, settings, error) && read_chunks(config, settings, error) &&
           read_temperature(config, &settings->temperature_without_rope, error) &&
           read_experts(config, settings, error);
}

const struct family family_llama4_text = {
    .architecture = "Llama4ForCausalLM",
    .model_type = "llama4_text",
    .defaults = {DEFAULTS},
    .read = read_llama4,
    NAMES,
};

const struct family family_llama4 = {
    .architecture = "Llama4ForConditionalGeneration",
    .model_type = "llama4",
    .nested_in = "text_config",
    .defaults = {DEFAULTS},
    .read = read_llama4,
    NAMES,
};
