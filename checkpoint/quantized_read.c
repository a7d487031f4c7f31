/* Reads slices of quantized modules, and undoes each library's packing. A packed word has eight values of
 * four bits, the first in its lowest. */
#include <stdlib.h>

#include "base/types/quantize.h"
#include "checkpoint/quantized_tensor.h"

enum {
    WORD_CODES = 8
};

/* Which four bits of an AWQ word hold each of its outputs. */
static const uint8_t awq_places[WORD_CODES] = {0, 4, 1, 5, 2, 6, 3, 7};

static uint32_t nibble(uint32_t word, int32_t place)
{
    return word >> (4 * place) & 15;
}

/* The blocks of `size` that a range touches. */
static struct range blocks_of(struct range range, int32_t size)
{
    return (struct range){range.first / size,
                          DIVIDE_UP(range.first + range.count, size) - range.first / size};
}

/* The caller frees the result, which is NULL after a failure. */
static void *read_part(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                       struct range columns, struct error *error)
{
    void *values = memory_new((size_t)rows.count * columns.count, (size_t)tensor->element_bytes);
    if (checkpoint_read(checkpoint, tensor, rows, columns, values, error))
        return values;
    free(values);
    return NULL;
}

bool quantized_read_groups(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range columns, int32_t *groups, struct error *error)
{
    const struct tensor *index = &tensor->group_index;
    if (index->name && !checkpoint_read(checkpoint, index, (struct range){0, 1}, columns, groups, error))
        return false;
    for (int32_t i = 0; i < columns.count; i++) {
        if (!index->name)
            groups[i] = (columns.first + i) / tensor->group_size;
        if (groups[i] < 0 || groups[i] >= tensor->groups)
            return FAIL(error, "tensor %s names group %d, but there are scales for groups 0 to %d",
                        index->name, groups[i], tensor->groups - 1);
    }
    return true;
}

bool quantized_alike(const struct checkpoint *checkpoint, const struct tensor *first,
                     const struct tensor *second)
{
    if (!first->quantized || !second->quantized || first == second)
        return first->quantized == second->quantized;
    struct range columns = {0, first->quantized->inputs};
    int32_t *groups = memory_new(2 * (size_t)columns.count, sizeof *groups);
    struct error ignored;
    bool alike =
        quantized_read_groups(checkpoint, first->quantized, columns, groups, &ignored) &&
        quantized_read_groups(checkpoint, second->quantized, columns, groups + columns.count, &ignored) &&
        memcmp(groups, groups + columns.count, columns.count * sizeof *groups) == 0;
    free(groups);
    return alike;
}

static bool read_scales_by_group(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                                 struct range rows, float *scales, uint8_t *zeros, struct error *error)
{
    struct range groups = {0, tensor->groups};
    struct range words = blocks_of(rows, WORD_CODES);
    void *stored = read_part(checkpoint, &tensor->scales, groups, rows, error);
    uint32_t *packed = stored ? read_part(checkpoint, &tensor->zeros, groups, words, error) : NULL;
    bool ok = packed;
    for (int32_t row = 0; ok && row < rows.count; row++) {
        int32_t output = rows.first + row;
        int32_t place =
            tensor->config.method == QUANTIZATION_AWQ ? awq_places[output % WORD_CODES] : output % WORD_CODES;
        for (size_t group = 0; group < (size_t)groups.count; group++) {
            uint32_t word = packed[group * words.count + output / WORD_CODES - words.first];
            *scales++ = dtype_load(stored, tensor->scales.dtype, group * rows.count + row);
            *zeros++ = (nibble(word, place) + tensor->config.zeros_less_one) & 15;
        }
    }
    free(stored);
    free(packed);
    return ok;
}

static bool read_scales_by_row(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                               struct range rows, float *scales, uint8_t *zeros, struct error *error)
{
    enum weight_format format = tensor->config.format;
    int middle = format == WEIGHT_FP8 ? 0 : format == WEIGHT_INT8 ? QUANTIZE_INT8_ZERO : 8;
    int32_t per_element = tensor->zeros.element_bytes == 4 ? WORD_CODES : 1;
    struct range groups = {0, tensor->groups};
    struct range blocks = blocks_of(rows, tensor->block_rows);
    struct range elements = blocks_of(blocks, per_element);
    void *stored = read_part(checkpoint, &tensor->scales, blocks, groups, error);
    void *points =
        stored && tensor->zeros.name ? read_part(checkpoint, &tensor->zeros, elements, groups, error) : NULL;
    bool ok = stored && (points || !tensor->zeros.name);
    for (int32_t row = 0; ok && row < rows.count; row++) {
        int32_t block = (rows.first + row) / tensor->block_rows;
        for (size_t group = 0; group < (size_t)groups.count; group++) {
            size_t at = (size_t)(block / per_element - elements.first) * groups.count + group;
            *scales++ = dtype_load(stored, tensor->scales.dtype,
                                   (size_t)(block - blocks.first) * groups.count + group);
            *zeros++ =
                (uint8_t)(!points            ? middle
                          : per_element == 1 ? middle + ((const int8_t *)points)[at]
                                             : (int)nibble(((uint32_t *)points)[at], block % WORD_CODES));
        }
    }
    free(stored);
    free(points);
    return ok;
}

