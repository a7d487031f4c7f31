/* What the kernels build from an instruction set's vector operations. */
#pragma once

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "kernels/cpu/kernels.h"

/* The first `count` lanes, if fewer than all, and `fill` in the rest. */
INLINE vector vector_load_some(const float *source, size_t count, float fill)
{
    if (count >= LANES)
        return vector_load(source);
    float lanes[LANES];
    vector_store(lanes, vector_all(fill));
    memcpy(lanes, source, count * sizeof(float));
    return vector_load(lanes);
}

INLINE void vector_store_some(float *target, size_t count, vector values)
{
    if (count >= LANES) {
        vector_store(target, values);
        return;
    }
    float lanes[LANES];
    vector_store(lanes, values);
    memcpy(target, lanes, count * sizeof(float));
}

#ifndef HAS_LANE_REDUCTIONS
INLINE float vector_sum_lanes(vector values)
{
    float lanes[LANES];
    vector_store(lanes, values);
    UNROLLED
    for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[half + i];
    }
    return lanes[0];
}

INLINE float vector_largest_lane(vector values)
{
    float lanes[LANES];
    vector_store(lanes, values);
    UNROLLED
    for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED
        for (int i = 0; i < half; i++)
            lanes[i] = MAX(lanes[i], lanes[half + i]);
    }
    return lanes[0];
}
#endif

/* e^x for x up to 88, within 3 units in the last place. Exactly 0 for a NaN and from -88 down. */
INLINE vector vector_exp(vector x)
{
    /* x = n ln 2 + r. Adding `shift` rounds to an integer and leaves n + 127 in the low bits. */
    const vector shift = vector_all(0x1.8p23F + 127);
    x = vector_max(x, vector_all(-88.0F));
    vector shifted = vector_fma(x, vector_all(1.44269504F), shift);
    vector n = vector_subtract(shifted, shift);
    vector r = vector_fma(n, vector_all(-0.693359375F), x);
    r = vector_fma(n, vector_all(2.12194440e-4F), r);

    vector series = vector_fma(r, vector_all(1.0F / 720), vector_all(1.0F / 120));
    series = vector_fma(series, r, vector_all(1.0F / 24));
    series = vector_fma(series, r, vector_all(1.0F / 6));
    series = vector_fma(series, r, vector_all(0.5F));
    series = vector_fma(series, r, vector_all(1.0F));
    series = vector_fma(series, r, vector_all(1.0F));
    return vector_multiply(series, vector_bits_to_exponent(shifted));
}

/* A tile's sums: up to TILE_ROWS rows of two vectors, or of four where registers allow. */
typedef vector tile[TILE_ROWS][4];

INLINE int tile_vectors(int rows)
{
    return rows <= WIDE_TILE_ROWS ? 4 : 2;
}

INLINE void tile_clear(int rows, tile sums)
{
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++)
            sums[row][i] = vector_all(0);
    }
}

INLINE void tile_load(int rows, tile sums, const float *out, size_t stride)
{
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++)
            sums[row][i] = vector_load(out + row * stride + (size_t)i * LANES);
    }
}

/* sums[row] += scalars[row * stride] * columns */
INLINE void tile_accumulate(int rows, tile sums, const float *scalars, size_t stride, const vector *columns)
{
    UNROLLED
    for (int row = 0; row < rows; row++) {
        vector scalar = vector_all(scalars[row * stride]);
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++)
            sums[row][i] = vector_fma(scalar, columns[i], sums[row][i]);
    }
}

INLINE void tile_store(int rows, tile sums, float *out, size_t stride)
{
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++)
            vector_store(out + row * stride + (size_t)i * LANES, sums[row][i]);
    }
}
