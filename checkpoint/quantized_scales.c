/* Reads the scales and zero points of quantized modules. A packed word has its first value in its lowest
 * bits. */
#include <math.h>
#include <stdlib.h>

#include "checkpoint/quantized_module.h"

static bool read_by_group(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                          struct range rows, float *scales, uint8_t *zeros, struct error *error)
{
    int32_t word_codes = quantized_word_codes(tensor);
    int32_t bits = 32 / word_codes;
    struct range groups = {0, tensor->groups};
    struct range words = quantized_blocks_of(rows, word_codes);
    void *stored = module_read_part(checkpoint, &tensor->scales, groups, rows, error);
    uint32_t *packed = stored ? module_read_part(checkpoint, &tensor->zeros, groups, words, error) : NULL;
    bool ok = packed;
    for (int32_t row = 0; ok && row < rows.count; row++) {
        int32_t output = rows.first + row;
        int32_t place =
            tensor->method == QUANTIZATION_AWQ ? quantized_awq_place(output) : output % word_codes;
        for (size_t group = 0; group < (size_t)groups.count; group++) {
            uint32_t word = packed[group * words.count + output / word_codes - words.first];
            *scales++ = dtype_load(stored, tensor->scales.dtype, group * rows.count + row);
            *zeros++ = (uint8_t)(((word >> (bits * place)) + tensor->zeros_less_one) & ((1U << bits) - 1));
        }
    }
    free(stored);
    free(packed);
    return ok;
}

/* The row of the saved scales that an output has. Each expert's blocks begin anew. */
static int32_t block_of(const struct quantized_tensor *tensor, int32_t row)
{
    if (tensor->has_one_scale)
        return 0;
    return row / tensor->outputs * DIVIDE_UP(tensor->outputs, tensor->block_rows) +
           row % tensor->outputs / tensor->block_rows;
}

static struct range blocks_with(const struct quantized_tensor *tensor, struct range rows)
{
    int32_t first = block_of(tensor, rows.first);
    return (struct range){first, block_of(tensor, rows.first + rows.count - 1) + 1 - first};
}

/* All groups' scales for these blocks, as they are saved. The caller frees them. */
static void *read_saved(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                        struct range blocks, struct error *error)
{
    void *stored =
        module_read_part(checkpoint, &tensor->scales, blocks, (struct range){0, tensor->groups}, error);
    size_t count = (size_t)blocks.count * tensor->groups;
    if (!stored || tensor->scales.element_bytes > 1 ||
        !(memchr(stored, E8M0_NAN, count) ||
          (tensor->format == WEIGHT_NVFP4 && memchr(stored, FP8_NAN, count))))
        return stored;
    free(stored);
    error_format(error, "tensor %s holds a NaN; the checkpoint is damaged", tensor->scales.name);
    return NULL;
}

static bool read_factor(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                        int32_t expert, float *factor, struct error *error)
{
    const struct tensor *saved = &tensor->factor;
    union {
        float wide;
        uint16_t narrow;
    } value;
    *factor = 1;
    if (!saved->name)
        return true;
    size_t size = (size_t)saved->element_bytes;
    if (!safetensors_read_bytes(checkpoint, saved, saved->shape[0] > 1 ? expert * size : 0, size, &value,
                                error))
        return false;
    float stored = dtype_load(&value, saved->dtype, 0);
    *factor = tensor->method == QUANTIZATION_MODELOPT ? stored : 1 / stored;
    return isfinite(*factor) ||
           FAIL(error, "tensor %s is %g; the checkpoint is damaged", saved->name, stored);
}

static bool read_bytes(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                       struct range rows, float *factors, uint8_t *bytes, struct error *error)
{
    size_t groups = (size_t)tensor->groups;
    struct range blocks = blocks_with(tensor, rows);
    uint8_t *stored = read_saved(checkpoint, tensor, blocks, error);
    float factor = 1;
    bool ok = stored;
    for (int32_t row = 0; ok && row < rows.count; row++) {
        int32_t output = rows.first + row;
        if (row == 0 || output % tensor->outputs == 0)
            ok = read_factor(checkpoint, tensor, output / tensor->outputs, &factor, error);
        memcpy(bytes + row * groups, stored + (block_of(tensor, output) - blocks.first) * groups, groups);
        for (size_t group = 0; group < groups; group++)
            factors[row * groups + group] = factor;
    }
    free(stored);
    return ok;
}

static bool read_by_row(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                        struct range rows, float *scales, uint8_t *zeros, struct error *error)
{
    int middle = tensor->format == WEIGHT_FP8 ? 0 : tensor->format == WEIGHT_INT8 ? QUANTIZE_INT8_ZERO : 8;
    int32_t per_element = tensor->zeros.element_bytes == 4 ? 8 : 1;
    struct range groups = {0, tensor->groups};
    struct range blocks = blocks_with(tensor, rows);
    struct range elements = quantized_blocks_of(blocks, per_element);
    void *stored = read_saved(checkpoint, tensor, blocks, error);
    void *points = stored && tensor->zeros.name
                       ? module_read_part(checkpoint, &tensor->zeros, elements, groups, error)
                       : NULL;
    bool ok = stored && (points || !tensor->zeros.name);
    for (int32_t row = 0; ok && row < rows.count; row++) {
        int32_t block = block_of(tensor, rows.first + row);
        for (size_t group = 0; group < (size_t)groups.count; group++) {
            size_t scale = (size_t)(block - blocks.first) * groups.count + group;
            size_t at = (size_t)(block / per_element - elements.first) * groups.count + group;
            *scales++ = tensor->scales.element_bytes == 1 ? e8m0_to_float(((const uint8_t *)stored)[scale])
                                                          : dtype_load(stored, tensor->scales.dtype, scale);
            *zeros++ =
                (uint8_t)(!points            ? middle
                          : per_element == 1 ? middle + ((const int8_t *)points)[at]
                                             : (int)(((uint32_t *)points)[at] >> (block % 8 * 4) & 15));
        }
    }
    free(stored);
    free(points);
    return ok;
}

bool quantized_read_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, float *scales, uint8_t *zeros, struct error *error)
{
    if (rows.count == 0)
        return true;
    if (tensor->format == WEIGHT_NF4) {
        memset(zeros, 0, (size_t)rows.count * tensor->groups);
        return nf4_read_scales(checkpoint, tensor, rows, scales, error);
    }
    if (quantize_byte_scale_span(tensor->format))
        return read_bytes(checkpoint, tensor, rows, scales, zeros, error);
    return (quantized_is_by_inputs(tensor->method) ? read_by_group : read_by_row)(checkpoint, tensor, rows,
                                                                                  scales, zeros, error);
}
