/* Matrix products over floating-point panels, a register tile at a time. One row and a thousand take the same
 * path: each output adds its products in input order. */
#pragma once

#include "kernels/cpu/simd/widened.h"

/* A turn of the inner loop takes two inputs. */
enum word {
    WORD_FLOAT32,
    WORD_FLOAT16,
    WORD_BFLOAT16,
    WORD_BFLOAT16_DOT,
};

INLINE size_t turn_bytes(enum word word)
{
    return (size_t)(word == WORD_FLOAT32 ? 16 : 8) * LANES;
}

/* The weights of the turn's first or second input, for one half of a panel. */
INLINE vector load_weights(enum word word, const char *turn, int second, int half)
{
    switch (word) {
    case WORD_FLOAT32:
        return vector_load((const float *)turn + (size_t)(2 * second + half) * LANES);
    case WORD_FLOAT16:
        return vector_load_float16((const uint16_t *)turn + (size_t)(2 * second + half) * LANES);
    case WORD_BFLOAT16:
        turn += (size_t)half * LANES * 4;
        return second ? vector_load_odd_bfloat16(turn) : vector_load_even_bfloat16(turn);
    default:
        return vector_load((const float *)turn + (size_t)half * LANES);
    }
}

INLINE void add_input(int rows, enum word word, tile sums, const float *in, size_t stride,
                      const char *const *turns, int second)
{
    vector weights[4];
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i++)
        weights[i] = load_weights(word, turns[i / 2], second, i % 2);
#ifdef HAS_BFLOAT16_DOT
    if (word == WORD_BFLOAT16_DOT) {
        UNROLLED
        for (int row = 0; row < rows; row++) {
            float pair;
            memcpy(&pair, in + row * stride, sizeof pair);
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++)
                sums[row][i] = vector_dot_bfloat16(sums[row][i], weights[i], vector_all(pair));
        }
        return;
    }
#endif
    /* With the mask for odd inputs, the tallest narrow tile leaves no register to spare. */
    bool tight = word == WORD_BFLOAT16 && rows == TILE_ROWS && tile_vectors(rows) == 2;
    UNROLLED
    for (int row = 0; row < rows; row++) {
        vector input = vector_all(in[row * stride + second]);
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++) {
            sums[row][i] = vector_fma(input, weights[i], sums[row][i]);
            if (tight)
                KEEP_IN_REGISTER(sums[row][i]);
        }
    }
}

INLINE void multiply_tile(int rows, enum word word, const struct product *product, int32_t first_row,
                          int panel, struct lookahead ahead)
{
    size_t stride = product->in_stride / sizeof(float);
    const float *in = (const float *)product->in + first_row * stride;
    const char *turns[2] = {product->panels[panel], product->panels[1]};
    bool dot = word == WORD_BFLOAT16_DOT;
    tile sums;
    tile_clear(rows, sums);

    for (int32_t left = (product->inputs + dot) / 2; left > 0; left--) {
        lookahead_turn(&ahead, turn_bytes(word), tile_vectors(rows) == 4);
        add_input(rows, word, sums, in, stride, turns, 0);
        if (!dot)
            add_input(rows, word, sums, in, stride, turns, 1);
        in += dot ? 1 : 2;
        turns[0] += turn_bytes(word);
        turns[1] += turn_bytes(word);
    }
    if (!dot && product->inputs % 2)
        add_input(rows, word, sums, in, stride, turns, 0);
    tile_store(rows, sums, product->out + first_row * product->out_stride + (size_t)panel * 2 * LANES,
               product->out_stride);
}

INLINE void multiply_widened(enum word word, const struct product *product)
{
    struct widened widened;
    widened.scales = NULL;
    widened.next_bytes = PIECE_INPUTS / 2 * turn_bytes(word);
    widened.next[0] = product->panels[0];
    widened.next[1] = product->panels[1];
    for (int32_t first = 0; first < product->inputs; first += PIECE_INPUTS) {
        widened.inputs = (struct range){first, MIN(product->inputs - first, PIECE_INPUTS)};
        for (int32_t input = 0; input < widened.inputs.count; input += 2) {
            UNROLLED
            for (int i = 0; i < 8; i++)
                widened.weights[input + i / 4][i % 4] =
                    load_weights(word, widened.next[i % 4 / 2], i / 4, i % 2);
            widened.next[0] += turn_bytes(word);
            widened.next[1] += turn_bytes(word);
        }
        add_widened(product, &widened);
    }
}

INLINE void multiply(enum word word, const struct product *product)
{
    if (WIDENING_TAKES_TURNS && (word == WORD_FLOAT16 || word == WORD_BFLOAT16) &&
        product->rows >= 5 * TILE_ROWS && product->inputs > 0) {
        multiply_widened(word, product);
        return;
    }
    struct tiling tiling = tiling_plan(product, TILE_ROWS, turn_bytes(word));
    /* With several tiles none has fewer than three rows, so all are wide or none is. */
    int passes = tile_vectors(tiling.rows) == 4 ? 1 : 2;
    for (int panel = 0; panel < passes; panel++) {
        for (int32_t index = 0; index < tiling.count; index++) {
            struct range rows = tiling_rows(tiling, index);
            struct lookahead ahead = lookahead_plan(product, panel, tiling, index);
            WITH_CONSTANT_ROWS(rows.count, multiply_tile, word, product, rows.first, panel, ahead)
        }
    }
}
