/* An adapter's two thin products. Its matrices are row-major, and are read once for up to three rows. */
#pragma once

#include "kernels/cpu/simd/vector_math.h"

enum {
    THIN_ROWS = 3,
    THIN_VECTORS = 4,
    EXPAND_AHEAD = 64, /* columns */
};

/* A decoding row reads its matrices from memory, in more short streams than a CPU follows by itself. This
 * fetches a tile's worth from `index` on, which may lie past the end. */
INLINE void fetch_thin(enum dtype dtype, const char *matrix, size_t index)
{
    size_t size = dtype == DTYPE_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
    UNROLLED
    for (size_t line = 0; line < size * THIN_VECTORS * LANES; line += 64)
        __builtin_prefetch(matrix + index * size + line);
}

/* The first `count` elements from `index` on, if fewer than a vector, and zeros after them. */
INLINE vector load_thin(enum dtype dtype, const char *matrix, size_t index, size_t count)
{
    if (dtype == DTYPE_FLOAT32)
        return vector_load_some((const float *)matrix + index, count, 0);
    const uint16_t *source = (const uint16_t *)matrix + index;
    if (count >= LANES)
        return vector_load_float16(source);
    uint16_t lanes[LANES] = {0};
    memcpy(lanes, source, count * sizeof *source);
    return vector_load_float16(lanes);
}

INLINE void dot_turn(int rows, enum dtype dtype, const struct thin_product *product, const float *in,
                     const size_t *lines, size_t column, size_t count, vector sums[][THIN_VECTORS])
{
    vector inputs[THIN_ROWS];
    UNROLLED
    for (int row = 0; row < rows; row++)
        inputs[row] = vector_load_some(in + row * product->in_stride + column, count, 0);
    UNROLLED
    for (int i = 0; i < THIN_VECTORS; i++) {
        vector weights = load_thin(dtype, product->matrix, lines[i] + column, count);
        UNROLLED
        for (int row = 0; row < rows; row++)
            sums[row][i] = vector_fma(inputs[row], weights, sums[row][i]);
    }
}

/* Four lines of the matrix from `first_line` on. Past the last, that one is read again. */
INLINE void dot_tile(int rows, enum dtype dtype, const struct thin_product *product, int32_t first_row,
                     int32_t first_line)
{
    const float *in = product->in + first_row * product->in_stride;
    size_t lines[THIN_VECTORS];
    vector sums[THIN_ROWS][THIN_VECTORS];
    UNROLLED
    for (int i = 0; i < THIN_VECTORS; i++) {
        lines[i] = MIN(first_line + i, product->lines - 1) * product->stride;
        UNROLLED
        for (int row = 0; row < rows; row++)
            sums[row][i] = vector_all(0);
    }
    size_t column = 0;
    for (; column + LANES <= product->columns; column += LANES) {
        fetch_thin(dtype, product->matrix, lines[0] + THIN_VECTORS * (product->stride + column));
        dot_turn(rows, dtype, product, in, lines, column, LANES, sums);
    }
    if (column < product->columns)
        dot_turn(rows, dtype, product, in, lines, column, product->columns - column, sums);
    UNROLLED
    for (int i = 0; i < THIN_VECTORS; i++) {
        UNROLLED
        for (int row = 0; row < rows; row++)
            if (first_line + i < product->lines)
                product->out[(first_row + row) * product->out_stride + first_line + i] =
                    product->scale * vector_sum_lanes(sums[row][i]);
    }
}

/* `vectors` of outputs from `column` on; a lone one may have only `count` lanes. */
INLINE void expand_tile(int rows, enum dtype dtype, const struct thin_product *product, int32_t first_row,
                        size_t column, int vectors, size_t count)
{
    const float *in = product->in + first_row * product->in_stride;
    vector sums[THIN_ROWS][THIN_VECTORS];
    UNROLLED
    for (int i = 0; i < vectors; i++) {
        UNROLLED
        for (int row = 0; row < rows; row++)
            sums[row][i] = vector_all(0);
    }
    for (int32_t line = 0; line < product->lines; line++) {
        fetch_thin(dtype, product->matrix, line * product->stride + column + EXPAND_AHEAD);
        UNROLLED
        for (int i = 0; i < vectors; i++) {
            vector weights =
                load_thin(dtype, product->matrix, line * product->stride + column + (size_t)i * LANES, count);
            UNROLLED
            for (int row = 0; row < rows; row++)
                sums[row][i] =
                    vector_fma(vector_all(in[row * product->in_stride + line]), weights, sums[row][i]);
        }
    }
    UNROLLED
    for (int i = 0; i < vectors; i++) {
        size_t at = column + (size_t)i * LANES;
        UNROLLED
        for (int row = 0; row < rows; row++) {
            float *out = product->out + (first_row + row) * product->out_stride + at;
            vector sum = vector_add(vector_load_some(out, count, 0), sums[row][i]);
            if (product->factors)
                sum = vector_multiply(sum, vector_load_some(product->factors + at, count, 0));
            if (product->shifts)
                sum = vector_add(sum, vector_load_some(product->shifts + at, count, 0));
            vector_store_some(out, count, sum);
        }
    }
}

#define WITH_THIN_ROWS(rows, function, ...)   \
    ((rows) == 1   ? function(1, __VA_ARGS__) \
     : (rows) == 2 ? function(2, __VA_ARGS__) \
                   : function(3, __VA_ARGS__))

INLINE void shrink(enum dtype dtype, const struct thin_product *product)
{
    for (int32_t line = 0; line < product->lines; line += THIN_VECTORS)
        for (int32_t row = 0; row < product->rows; row += THIN_ROWS)
            WITH_THIN_ROWS(product->rows - row, dot_tile, dtype, product, row, line);
}

INLINE void expand(enum dtype dtype, const struct thin_product *product)
{
    const size_t wide = (size_t)THIN_VECTORS * LANES;
    size_t column = 0;
    for (; column + wide <= product->columns; column += wide)
        for (int32_t row = 0; row < product->rows; row += THIN_ROWS)
            WITH_THIN_ROWS(product->rows - row, expand_tile, dtype, product, row, column, THIN_VECTORS,
                           LANES);
    for (; column < product->columns; column += LANES)
        for (int32_t row = 0; row < product->rows; row++)
            expand_tile(1, dtype, product, row, column, 1, product->columns - column);
}

static void lora_shrink(const struct thin_product *product)
{
    if (product->dtype == DTYPE_FLOAT32)
        shrink(DTYPE_FLOAT32, product);
    else
        shrink(DTYPE_FLOAT16, product);
}

static void lora_expand(const struct thin_product *product)
{
    if (product->dtype == DTYPE_FLOAT32)
        expand(DTYPE_FLOAT32, product);
    else
        expand(DTYPE_FLOAT16, product);
}
