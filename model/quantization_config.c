#include "model/quantization_config.h"

#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/types/quantize.h"
#include "model/module_rules_read.h"

#define MAX_GROUP (1 << 20)
#define BITSANDBYTES_BLOCK 64 /* its default; each module states its own */

const char *quantization_method_name(enum quantization_method method)
{
    static const char *const names[] = {[QUANTIZATION_NONE] = "none",
                                        [QUANTIZATION_INT8] = "int8",
                                        [QUANTIZATION_INT4] = "int4",
                                        [QUANTIZATION_FP8] = "fp8",
                                        [QUANTIZATION_GPTQ] = "gptq",
                                        [QUANTIZATION_AWQ] = "awq",
                                        [QUANTIZATION_COMPRESSED_TENSORS] = "compressed-tensors",
                                        [QUANTIZATION_MODELOPT] = "modelopt",
                                        [QUANTIZATION_MXFP4] = "mxfp4",
                                        [QUANTIZATION_BITSANDBYTES] = "bitsandbytes"};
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

/* Returns the format's scheme, which starts with its own span if it has one, and else a scale for each row.
 */
static struct quantization_scheme *declare(struct quantization_config *config, enum weight_format format)
{
    struct quantization_scheme *scheme = &config->schemes[format];
    if (!scheme->is_declared)
        *scheme = (struct quantization_scheme){quantize_byte_scale_span(format), 1, .is_declared = true};
    if (!config->format || quantize_codes_per_byte(format) > quantize_codes_per_byte(config->format))
        config->format = format;
    return scheme;
}

/* The same for a format that all of a layer's matrices have, unless the config excludes them. */
static struct quantization_scheme *declare_for_all(struct quantization_config *config,
                                                   enum weight_format format)
{
    config->modules.others = format;
    return declare(config, format);
}

static bool read_group_size(const cJSON *object, const char *key, struct quantization_scheme *scheme,
                            struct error *error)
{
    bool ok = json_read_int32(object, key, -1, MAX_GROUP, &scheme->group_size, error);
    scheme->group_size = MAX(scheme->group_size, 0);
    return ok;
}

static bool read_integer_groups(const cJSON *object, const char *bits_key, const char *group_key,
                                struct quantization_config *config, struct error *error)
{
    bool takes_eight = config->method == QUANTIZATION_GPTQ;
    int32_t bits = 4;
    if (!json_read_int32(object, bits_key, 1, 32, &bits, error))
        return false;
    if (bits != 4 && !(bits == 8 && takes_eight))
        return FAIL(error, "%s %d is not supported; supported: %s", bits_key, bits,
                    takes_eight ? "4, 8" : "4");
    struct quantization_scheme *scheme = declare_for_all(config, bits == 4 ? WEIGHT_INT4 : WEIGHT_INT8);
    scheme->group_size = 128;
    scheme->has_zeros = true;
    return read_group_size(object, group_key, scheme, error);
}

static bool read_gptq(const cJSON *object, struct quantization_config *config, struct error *error)
{
    const cJSON *dynamic = json_get(object, "dynamic");
    for (const cJSON *rule = cJSON_IsObject(dynamic) ? dynamic->child : NULL; rule; rule = rule->next) {
        if (strncmp(rule->string, "-:", 2) == 0)
            module_rules_add(&config->modules, rule->string + 2, true, WEIGHT_FLOAT);
        else if (rule->child)
            return FAIL(error, "the dynamic rule %s is not supported; a rule may only skip modules",
                        rule->string);
    }
    if (!read_integer_groups(object, "bits", "group_size", config, error))
        return false;
    if (cJSON_IsTrue(json_get(object, "lm_head")))
        module_rules_add(&config->modules, "lm_head", false, config->format);
    struct quantization_scheme *scheme = &config->schemes[config->format];
    scheme->zeros_less_one =
        !says(object, "checkpoint_format", "gptq_v2") && !says(object, "format", "gptq_v2");
    return require_choice(object, "checkpoint_format", "gptq, gptq_v2", error) &&
           require_choice(object, "format", "gptq, gptq_v2", error) &&
           require_choice(object, "pack_dtype", "int32", error) &&
           require_off(object, "is_marlin_format", error) && require_off(object, "adapter", error) &&
           require_off(object, "rotation", error) &&
           json_read_bool(object, "desc_act", &scheme->has_group_index, error);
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
           read_integer_groups(object, older ? "w_bit" : "bits", older ? "q_group_size" : "group_size",
                               config, error);
}

static bool read_block(const cJSON *object, const char *key, struct quantization_scheme *scheme,
                       struct error *error)
{
    const cJSON *block = json_get(object, key);
    int64_t rows;
    int64_t columns;
    if (!cJSON_IsArray(block) || cJSON_GetArraySize(block) != 2 || !json_to_integer(block->child, &rows) ||
        !json_to_integer(block->child->next, &columns) || rows < 1 || rows > MAX_GROUP || columns < 1 ||
        columns > MAX_GROUP)
        return FAIL(error, "%s must be two sizes, such as [128, 128]", key);
    scheme->block_rows = (int32_t)rows;
    scheme->group_size = (int32_t)columns;
    return true;
}

static void declare_mxfp4_experts(struct quantization_config *config)
{
    declare(config, WEIGHT_MXFP4);
    module_rules_add(&config->modules, "experts", false, WEIGHT_MXFP4);
}

static bool read_fp8(const cJSON *object, struct quantization_config *config, struct error *error)
{
    struct quantization_scheme *scheme = declare_for_all(config, WEIGHT_FP8);
    if (!require_choice(object, "activation_scheme", "dynamic, static", error) ||
        !require_choice(object, "fmt", "e4m3, float8_e4m3fn", error) ||
        !require_choice(object, "scale_fmt", "float, ue8m0", error) ||
        (json_get(object, "weight_block_size") && !read_block(object, "weight_block_size", scheme, error)))
        return false;
    if (says(object, "scale_fmt", "ue8m0") && scheme->group_size == quantize_byte_scale_span(WEIGHT_MXFP8))
        declare_for_all(config, WEIGHT_MXFP8)->block_rows = scheme->block_rows;
    return true;
}

/* gpt-oss's method. */
static bool read_mxfp4(const cJSON *object, struct quantization_config *config, struct error *error)
{
    (void)object, (void)error;
    declare_mxfp4_experts(config);
    return true;
}

static bool read_bitsandbytes(const cJSON *object, struct quantization_config *config, struct error *error)
{
    if (cJSON_IsTrue(json_get(object, "load_in_8bit")))
        return FAIL(error, "load_in_8bit is not supported; supported: load_in_4bit with nf4");
    if (!json_get(object, "bnb_4bit_quant_type"))
        return FAIL(error, "bnb_4bit_quant_type is missing, which means fp4; supported: nf4");
    declare_for_all(config, WEIGHT_NF4)->group_size = BITSANDBYTES_BLOCK;
    return require_choice(object, "bnb_4bit_quant_type", "nf4", error);
}

/* compressed-tensors' name for the layout of each format. */
static const char *const compressed_layouts[WEIGHT_FORMAT_COUNT] = {
    [WEIGHT_INT8] = "int-quantized, naive-quantized",  [WEIGHT_INT4] = "pack-quantized",
    [WEIGHT_FP8] = "float-quantized, naive-quantized", [WEIGHT_MXFP4] = "mxfp4-pack-quantized",
    [WEIGHT_NVFP4] = "nvfp4-pack-quantized",           [WEIGHT_MXFP8] = "mxfp8-quantized",
};

static bool choose_compressed_format(const cJSON *weights, int32_t group_size, enum weight_format *format,
                                     struct error *error)
{
    int32_t bits = 8;
    if (!json_read_int32(weights, "num_bits", 1, 32, &bits, error))
        return false;
    if (bits != 4 && bits != 8)
        return FAIL(error, "weights with num_bits %d are not supported; supported: 4, 8", bits);
    if (!says(weights, "type", "float"))
        *format = bits == 8 ? WEIGHT_INT8 : WEIGHT_INT4;
    else if (bits == 8)
        *format = says(weights, "scale_dtype", "torch.uint8") ? WEIGHT_MXFP8 : WEIGHT_FP8;
    else
        *format = says(weights, "strategy", "tensor_group") ? WEIGHT_NVFP4 : WEIGHT_MXFP4;
    int32_t span = quantize_byte_scale_span(*format);
    return !span || group_size == span ||
           FAIL(error, "%s weights with group_size %d are not supported; supported: %d",
                weight_format_name(*format), group_size, span);
}

static bool read_compressed_weights(const cJSON *weights, enum weight_format *format,
                                    struct quantization_scheme *scheme, struct error *error)
{
    bool symmetric = true;
    if (!require_choice(weights, "type", "int, float", error) || !require_off(weights, "dynamic", error) ||
        !json_read_bool(weights, "symmetric", &symmetric, error) ||
        !read_group_size(weights, "group_size", scheme, error) ||
        !choose_compressed_format(weights, scheme->group_size, format, error))
        return false;
    if (says(weights, "type", "float") && !symmetric)
        return FAIL(error, "float weights with symmetric false are not supported");
    scheme->has_zeros = !symmetric;
    scheme->has_group_index = cJSON_IsTrue(json_get(weights, "actorder")) ||
                              says(weights, "actorder", "group") || says(weights, "actorder", "dynamic");
    if (quantize_byte_scale_span(*format))
        return require_choice(weights, "strategy", "group, tensor_group", error) &&
               (!scheme->has_group_index ||
                FAIL(error, "actorder is not supported for %s", weight_format_name(*format)));
    return require_choice(weights, "strategy", "tensor, channel, group, block", error) &&
           (!says(weights, "strategy", "block") || read_block(weights, "block_structure", scheme, error));
}

static bool same_scheme(const struct quantization_scheme *a, const struct quantization_scheme *b)
{
    return a->group_size == b->group_size && a->block_rows == b->block_rows && a->has_zeros == b->has_zeros &&
           a->has_group_index == b->has_group_index;
}

/* Weights in FP4 are also served if they were meant for 4-bit inputs, which stay wider here. */
static bool read_compressed_group(const cJSON *object, const cJSON *group, struct quantization_config *config,
                                  struct error *error)
{
    enum weight_format format = WEIGHT_FLOAT;
    struct quantization_scheme scheme = {.block_rows = 1, .is_declared = true};
    int32_t input_bits = 8;
    if (!cJSON_IsObject(json_get(group, "weights")))
        return FAIL(error, "it quantizes no weights, which is not supported");
    if (!read_compressed_weights(json_get(group, "weights"), &format, &scheme, error) ||
        !require_off(group, "output_activations", error) ||
        !json_read_int32(json_get(group, "input_activations"), "num_bits", 1, 32, &input_bits, error))
        return false;
    if (input_bits < (quantize_is_e2m1(format) ? 4 : 8))
        return FAIL(error, "input_activations with num_bits %d are not supported", input_bits);
    if (!require_choice(json_get(group, "format") ? group : object, "format", compressed_layouts[format],
                        error))
        return false;
    if (config->schemes[format].is_declared && !same_scheme(&config->schemes[format], &scheme))
        return FAIL(
            error,
            "an earlier group has %s with other scales; mixed precision is supported only between formats",
            weight_format_name(format));
    *declare(config, format) = scheme;
    module_rules_add_list(&config->modules, json_get(group, "targets"), format);
    return true;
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
    for (const cJSON *group = groups->child; group; group = group->next) {
        if (!read_compressed_group(object, group, config, error)) {
            error_prefix(error, "%s", group->string);
            return false;
        }
    }
    /* Here the output head is a linear layer like any other. */
    module_rules_add(&config->modules, "lm_head", false, config->modules.others);
    return true;
}

#define MODELOPT_ALGORITHMS "FP8, FP8_PER_CHANNEL_PER_TOKEN, MXFP8, NVFP4, W4A16_NVFP4"

/* Declares the format that `quant_algo` names, in the whole config or in its entry for one module. */
static bool read_modelopt_algorithm(const cJSON *keys, const char *choices,
                                    struct quantization_config *config, enum weight_format *format,
                                    struct error *error)
{
    if (!json_get(keys, "quant_algo"))
        return FAIL(error, "quant_algo is missing");
    if (!require_choice(keys, "quant_algo", choices, error))
        return false;
    bool is_nvfp4 = says(keys, "quant_algo", "NVFP4") || says(keys, "quant_algo", "W4A16_NVFP4");
    *format = is_nvfp4 ? WEIGHT_NVFP4 : says(keys, "quant_algo", "MXFP8") ? WEIGHT_MXFP8 : WEIGHT_FP8;
    int32_t span = declare(config, *format)->group_size;
    return !span || json_read_int32(keys, "group_size", span, span, &span, error);
}

/* NVIDIA's Model Optimizer. In hf_quant_config.json its keys are under `quantization`; with no algorithm,
 * only the KV cache was calibrated. */
static bool read_modelopt(const cJSON *object, struct quantization_config *config, struct error *error)
{
    const cJSON *keys = json_get(object, "quantization") ? json_get(object, "quantization") : object;
    if (!json_get(keys, "quant_algo")) {
        *config = (struct quantization_config){0};
        return true;
    }
    if (keys != object)
        module_rules_add_exclusions(&config->modules, keys);
    if (!says(keys, "quant_algo", "MIXED_PRECISION"))
        return read_modelopt_algorithm(keys, MODELOPT_ALGORITHMS ", MIXED_PRECISION", config,
                                       &config->modules.others, error);
    const cJSON *layers = json_get(keys, "quantized_layers");
    if (!cJSON_IsObject(layers) || !layers->child)
        return FAIL(error, "quant_algo is MIXED_PRECISION, but quantized_layers is missing or empty");
    for (const cJSON *layer = layers->child; layer; layer = layer->next) {
        enum weight_format format = WEIGHT_FLOAT;
        if (!read_modelopt_algorithm(layer, MODELOPT_ALGORITHMS, config, &format, error)) {
            error_prefix(error, "%s", layer->string);
            return false;
        }
        module_rules_add(&config->modules, layer->string, false, format);
    }
    return true;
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
    {"modelopt", QUANTIZATION_MODELOPT, read_modelopt, "hf_quant_config.json"},
    {"mxfp4", QUANTIZATION_MXFP4, read_mxfp4, NULL},
    {"bitsandbytes", QUANTIZATION_BITSANDBYTES, read_bitsandbytes, NULL},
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
            *config = (struct quantization_config){.method = known->method};
            module_rules_add_exclusions(&config->modules, object);
            return known->read(object, config, error);
        }
    }
    return FAIL(error,
                "quant_method %s is not supported; supported: gptq, awq, fp8, modelopt, mxfp4, bitsandbytes, "
                "compressed-tensors",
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
        /* DeepSeek V4's method is fp8, and only this key tells of its experts. */
        if (ok && config->method &&
            (says(root, "expert_dtype", "fp4") || says(places[i], "expert_dtype", "fp4")))
            declare_mxfp4_experts(config);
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

static enum weight_format nearest_made_at_load(enum weight_format format)
{
    return quantize_has_table(format) ? WEIGHT_INT4 : format == WEIGHT_MXFP8 ? WEIGHT_FP8 : format;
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
    if (asked && asked != config->method &&
        !(asked == QUANTIZATION_FP8 && config->schemes[WEIGHT_FP8].is_declared))
        return FAIL(error,
                    "--quantization is %s, but the checkpoint is already quantized with %s; leave it out",
                    quantization_method_name(asked), quantization_method_name(config->method));
    *option = (int32_t)(dummy ? nearest_made_at_load(config->format) : WEIGHT_FLOAT);
    if (dummy)
        *config = (struct quantization_config){0};
    return true;
}
