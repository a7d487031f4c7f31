/* Attention over one span: scores with vectors across positions, then values with vectors across the head. A
 * position that a query cannot see gets a weight of exactly zero, which leaves its sums as they were. */
#pragma once

#include "base/types/kv_page.h"
#include "kernels/cpu/simd/rows.h"

#define PAGE_VECTORS (KV_PAGE_TOKENS / LANES)

INLINE size_t kv_size(enum dtype dtype)
{
    return dtype == DTYPE_FP8 ? 1 : dtype == DTYPE_FLOAT16 ? 2 : 4;
}

INLINE vector load_kv(enum dtype dtype, const char *start, size_t index)
{
    if (dtype == DTYPE_FP8)
        return vector_multiply(vector_load_fp8(start + index), vector_all(FP8_LOAD_DIVISOR));
    return dtype == DTYPE_FLOAT16 ? vector_load_float16((const uint16_t *)start + index)
                                  : vector_load((const float *)start + index);
}

INLINE const char *head_in_page(const struct span *span, int32_t page)
{
    return span->head + span->pages[page] * span->page_bytes;
}

/* scores[rows, SPAN_TOKENS], for at least `length` positions. A tile that would pass the last page repeats
 * it. */
INLINE void score_positions(int rows, enum dtype dtype, const struct span *span, const float *queries,
                            int32_t length, float *scores)
{
    int32_t last_page = (length - 1) / KV_PAGE_TOKENS;
    int32_t tile_pages = DIVIDE_UP(tile_vectors(rows), PAGE_VECTORS);
    for (int32_t first = 0; first * LANES < length; first += tile_vectors(rows)) {
        const char *keys[4];
        const char *later[4];
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++) {
            int32_t page = (first + i) / PAGE_VECTORS;
            keys[i] = head_in_page(span, MIN(page, last_page)) +
                      (size_t)((first + i) % PAGE_VECTORS) * LANES * kv_size(dtype);
            later[i] = head_in_page(span, MIN(page + tile_pages, last_page));
        }
        tile sums;
        tile_clear(rows, sums);
        for (size_t element = 0; element < (size_t)span->head_size; element++) {
            vector columns[4];
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++) {
                /* At twice the pace of the keys, this covers the later page's values too. */
                if (i % PAGE_VECTORS == 0)
                    __builtin_prefetch(later[i] + element * 2 * KV_PAGE_TOKENS * kv_size(dtype), 0, 2);
                columns[i] = load_kv(dtype, keys[i], element * KV_PAGE_TOKENS);
            }
            tile_accumulate(rows, sums, queries + element * SPAN_MAX_QUERIES, 1, columns);
        }
        tile_store(rows, sums, scores + (size_t)first * LANES, SPAN_TOKENS);
    }
}

/* A query that sees nothing of the span ends with a peak of minus infinity, and weights of zero. */
static void apply_rule(const struct span *span, int32_t query, float *scores)
{
    if (span->cap > 0)
        cap_row(scores, (size_t)span->lengths[query], span->cap / span->scale);
    for (int32_t i = 0; i < span->expired[query]; i++)
        scores[i] = -INFINITY;
}

/* Turns one query's scores into weights: for `seen` positions, then zeros up to `length`. */
static void weigh_positions(float *scores, int32_t seen, int32_t length, float scale, float *peak,
                            float *total)
{
    int32_t end = ROUND_UP(length, LANES);
    for (int32_t i = seen; i < end; i++)
        scores[i] = -INFINITY;
    vector peaks = vector_all(-INFINITY);
    for (int32_t i = 0; i < end; i += LANES)
        peaks = vector_max(vector_load(scores + i), peaks);
    *peak = vector_largest_lane(peaks);

    peaks = vector_all(*peak);
    vector totals = vector_all(0);
    for (int32_t i = 0; i < end; i += LANES) {
        vector weights =
            vector_exp(vector_multiply(vector_subtract(vector_load(scores + i), peaks), vector_all(scale)));
        vector_store(scores + i, weights);
        totals = vector_add(totals, weights);
    }
    *total = vector_sum_lanes(totals);
}

/* out[rows, padded size] = weights x values. A tile that would pass the end of the head repeats its last
 * vector. */
INLINE void mix_values(int rows, enum dtype dtype, const struct span *span, const float *weights,
                       int32_t length, float *out)
{
    size_t size = (size_t)span->padded_size;
    for (size_t first = 0; first < size; first += (size_t)tile_vectors(rows) * LANES) {
        size_t offsets[4];
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++)
            offsets[i] = MIN(first + (size_t)i * LANES, size - LANES);
        tile sums;
        tile_clear(rows, sums);
        for (int32_t start = 0; start < length; start += KV_PAGE_TOKENS) {
            const char *values =
                head_in_page(span, start / KV_PAGE_TOKENS) + KV_PAGE_TOKENS * size * kv_size(dtype);
            int32_t end = MIN(length, start + KV_PAGE_TOKENS);
            for (int32_t position = start; position < end; position++, values += size * kv_size(dtype)) {
                vector columns[4];
                UNROLLED
                for (int i = 0; i < tile_vectors(rows); i++)
                    columns[i] = load_kv(dtype, values, offsets[i]);
                tile_accumulate(rows, sums, weights + position, SPAN_TOKENS, columns);
            }
        }
        UNROLLED
        for (int row = 0; row < rows; row++) {
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++)
                vector_store(out + row * size + offsets[i], sums[row][i]);
        }
    }
}

