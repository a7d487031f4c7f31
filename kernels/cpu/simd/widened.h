/* Products over weights that were widened to float32 once, for many rows. That is done a piece of the inputs
 * at a time, so that the widened weights stay in the level 1 cache. Each output still adds its products in
 * input order. */
#pragma once

#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/vector_math.h"

#define PIECE_INPUTS 128

struct widened {
    vector weights[PIECE_INPUTS][4];
    const vector *scales; /* NULL, or [4] by which the piece's sums are multiplied */
    struct range inputs;
    const char *next[2]; /* where each panel goes on */
    size_t next_bytes;   /* of a piece */
};

/* out += sums * scales */
INLINE void tile_add_scaled(int rows, tile sums, const vector *scales, float *out, size_t stride)
{
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++) {
            float *place = out + row * stride + (size_t)i * LANES;
            vector_store(place, vector_fma(sums[row][i], scales[i], vector_load(place)));
        }
    }
}

INLINE void add_widened_tile(int rows, const struct product *product, const struct widened *widened,
                             int32_t first_row, struct lookahead ahead)
{
    enum {
        TURN = 4
    };
    size_t stride = product->in_stride / sizeof(float);
    size_t count = (size_t)widened->inputs.count;
    const float *in = (const float *)product->in + first_row * stride + widened->inputs.first;
    for (size_t first = 0; first < 4; first += (size_t)tile_vectors(rows)) {
        float *out = product->out + first_row * product->out_stride + first * LANES;
        tile sums;
        if (widened->inputs.first == 0 || widened->scales)
            tile_clear(rows, sums);
        else
            tile_load(rows, sums, out, product->out_stride);
        size_t input = 0;
        for (; input + TURN <= count; input += TURN) {
            lookahead_turn(&ahead, 64, true);
            UNROLLED
            for (size_t i = input; i < input + TURN; i++)
                tile_accumulate(rows, sums, in + i, stride, widened->weights[i] + first);
        }
        for (; input < count; input++)
            tile_accumulate(rows, sums, in + input, stride, widened->weights[input] + first);
        if (widened->scales)
            tile_add_scaled(rows, sums, widened->scales + first, out, product->out_stride);
        else
            tile_store(rows, sums, out, product->out_stride);
    }
}

/* Adds the piece to `product->out`, or sets that if the piece is the first and has no scales. The tiles share
 * out the fetching of the next piece. */
static inline void add_widened(const struct product *product, const struct widened *widened)
{
    struct tiling tiling = tiling_of_rows(product->rows, TILE_ROWS);
    uint32_t share = (uint32_t)widened->next_bytes / (uint32_t)tiling.count;
    struct lookahead ahead = {widened->next[0], widened->next[1] - widened->next[0],
                              DIVIDE_UP(share, PIECE_INPUTS / 4)};
    for (int32_t index = 0; index < tiling.count; index++, ahead.next += share) {
        struct range rows = tiling_rows(tiling, index);
        WITH_CONSTANT_ROWS(rows.count, add_widened_tile, product, widened, rows.first, ahead)
    }
}
