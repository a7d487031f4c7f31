#include "common/model_config.h"

#include <float.h>
#include <string.h>

#include "common/json.h"

#define MAX_WIDTH (1 << 20)
#define MAX_COUNT 4096
#define MAX_VOCABULARY (1 << 24)
#define MAX_CONTEXT (1 << 26)

static bool check_architecture(const cJSON *root, struct error *error)
{
    const char *type = json_get_string(root, "model_type");
    const cJSON *list = json_get(root, "architectures");
    const char *name = cJSON_IsArray(list) ? cJSON_GetStringValue(list->child) : NULL;
    if (!name && !type)
        return FAIL(error,
                    "it has neither architectures nor model_type, so it describes no Hugging Face model");
    if ((name && strcmp(name, "LlamaForCausalLM") != 0) || (type && strcmp(type, "llama") != 0))
        return FAIL(error, "architecture %s (model_type %s) is not supported; supported: LlamaForCausalLM",
                    name ? name : "unnamed", type ? type : "unnamed");
    return true;
}

static bool check_features(const cJSON *root, struct error *error)
{
    const char *activation = "silu";
    if (!json_read_string(root, "hidden_act", &activation, error))
        return false;
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return FAIL(error, "hidden_act %s is not supported; supported: silu", activation);
    if (cJSON_IsTrue(json_get(root, "attention_bias")))
        return FAIL(error, "attention_bias is not supported");
    if (cJSON_IsTrue(json_get(root, "mlp_bias")))
        return FAIL(error, "mlp_bias is not supported");
    const cJSON *quantization = json_get(root, "quantization_config");
    if (quantization) {
        const char *method = json_get_string(quantization, "quant_method");
        return FAIL(error,
                    "quantization_config (%s) is not supported; use the model's unquantized checkpoint",
                    method ? method : "no quant_method");
    }
    return true;
}

static bool require_number(const cJSON *object, const char *key, double *value, struct error *error)
{
    if (!json_get(object, key))
        return FAIL(error, "the RoPE scaling needs %s", key);
    return json_read_number(object, key, FLT_MIN, FLT_MAX, value, error);
}

static bool read_rope(const cJSON *root, int32_t max_context, struct rope_config *rope, struct error *error)
{
    const cJSON *parameters = json_get(root, "rope_parameters");
    const cJSON *scaling = json_get(root, "rope_scaling");
    if (!scaling || !scaling->child)
        scaling = parameters;

    *rope = (struct rope_config){.base = 10000, .original_context = max_context};
    const char *type = "default";
    double rotated_share = 1;
    const cJSON *const places[] = {root, parameters, scaling};
    for (int i = 0; i < 3; i++)
        if (!json_read_number(places[i], "rope_theta", FLT_MIN, FLT_MAX, &rope->base, error) ||
            !json_read_number(places[i], "partial_rotary_factor", 0, 1, &rotated_share, error))
            return false;
    if (rotated_share != 1)
        return FAIL(error, "partial_rotary_factor %g is not supported", rotated_share);
    if (!json_read_string(scaling, "type", &type, error) ||
        !json_read_string(scaling, "rope_type", &type, error))
        return false;

    if (strcmp(type, "default") == 0)
        return true;
    if (strcmp(type, "linear") == 0) {
        rope->type = ROPE_LINEAR;
        return require_number(scaling, "factor", &rope->factor, error);
    }
    if (strcmp(type, "llama3") != 0)
        return FAIL(error, "RoPE type %s is not supported; supported: default, linear, llama3", type);
    rope->type = ROPE_LLAMA3;
    return require_number(scaling, "factor", &rope->factor, error) &&
           require_number(scaling, "low_freq_factor", &rope->low_frequency_factor, error) &&
           require_number(scaling, "high_freq_factor", &rope->high_frequency_factor, error) &&
           json_read_int32(scaling, "original_max_position_embeddings", 1, MAX_CONTEXT,
                           &rope->original_context, error);
}

static enum dtype read_dtype(const cJSON *root)
{
    const char *name = json_get_string(root, json_get(root, "dtype") ? "dtype" : "torch_dtype");
    for (enum dtype dtype = DTYPE_FLOAT32; name && dtype <= DTYPE_BFLOAT16; dtype++)
        if (strcmp(name, dtype_name(dtype)) == 0)
            return dtype;
    return DTYPE_AUTO;
}

static bool read_shape(const cJSON *root, struct model_config *model, struct error *error)
{
    /* A missing key takes the default of transformers' LlamaConfig. */
    *model = (struct model_config){.layers = 32,
                                   .hidden_size = 4096,
                                   .mlp_size = 11008,
                                   .query_heads = 32,
                                   .vocabulary_size = 32000,
                                   .max_context = 2048,
                                   .dtype = read_dtype(root),
                                   .norm_epsilon = 1e-6};
    if (!json_read_int32(root, "num_hidden_layers", 1, MAX_COUNT, &model->layers, error) ||
        !json_read_int32(root, "hidden_size", 1, MAX_WIDTH, &model->hidden_size, error) ||
        !json_read_int32(root, "intermediate_size", 1, MAX_WIDTH, &model->mlp_size, error) ||
        !json_read_int32(root, "num_attention_heads", 1, MAX_COUNT, &model->query_heads, error) ||
        !json_read_int32(root, "vocab_size", 1, MAX_VOCABULARY, &model->vocabulary_size, error) ||
        !json_read_int32(root, "max_position_embeddings", 2, MAX_CONTEXT, &model->max_context, error) ||
        !json_read_bool(root, "tie_word_embeddings", &model->tied_embeddings, error) ||
        !json_read_number(root, "rms_norm_eps", 0, 1, &model->norm_epsilon, error))
        return false;

    model->kv_heads = model->query_heads;
    model->head_size = model->hidden_size / model->query_heads;
    if (!json_read_int32(root, "num_key_value_heads", 1, MAX_COUNT, &model->kv_heads, error) ||
        !json_read_int32(root, "head_dim", 2, MAX_COUNT, &model->head_size, error))
        return false;
    if (model->query_heads % model->kv_heads != 0)
        return FAIL(error, "num_attention_heads is %d; it must be a multiple of num_key_value_heads, %d",
                    model->query_heads, model->kv_heads);
    if (model->head_size < 2 || model->head_size > MAX_COUNT || model->head_size % 2 != 0)
        return FAIL(error, "the head size is %d; it must be an even number from 2 to %d", model->head_size,
                    MAX_COUNT);
    return true;
}

bool model_config_load(const char *folder, struct model_config *model, struct generation_config *generation,
                       struct error *error)
{
    cJSON *root = json_parse_file(folder, "config.json", error);
    if (!root)
        return false;
    bool ok = check_architecture(root, error) && check_features(root, error) &&
              read_shape(root, model, error) && read_rope(root, model->max_context, &model->rope, error);
    if (!ok)
        error_prefix(error, "%s/config.json", folder);
    cJSON_Delete(root);
    return ok && generation_config_load(folder, generation, error);
}