INLINE void attend_tile(int rows, enum dtype dtype, const struct span *span, int32_t first, float *scores)
{
    size_t offset = (size_t)first * span->padded_size;
    int32_t length = span->lengths[first + rows - 1];
    score_positions(rows, dtype, span, span->queries + first, length, scores);
    for (int row = 0; row < rows; row++)
        apply_rule(span, first + row, scores + (size_t)row * SPAN_TOKENS);
    for (int row = 0; row < rows; row++)
        weigh_positions(scores + (size_t)row * SPAN_TOKENS, span->lengths[first + row], length, span->scale,
                        &span->peaks[first + row], &span->totals[first + row]);
    mix_values(rows, dtype, span, scores, length, span->sums + offset);
}

INLINE void attend(enum dtype dtype, const struct span *span)
{
    _Alignas(64) float scores[TILE_ROWS * SPAN_TOKENS];
    int32_t tiles = DIVIDE_UP(span->count, TILE_ROWS);
    for (int32_t index = 0; index < tiles; index++) {
        struct range rows = range_split(span->count, tiles, index);
        WITH_CONSTANT_ROWS(rows.count, attend_tile, dtype, span, rows.first, scores)
    }
}

static void attend_float32(const struct span *span)
{
    attend(DTYPE_FLOAT32, span);
}

/* Puts right a page of one head that was widened as if all its keys and values were plain. */
static void apply_forms(float *wide, const uint16_t *halves, const kv_form *forms, size_t size)
{
    size_t first_value = KV_PAGE_TOKENS * size;
    float scales[HEAD_FORMS];
    for (size_t i = 0; i < HEAD_FORMS; i++)
        scales[i] = kv_form_scale(forms[i]);
    for (size_t i = 0; i < first_value; i += LANES)
        vector_store(wide + i,
                     vector_multiply(vector_load(wide + i), vector_load(scales + i % KV_PAGE_TOKENS)));
    for (size_t place = 0; place < KV_PAGE_TOKENS; place++) {
        size_t value = first_value + place * size;
        vector scale = vector_all(scales[KV_PAGE_TOKENS + place]);
        for (size_t i = value; i < value + size; i += LANES)
            vector_store(wide + i, vector_multiply(vector_load(wide + i), scale));
        for (size_t i = place; forms[place] == KV_BFLOAT16 && i < first_value; i += KV_PAGE_TOKENS)
            wide[i] = kv_load(halves, i, KV_BFLOAT16);
        for (size_t i = value; forms[KV_PAGE_TOKENS + place] == KV_BFLOAT16 && i < value + size; i++)
            wide[i] = kv_load(halves, i, KV_BFLOAT16);
    }
}

/* Converting takes turns from the multipliers, so with several tiles it is done once, ahead of them; and also
 * where keys or values are not plain. It is exact. */
INLINE void attend_narrow(enum dtype dtype, const struct span *span)
{
    if (span->count <= 3 * TILE_ROWS && !span->forms) {
        attend(dtype, span);
        return;
    }
    size_t page_values = (size_t)2 * KV_PAGE_TOKENS * span->padded_size;
    int32_t pages[SPAN_TOKENS / KV_PAGE_TOKENS];
    int32_t last_page = (span->lengths[span->count - 1] - 1) / KV_PAGE_TOKENS;
    for (int32_t page = 0; page <= last_page; page++) {
        const char *head = head_in_page(span, page);
        const char *later = head_in_page(span, MIN(page + 1, last_page));
        float *wide = span->widened + page * page_values;
        pages[page] = page;
        for (size_t i = 0; i < page_values; i += LANES) {
            __builtin_prefetch(later + i * kv_size(dtype), 0, 2);
            vector_store(wide + i, load_kv(dtype, head, i));
        }
        if (span->forms)
            apply_forms(wide, (const uint16_t *)head, span->forms + span->pages[page] * span->page_forms,
                        (size_t)span->padded_size);
    }
    struct span wide = *span;
    wide.head = (const char *)span->widened;
    wide.page_bytes = page_values * sizeof(float);
    wide.pages = pages;
    attend_float32(&wide);
}

static void attend_float16(const struct span *span)
{
    attend_narrow(DTYPE_FLOAT16, span);
}

static void attend_fp8(const struct span *span)
{
    attend_narrow(DTYPE_FP8, span);
}
