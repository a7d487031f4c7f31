/* Finds a checkpoint's quantized modules, tells their formats, and checks their tensors.
 *
 *                        codes                     scales                  zeros
 *   GPTQ, n to a word    [inputs / n, outputs]     [groups, outputs]       [groups, outputs / n]
 *   AWQ                  [inputs, outputs / 8]     [groups, outputs]       [groups, outputs / 8]
 *   packed integers      [outputs, inputs / 8]     [outputs, groups]       [outputs / 8, groups]
 *   8 bits               [outputs, inputs]         [row blocks, groups]    as the scales
 *   MXFP4, NVFP4         [outputs, inputs / 2]     [outputs, groups]
 *
 * Stacked experts have one more axis in front. quantized_nf4.c has bitsandbytes' layout, and
 * quantized_stack.c that of ModelOpt's stacked experts. */
#include <stdlib.h>

#include "checkpoint/quantized_module.h"

#define STACKED_BLOCKS "_blocks"

static bool ends_with(const char *name, const char *suffix)
{
    size_t length = strlen(name);
    return length >= strlen(suffix) && strcmp(name + length - strlen(suffix), suffix) == 0;
}

/* The tensors of stacked experts are NAME_blocks and NAME_scales, or NAME with NAME_scale_inv or
 * NAME_weight_scale. */
static struct module module_of(struct checkpoint *checkpoint, const struct tensor *tensor,
                               struct error *error)
{
    const char *name = tensor->name;
    const char *dot = strrchr(name, '.');
    struct module module = {checkpoint, name, (int)strlen(name), '_', tensor->quantized, error};
    if (ends_with(name, STACKED_BLOCKS)) {
        module.stem -= (int)strlen(STACKED_BLOCKS);
    } else if (dot && !ends_with(name, "_proj")) {
        module.stem = (int)(dot - name);
        module.separator = '.';
    }
    return module;
}

static bool is_stacked(const struct module *module)
{
    return module->separator == '_';
}

/* The caller frees it. */
static char *joined_name(const struct module *module)
{
    if (!is_stacked(module))
        return module_tensor_name(module, "weight");
    char *name = memory_duplicate_string(module->name);
    name[module->stem] = '\0';
    return name;
}

/* Despite its name, an inverse scale multiplies the codes, as the others do. */
static const char *name_of_scales(const struct module *module)
{
    if (is_stacked(module) && !module_find(module, "weight_scale"))
        return ends_with(module->name, STACKED_BLOCKS) ? "scales" : "scale_inv";
    if (module_find(module, "weight_scale_inv"))
        return "weight_scale_inv";
    return !module_find(module, "weight_scale") && module_find(module, "scale") ? "scale" : "weight_scale";
}

/* Without scales, it is whichever was declared, so that the error can name what is missing. */
static enum weight_format format_of_fp4(const struct module *module, const struct quantization_config *config)
{
    const struct tensor *scales = module_find(module, name_of_scales(module));
    bool is_nvfp4 = config->schemes[WEIGHT_NVFP4].is_declared &&
                    !(config->schemes[WEIGHT_MXFP4].is_declared && tensor_has_exponents(scales));
    return is_nvfp4 ? WEIGHT_NVFP4 : WEIGHT_MXFP4;
}

static enum weight_format format_of_fp8(const struct module *module, const struct quantization_config *config)
{
    bool is_mxfp8 = config->schemes[WEIGHT_MXFP8].is_declared &&
                    (!config->schemes[WEIGHT_FP8].is_declared ||
                     tensor_has_exponents(module_find(module, name_of_scales(module))));
    return is_mxfp8 ? WEIGHT_MXFP8 : WEIGHT_FP8;
}

/* WEIGHT_FLOAT unless the tensor holds a module's codes. */
static enum weight_format format_of(const struct module *module, const struct tensor *tensor,
                                    const struct quantization_config *config)
{
    bool is_weight = ends_with(tensor->name, ".weight");
    if (quantized_is_by_inputs(config->method))
        return ends_with(tensor->name, ".qweight") ? config->format : WEIGHT_FLOAT;
    if (config->method == QUANTIZATION_BITSANDBYTES)
        return is_weight && (tensor_has_type(tensor, "U8") || module_find(module, "weight.absmax"))
                   ? WEIGHT_NF4
                   : WEIGHT_FLOAT;
    if (ends_with(tensor->name, ".weight_packed"))
        return tensor_has_type(tensor, "U8") ? format_of_fp4(module, config) : WEIGHT_INT4;
    if (ends_with(tensor->name, "_proj" STACKED_BLOCKS))
        return WEIGHT_MXFP4;
    if (ends_with(tensor->name, "_proj") && tensor_has_type(tensor, "U8"))
        return format_of_fp4(module, config);
    if (tensor_has_type(tensor, "F8_E4M3") && (is_weight || ends_with(tensor->name, "_proj")))
        return format_of_fp8(module, config);
    /* DeepSeek V4 saves its FP4 codes as signed bytes. */
    if (is_weight && tensor_has_type(tensor, "I8") &&
        (config->schemes[WEIGHT_INT8].is_declared || !config->schemes[WEIGHT_MXFP4].is_declared))
        return WEIGHT_INT8;
    return is_weight && (tensor_has_type(tensor, "U8") || tensor_has_type(tensor, "I8"))
               ? format_of_fp4(module, config)
               : WEIGHT_FLOAT;
}

