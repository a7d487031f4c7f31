/* Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, of attention without RoPE, or of MLPs
 * without a gate. Its experts may work on a narrower projection of the stream. */
#include <math.h>
#include <string.h>

#include "model/families/family.h"

/* The letters of hybrid_override_pattern, in the order of the names that layers_block_type has for them. */
#define LETTERS "M*E-M*"

static bool read_letters(const cJSON *config, int32_t *layers, char *letters, struct error *error)
{
    static const char *const names[] = {
        "linear_attention", "full_attention", "moe", "mlp", "mamba", "attention", NULL};
    const char *key = json_get(config, "layers_block_type") ? "layers_block_type" : "layer_types";
    const cJSON *list = json_get(config, key);
    const char *pattern = "ME*-";
    if (!json_read_string(config, "hybrid_override_pattern", &pattern, error))
        return false;
    size_t count = list ? (size_t)cJSON_GetArraySize(list) : strlen(pattern);
    if (count < 1 || count > STACK_MAX_LAYERS || (!list && strspn(pattern, LETTERS) != count))
        return FAIL(error, "%s must have 1 to %d layers, each of which is M, *, E or -",
                    list ? key : "hybrid_override_pattern", STACK_MAX_LAYERS);
    *layers = (int32_t)count;
    uint8_t kinds[STACK_MAX_LAYERS] = {0};
    if (!config_read_layer_kinds(config, key, names, *layers, kinds, error))
        return false;
    for (size_t layer = 0; layer < count; layer++)
        letters[layer] = *(list ? &LETTERS[kinds[layer]] : &pattern[layer]);
    return true;
}

static bool read_layers(const cJSON *config, struct family_settings *settings, struct error *error)
{
    char letters[STACK_MAX_LAYERS];
    if (!read_letters(config, &settings->layers, letters, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++) {
        char letter = letters[layer];
        settings->mixers[layer] = letter == 'M'   ? MIXER_RECURRENT
                                  : letter == '*' ? MIXER_ATTENTION
                                                  : MIXER_NONE;
        settings->lacks_mlp[layer] = settings->mixers[layer] != MIXER_NONE;
        settings->dense[layer] = letter == '-';
        settings->lacks_rope[layer] = true;
    }
    return true;
}

/* transformers 5 writes an infinity as {"__float__": "Infinity"}. */
static bool read_step_limits(const cJSON *config, struct recurrent_spec *spec, struct error *error)
{
    const cJSON *limits =
        json_get(config, json_get(config, "mamba_dt_limit") ? "mamba_dt_limit" : "time_step_limit");
    if (!limits)
        return true;
    const cJSON *least = cJSON_GetArrayItem(limits, 0);
    const cJSON *most = cJSON_GetArrayItem(limits, 1);
    const char *special = json_get_string(most, "__float__");
    bool is_endless = special && strcmp(special, "Infinity") == 0;
    if (cJSON_GetArraySize(limits) != 2 || !cJSON_IsNumber(least) || !(is_endless || cJSON_IsNumber(most)))
        return FAIL(error, "time_step_limit must be a list of two numbers");
    spec->least_step = (float)least->valuedouble;
    spec->most_step = is_endless ? INFINITY : (float)most->valuedouble;
    return spec->least_step <= spec->most_step ||
           FAIL(error, "time_step_limit must have the lower number first");
}

static bool read_mamba(const cJSON *config, struct recurrent_spec *spec, struct error *error)
{
    struct recurrence_shape *shape = &spec->shape;
    int32_t heads = 128;
    bool biased = true;
    if (!json_read_int32(config, "mamba_num_heads", 1, CONFIG_MAX_HEADS, &heads, error) ||
        !json_read_int32(config, "mamba_head_dim", 1, INT32_MAX, &shape->value_size, error) ||
        !json_read_int32(config, "ssm_state_size", 1, INT32_MAX, &shape->key_size, error) ||
        !json_read_int32(config, "n_groups", 1, CONFIG_MAX_HEADS, &shape->groups, error) ||
        !json_read_int32(config, "mamba_n_groups", 1, CONFIG_MAX_HEADS, &shape->groups, error) ||
        !json_read_int32(config, "conv_kernel", 1, INT32_MAX, &shape->taps, error) ||
        !json_read_int32(config, "mamba_d_conv", 1, INT32_MAX, &shape->taps, error) ||
        !json_read_bool(config, "use_conv_bias", &biased, error) ||
        !json_read_bool(config, "mamba_conv_bias", &biased, error))
        return false;
    if (heads % shape->groups != 0)
        return FAIL(error, "mamba_num_heads is %d; it must be a multiple of n_groups, %d", heads,
                    shape->groups);
    shape->group_heads = heads / shape->groups;
    spec->biases = biased ? BIASES_IN_CONVOLUTION : BIASES_NOWHERE;
    return config_check_recurrence(shape, error) && read_step_limits(config, spec, error) &&
           config_require_string(config, "mamba_hidden_act", "silu", error) &&
           config_refuse(config, "use_bias", error);
}

static bool read_nemotron_h(const cJSON *config, struct family_settings *settings, struct error *error)
{
    struct experts_spec *experts = &settings->experts;
    return config_read_shape(config, settings, error) && read_layers(config, settings, error) &&
           json_read_number(config, "layer_norm_epsilon", 0, 1, &settings->norms.epsilon, error) &&
           read_mamba(config, &settings->recurrent, error) &&
           config_read_activation(config, "mlp_hidden_act", settings, error) &&
           config_refuse(config, "mlp_bias", error) && config_refuse(config, "attention_bias", error) &&
           config_refuse_count(config, "sliding_window", error) &&
           config_read_sigmoid_experts(config, settings, error) &&
           json_read_int32(config, "moe_shared_expert_intermediate_size", 1, CONFIG_MAX_WIDTH,
                           &experts->shared_width, error) &&
           json_read_int32(config, "moe_latent_size", 1, settings->hidden_size, &experts->latent_width,
                           error);
}

const struct family family_nemotron_h = {
    .architecture = "NemotronHForCausalLM",
    .model_type = "nemotron_h",
    .defaults =
        {.hidden_size = 4096,
         .vocabulary_size = 131072,
         .max_context = 4096,
         .norms.epsilon = 1e-5,
         .attention = {.query_heads = 32, .kv_heads = 8, .head_size = 128},
         .mlp = {21504, MLP_PLAIN_WITHOUT_BIASES, ACTIVATION_RELU_SQUARED},
         .experts =
             {.count = 8, .per_token = 2, .width = 7688, .function.form = EXPERT_PLAIN, .shared_width = 7688},
         .recurrent = {.shape = {RECURRENCE_MAMBA, .groups = 8, .key_size = 128, .value_size = 64, .taps = 4},
                       .order = ORDER_MAMBA,
                       .most_step = INFINITY}},
    .read = read_nemotron_h,
    .names.renames = {{NAME_EMBEDDING, "embeddings"},
                      {NAME_FINAL_NORM, "norm_f"},
                      {NAME_NORM_BEFORE_ATTENTION, "norm"},
                      {NAME_NORM_BEFORE_MLP, "norm"},
                      {NAME_RECURRENT, "mixer."},
                      {"self_attn.", "mixer."},
                      {"mlp.", "mixer."}},
    .names.prefixes = {{"backbone.", ""}, {"model.", ""}},
    .ignored = {"mtp.*"},
};
