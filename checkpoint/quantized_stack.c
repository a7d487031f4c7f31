/* ModelOpt's stacked experts, which it writes for Llama 4 and gpt-oss. Each expert's matrices are transposed,
 * as they are in those models' floats, but NVFP4's bytes and groups still run along the inputs:
 *
 *           NAME                              NAME_weight_scale                       NAME_weight_scale_2
 *   FP8     [experts, inputs, outputs]        one, [experts] or [experts, outputs]
 *   NVFP4   [experts, inputs / 2, outputs]    [experts, inputs / 16, outputs]         one or [experts] */
#include <stdlib.h>

#include "checkpoint/quantized_module.h"

enum {
    TILE = 32 /* saved rows that are transposed together, so that they stay in the cache */
};

/* Makes a column of a tensor of floats that has one number for all experts, or `per_expert` for each. */
static bool require_numbers(const struct module *module, struct tensor *tensor, int64_t per_expert)
{
    int64_t count = tensor->element_bytes ? module_element_count(tensor) : 0;
    bool has_each = count == module->matrix->experts * per_expert && tensor->rank > 0 &&
                    tensor->shape[0] == module->matrix->experts;
    if (count != 1 && !has_each)
        return FAIL(module->error,
                    "tensor %s has the wrong shape: it should hold one number, or %s for each of %d experts",
                    tensor->name, module->matrix->format == WEIGHT_FP8 ? "one or a row" : "one",
                    module->matrix->experts);
    tensor->rank = 1;
    tensor->shape[0] = count;
    return module_require(module, tensor, NULL, count, 1);
}

static bool describe_fp8_scales(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    int64_t count = matrix->scales.element_bytes ? module_element_count(&matrix->scales) : 0;
    matrix->has_one_scale = count == 1;
    matrix->block_rows = count > matrix->experts ? 1 : matrix->outputs;
    return require_numbers(module, &matrix->scales, matrix->outputs / matrix->block_rows);
}

static bool describe_nvfp4_scales(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    const struct tensor *scales = &matrix->scales;
    if (!tensor_has_type(scales, "F8_E4M3"))
        return FAIL(module->error, "tensor %s has dtype %s; supported: F8_E4M3", scales->name,
                    scales->stored_type);
    if (scales->rank != 3 || scales->shape[0] != matrix->experts || scales->shape[1] != matrix->groups ||
        scales->shape[2] != matrix->outputs)
        return FAIL(module->error, "tensor %s has the wrong shape: its codes imply [%d, %d, %d]",
                    scales->name, matrix->experts, matrix->groups, matrix->outputs);
    return module_take(module, "weight_scale_2", true, &matrix->factor) &&
           require_numbers(module, &matrix->factor, 1);
}

bool stack_describe(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    const int64_t *shape = matrix->codes.shape;
    /* ModelOpt's MXFP8 groups run along the last axis, which here has the outputs. */
    if (matrix->format != WEIGHT_FP8 && matrix->format != WEIGHT_NVFP4)
        return FAIL(module->error,
                    "tensor %s holds stacked experts in %s, which are not supported for modelopt; use a "
                    "checkpoint in FP8 or NVFP4",
                    module->name, weight_format_name(matrix->format));
    if (matrix->codes.rank != 3 || shape[0] < 1 || shape[0] > MODULE_MAX_SIDE || shape[1] > MODULE_MAX_SIDE ||
        shape[0] * shape[1] > INT32_MAX)
        return FAIL(module->error, "tensor %s has the wrong shape: it should be [experts, inputs, outputs]",
                    module->name);
    matrix->experts = (int32_t)shape[0];
    return module_set_shape(module, shape[2], shape[1] * quantize_codes_per_byte(matrix->format)) &&
           module_take(module, "weight_scale", true, &matrix->scales) &&
           (matrix->format == WEIGHT_FP8 ? describe_fp8_scales : describe_nvfp4_scales)(module);
}

static void transpose(uint8_t *out, const uint8_t *saved, size_t rows, size_t columns)
{
    for (size_t first = 0; first < columns; first += TILE)
        for (size_t row = 0; row < rows; row++)
            for (size_t column = first; column < MIN(first + TILE, columns); column++)
                out[row * columns + column] = saved[column * rows + row];
}

bool stack_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                struct range columns, uint8_t *out, struct error *error)
{
    int32_t all_columns = (int32_t)tensor->shape[1];
    int32_t outputs = (int32_t)tensor->shape[2];
    uint8_t *saved = memory_new((size_t)MIN(rows.count, outputs), (size_t)columns.count);
    bool ok = true;
    for (int32_t done = 0; ok && done < rows.count;) {
        int32_t expert = (rows.first + done) / outputs;
        int32_t first_output = (rows.first + done) % outputs;
        struct range saved_rows = {expert * all_columns + columns.first, columns.count};
        struct range saved_columns = {first_output, MIN(rows.count - done, outputs - first_output)};
        ok = safetensors_read(checkpoint, tensor, saved_rows, saved_columns, saved, error);
        transpose(out + (size_t)done * columns.count, saved, (size_t)saved_columns.count,
                  (size_t)columns.count);
        done += saved_columns.count;
    }
    free(saved);
    return ok;
}
