/* Attention of one head over a whole run, as two small products for each span. Keys and values are first
 * copied to panels of two vectors, which is what the matrix kernels multiply by. */
#pragma once

#include "kernels/cpu/simd/softmax.h"
#include "kernels/cpu/whole_span.h"

#define PANEL_LANES ((size_t)2 * LANES)

/* Padding is zeros. */
struct head_panels {
    size_t length; /* these two with their padding */
    size_t size;
    float *keys;   /* [length / PANEL_LANES, head size, PANEL_LANES] */
    float *values; /* [size / PANEL_LANES, the run's length, PANEL_LANES] */
    float *scores; /* [TILE_ROWS, length] */
};

static struct head_panels pack_head(const struct whole_head *head)
{
    size_t length = (size_t)head->length;
    size_t size = (size_t)head->head_size;
    struct head_panels panels = {
        .length = ROUND_UP(length, PANEL_LANES), .size = ROUND_UP(size, PANEL_LANES), .keys = head->scratch};
    panels.values = panels.keys + panels.length * size;
    panels.scores = panels.values + panels.size * length;

    memset(panels.values - PANEL_LANES * size, 0, PANEL_LANES * size * sizeof(float));
    for (size_t row = 0; row < length; row++) {
        const float *key = head->keys + row * head->stride;
        float *column = panels.keys + row / PANEL_LANES * PANEL_LANES * size + row % PANEL_LANES;
        for (size_t i = 0; i < size; i++)
            column[i * PANEL_LANES] = key[i];
        const float *value = head->values + row * head->stride;
        for (size_t i = 0; i < panels.size; i += LANES)
            vector_store(panels.values + (i / PANEL_LANES * length + row) * PANEL_LANES + i % PANEL_LANES,
                         i < size ? vector_load_some(value + i, size - i, 0) : vector_all(0));
    }
    return panels;
}

/* out[rows, outputs] = in[rows, inputs] x panels[outputs / PANEL_LANES, inputs, PANEL_LANES] */
INLINE void multiply_panels(int rows, const float *in, size_t in_stride, size_t inputs, const float *panels,
                            float *out, size_t outputs)
{
    for (size_t first = 0; first < outputs; first += PANEL_LANES) {
        vector sums[TILE_ROWS][2];
        UNROLLED
        for (int row = 0; row < rows; row++)
            sums[row][0] = sums[row][1] = vector_all(0);
        for (size_t i = 0; i < inputs; i++, panels += PANEL_LANES) {
            vector low = vector_load(panels);
            vector high = vector_load(panels + LANES);
            UNROLLED
            for (int row = 0; row < rows; row++) {
                vector input = vector_all(in[row * in_stride + i]);
                sums[row][0] = vector_fma(input, low, sums[row][0]);
                sums[row][1] = vector_fma(input, high, sums[row][1]);
            }
        }
        UNROLLED
        for (int row = 0; row < rows; row++) {
            vector_store(out + row * outputs + first, sums[row][0]);
            vector_store(out + row * outputs + first + LANES, sums[row][1]);
        }
    }
}

INLINE void attend_whole_tile(int rows, const struct whole_head *span, const struct head_panels *panels,
                              size_t first, struct span_results results)
{
    multiply_panels(rows, span->queries + first * span->stride, span->stride, (size_t)span->head_size,
                    panels->keys, panels->scores, panels->length);
    for (int row = 0; row < rows; row++)
        hide_scores(panels->scores + row * panels->length, (size_t)span->length, panels->length);
    weigh_scores(rows, panels->scores, panels->length, panels->length, span->scale, results.peaks + first,
                 results.totals + first);
    multiply_panels(rows, panels->scores, panels->length, (size_t)span->length, panels->values,
                    results.sums + first * panels->size, panels->size);
}

static void attend_whole_span(const struct whole_head *head, int32_t first, struct span_results results)
{
    struct whole_head span = *head;
    span.keys += first * head->stride;
    span.values += first * head->stride;
    span.length = MIN(head->length - first, WHOLE_SPAN);
    struct head_panels panels = pack_head(&span);
    int32_t tiles = DIVIDE_UP(head->count, TILE_ROWS);
    for (int32_t index = 0; index < tiles; index++) {
        struct range rows = range_split(head->count, tiles, index);
        WITH_CONSTANT_ROWS(rows.count, attend_whole_tile, &span, &panels, (size_t)rows.first, results)
    }
}

static void attend_whole(const struct whole_head *head)
{
    size_t count = (size_t)head->count;
    size_t size = (size_t)head->head_size;
    size_t padded = ROUND_UP(size, PANEL_LANES);
    float *sums = head->scratch + whole_head_scratch(WHOLE_SPAN, head->head_size);
    float *peaks = sums + 2 * count * padded;
    struct span_results merged = {sums, peaks, peaks + count};
    struct span_results latest = {sums + count * padded, peaks + 2 * count, peaks + 3 * count};

    attend_whole_span(head, 0, merged);
    for (int32_t first = WHOLE_SPAN; first < head->length; first += WHOLE_SPAN) {
        attend_whole_span(head, first, latest);
        merge_span(merged, latest, count, padded, head->scale);
    }
    for (size_t row = 0; row < count; row++) {
        vector factor = vector_all(1 / merged.totals[row]);
        for (size_t i = 0; i < size; i += LANES)
            vector_store_some(head->out + row * head->out_stride + i, size - i,
                              vector_multiply(vector_load(sums + row * padded + i), factor));
    }
}