static bool describe_gptq_or_awq(const struct module *module, const struct quantization_scheme *scheme)
{
    struct quantized_tensor *matrix = module->matrix;
    const int64_t *shape = matrix->codes.shape;
    int32_t packed = quantized_word_codes(matrix);
    bool gptq = matrix->method == QUANTIZATION_GPTQ;
    return module_require(module, &matrix->codes, "I32", shape[0], shape[1]) &&
           module_set_shape(module, MIN(shape[1], INT32_MAX) * (gptq ? 1 : packed),
                            MIN(shape[0], INT32_MAX) * (gptq ? packed : 1)) &&
           module_take(module, "scales", true, &matrix->scales) &&
           module_take(module, "qzeros", true, &matrix->zeros) &&
           (!gptq || module_take(module, "g_idx", scheme->has_group_index, &matrix->group_index)) &&
           module_require(module, &matrix->scales, NULL, matrix->groups, matrix->outputs) &&
           module_require(module, &matrix->zeros, "I32", matrix->groups, DIVIDE_UP(matrix->outputs, packed));
}

static bool describe_packed_codes(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    struct tensor sizes = {0};
    union {
        int32_t narrow[2];
        int64_t wide[2];
    } shape;
    if (!module_take(module, "weight_shape", true, &sizes))
        return false;
    bool narrow = tensor_has_type(&sizes, "I32");
    return module_require(module, &sizes, narrow ? "I32" : "I64", 1, 2) &&
           checkpoint_read(module->checkpoint, &sizes, (struct range){0, 1}, (struct range){0, 2}, &shape,
                           module->error) &&
           module_set_shape(module, narrow ? shape.narrow[0] : shape.wide[0],
                            narrow ? shape.narrow[1] : shape.wide[1]) &&
           module_require(module, &matrix->codes, "I32", matrix->outputs, DIVIDE_UP(matrix->inputs, 8));
}

/* Makes a matrix of a stacked tensor, whose rows run through the experts. A fourth axis joins the third. */
static bool unstack(const struct module *module, struct tensor *tensor)
{
    int64_t *shape = tensor->shape;
    bool fits = tensor->rank >= 3 && tensor->rank <= 4 && shape[0] == module->matrix->experts;
    for (int32_t axis = 0; fits && axis < tensor->rank; axis++)
        fits = shape[axis] >= 1 && shape[axis] <= MODULE_MAX_SIDE;
    if (!fits)
        return FAIL(module->error, "tensor %s has the wrong shape: it should be [experts, rows, columns]",
                    tensor->name);
    shape[0] *= shape[1];
    shape[1] = shape[2] * (tensor->rank == 4 ? shape[3] : 1);
    tensor->rank = 2;
    return true;
}

static bool describe_codes(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    if (matrix->format == WEIGHT_INT4)
        return describe_packed_codes(module);
    if (matrix->codes.element_bytes != 1)
        return FAIL(module->error, "tensor %s has dtype %s; supported: U8", module->name,
                    matrix->codes.stored_type);
    return module_set_shape(module, matrix->codes.shape[0] / MAX(matrix->experts, 1),
                            MIN(matrix->codes.shape[1], INT32_MAX) * quantize_codes_per_byte(matrix->format));
}

/* The type that the scales must have, or NULL for any float. */
static const char *type_of_scales(const struct quantized_tensor *matrix)
{
    if (matrix->format == WEIGHT_NVFP4)
        return "F8_E4M3";
    bool may_be_exponents = matrix->format == WEIGHT_FP8 || quantize_byte_scale_span(matrix->format);
    if (may_be_exponents && tensor_has_exponents(&matrix->scales))
        return matrix->scales.stored_type;
    return quantize_byte_scale_span(matrix->format) ? "U8" : NULL;
}

/* ModelOpt's multiplies the other scales, and compressed-tensors' divides them. */
static bool describe_factor(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    const char *leaf = matrix->method == QUANTIZATION_MODELOPT ? "weight_scale_2" : "weight_global_scale";
    return matrix->format != WEIGHT_NVFP4 || (module_take(module, leaf, true, &matrix->factor) &&
                                              module_require(module, &matrix->factor, NULL, 1, 1));
}

