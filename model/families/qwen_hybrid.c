/* Qwen3-Next, and Qwen3.5 and 3.6: Gated DeltaNet in most layers, and attention with a gated output in the
 * others. Their mixtures have a gated shared expert. */
#include <math.h>

#include "model/families/qwen_vision.h"

#define SHARED_DEFAULTS                                                                                     \
    .attention = {.query_heads = 16, .head_size = 256, .head_norms = true, .gated_output = true},           \
    .max_context = 32768, .norms = {.epsilon = 1e-6, .counts_from_one = true}, .rope.base = 1e4,            \
    .rotated_share = 0.25,                                                                                  \
    .recurrent = {.shape = {RECURRENCE_DELTA, .groups = 16, .key_size = 128, .value_size = 128, .taps = 4}, \
                  .most_step = INFINITY}
#define EXPERT_DEFAULTS .width = 512, .renormalize = true, .shared_width = 512, .shared_role = SHARED_GATED
#define DENSE_DEFAULTS                                                                                 \
    SHARED_DEFAULTS, .layers = 32, .hidden_size = 4096, .mlp.width = 12288, .vocabulary_size = 248320, \
                     .attention.kv_heads = 4
#define MOE_DEFAULTS                                                                                        \
    SHARED_DEFAULTS, .layers = 40, .hidden_size = 2048, .vocabulary_size = 248320, .attention.kv_heads = 2, \
                     .experts = {EXPERT_DEFAULTS, .count = 256, .per_token = 8}
#define SHARED_EXPERT_NAMES                         \
    {                                               \
        "mlp.shared_experts.", "mlp.shared_expert." \
    }
#define QWEN3_5_NAMES \
    .names.renames = {SHARED_EXPERT_NAMES}, .names.prefixes = {QWEN_VISION_PREFIXES, {"model.", ""}}

static bool read_mixers(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const names[] = {
        [MIXER_ATTENTION] = "full_attention", [MIXER_RECURRENT] = "linear_attention", NULL};
    uint8_t kinds[STACK_MAX_LAYERS];
    int32_t period = 4;
    if (!json_read_int32(config, "full_attention_interval", 1, INT32_MAX, &period, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        kinds[layer] = (layer + 1) % period ? MIXER_RECURRENT : MIXER_ATTENTION;
    if (!config_read_layer_kinds(config, "layer_types", names, settings->layers, kinds, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++)
        settings->mixers[layer] = kinds[layer];
    return true;
}

static bool read_delta_net(const cJSON *config, struct recurrence_shape *shape, struct error *error)
{
    int32_t heads = 32;
    if (!json_read_int32(config, "linear_num_key_heads", 1, CONFIG_MAX_HEADS, &shape->groups, error) ||
        !json_read_int32(config, "linear_num_value_heads", 1, CONFIG_MAX_HEADS, &heads, error) ||
        !json_read_int32(config, "linear_key_head_dim", 1, INT32_MAX, &shape->key_size, error) ||
        !json_read_int32(config, "linear_value_head_dim", 1, INT32_MAX, &shape->value_size, error) ||
        !json_read_int32(config, "linear_conv_kernel_dim", 1, INT32_MAX, &shape->taps, error))
        return false;
    if (heads % shape->groups != 0)
        return FAIL(error, "linear_num_value_heads is %d; it must be a multiple of linear_num_key_heads, %d",
                    heads, shape->groups);
    shape->group_heads = heads / shape->groups;
    return config_check_recurrence(shape, error);
}

static bool read_dense(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (cJSON_IsFalse(json_get(config, "attn_output_gate")))
        return FAIL(error, "attn_output_gate is false; only gated attention is supported");
    /* The convolution has this activation too. */
    return config_require_string(config, "hidden_act", "silu", error) &&
           config_read_shape(config, settings, error) && config_read_rope(config, settings, error) &&
           config_read_attention_bias(config, settings, error) && read_mixers(config, settings, error) &&
           read_delta_net(config, &settings->recurrent.shape, error);
}

static bool read_shared_expert(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return json_read_int32(config, "shared_expert_intermediate_size", 1, CONFIG_MAX_WIDTH,
                           &settings->experts.shared_width, error);
}

static bool read_qwen3_next(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return read_dense(config, settings, error) && config_read_qwen_experts(config, settings, error) &&
           read_shared_expert(config, settings, error) &&
           json_read_bool(config, "norm_topk_prob", &settings->experts.renormalize, error);
}

const struct family family_qwen3_next = {
    .architecture = "Qwen3NextForCausalLM",
    .model_type = "qwen3_next",
    .defaults = {SHARED_DEFAULTS, .layers = 48, .hidden_size = 2048, .mlp.width = 5632,
                 .vocabulary_size = 151936, .attention.kv_heads = 2, .recurrent.order = ORDER_BY_GROUP,
                 .experts = {EXPERT_DEFAULTS, .count = 512, .per_token = 10}},
    .read = read_qwen3_next,
    .names.renames = {SHARED_EXPERT_NAMES},
    .ignored = {"mtp.*"},
};

/* Every layer has experts, whatever the keys of Qwen3-Next say. So intermediate_size may have any value. */
static bool read_moe(const cJSON *config, struct family_settings *settings, struct error *error)
{
    cJSON *without_mlp = cJSON_Duplicate(config, true);
    cJSON_DeleteItemFromObjectCaseSensitive(without_mlp, "intermediate_size");
    bool ok = read_dense(without_mlp, settings, error);
    cJSON_Delete(without_mlp);
    return ok && config_read_experts(config, settings, error) &&
           json_read_int32(config, "moe_intermediate_size", 1, CONFIG_MAX_WIDTH, &settings->experts.width,
                           error) &&
           read_shared_expert(config, settings, error);
}

const struct family family_qwen3_5_text = {
    .architecture = "Qwen3_5ForCausalLM",
    .model_type = "qwen3_5_text",
    .defaults = {DENSE_DEFAULTS},
    .read = read_dense,
    QWEN3_5_NAMES,
    .ignored = {"mtp.*", "*visual.*"},
};

const struct family family_qwen3_5 = {
    .architecture = "Qwen3_5ForConditionalGeneration",
    .model_type = "qwen3_5",
    .defaults = {DENSE_DEFAULTS},
    .read = read_dense,
    QWEN3_5_NAMES,
    QWEN_VISION(qwen3_5_read_tower),
};

const struct family family_qwen3_5_moe_text = {
    .architecture = "Qwen3_5MoeForCausalLM",
    .model_type = "qwen3_5_moe_text",
    .defaults = {MOE_DEFAULTS},
    .read = read_moe,
    QWEN3_5_NAMES,
    .ignored = {"mtp.*", "*visual.*"},
};

const struct family family_qwen3_5_moe = {
    .architecture = "Qwen3_5MoeForConditionalGeneration",
    .model_type = "qwen3_5_moe",
    .defaults = {MOE_DEFAULTS},
    .read = read_moe,
    QWEN3_5_NAMES,
    QWEN_VISION(qwen3_5_read_tower),
};
