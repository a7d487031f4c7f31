/* The inner loops over caches of entries. */
#pragma once

#include "kernels/cpu/simd/attend.h"

INLINE void widen_as(enum dtype dtype, float *out, const char *elements, size_t count, float scale)
{
    for (size_t i = 0; i < count; i += LANES)
        vector_store(out + i, vector_multiply(load_kv(dtype, elements, i), vector_all(scale)));
}

static void widen_entry(float *out, const char *elements, enum dtype dtype, size_t count, float scale)
{
    if (dtype == DTYPE_FLOAT16)
        widen_as(DTYPE_FLOAT16, out, elements, count, scale);
    else if (dtype == DTYPE_FP8)
        widen_as(DTYPE_FP8, out, elements, count, scale);
    else
        widen_as(DTYPE_FLOAT32, out, elements, count, scale);
}

/* Adds to `totals` the share of two vectors of heads in the scores of TILE_ROWS keys. */
INLINE void score_key_tile(const struct key_scoring *scoring, const float *keys, size_t head, vector *totals)
{
    vector sums[TILE_ROWS][2];
    UNROLLED
    for (int row = 0; row < TILE_ROWS; row++)
        sums[row][0] = sums[row][1] = vector_all(0);
    const float *queries = scoring->queries + head;
    for (size_t element = 0; element < scoring->size; element++, queries += scoring->heads) {
        vector low = vector_load(queries);
        vector high = vector_load(queries + LANES);
        UNROLLED
        for (int row = 0; row < TILE_ROWS; row++) {
            vector key = vector_all(keys[row * scoring->key_stride + element]);
            sums[row][0] = vector_fma(key, low, sums[row][0]);
            sums[row][1] = vector_fma(key, high, sums[row][1]);
        }
    }
    UNROLLED
    for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED
        for (size_t i = 0; i < 2; i++)
            totals[row] = vector_fma(vector_max(sums[row][i], vector_all(0)),
                                     vector_load(scoring->weights + head + i * LANES), totals[row]);
    }
}

static void score_keys(const struct key_scoring *scoring)
{
    for (size_t first = 0; first < (size_t)scoring->count; first += TILE_ROWS) {
        vector totals[TILE_ROWS];
        UNROLLED
        for (int row = 0; row < TILE_ROWS; row++)
            totals[row] = vector_all(0);
        for (size_t head = 0; head < scoring->heads; head += (size_t)2 * LANES)
            score_key_tile(scoring, scoring->keys + first * scoring->key_stride, head, totals);
        UNROLLED
        for (int row = 0; row < TILE_ROWS; row++)
            scoring->scores[first + row] = vector_sum_lanes(totals[row]);
    }
}

static void weigh_queries(struct span_results results, float *scores, int32_t queries, size_t stride,
                          size_t length, float scale)
{
    size_t end = ROUND_UP(length, LANES);
    for (int32_t query = 0; query < queries; query++)
        hide_scores(scores + query * stride, length, end);
    for (int32_t first = 0; first < queries; first += TILE_ROWS)
        weigh_scores(MIN(queries - first, TILE_ROWS), scores + first * stride, stride, end, scale,
                     results.peaks + first, results.totals + first);
}

static void fold_gated(struct span_results results, const float *values, const float *gates, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        size_t left = count - i;
        vector gate = vector_load_some(gates + i, left, 0);
        vector old_peak = vector_load_some(results.peaks + i, left, 0);
        vector peak = vector_max(old_peak, gate);
        vector kept = vector_exp(vector_subtract(old_peak, peak));
        vector weight = vector_exp(vector_subtract(gate, peak));
        vector added = vector_multiply(weight, vector_load_some(values + i, left, 0));
        vector_store_some(results.peaks + i, left, peak);
        vector_store_some(results.totals + i, left,
                          vector_fma(vector_load_some(results.totals + i, left, 0), kept, weight));
        vector_store_some(results.sums + i, left,
                          vector_fma(vector_load_some(results.sums + i, left, 0), kept, added));
    }
}