bool quantized_read_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, float *scales, uint8_t *zeros, struct error *error)
{
    enum quantization_method method = tensor->config.method;
    return method == QUANTIZATION_GPTQ || method == QUANTIZATION_AWQ
               ? read_scales_by_group(checkpoint, tensor, rows, scales, zeros, error)
               : read_scales_by_row(checkpoint, tensor, rows, scales, zeros, error);
}

struct range quantized_cover(const struct quantized_tensor *tensor, struct range columns)
{
    if (tensor->config.format != WEIGHT_INT4)
        return columns;
    struct range words = blocks_of(columns, WORD_CODES);
    return (struct range){words.first * WORD_CODES, words.count * WORD_CODES};
}

/* A few outputs at a time, so that both sides of the transposition stay in the cache. */
static void unpack_gptq(const uint32_t *stored, struct range rows, struct range words, uint8_t *codes,
                        size_t stride)
{
    for (size_t first = 0; first < (size_t)rows.count; first += WORD_CODES)
        for (size_t word = 0; word < (size_t)words.count; word++)
            for (size_t row = first; row < MIN(first + WORD_CODES, (size_t)rows.count); row++)
                memcpy(codes + row * stride + 4 * word, &stored[word * rows.count + row], 4);
}

static void unpack_awq(const uint32_t *stored, struct range rows, int32_t inputs, uint8_t *codes,
                       size_t stride)
{
    struct range words = blocks_of(rows, WORD_CODES);
    for (int32_t word = 0; word < words.count; word++) {
        int32_t first_output = (words.first + word) * WORD_CODES;
        int32_t end = MIN(first_output + WORD_CODES, rows.first + rows.count);
        for (size_t input = 0; input < (size_t)inputs; input += 2) {
            uint32_t even = stored[input * words.count + word];
            uint32_t odd = input + 1 < (size_t)inputs ? stored[(input + 1) * words.count + word] : 0;
            for (int32_t output = MAX(first_output, rows.first); output < end; output++) {
                int32_t place = awq_places[output - first_output];
                codes[(output - rows.first) * stride + input / 2] =
                    (uint8_t)(nibble(even, place) | nibble(odd, place) << 4);
            }
        }
    }
}

static bool copy_rows(const struct quantized_tensor *tensor, const uint8_t *stored, int32_t rows,
                      size_t width, uint8_t *codes, size_t stride, struct error *error)
{
    enum weight_format format = tensor->config.format;
    if (format == WEIGHT_FP8 &&
        (memchr(stored, FP8_NAN, rows * width) || memchr(stored, FP8_NAN | 0x80U, rows * width)))
        return FAIL(error, "tensor %s holds a NaN; the checkpoint is damaged", tensor->codes.name);
    for (int32_t row = 0; row < rows; row++, stored += width, codes += stride) {
        memcpy(codes, stored, width);
        for (size_t i = 0; format == WEIGHT_INT8 && i < width; i++)
            codes[i] ^= QUANTIZE_INT8_ZERO;
    }
    return true;
}

bool quantized_read_codes(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                          struct range rows, struct range cover, uint8_t *codes, struct error *error)
{
    size_t stride = quantize_row_bytes(tensor->config.format, cover.count);
    struct range elements = blocks_of(cover, tensor->config.format == WEIGHT_INT4 ? WORD_CODES : 1);
    void *stored;
    bool ok = true;
    if (tensor->config.method == QUANTIZATION_GPTQ) {
        stored = read_part(checkpoint, &tensor->codes, elements, rows, error);
        if (stored)
            unpack_gptq(stored, rows, elements, codes, stride);
    } else if (tensor->config.method == QUANTIZATION_AWQ) {
        cover.count = MIN(cover.count, tensor->inputs - cover.first);
        stored = read_part(checkpoint, &tensor->codes, cover, blocks_of(rows, WORD_CODES), error);
        if (stored)
            unpack_awq(stored, rows, cover.count, codes, stride);
    } else {
        stored = read_part(checkpoint, &tensor->codes, rows, elements, error);
        ok = stored && copy_rows(tensor, stored, rows.count,
                                 (size_t)elements.count * tensor->codes.element_bytes, codes, stride, error);
    }
    ok = ok && stored;
    free(stored);
    return ok;
}

bool quantized_read_floats(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, struct range columns, float *values, struct error *error)
{
    enum weight_format format = tensor->config.format;
    struct range cover = quantized_cover(tensor, columns);
    size_t stride = quantize_row_bytes(format, cover.count);
    int32_t *groups = memory_new((size_t)columns.count, sizeof *groups);
    uint8_t *codes = memory_new((size_t)rows.count, stride);
    float *scales = memory_new((size_t)rows.count * tensor->groups, sizeof *scales);
    uint8_t *zeros = memory_new((size_t)rows.count, (size_t)tensor->groups);
    bool ok = quantized_read_groups(checkpoint, tensor, columns, groups, error) &&
              quantized_read_scales(checkpoint, tensor, rows, scales, zeros, error) &&
              quantized_read_codes(checkpoint, tensor, rows, cover, codes, error);
    for (size_t row = 0; ok && row < (size_t)rows.count; row++) {
        for (size_t i = 0; i < (size_t)columns.count; i++) {
            size_t group = row * tensor->groups + groups[i];
            uint8_t code = quantize_code_at(format, codes + row * stride, columns.first - cover.first + i);
            *values++ = quantize_coded_value(format, code, scales[group], zeros[group]);
        }
    }
    free(groups);
    free(codes);
    free(scales);
    free(zeros);
    return ok;
}
