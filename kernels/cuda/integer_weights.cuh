/* Reads single values of a quantized weight, exactly and in no hurry. weight_layout.h says where they lie. */
#pragma once

#include "kernels/cuda/fp8.cuh"

/* At this float one step of the mantissa is a sixteenth, so a code or a zero can be placed in it as it is. */
constexpr uint32_t SIXTEENTHS = 0x49000000U;
constexpr uint32_t INT8_FLIPS = WEIGHT_INT8_FLIP * 0x01010101U;

struct group_scale {
    float scale;
    float offset; /* the zero, in that form */
};

static __device__ const float NF4_TABLE[FP4_CODES] = {NF4_VALUES(FP4_AS_IT_IS)};

static constexpr __host__ __device__ int code_bits(weight_format format)
{
    if (format == WEIGHT_FLOAT)
        return 16;
    return format == WEIGHT_INT8 || format == WEIGHT_FP8 || format == WEIGHT_MXFP8 ? 8 : 4;
}

/* The pipelined product takes scales below two to this power. */
DEVICE int scale_limit_exponent(weight_format format)
{
    return quantize_is_e2m1(format) ? 1 : 6;
}

/* Where in its word the code of an input starts. */
DEVICE int code_shift(weight_format format, int input)
{
    if (format == WEIGHT_NF4)
        return input % 8 * 4;
    return code_bits(format) == 4 ? input % 8 / 2 * 4 + input % 2 * 16 : input % 4 * 8;
}

/* The word that has a column's code. The rest of its group follows at once. */
DEVICE uint32_t *code_word(const device_weight &weight, int64_t row, int column)
{
    code_strides strides = weight_code_strides(weight.shape);
    int byte = column * code_bits(weight.shape.format) / 32 * 4;
    return (uint32_t *)((char *)weight.data + row * strides.row +
                        (int64_t)(byte / WEIGHT_STEP_BYTES) * strides.step + byte % WEIGHT_STEP_BYTES);
}

/* Of a format whose scales are bytes, and without NVFP4's factor. */
DEVICE float byte_scale_at(const device_weight &weight, int row, int column)
{
    const auto *bytes = (const uint8_t *)weight.scales;
    int64_t index = weight_scale_index(weight.shape, row, column / QUANTIZE_GROUP);
    return weight.shape.format == WEIGHT_NVFP4
               ? widen_fp8(bytes[2 * index + column % QUANTIZE_GROUP / (QUANTIZE_GROUP / 2)], 0)
               : e8m0_to_float(bytes[index]);
}

DEVICE group_scale scale_at(const device_weight &weight, int row, int column)
{
    weight_shape shape = weight.shape;
    if (quantize_byte_scale_span(shape.format))
        return {byte_scale_at(weight, row, column), 0};
    bool coded = shape.scale_span > 0;
    int64_t index = weight_scale_index(shape, row, column / weight_span(shape));
    uint32_t steps = weight.zeros ? weight.zeros[index] * (coded ? QUANTIZE_ZERO_STEPS : 1)
                                  : QUANTIZE_INT8_ZERO * QUANTIZE_ZERO_STEPS;
    return {load<1>(weight.scales, coded ? DTYPE_FLOAT32 : DTYPE_BFLOAT16, index).at[0],
            __uint_as_float(SIXTEENTHS | steps)};
}

/* An input's weight from its word, with the same bits as `quantize_value` but without its slow conversion. */
DEVICE float dequantize(weight_format format, uint32_t word, int input, group_scale group)
{
    if (quantize_has_fp8_codes(format))
        return widen_fp8(word, input % 4) * group.scale;
    uint32_t code = format == WEIGHT_INT4 ? word >> code_shift(WEIGHT_INT4, input) & 15U
                                          : (word ^ INT8_FLIPS) >> code_shift(WEIGHT_INT8, input) & 255U;
    return (__uint_as_float(SIXTEENTHS | code * QUANTIZE_ZERO_STEPS) - group.offset) * group.scale;
}

/* The same for a format with a table, but without the scale. */
DEVICE float look_up(weight_format format, uint32_t word, int input)
{
    uint32_t code = word >> code_shift(format, input) & 15U;
    return format == WEIGHT_NF4 ? NF4_TABLE[code] : __uint_as_float(code << 31 | code >> 1 << 22) * 0x1p126F;
}

/* WIDTH weights of any format, from a column that is a multiple of WIDTH. */
template <int WIDTH> DEVICE floats<WIDTH> load_weights(const device_weight &weight, int64_t row, int column)
{
    weight_format format = weight.shape.format;
    if (format == WEIGHT_FLOAT)
        return load<WIDTH>(weight.data, weight.dtype, row * weight.shape.inputs + column);
    const uint32_t *words = code_word(weight, row, column);
    group_scale group = scale_at(weight, (int)row, column);
    floats<WIDTH> values;
    if (quantize_has_table(format)) {
        if (weight.factors)
            group.scale *= weight.factors[weight_scale_index(weight.shape, (int)row, 0)];
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] = look_up(format, words[0], WIDTH == 1 ? column : i) * group.scale;
        return values;
    }
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] =
            dequantize(format, words[format == WEIGHT_INT4 ? 0 : i / 4], WIDTH == 1 ? column : i, group);
    return values;
}

/* The input that a column multiplies, from the row of `in` that begins at element `start`. */
DEVICE float load_input_for(const device_weight &weight, const void *in, int64_t start, int column)
{
    int source = weight.sources ? weight.sources[column] : column;
    return source < 0 ? 0 : load<1>(in, weight.dtype, start + source).at[0];
}
