/* From attention's scores to its weights, and the merging of softmaxes that were taken apart. */
#pragma once

#include "kernels/cpu/simd/vector_math.h"

#define LOG2_E 1.44269504F

/* 2 ^ (x * factor) for x from `least` = -127 / factor up to 0, within 2 units in the last place. Exactly 0
 * for a NaN and from `least` down. */
INLINE vector power_of_two(vector x, vector factor, vector least)
{
    /* Adding `shift` rounds to an integer n, and leaves n + 127 in the low bits. */
    const vector shift = vector_all(0x1.8p23F + 127);
    x = vector_max(x, least);
    vector shifted = vector_fma(x, factor, shift);
    vector rest = vector_fma(x, factor, vector_subtract(shift, shifted));
    /* A minimax fit from -0.5 to 0.5. */
    vector series = vector_fma(rest, vector_all(0.00132647273F), vector_all(0.00967151299F));
    series = vector_fma(series, rest, vector_all(0.0555073358F));
    series = vector_fma(series, rest, vector_all(0.240222424F));
    series = vector_fma(series, rest, vector_all(0.693147004F));
    series = vector_fma(series, rest, vector_all(1));
    return vector_multiply(series, vector_bits_to_exponent(shifted));
}

/* Turns the scores of some queries, `stride` apart, into weights. `length` is a multiple of LANES. The
 * queries go side by side, since each one's work is a few long chains. */
INLINE void weigh_rows(int rows, float *scores, size_t stride, size_t length, float scale, float *peaks,
                       float *totals)
{
    vector factor = vector_all(scale * LOG2_E);
    vector least = vector_all(-127 / (scale * LOG2_E));
    vector tops[TILE_ROWS];
    vector sums[TILE_ROWS];
    UNROLLED
    for (int row = 0; row < rows; row++)
        tops[row] = vector_all(-INFINITY);
    for (size_t i = 0; i < length; i += LANES) {
        UNROLLED
        for (int row = 0; row < rows; row++)
            tops[row] = vector_max(vector_load(scores + row * stride + i), tops[row]);
    }
    UNROLLED
    for (int row = 0; row < rows; row++) {
        peaks[row] = vector_largest_lane(tops[row]);
        tops[row] = vector_all(peaks[row]);
        sums[row] = vector_all(0);
    }
    for (size_t i = 0; i < length; i += LANES) {
        vector weights[TILE_ROWS];
        UNROLLED
        for (int row = 0; row < rows; row++)
            weights[row] = power_of_two(vector_subtract(vector_load(scores + row * stride + i), tops[row]),
                                        factor, least);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            vector_store(scores + row * stride + i, weights[row]);
            sums[row] = vector_add(sums[row], weights[row]);
        }
    }
    UNROLLED
    for (int row = 0; row < rows; row++)
        totals[row] = vector_sum_lanes(sums[row]);
}

/* A score of minus infinity gets a weight of zero. So do all of a query whose peak is that. */
static void weigh_scores(int rows, float *scores, size_t stride, size_t length, float scale, float *peaks,
                         float *totals)
{
    WITH_CONSTANT_ROWS(rows, weigh_rows, scores, stride, length, scale, peaks, totals)
}

static void hide_scores(float *scores, size_t first, size_t end)
{
    for (size_t i = first; i < end; i++)
        scores[i] = -INFINITY;
}

static void merge_span(struct span_results merged, struct span_results latest, size_t count,
                       size_t padded_size, float scale)
{
    vector factor = vector_all(scale * LOG2_E);
    vector least = vector_all(-127 / (scale * LOG2_E));
    for (size_t first = 0; first < count; first += LANES) {
        size_t left = count - first;
        vector old_peaks = vector_load_some(merged.peaks + first, left, 0);
        vector new_peaks = vector_load_some(latest.peaks + first, left, 0);
        vector peaks = vector_max(old_peaks, new_peaks);
        float old_shares[LANES];
        float new_shares[LANES];
        vector_store(old_shares, power_of_two(vector_subtract(old_peaks, peaks), factor, least));
        vector_store(new_shares, power_of_two(vector_subtract(new_peaks, peaks), factor, least));
        vector_store_some(merged.peaks + first, left, peaks);
        for (size_t lane = 0; lane < MIN(left, LANES); lane++) {
            size_t query = first + lane;
            merged.totals[query] =
                merged.totals[query] * old_shares[lane] + latest.totals[query] * new_shares[lane];
            for (size_t i = query * padded_size; i < (query + 1) * padded_size; i += LANES)
                vector_store(
                    merged.sums + i,
                    vector_fma(vector_load(latest.sums + i), vector_all(new_shares[lane]),
                               vector_multiply(vector_load(merged.sums + i), vector_all(old_shares[lane]))));
        }
    }
}
