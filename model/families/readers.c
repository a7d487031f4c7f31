/* The keys of config.json that several families have, aside from those of RoPE and of experts. */
#include <string.h>

#include "base/buffer.h"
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

bool config_refuse_count(const cJSON *config, const char *key, struct error *error)
{
    int32_t count = 0;
    return json_read_int32(config, key, 0, INT32_MAX, &count, error) &&
           (count == 0 || FAIL(error, "%s is %d; only 0 is supported", key, count));
}

bool config_require_string(const cJSON *config, const char *key, const char *only, struct error *error)
{
    const char *given = only;
    return json_read_string(config, key, &given, error) &&
           (strcmp(given, only) == 0 ||
            FAIL(error, "%s %s is not supported; supported: %s", key, given, only));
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
    if (attention->value_shortfall < 0 || attention->value_shortfall >= attention->head_size ||
        attention->value_shortfall % 2 != 0)
        return FAIL(error, "a value has %d elements; that must be an even number from 2 to the head size, %d",
                    attention->head_size - attention->value_shortfall, attention->head_size);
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
                 {"gelu", ACTIVATION_GELU},          {"relu", ACTIVATION_RELU},
                 {"relu2", ACTIVATION_RELU_SQUARED}};
    bool is_plain = settings->mlp.form != MLP_GATED;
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
                         name, is_plain ? ", gelu, relu, relu2" : "");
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

bool config_read_layer_kinds(const cJSON *config, const char *key, const char *const *names, int32_t layers,
                             uint8_t *kinds, struct error *error)
{
    const cJSON *list = json_get(config, key);
    if (list && (!cJSON_IsArray(list) || cJSON_GetArraySize(list) != layers))
        return FAIL(error, "%s must list one type for each of the %d layers", key, layers);
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
        const char *type = cJSON_IsString(item) ? item->valuestring : "that is no string";
        uint8_t kind = 0;
        while (names[kind] && strcmp(names[kind], type) != 0)
            kind++;
        *kinds++ = kind;
        if (names[kind])
            continue;
        struct buffer known = {0};
        for (kind = 0; names[kind]; kind++)
            buffer_printf(&known, "%s%s", kind ? ", " : "", names[kind]);
        error_format(error, "a layer type %s is not supported; supported: %s", type, known.data);
        buffer_free(&known);
        return false;
    }
    return true;
}

bool config_read_layer_numbers(const cJSON *config, const char *key, int32_t layers, bool value, bool *named,
                               struct error *error)
{
    const cJSON *list = json_get(config, key);
    if (list && !cJSON_IsArray(list))
        return FAIL(error, "%s must be a list of layer numbers", key);
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
        if (!cJSON_IsNumber(item) || item->valuedouble != item->valueint)
            return FAIL(error, "%s must be a list of layer numbers", key);
        if (item->valueint >= 0 && item->valueint < layers)
            named[item->valueint] = value;
    }
    return true;
}

bool config_read_layer_types(const cJSON *config, struct family_settings *settings, struct error *error)
{
    static const char *const names[] = {"full_attention", "sliding_attention", NULL};
    uint8_t kinds[STACK_MAX_LAYERS];
    for (int32_t layer = 0; layer < settings->layers; layer++)
        kinds[layer] = settings->slides[layer];
    if (!config_read_layer_kinds(config, "layer_types", names, settings->layers, kinds, error))
        return false;
    for (int32_t layer = 0; layer < settings->layers; layer++) {
        settings->slides[layer] = kinds[layer];
        if (settings->slides[layer] && settings->attention.window == 0)
            return FAIL(error, "layer %d has sliding attention, but no sliding_window is in use", layer);
    }
    return true;
}

bool config_check_recurrence(const struct recurrence_shape *shape, struct error *error)
{
    if (shape->key_size > RECURRENCE_MAX_SIZE || shape->value_size > RECURRENCE_MAX_SIZE)
        return FAIL(error, "a recurrent state of %d by %d is not supported; the most is %d each way",
                    shape->key_size, shape->value_size, RECURRENCE_MAX_SIZE);
    return (shape->taps >= 2 && shape->taps <= RECURRENCE_MAX_TAPS) ||
           FAIL(error, "a convolution over %d tokens is not supported; supported: 2 to %d", shape->taps,
                RECURRENCE_MAX_TAPS);
}