static bool describe_by_rows(const struct module *module, const struct quantization_scheme *scheme)
{
    struct quantized_tensor *matrix = module->matrix;
    int64_t experts = MAX(matrix->experts, 1);
    if (!describe_codes(module) || !module_take(module, name_of_scales(module), true, &matrix->scales) ||
        (is_stacked(module) && !unstack(module, &matrix->scales)) || !describe_factor(module) ||
        !module_take(module, "weight_zero_point", scheme->has_zeros, &matrix->zeros) ||
        !module_take(module, "weight_g_idx", scheme->has_group_index, &matrix->group_index))
        return false;
    if (!scheme->has_zeros)
        matrix->zeros.name = NULL;
    if (matrix->group_index.name && quantize_byte_scale_span(matrix->format))
        return FAIL(module->error, "tensor %s gives act-order, which is not supported for %s",
                    matrix->group_index.name, weight_format_name(matrix->format));
    if (!scheme->group_size && matrix->scales.element_bytes &&
        module_element_count(&matrix->scales) == experts)
        matrix->block_rows = matrix->outputs;
    int64_t blocks = experts * DIVIDE_UP(matrix->outputs, matrix->block_rows);
    bool packed = matrix->format == WEIGHT_INT4 && tensor_has_type(&matrix->zeros, "I32");
    return module_require(module, &matrix->scales, type_of_scales(matrix), blocks, matrix->groups) &&
           module_require(module, &matrix->zeros, packed ? "I32" : "I8", DIVIDE_UP(blocks, packed ? 8 : 1),
                          matrix->groups);
}

static bool describe(const struct module *module, const struct quantization_scheme *scheme)
{
    struct quantized_tensor *matrix = module->matrix;
    if (!scheme->is_declared)
        return FAIL(module->error,
                    "tensor %s is stored in %s, which the model's quantization config does not declare",
                    module->name, weight_format_name(matrix->format));
    char *name = joined_name(module);
    bool is_taken = strcmp(name, module->name) != 0 && checkpoint_find(module->checkpoint, name);
    free(name);
    if (is_taken)
        return FAIL(module->error, "tensor %s has an unquantized weight beside it", module->name);
    if (is_stacked(module) && matrix->method == QUANTIZATION_MODELOPT)
        return stack_describe(module);
    if (is_stacked(module)) {
        if (matrix->method != QUANTIZATION_FP8 && matrix->method != QUANTIZATION_MXFP4)
            return FAIL(module->error,
                        "tensor %s holds stacked experts, which are not supported for %s; use a checkpoint "
                        "with a tensor for each expert",
                        module->name, quantization_method_name(matrix->method));
        matrix->experts = (int32_t)MIN(matrix->codes.shape[0], MODULE_MAX_SIDE);
        if (!unstack(module, &matrix->codes))
            return false;
    }
    if (matrix->codes.rank != 2)
        return FAIL(module->error, "tensor %s is quantized but is no matrix", module->name);
    if (matrix->format == WEIGHT_NF4)
        return nf4_describe(module);
    return (quantized_is_by_inputs(matrix->method) ? describe_gptq_or_awq : describe_by_rows)(module,
                                                                                              scheme) &&
           module_require(module, &matrix->group_index, "I32", 1, matrix->inputs);
}

bool quantized_scales_activations(const char *name)
{
    static const char *const suffixes[] = {".input_scale",
                                           ".input_zero_point",
                                           ".input_scale_ub",
                                           ".activation_scale",
                                           ".output_scale",
                                           ".kv_scale",
                                           ".q_scale",
                                           ".k_scale",
                                           ".v_scale",
                                           ".k_zero_point",
                                           ".v_zero_point",
                                           ".prob_scale",
                                           ".input_global_scale",
                                           "_proj_activation_scale",
                                           "_proj_input_scale"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (ends_with(name, suffixes[i]))
            return true;
    return false;
}

bool quantized_tensors_join(struct checkpoint *checkpoint, const struct quantization_config *config,
                            struct error *error)
{
    struct tensor *end = checkpoint->tensors.items + checkpoint->tensors.count;
    for (struct tensor *tensor = checkpoint->tensors.items; config->method && tensor < end; tensor++) {
        struct module module = module_of(checkpoint, tensor, error);
        enum weight_format format = format_of(&module, tensor, config);
        if (format == WEIGHT_FLOAT)
            continue;
        const struct quantization_scheme *scheme = &config->schemes[format];
        struct quantized_tensor matrix = {config->method,
                                          format,
                                          scheme->zeros_less_one,
                                          .group_size = scheme->group_size,
                                          .block_rows = scheme->block_rows,
                                          .codes = *tensor};
        matrix.codes.name = memory_duplicate_string(tensor->name);
        module.matrix = tensor->quantized = memory_duplicate(&matrix, 1, sizeof matrix);
        if (!describe(&module, scheme))
            return false;
    }
    /* Renaming comes last, because it breaks the sorted order that look-ups rely on. */
    for (struct tensor *tensor = checkpoint->tensors.items; tensor < end; tensor++) {
        if (!tensor->quantized)
            continue;
        struct module module = module_of(checkpoint, tensor, error);
        struct tensor joined = {
            .name = joined_name(&module), .dtype = DTYPE_FLOAT32, .quantized = module.matrix};
        if (is_stacked(&module))
            joined.shape[joined.rank++] = module.matrix->experts;
        joined.shape[joined.rank++] = module.matrix->outputs;
        joined.shape[joined.rank++] = module.matrix->inputs;
        free(tensor->name);
        *tensor = joined;
    }
    checkpoint_sort(checkpoint);
    return true;
}
