/* bitsandbytes' NF4. A module's codes and scales run through the whole matrix, with no regard for its rows,
 * and a tensor of JSON text gives its shape. With double quantization a scale is a byte, which stands for
 * table[byte] * its block's nested scale + an offset. */
#include <stdlib.h>

#include "base/json.h"
#include "checkpoint/quantized_module.h"

enum {
    MOST_STATE_BYTES = 4096,
    NESTED_CODES = 256,
};

static const struct range first_row = {0, 1};

static bool parse_state(const struct module *module, const cJSON *state)
{
    struct quantized_tensor *matrix = module->matrix;
    const cJSON *shape = json_get(state, "shape");
    int64_t outputs;
    int64_t inputs;
    double offset = 0;
    if (!cJSON_IsArray(shape) || cJSON_GetArraySize(shape) != 2 || !json_to_integer(shape->child, &outputs) ||
        !json_to_integer(shape->child->next, &inputs) || !json_get(state, "blocksize"))
        return FAIL(module->error, "it must give a blocksize, and a shape of two sizes");
    if (!json_read_int32(state, "blocksize", 1, MODULE_MAX_SIDE, &matrix->nf4.block, module->error) ||
        !json_read_int32(state, "nested_blocksize", 1, MODULE_MAX_SIDE, &matrix->nf4.nested_block,
                         module->error) ||
        !json_read_number(state, "nested_offset", -1e30, 1e30, &offset, module->error) ||
        !module_set_shape(module, outputs, inputs))
        return false;
    if (inputs % 2 != 0 || outputs * inputs / matrix->nf4.block > INT32_MAX / 2)
        return FAIL(module->error,
                    "a matrix with an odd number of columns, or with a billion blocks, is not supported");
    matrix->nf4.nested_offset = (float)offset;
    /* In every row, groups of this size lie within one block. */
    matrix->group_size = quantized_common_size(matrix->nf4.block, matrix->inputs);
    return module_set_shape(module, outputs, inputs);
}

static bool read_state(const struct module *module)
{
    struct tensor tensor = {0};
    if (!module_take(module, "weight.quant_state.bitsandbytes__nf4", true, &tensor))
        return false;
    int64_t length = MIN(tensor.shape[0], MOST_STATE_BYTES);
    char text[MOST_STATE_BYTES];
    if (!module_require(module, &tensor, "U8", 1, length) ||
        !safetensors_read_bytes(module->checkpoint, &tensor, 0, (size_t)length, text, module->error))
        return false;
    cJSON *state = json_parse(text, (size_t)length, module->error);
    bool ok = state && parse_state(module, state);
    if (!ok)
        error_prefix(module->error, "tensor %s", tensor.name);
    cJSON_Delete(state);
    return ok;
}

static bool check_table(const struct module *module)
{
    struct tensor tensor = {0};
    float values[FP4_CODES];
    if (!module_take(module, "weight.quant_map", true, &tensor) ||
        !module_require(module, &tensor, "F32", 1, FP4_CODES) ||
        !safetensors_read_bytes(module->checkpoint, &tensor, 0, sizeof values, values, module->error))
        return false;
    for (int code = 0; code < FP4_CODES; code++)
        if (values[code] != nf4_values()[code])
            return FAIL(module->error, "tensor %s does not hold the values of NF4", tensor.name);
    return true;
}

/* The library may save the bytes under any type, for the sake of training frameworks. */
static bool reshape_codes(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    struct tensor *codes = &matrix->codes;
    if (!codes->element_bytes ||
        module_element_count(codes) * codes->element_bytes != (int64_t)matrix->outputs * matrix->inputs / 2)
        return FAIL(module->error,
                    "tensor %s has the wrong size: its quant_state implies [%d, %d] codes of 4 bits",
                    module->name, matrix->outputs, matrix->inputs);
    codes->element_bytes = 1;
    codes->shape[0] = matrix->outputs;
    codes->shape[1] = matrix->inputs / 2;
    return true;
}

bool nf4_describe(const struct module *module)
{
    struct quantized_tensor *matrix = module->matrix;
    if (!read_state(module) || !check_table(module) || !reshape_codes(module) ||
        !module_take(module, "weight.absmax", true, &matrix->scales))
        return false;
    int64_t blocks = DIVIDE_UP((int64_t)matrix->outputs * matrix->inputs, matrix->nf4.block);
    if (!matrix->nf4.nested_block)
        return module_require(module, &matrix->scales, "F32", 1, blocks);
    return module_require(module, &matrix->scales, "U8", 1, blocks) &&
           module_take(module, "weight.nested_absmax", true, &matrix->nf4.nested_scales) &&
           module_take(module, "weight.nested_quant_map", true, &matrix->nf4.nested_table) &&
           module_require(module, &matrix->nf4.nested_scales, "F32", 1,
                          DIVIDE_UP(blocks, matrix->nf4.nested_block)) &&
           module_require(module, &matrix->nf4.nested_table, "F32", 1, NESTED_CODES);
}

/* The caller frees the result, which is NULL after a failure. */
static float *read_block_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                                struct range blocks, struct error *error)
{
    void *stored = module_read_part(checkpoint, &tensor->scales, first_row, blocks, error);
    if (!stored || !tensor->nf4.nested_block)
        return stored;
    struct range outer = quantized_blocks_of(blocks, tensor->nf4.nested_block);
    float *nested = module_read_part(checkpoint, &tensor->nf4.nested_scales, first_row, outer, error);
    float table[NESTED_CODES];
    bool ok = nested &&
              safetensors_read_bytes(checkpoint, &tensor->nf4.nested_table, 0, sizeof table, table, error);
    float *scales = ok ? memory_new((size_t)blocks.count, sizeof *scales) : NULL;
    for (int32_t i = 0; ok && i < blocks.count; i++)
        scales[i] = table[((const uint8_t *)stored)[i]] *
                        nested[(blocks.first + i) / tensor->nf4.nested_block - outer.first] +
                    tensor->nf4.nested_offset;
    free(stored);
    free(nested);
    return scales;
}

bool nf4_read_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                     struct range rows, float *scales, struct error *error)
{
    int64_t first = (int64_t)rows.first * tensor->inputs;
    int64_t end = first + (int64_t)rows.count * tensor->inputs;
    struct range blocks = {(int32_t)(first / tensor->nf4.block), 0};
    blocks.count = (int32_t)DIVIDE_UP(end, tensor->nf4.block) - blocks.first;
    float *of_blocks = read_block_scales(checkpoint, tensor, blocks, error);
    bool ok = of_blocks;
    for (int64_t weight = first; ok && weight < end; weight += tensor->group_size)
        *scales++ = of_blocks[weight / tensor->nf4.block - blocks.first];
    free(of_blocks);
    return ok;
}
