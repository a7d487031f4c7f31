/* Finds and checks the tensors of quantized modules. quantized_read.c reads them.
 *
 *                        codes                     scales                  zeros
 *   GPTQ                 [inputs / 8, outputs]     [groups, outputs]       [groups, outputs / 8]
 *   AWQ                  [inputs, outputs / 8]     [groups, outputs]       [groups, outputs / 8]
 *   packed, 4 bits       [outputs, inputs / 8]     [outputs, groups]       [outputs / 8, groups]
 *   8 bits               [outputs, inputs]         [row blocks, groups]    as the scales */
#include "checkpoint/quantized_tensor.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/buffer.h"

#define MAX_SIDE (1 << 24)

struct module {
    struct checkpoint *checkpoint;
    const char *name; /* of the tensor that holds the codes */
    int stem;         /* the length of the module's name, which is a prefix of `name` */
    struct quantized_tensor *matrix;
    struct error *error;
};

static bool ends_with(const char *name, const char *suffix)
{
    size_t length = strlen(name);
    return length >= strlen(suffix) && strcmp(name + length - strlen(suffix), suffix) == 0;
}

static bool has_type(const struct tensor *tensor, const char *type)
{
    return strcmp(tensor->stored_type, type) == 0;
}

static bool holds_codes(const struct tensor *tensor, const struct quantization_config *config)
{
    if (config->method == QUANTIZATION_GPTQ || config->method == QUANTIZATION_AWQ)
        return ends_with(tensor->name, ".qweight");
    if (config->format == WEIGHT_INT4)
        return ends_with(tensor->name, ".weight_packed");
    return ends_with(tensor->name, ".weight") &&
           has_type(tensor, config->format == WEIGHT_FP8 ? "F8_E4M3" : "I8");
}

static char *name_in(const struct module *module, const char *leaf)
{
    struct buffer name = {0};
    buffer_printf(&name, "%.*s.%s", module->stem, module->name, leaf);
    return name.data;
}

static struct tensor *find(const struct module *module, const char *leaf)
{
    char *name = name_in(module, leaf);
    struct tensor *tensor = (struct tensor *)checkpoint_find(module->checkpoint, name);
    free(name);
    return tensor;
}

static bool take(const struct module *module, const char *leaf, bool required, struct tensor *copy)
{
    struct tensor *tensor = find(module, leaf);
    if (!tensor)
        return !required || FAIL(module->error, "tensor %.*s.%s is missing from the checkpoint", module->stem,
                                 module->name, leaf);
    tensor->spare = true;
    *copy = *tensor;
    return true;
}

static int64_t element_count(const struct tensor *tensor)
{
    int64_t count = 1;
    for (int32_t i = 0; i < tensor->rank; i++)
        count *= tensor->shape[i];
    return count;
}

/* `type` is NULL for any float. Sizes of 1 may be left out in the file; `tensor` gets them back. */
static bool require(const struct module *module, struct tensor *tensor, const char *type, int64_t rows,
                    int64_t columns)
{
    if (!tensor->name)
        return true;
    if (type ? !has_type(tensor, type) : tensor->dtype == DTYPE_AUTO)
        return FAIL(module->error, "tensor %s has dtype %s; supported: %s", tensor->name, tensor->stored_type,
                    type ? type : "BF16, F16, F32");
    bool fits = tensor->rank == 2
                    ? tensor->shape[0] == rows && tensor->shape[1] == columns
                    : tensor->rank < 2 && MIN(rows, columns) == 1 && element_count(tensor) == rows * columns;
    if (!fits)
        return FAIL(module->error,
                    "tensor %s has the wrong shape: its codes and quantization_config imply [%" PRId64
                    ", %" PRId64 "]",
                    tensor->name, rows, columns);
    tensor->rank = 2;
    tensor->shape[0] = rows;
    tensor->shape[1] = columns;
    return true;
}

static bool set_shape(const struct module *module, int64_t outputs, int64_t inputs)
{
    struct quantized_tensor *matrix = module->matrix;
    if (MIN(outputs, inputs) < 1 || MAX(outputs, inputs) > MAX_SIDE)
        return FAIL(module->error, "tensor %s stands for a matrix of [%" PRId64 ", %" PRId64 "]",
                    module->name, outputs, inputs);
    matrix->outputs = (int32_t)outputs;
    matrix->inputs = (int32_t)inputs;
    matrix->group_size = matrix->config.group_size ? matrix->config.group_size : matrix->inputs;
    matrix->block_rows = matrix->config.block_rows;
    matrix->groups = DIVIDE_UP(matrix->inputs, matrix->group_size);
    return true;
}

static bool describe_gptq_or_awq(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    const int64_t *shape = matrix->codes.shape;
    bool gptq = matrix->config.method == QUANTIZATION_GPTQ;
    return require(module, &matrix->codes, "I32", shape[0], shape[1]) &&
           set_shape(module, MIN(shape[1], INT32_MAX) * (gptq ? 1 : 8),
                     MIN(shape[0], INT32_MAX) * (gptq ? 8 : 1)) &&
           take(module, "scales", true, &matrix->scales) && take(module, "qzeros", true, &matrix->zeros) &&
           (!gptq || take(module, "g_idx", matrix->config.has_group_index, &matrix->group_index)) &&
           require(module, &matrix->scales, NULL, matrix->groups, matrix->outputs) &&
           require(module, &matrix->zeros, "I32", matrix->groups, DIVIDE_UP(matrix->outputs, 8));
}

