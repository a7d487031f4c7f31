/* Rounds a row of activations to 8 bits, for cuBLASLt. A whole block takes a row. A thread reads only the
 * columns from thread_index() * WIDTH on, in strides of the block, so a kernel that has just written those
 * needs no barrier. */
#pragma once

#include "kernels/cuda/fp8.cuh"

constexpr float INT8_LARGEST = 127;

/* A NaN is the largest of all. */
template <int WIDTH> DEVICE uint32_t peak_bits(floats<WIDTH> values)
{
    uint32_t peak = 0;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        peak = MAX(peak, __float_as_uint(values.at[i]) & 0x7FFFFFFFU);
    return peak;
}

template <int WIDTH> DEVICE floats<WIDTH> times(floats<WIDTH> values, float factor)
{
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] *= factor;
    return values;
}

/* Returns the sum of the codes. */
template <int WIDTH> DEVICE int store_int8(uint8_t *codes, floats<WIDTH> values)
{
    uint32_t words[2] = {};
    int sum = 0;
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        int code = (int)rintf(fminf(fmaxf(values.at[i], -INT8_LARGEST), INT8_LARGEST));
        words[i / 4] |= ((uint32_t)code & 255U) << i % 4 * 8;
        sum += code;
    }
    if constexpr (WIDTH == 1)
        *codes = (uint8_t)words[0];
    else
        *(uint2 *)codes = make_uint2(words[0], words[1]);
    return sum;
}

/* Sixteen lanes share a span. Rows are whole spans, and aligned. */

DEVICE void round_spans(const rounded_rows &target, const void *source, enum dtype dtype, int64_t row,
                        int width)
{
    for (int column = thread_index() * VECTOR; column < ROUND_UP(width, WARP * VECTOR);
         column += thread_count() * VECTOR) {
        floats<VECTOR> values = load<VECTOR>(source, dtype, row * width + MIN(column, width - VECTOR));
        float scale = fp8_scale_for(warp_reduce<ROUNDING_SPAN / VECTOR>(peak_bits(values), larger()));
        if (column >= width)
            continue;
        store_fp8(target.codes + row * width + column, times(values, 1 / scale));
        if (column % ROUNDING_SPAN == 0)
            target.scales[(int64_t)(column / ROUNDING_SPAN) * target.rows + row] = scale;
    }
}

/* Reads the row twice, the second time from the cache. The block's shared memory is a `reduce_scratch`. */
template <int WIDTH>
DEVICE void round_row(const rounded_rows &target, const void *source, enum dtype dtype, int64_t row,
                      int width)
{
    auto read = [&](int column) {
        return column < width ? load<WIDTH>(source, dtype, row * width + column) : floats<WIDTH>{};
    };
    if (row >= target.rows)
        return;
    if (target.rounding == ROUNDING_FP8_SPANS) {
        if constexpr (WIDTH == 1)
            __syncthreads(); /* other threads have written what this one reads */
        round_spans(target, source, dtype, row, width);
        return;
    }
    int stride = thread_count() * WIDTH;
    uint32_t peak = 0;
    for (int column = thread_index() * WIDTH; column < width; column += stride)
        peak = larger()(peak, peak_bits(read(column)));
    peak = block_reduce(peak, larger());
    bool is_int8 = target.rounding == ROUNDING_INT8_ROWS;
    float scale =
        is_int8 ? __uint_as_float(MAX(peak, __float_as_uint(1e-30F))) / INT8_LARGEST : fp8_scale_for(peak);

    int padded = (int)quantize_row_bytes(WEIGHT_FP8, width);
    int sum = 0;
    for (int column = thread_index() * WIDTH; column < padded; column += stride) {
        floats<WIDTH> values = times(read(column), 1 / scale);
        if (is_int8)
            sum += store_int8(target.codes + row * padded + column, values);
        else
            store_fp8(target.codes + row * padded + column, values);
    }
    if (is_int8)
        sum = block_reduce(sum, add());
    if (thread_index() != 0)
        return;
    target.scales[row] = scale;
    if (is_int8)
        target.code_sums[row] = sum;
}
