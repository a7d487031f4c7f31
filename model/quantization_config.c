#include "model/quantization_config.h"

#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

#define MAX_GROUP (1 << 20)

const char *quantization_method_name(enum quantization_method method)
{
    static const char *const names[] = {[QUANTIZATION_NONE] = "none",
                                        [QUANTIZATION_INT8] = "int8",
                                        [QUANTIZATION_INT4] = "int4",
                                        [QUANTIZATION_FP8] = "fp8",
                                        [QUANTIZATION_GPTQ] = "gptq",
                                        [QUANTIZATION_AWQ] = "awq",
                                        [QUANTIZATION_COMPRESSED_TENSORS] = "compressed-tensors"};
    return names[method];
}

/* `choices` reads "a, b, c", in any case. An absent key passes. */
static bool require_choice(const cJSON *object, const char *key, const char *choices, struct error *error)
{
    const char *value = NULL;
    if (!json_read_string(object, key, &value, error))
        return false;
    for (const char *next = choices; value && *next; next += strspn(next, ", ")) {
        size_t length = strcspn(next, ",");
        if (strlen(value) == length && strncasecmp(value, next, length) == 0)
            return true;
        next += length;
    }
    return !value || FAIL(error, "%s %s is not supported; supported: %s", key, value, choices);
}

static bool says(const cJSON *object, const char *key, const char *value)
{
    const char *text = json_get_string(object, key);
    return text && strcasecmp(text, value) == 0;
}

/* Libraries write a feature that is off as null, false or an empty container. */
static bool require_off(const cJSON *object, const char *key, struct error *error)
{
    const cJSON *value = json_get(object, key);
    bool empty = (cJSON_IsObject(value) || cJSON_IsArray(value)) && !value->child;
    return !value || cJSON_IsFalse(value) || empty || FAIL(error, "%s is not supported", key);
}

static bool read_int4_groups(const cJSON *object, const char *bits_key, const char *group_key,
                             struct quantization_config *config, struct error *error)
{
    int32_t bits = 4;
    config->format = WEIGHT_INT4;
    config->group_size = 128;
    config->has_zeros = true;
    if (!json_read_int32(object, bits_key, 1, 32, &bits, error) ||
        !json_read_int32(object, group_key, -1, MAX_GROUP, &config->group_size, error))
        return false;
    config->group_size = config->group_size < 0 ? 0 : config->group_size;
    return bits == 4 || FAIL(error, "%s %d is not supported; supported: 4", bits_key, bits);
}

static bool read_gptq(const cJSON *object, struct quantization_config *config, struct error *error)
{
    const cJSON *dynamic = json_get(object, "dynamic");
    for (const cJSON *rule = cJSON_IsObject(dynamic) ? dynamic->child : NULL; rule; rule = rule->next)
        if (strncmp(rule->string, "-:", 2) != 0 && rule->child)
            return FAIL(error, "the dynamic rule %s is not supported; a rule may only skip modules",
                        rule->string);
    config->zeros_less_one =
        !says(object, "checkpoint_format", "gptq_v2") && !says(object, "format", "gptq_v2");
    return require_choice(object, "checkpoint_format", "gptq, gptq_v2", error) &&
           require_choice(object, "format", "gptq, gptq_v2", error) &&
           require_choice(object, "pack_dtype", "int32", error) &&
           require_off(object, "is_marlin_format", error) && require_off(object, "adapter", error) &&
           require_off(object, "rotation", error) &&
           json_read_bool(object, "desc_act", &config->has_group_index, error) &&
           read_int4_groups(object, "bits", "group_size", config, error);
}

static bool read_awq(const cJSON *object, struct quantization_config *config, struct error *error)
{
    if (cJSON_IsFalse(json_get(object, "zero_point")))
        return FAIL(error, "zero_point false is not supported");
    bool older = json_get(object, "w_bit");
    return require_choice(object, "version", "gemm", error) &&
           require_choice(object, "checkpoint_format", "gemm", error) &&
           require_choice(object, "format", "gemm", error) &&
           (!says(object, "backend", "llm-awq") || FAIL(error, "backend llm-awq is not supported")) &&
           read_int4_groups(object, older ? "w_bit" : "bits", older ? "q_group_size" : "group_size", config,
                            error);
}

static bool read_block(const cJSON *object, const char *key, struct quantization_config *config,
                       struct error *error)
{
    const cJSON *block = json_get(object, key);
    int64_t rows;
    int64_t columns;
    if (!cJSON_IsArray(block) || cJSON_GetArraySize(block) != 2 || !json_to_integer(block->child, &rows) ||
        !json_to_integer(block->child->next, &columns) || rows < 1 || rows > MAX_GROUP || columns < 1 ||
        columns > MAX_GROUP)
        return FAIL(error, "%s must be two sizes, such as [128, 128]", key);
    config->block_rows = (int32_t)rows;
    config->group_size = (int32_t)columns;
    return true;
}

