/* The keys of config.json that several families have, RoPE's aside. */
#include <string.h>

#include "base/memory.h"
#include "model/families/family.h"

bool config_is_null(const cJSON *config, const char *key)
{
    return !json_get(config, key) && cJSON_GetObjectItemCaseSensitive(config, key);
}

bool config_refuse(const cJSON *config, const char *key, struct error *error)
{
    bool on = false;
    return json_read_bool(config, key, &on, error) && (!on || FAIL(error, "%s is not supported", key));
}

bool config_read_float(const cJSON *config, const char *key, double least, double most, float *value,
                       struct error *error)
{
    double number = *value;
    bool ok = json_read_number(config, key, least, most, &number, error);
    *value = (float)number;
    return ok;
}

bool config_read_shape(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!json_read_int32(config, "num_hidden_layers", 1, STACK_MAX_LAYERS, &settings->layers, error) ||
        !json_read_int32(config, "hidden_size", 1, CONFIG_MAX_WIDTH, &settings->hidden_size, error) ||
        !json_read_int32(config, "intermediate_size", 1, CONFIG_MAX_WIDTH, &settings->mlp.width, error) ||
        !json_read_int32(config, "num_attention_heads", 1, CONFIG_MAX_HEADS, &settings->attention.query_heads,
                         error) ||
        !json_read_int32(config, "num_key_value_heads", 1, CONFIG_MAX_HEADS, &settings->attention.kv_heads,
                         error) ||
        !json_read_int32(config, "head_dim", 2, CONFIG_MAX_HEADS, &settings->attention.head_size, error) ||
        !json_read_int32(config, "vocab_size", 1, CONFIG_MAX_VOCABULARY, &settings->vocabulary_size, error) ||
        !json_read_int32(config, "max_position_embeddings", 2, MODEL_MAX_CONTEXT, &settings->max_context,
                         error) ||
        !json_read_number(config, "rms_norm_eps", 0, 1, &settings->norms.epsilon, error))
        return false;

    if (settings->attention.kv_heads == 0 || config_is_null(config, "num_key_value_heads"))
        settings->attention.kv_heads = settings->attention.query_heads;
    if (settings->attention.head_size == 0)
        settings->attention.head_size = settings->hidden_size / settings->attention.query_heads;
    return config_check_heads(&settings->attention, error);
}

bool config_check_heads(const struct attention_spec *attention, struct error *error)
{
    if (attention->query_heads % attention->kv_heads != 0)
        return FAIL(error, "num_attention_heads is %d; it must be a multiple of num_key_value_heads, %d",
                    attention->query_heads, attention->kv_heads);
    if (attention->head_size < 2 || attention->head_size > CONFIG_MAX_HEADS || attention->head_size % 2 != 0)
        return FAIL(error, "the head size is %d; it must be an even number from 2 to %d",
                    attention->head_size, CONFIG_MAX_HEADS);
    if ((int64_t)attention->query_heads * attention->head_size > CONFIG_MAX_WIDTH)
        return FAIL(error, "%d heads of size %d are too wide; the most is %d in all", attention->query_heads,
                    attention->head_size, CONFIG_MAX_WIDTH);
    return true;
}

bool config_read_activation(const cJSON *config, const char *key, struct family_settings *settings,
                            struct error *error)
{
    static const struct {
        const char *name;
        enum activation activation;
    } known[] = {{"silu", ACTIVATION_SILU},          {"swish", ACTIVATION_SILU},
                 {"gelu_new", ACTIVATION_GELU_TANH}, {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
                 {"gelu", ACTIVATION_GELU},          {"relu", ACTIVATION_RELU}};
    bool is_plain = settings->mlp.form == MLP_PLAIN;
    const char *name = NULL;
    if (!json_read_string(config, key, &name, error))
        return false;
    for (size_t i = 0; name && i < COUNT_OF(known); i++) {
        if (strcmp(name, known[i].name) == 0 && (is_plain || activation_can_gate(known[i].activation))) {
            settings->mlp.activation = known[i].activation;
            return true;
        }
    }
    return !name || FAIL(error, "%s %s is not supported; supported: silu, gelu_new, gelu_pytorch_tanh%s", key,
                         name, is_plain ? ", gelu, relu" : "");
}

bool config_read_attention_bias(const cJSON *config, struct family_settings *settings, struct error *error)
{
    return json_read_bool(config, "attention_bias", &settings->attention.qkv_bias, error) &&
           json_read_bool(config, "attention_bias", &settings->attention.output_bias, error);
}

bool config_read_window(const cJSON *config, int32_t first_sliding, struct family_settings *settings,
                        struct error *error)
{
    if (config_is_null(config, "sliding_window"))
        settings->attention.window = 0;
    if (!json_read_int32(config, "sliding_window", 1, MODEL_MAX_CONTEXT, &settings->attention.window, error))
        return false;
    for (int32_t layer = first_sliding; layer < settings->layers; layer++)
        settings->slides[layer] = settings->attention.window > 0;
    return true;
}

bool config_read_layer_types(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *types = json_get(config, "layer_types");
    if (types && (!cJSON_IsArray(types) || cJSON_GetArraySize(types) != settings->layers))
        return FAIL(error, "layer_types must list one type for each of the %d layers", settings->layers);
    const cJSON *item = types ? types->child : NULL;
    for (int32_t layer = 0; item; item = item->next, layer++) {
        const char *type = cJSON_IsString(item) ? item->valuestring : "that is no string";
        settings->slides[layer] = strcmp(type, "sliding_attention") == 0;
        if (!settings->slides[layer] && strcmp(type, "full_attention") != 0)
            return FAIL(error,
                        "a layer type %s is not supported; supported: full_attention, sliding_attention",
                        type);
    }
    for (int32_t layer = 0; layer < settings->layers; layer++)
        if (settings->slides[layer] && settings->attention.window == 0)
            return FAIL(error, "layer %d has sliding attention, but no sliding_window is in use", layer);
    return true;
}

bool config_read_experts(const cJSON *config, struct family_settings *settings, struct error *error)
{
    if (!json_read_int32(config, "num_experts", 1, MODEL_MAX_EXPERTS, &settings->experts.count, error) ||
        !json_read_int32(config, "num_local_experts", 1, MODEL_MAX_EXPERTS, &settings->experts.count,
                         error) ||
        !json_read_int32(config, "num_experts_per_tok", 1, MODEL_MAX_EXPERTS, &settings->experts.per_token,
                         error))
        return false;
    return settings->experts.per_token <= settings->experts.count ||
           FAIL(error, "num_experts_per_tok is %d, but there are only %d experts",
                settings->experts.per_token, settings->experts.count);
}
