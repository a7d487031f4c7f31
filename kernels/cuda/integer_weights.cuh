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

static constexpr __host__ __device__ int code_bits(weight_format format)
{
    return format == WEIGHT_INT4 ? 4 : format == WEIGHT_FLOAT ? 16 : 8;
}

/* The pipelined product takes scales below two to this power. */
constexpr int SCALE_LIMIT_EXPONENT = 6;

/* Where in its word the code of an input starts. */
DEVICE int code_shift(weight_format format, int input)
{
    return format == WEIGHT_INT4 ? input % 8 / 2 * 4 + input % 2 * 16 : input % 4 * 8;
}

/* The word that has a column's code. The rest of its group follows at once. */
DEVICE uint32_t *code_word(const device_weight &weight, int64_t row, int column)
{
    code_strides strides = weight_code_strides(weight.shape);
    int byte = column * code_bits(weight.shape.format) / 32 * 4;
    return (uint32_t *)((char *)weight.data + row * strides.row +
                        (int64_t)(byte / WEIGHT_STEP_BYTES) * strides.step + byte % WEIGHT_STEP_BYTES);
}

DEVICE group_scale scale_at(const device_weight &weight, int row, int column)
{
    weight_shape shape = weight.shape;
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
    if (format == WEIGHT_FP8)
        return widen_fp8(word, input % 4) * group.scale;
    uint32_t code = format == WEIGHT_INT4 ? word >> code_shift(format, input) & 15U
                                          : (word ^ INT8_FLIPS) >> code_shift(format, input) & 255U;
    return (__uint_as_float(SIXTEENTHS | code * QUANTIZE_ZERO_STEPS) - group.offset) * group.scale;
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
