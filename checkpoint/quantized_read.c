/* Reads the codes of quantized modules, and undoes each library's packing. A packed word has its first value
 * in its lowest bits. */
#include <stdlib.h>

#include "checkpoint/quantized_module.h"

enum {
    WORD_CODES = 8 /* of 4 bits */
};

static uint32_t nibble(uint32_t word, int32_t place)
{
    return word >> (4 * place) & 15;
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
    if (first->quantized->format != second->quantized->format ||
        first->quantized->inputs != second->quantized->inputs)
        return false;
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

/* The inputs in one element of the saved codes. AWQ's are read as if they were packed as GPTQ's are. */
static int32_t element_codes(const struct quantized_tensor *tensor)
{
    return tensor->codes.element_bytes * quantize_codes_per_byte(tensor->format);
}

struct range quantized_cover(const struct quantized_tensor *tensor, struct range columns)
{
    int32_t size = element_codes(tensor);
    struct range elements = quantized_blocks_of(columns, size);
    return (struct range){elements.first * size, elements.count * size};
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
    struct range words = quantized_blocks_of(rows, WORD_CODES);
    for (int32_t word = 0; word < words.count; word++) {
        int32_t first_output = (words.first + word) * WORD_CODES;
        int32_t end = MIN(first_output + WORD_CODES, rows.first + rows.count);
        for (size_t input = 0; input < (size_t)inputs; input += 2) {
            uint32_t even = stored[input * words.count + word];
            uint32_t odd = input + 1 < (size_t)inputs ? stored[(input + 1) * words.count + word] : 0;
            for (int32_t output = MAX(first_output, rows.first); output < end; output++) {
                int32_t place = quantized_awq_place(output);
                codes[(output - rows.first) * stride + input / 2] =
                    (uint8_t)(nibble(even, place) | nibble(odd, place) << 4);
            }
        }
    }
}

static bool copy_rows(const struct quantized_tensor *tensor, const uint8_t *stored, int32_t rows,
                      size_t width, uint8_t *codes, size_t stride, struct error *error)
{
    enum weight_format format = tensor->format;
    if (quantize_has_fp8_codes(format) &&
        (memchr(stored, FP8_NAN, rows * width) || memchr(stored, FP8_NAN | 0x80U, rows * width)))
        return FAIL(error, "tensor %s holds a NaN; the checkpoint is damaged", tensor->codes.name);
    for (int32_t row = 0; row < rows; row++, stored += width, codes += stride) {
        memcpy(codes, stored, width);
        for (size_t i = 0; format == WEIGHT_INT8 && i < width; i++)
            codes[i] ^= QUANTIZE_INT8_ZERO;
        for (size_t i = 0; format == WEIGHT_NF4 && i < width; i++) /* its even input is in the high half */
            codes[i] = (uint8_t)(codes[i] << 4 | codes[i] >> 4);
    }
    return true;
}

bool quantized_read_codes(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                          struct range rows, struct range cover, uint8_t *codes, struct error *error)
{
    size_t stride = quantize_row_bytes(tensor->format, cover.count);
    struct range elements = quantized_blocks_of(cover, element_codes(tensor));
    void *stored;
    bool ok = true;
    if (tensor->method == QUANTIZATION_GPTQ) {
        stored = module_read_part(checkpoint, &tensor->codes, elements, rows, error);
        if (stored)
            unpack_gptq(stored, rows, elements, codes, stride);
    } else if (tensor->method == QUANTIZATION_AWQ) {
        cover.count = MIN(cover.count, tensor->inputs - cover.first);
        stored =
            module_read_part(checkpoint, &tensor->codes, cover, quantized_blocks_of(rows, WORD_CODES), error);
        if (stored)
            unpack_awq(stored, rows, cover.count, codes, stride);
    } else {
        stored = module_read_part(checkpoint, &tensor->codes, rows, elements, error);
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
    enum weight_format format = tensor->format;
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