static bool describe_packed_codes(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    struct tensor sizes = {0};
    union {
        int32_t narrow[2];
        int64_t wide[2];
    } shape;
    if (!take(module, "weight_shape", true, &sizes))
        return false;
    bool narrow = has_type(&sizes, "I32");
    return require(module, &sizes, narrow ? "I32" : "I64", 1, 2) &&
           checkpoint_read(module->checkpoint, &sizes, (struct range){0, 1}, (struct range){0, 2}, &shape,
                           module->error) &&
           set_shape(module, narrow ? shape.narrow[0] : shape.wide[0],
                     narrow ? shape.narrow[1] : shape.wide[1]) &&
           require(module, &matrix->codes, "I32", matrix->outputs, DIVIDE_UP(matrix->inputs, 8));
}

static bool describe_by_rows(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    const struct quantization_config *config = &matrix->config;
    bool described = config->format == WEIGHT_INT4
                         ? describe_packed_codes(module)
                         : set_shape(module, matrix->codes.shape[0], matrix->codes.shape[1]);
    /* Despite its name, weight_scale_inv multiplies the codes, as weight_scale does. */
    const char *scales = find(module, "weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
    if (!described || !take(module, scales, true, &matrix->scales) ||
        !take(module, "weight_zero_point", config->has_zeros, &matrix->zeros) ||
        !take(module, "weight_g_idx", config->has_group_index, &matrix->group_index))
        return false;
    if (!config->has_zeros)
        matrix->zeros.name = NULL;
    if (!config->group_size && matrix->scales.dtype != DTYPE_AUTO && element_count(&matrix->scales) == 1)
        matrix->block_rows = matrix->outputs;
    int32_t blocks = DIVIDE_UP(matrix->outputs, matrix->block_rows);
    bool packed = config->format == WEIGHT_INT4 && has_type(&matrix->zeros, "I32");
    return require(module, &matrix->scales, NULL, blocks, matrix->groups) &&
           require(module, &matrix->zeros, packed ? "I32" : "I8", DIVIDE_UP(blocks, packed ? 8 : 1),
                   matrix->groups);
}

static bool describe(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    if (matrix->codes.rank != 2)
        return FAIL(module->error, "tensor %s is quantized but is no matrix", module->name);
    if (find(module, "weight") && !ends_with(module->name, ".weight"))
        return FAIL(module->error, "tensor %s has an unquantized weight beside it", module->name);
    enum quantization_method method = matrix->config.method;
    bool by_inputs = method == QUANTIZATION_GPTQ || method == QUANTIZATION_AWQ;
    return (by_inputs ? describe_gptq_or_awq(module) : describe_by_rows(module)) &&
           require(module, &matrix->group_index, "I32", 1, matrix->inputs);
}

bool quantized_scales_activations(const char *name)
{
    static const char *const suffixes[] = {".input_scale",      ".input_zero_point", ".input_scale_ub",
                                           ".activation_scale", ".output_scale",     ".kv_scale",
                                           ".q_scale",          ".k_scale",          ".v_scale",
                                           ".k_zero_point",     ".v_zero_point",     ".prob_scale"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (ends_with(name, suffixes[i]))
            return true;
    return false;
}

static struct module module_of(struct checkpoint *checkpoint, const struct tensor *tensor,
                               struct error *error)
{
    return (struct module){checkpoint, tensor->name, (int)(strrchr(tensor->name, '.') - tensor->name),
                           tensor->quantized, error};
}

bool quantized_tensors_join(struct checkpoint *checkpoint, const struct quantization_config *config,
                            struct error *error)
{
    struct tensor *end = checkpoint->tensors.items + checkpoint->tensors.count;
    for (struct tensor *tensor = checkpoint->tensors.items; config->method && tensor < end; tensor++) {
        if (!holds_codes(tensor, config))
            continue;
        struct quantized_tensor matrix = {.config = *config, .codes = *tensor};
        matrix.codes.name = memory_duplicate_string(tensor->name);
        tensor->quantized = memory_duplicate(&matrix, 1, sizeof matrix);
        struct module module = module_of(checkpoint, tensor, error);
        if (!describe(&module))
            return false;
    }
    /* Renaming comes last, because it breaks the sorted order that look-ups rely on. */
    for (struct tensor *tensor = checkpoint->tensors.items; tensor < end; tensor++) {
        if (!tensor->quantized)
            continue;
        struct module module = module_of(checkpoint, tensor, error);
        char *name = name_in(&module, "weight");
        free(tensor->name);
        *tensor = (struct tensor){.name = name,
                                  .dtype = DTYPE_FLOAT32,
                                  .rank = 2,
                                  .shape = {module.matrix->outputs, module.matrix->inputs},
                                  .quantized = module.matrix};
    }
    checkpoint_sort(checkpoint);
    return true;
}