static bool read_fp8(const cJSON *object, struct quantization_config *config, struct error *error)
{
    config->format = WEIGHT_FP8;
    return require_choice(object, "activation_scheme", "dynamic, static", error) &&
           require_choice(object, "fmt", "e4m3", error) &&
           require_choice(object, "scale_fmt", "float, ue8m0", error) &&
           (!json_get(object, "weight_block_size") || read_block(object, "weight_block_size", config, error));
}

static bool read_compressed_weights(const cJSON *weights, struct quantization_config *config,
                                    struct error *error)
{
    int32_t bits = 8;
    bool symmetric = true;
    if (!require_choice(weights, "type", "int, float", error) ||
        !require_choice(weights, "strategy", "tensor, channel, group, block", error) ||
        !require_off(weights, "dynamic", error) ||
        !json_read_int32(weights, "num_bits", 1, 32, &bits, error) ||
        !json_read_bool(weights, "symmetric", &symmetric, error) ||
        !json_read_int32(weights, "group_size", -1, MAX_GROUP, &config->group_size, error))
        return false;
    bool is_float = says(weights, "type", "float");
    if (bits != 8 && (bits != 4 || is_float))
        return FAIL(error, "%s weights with num_bits %d are not supported; supported: int 4, int 8, float 8",
                    is_float ? "float" : "int", bits);
    if (is_float && !symmetric)
        return FAIL(error, "float weights with symmetric false are not supported");
    config->format = is_float ? WEIGHT_FP8 : bits == 8 ? WEIGHT_INT8 : WEIGHT_INT4;
    config->group_size = config->group_size < 0 ? 0 : config->group_size;
    config->has_zeros = !symmetric;
    config->has_group_index = cJSON_IsTrue(json_get(weights, "actorder")) ||
                              says(weights, "actorder", "group") || says(weights, "actorder", "dynamic");
    return !says(weights, "strategy", "block") || read_block(weights, "block_structure", config, error);
}

static bool read_compressed_group(const cJSON *object, const cJSON *group, struct quantization_config *config,
                                  struct error *error)
{
    const cJSON *inputs = json_get(group, "input_activations");
    int32_t input_bits = 8;
    if (!cJSON_IsObject(json_get(group, "weights")))
        return FAIL(error, "it quantizes no weights, which is not supported");
    if (!read_compressed_weights(json_get(group, "weights"), config, error) ||
        !require_off(group, "output_activations", error) ||
        !json_read_int32(inputs, "num_bits", 1, 32, &input_bits, error))
        return false;
    if (input_bits < 8)
        return FAIL(error, "input_activations with num_bits %d are not supported", input_bits);
    return require_choice(json_get(group, "format") ? group : object, "format",
                          config->format == WEIGHT_INT4   ? "pack-quantized"
                          : config->format == WEIGHT_INT8 ? "int-quantized, naive-quantized"
                                                          : "float-quantized, naive-quantized",
                          error);
}

static bool same_scheme(const struct quantization_config *a, const struct quantization_config *b)
{
    return a->format == b->format && a->group_size == b->group_size && a->block_rows == b->block_rows &&
           a->has_zeros == b->has_zeros && a->has_group_index == b->has_group_index;
}

static bool read_compressed_tensors(const cJSON *object, struct quantization_config *config,
                                    struct error *error)
{
    const cJSON *sparsity = json_get(object, "sparsity_config");
    if (sparsity && sparsity->child && !says(sparsity, "format", "dense"))
        return FAIL(error, "sparsity_config is not supported, unless its format is dense");
    if (!require_off(object, "transform_config", error) ||
        !require_choice(object, "quantization_status", "compressed, frozen", error))
        return false;
    const cJSON *groups = json_get(object, "config_groups");
    if (!cJSON_IsObject(groups) || !groups->child)
        return FAIL(error, "config_groups is missing or empty");

    const struct quantization_config defaults = *config;
    for (const cJSON *group = groups->child; group; group = group->next) {
        struct quantization_config scheme = defaults;
        if (!read_compressed_group(object, group, &scheme, error)) {
            error_prefix(error, "%s", group->string);
            return false;
        }
        if (group != groups->child && !same_scheme(config, &scheme))
            return FAIL(error, "%s and %s quantize differently; mixed precision is not supported",
                        groups->child->string, group->string);
        *config = scheme;
    }
    return true;
}

/* NVIDIA's Model Optimizer. Its FP8 modules have the tensors that the `fp8` method's have. In
 * hf_quant_config.json its keys are under `quantization`; with no algorithm, only the KV cache was
 * calibrated. */
