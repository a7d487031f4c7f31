/* Reads the quantized weights of base/types/quantize.h. A row's codes are consecutive, padded to whole
 * groups; in int4 the even input has the low half of a byte. */
#pragma once

#include "kernels/cuda/fp8.cuh"

/* At this float one step of the mantissa is a sixteenth, so a code or a zero can be placed in it as it is. */
constexpr uint32_t SIXTEENTHS = 0x49000000U;

struct group_scale {
    float scale;
    float offset; /* the zero, in that form */
};

static constexpr __host__ __device__ int code_bits(weight_format format)
{
    return format == WEIGHT_INT4 ? 4 : 8;
}

DEVICE int64_t group_index(const device_weight &weight, int64_t row, int column)
{
    return row * DIVIDE_UP(weight.shape.inputs, QUANTIZE_GROUP) + column / QUANTIZE_GROUP;
}

DEVICE const uint8_t *codes_at(const device_weight &weight, weight_format format, int64_t row, int column)
{
    return (const uint8_t *)weight.data +
           (group_index(weight, row, column) * QUANTIZE_GROUP + column % QUANTIZE_GROUP) * code_bits(format) /
               8;
}

DEVICE group_scale scale_at(const device_weight &weight, weight_format format, bool coded, int64_t row,
                            int column)
{
    if (coded) {
        int span = weight.shape.scale_span;
        int64_t index = row * DIVIDE_UP(weight.shape.inputs, span) + column / span;
        uint32_t zero = format == WEIGHT_FP8 ? 0 : weight.zeros[index];
        return {weight.span_scales[index], __uint_as_float(SIXTEENTHS | zero * QUANTIZE_ZERO_STEPS)};
    }
    int64_t group = group_index(weight, row, column);
    uint32_t steps = format == WEIGHT_INT8 ? QUANTIZE_INT8_ZERO * QUANTIZE_ZERO_STEPS : weight.zeros[group];
    return {widen(DTYPE_BFLOAT16, weight.scales[group]), __uint_as_float(SIXTEENTHS | steps)};
}

/* Code `index` of a word, with the same bits as `quantize_value` but without its slow conversion. */
DEVICE float dequantize(weight_format format, uint32_t word, int index, group_scale group)
{
    if (format == WEIGHT_FP8)
        return widen_fp8(word, index) * group.scale;
    uint32_t code = word >> (index * code_bits(format)) & ((1U << code_bits(format)) - 1);
    return (__uint_as_float(SIXTEENTHS | code * QUANTIZE_ZERO_STEPS) - group.offset) * group.scale;
}

/* WIDTH weights of any format, from a column that is a multiple of WIDTH. */
template <int WIDTH> DEVICE floats<WIDTH> load_weights(const device_weight &weight, int64_t row, int column)
{
    weight_format format = weight.shape.format;
    if (format == WEIGHT_FLOAT)
        return load<WIDTH>(weight.data, weight.dtype, row * weight.shape.inputs + column);
    int word_codes = 32 / code_bits(format);
    const uint32_t *words = (const uint32_t *)codes_at(weight, format, row, column / word_codes * word_codes);
    group_scale group = scale_at(weight, format, weight.shape.scale_span > 0, row, column);
    floats<WIDTH> values;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] = dequantize(format, words[i / word_codes], (column + i) % word_codes, group);
    return values;
}

/* The same by input, for a product that does not reorder its inputs. Reordered columns are read one by one.
 */
template <int WIDTH>
DEVICE floats<WIDTH> load_weights_for(const device_weight &weight, int64_t row, int input)
{
    if (!weight.places)
        return load_weights<WIDTH>(weight, row, input);
    floats<WIDTH> values;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] = load_weights<1>(weight, row, weight.places[input + i]).at[0];
    return values;
}