static bool read_modelopt(const cJSON *object, struct quantization_config *config, struct error *error)
{
    const cJSON *keys = json_get(object, "quantization") ? json_get(object, "quantization") : object;
    config->format = WEIGHT_FP8;
    if (!json_get(keys, "quant_algo"))
        *config = (struct quantization_config){0};
    return require_choice(keys, "quant_algo", "FP8, FP8_PER_CHANNEL_PER_TOKEN", error);
}

static const struct method {
    const char *name;
    enum quantization_method method;
    bool (*read)(const cJSON *object, struct quantization_config *config, struct error *error);
    const char *own_file; /* where its library puts these keys if config.json lacks them */
} methods[] = {
    {"gptq", QUANTIZATION_GPTQ, read_gptq, "quantize_config.json"},
    {"awq", QUANTIZATION_AWQ, read_awq, "quant_config.json"},
    {"fp8", QUANTIZATION_FP8, read_fp8, NULL},
    {"fbgemm_fp8", QUANTIZATION_FP8, read_fp8, NULL},
    {"modelopt", QUANTIZATION_FP8, read_modelopt, "hf_quant_config.json"},
    {"compressed-tensors", QUANTIZATION_COMPRESSED_TENSORS, read_compressed_tensors, NULL},
};

/* `name` stands in for a missing quant_method. */
static bool read_method(const cJSON *object, const char *name, struct quantization_config *config,
                        struct error *error)
{
    if (!json_read_string(object, "quant_method", &name, error))
        return false;
    for (const struct method *known = methods; name && known < methods + COUNT_OF(methods); known++) {
        if (strcasecmp(name, known->name) == 0) {
            *config = (struct quantization_config){.method = known->method, .block_rows = 1};
            return known->read(object, config, error);
        }
    }
    return FAIL(error,
                "quant_method %s is not supported; supported: gptq, awq, fp8, modelopt, compressed-tensors",
                name ? name : "(none given)");
}

static bool read_own_file(const char *folder, const char *file, const char *method,
                          struct quantization_config *config, struct error *error)
{
    cJSON *object = json_parse_file(folder, file, error);
    bool ok = object && read_method(object, method, config, error);
    if (object && !ok)
        error_prefix(error, "%s beside it", file);
    cJSON_Delete(object);
    return ok;
}

bool quantization_config_read(const char *folder, const cJSON *root, struct quantization_config *config,
                              struct error *error)
{
    *config = (struct quantization_config){0};
    const cJSON *const places[] = {json_get(root, "quantization_config"),
                                   json_get(json_get(root, "text_config"), "quantization_config"),
                                   json_get(root, "compression_config")};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (!places[i])
            continue;
        bool ok =
            read_method(places[i], json_get(places[i], "quant_algo") ? "modelopt" : NULL, config, error);
        if (!ok)
            error_prefix(error, "%s", places[i]->string);
        return ok;
    }
    if (cJSON_IsObject(json_get(root, "quantization")))
        return FAIL(error, "the key quantization, which MLX writes, is not supported");
    for (const struct method *known = methods; known < methods + COUNT_OF(methods); known++)
        if (known->own_file && file_exists(folder, known->own_file))
            return read_own_file(folder, known->own_file, known->name, config, error);
    return !file_exists(folder, "quantization_config.json") ||
           read_own_file(folder, "quantization_config.json", NULL, config, error);
}

/* WEIGHT_FLOAT for a method that only a checkpoint can have. */
static enum weight_format format_made_at_load(enum quantization_method method)
{
    switch (method) {
    case QUANTIZATION_INT8:
        return WEIGHT_INT8;
    case QUANTIZATION_INT4:
        return WEIGHT_INT4;
    case QUANTIZATION_FP8:
        return WEIGHT_FP8;
    default:
        return WEIGHT_FLOAT;
    }
}

bool quantization_config_resolve(struct quantization_config *config, int32_t *option, bool dummy,
                                 struct error *error)
{
    enum quantization_method asked = (enum quantization_method) * option;
    if (!config->method) {
        *option = (int32_t)format_made_at_load(asked);
        return asked == QUANTIZATION_NONE || *option != WEIGHT_FLOAT ||
               FAIL(error,
                    "--quantization %s needs a checkpoint that was quantized so, and this one is not "
                    "quantized; int8, int4 and fp8 can be made at load",
                    quantization_method_name(asked));
    }
    if (asked && asked != config->method && !(asked == QUANTIZATION_FP8 && config->format == WEIGHT_FP8))
        return FAIL(error,
                    "--quantization is %s, but the checkpoint is already quantized with %s; leave it out",
                    quantization_method_name(asked), quantization_method_name(config->method));
    *option = (int32_t)(dummy ? config->format : WEIGHT_FLOAT);
    if (dummy)
        *config = (struct quantization_config){0};
    return true;
}
