/* Matrix products over coded panels, with float32 inputs. Weights are widened exactly, a piece at a time: in
 * registers for a row or two, else into a buffer that all tiles share. Either way each output adds the same
 * products in input order. */
#pragma once

#include "kernels/cpu/simd/span_scales.h"
#include "kernels/cpu/simd/widened.h"

#define CODED_WIDTH ((size_t)2 * LANES)
#define CODES_AHEAD 2048

/* Inputs within one span, for the four vectors of a product's outputs. An integer weight is code * scale +
 * offset. The other formats have no offset, and FP8 codes get their scale once, in the piece's sums. */
struct piece {
    vector scales[4];
    vector offsets[4];
    const char *codes[2];
    int32_t first;
    int32_t count;
};

INLINE size_t coded_bytes(enum weight_format format, size_t inputs)
{
    return inputs / (size_t)quantize_codes_per_byte(format) * CODED_WIDTH;
}

INLINE void read_span_header(enum weight_format format, const struct product *product, size_t span,
                             struct piece *piece)
{
    UNROLLED
    for (int i = 0; i < 4; i++) {
        const char *header = product->headers[i / 2] + span * CODED_WIDTH * quantize_span_bytes(format);
        __builtin_prefetch(header + CODES_AHEAD / 8, 0, 2);
        size_t place = (size_t)(i % 2) * LANES;
        vector scales = load_span_scales(format, header, place);
        if (format == WEIGHT_NVFP4)
            scales = vector_multiply(vector_multiply(scales, vector_all(FP8_LOAD_DIVISOR)),
                                     vector_load(product->factors[i / 2] + place));
        piece->scales[i] =
            vector_multiply(scales, vector_all(quantize_has_fp8_codes(format) ? FP8_LOAD_DIVISOR : 1));
        if (format != WEIGHT_INT8 && format != WEIGHT_INT4)
            continue;
        vector zeros = vector_load_bits(header + CODED_WIDTH * sizeof(float) + place, 0, 255);
        piece->offsets[i] = vector_multiply(scales, vector_subtract(vector_all(0), zeros));
    }
}

/* The weights of input `turn` + `step`, where `turn` is even. */
INLINE void widen_input(enum weight_format format, const struct piece *piece, size_t turn, size_t step,
                        vector *weights)
{
    UNROLLED
    for (int i = 0; i < 4; i++) {
        const char *codes = piece->codes[i / 2] + coded_bytes(format, turn) + coded_bytes(format, step) +
                            (size_t)(i % 2) * LANES;
        if (i % 2 == 0 && step * CODED_WIDTH % (64 * (size_t)quantize_codes_per_byte(format)) == 0)
            __builtin_prefetch(codes + CODES_AHEAD, 0, 2);
        if (quantize_has_fp8_codes(format)) {
            if (i % 2 == 0)
                vector_load_fp8_pair(codes, weights + i);
            continue;
        }
        bool high = quantize_codes_per_byte(format) == 2 && step % 2;
        if (quantize_has_table(format)) {
            weights[i] = vector_multiply(vector_look_up(quantize_table(format), codes, high ? 4 : 0),
                                         piece->scales[i]);
            continue;
        }
        vector whole = vector_load_bits(codes, high ? 4 : 0, format == WEIGHT_INT4 && !high ? 15 : 255);
        weights[i] = vector_fma(whole, piece->scales[i], piece->offsets[i]);
    }
}

/* For rows that make one wide tile, and a piece of whole turns. */
INLINE void add_piece_directly(int rows, enum weight_format format, const struct product *product,
                               const struct piece *piece)
{
    const float *in = (const float *)product->in + piece->first;
    tile sums;
    if (quantize_has_fp8_codes(format))
        tile_clear(rows, sums);
    else
        tile_load(rows, sums, product->out, product->out_stride);
    for (size_t turn = 0; turn < (size_t)piece->count; turn += TURN_INPUTS) {
        UNROLLED
        for (size_t step = 0; step < TURN_INPUTS; step++) {
            vector weights[4];
            widen_input(format, piece, turn, step, weights);
            tile_accumulate(rows, sums, in + turn + step, product->in_stride / sizeof(float), weights);
        }
    }
    if (quantize_has_fp8_codes(format))
        tile_add_scaled(rows, sums, piece->scales, product->out, product->out_stride);
    else
        tile_store(rows, sums, product->out, product->out_stride);
}

INLINE void add_piece(enum weight_format format, const struct product *product, const struct piece *piece)
{
    if (product->rows == 1 && piece->count % TURN_INPUTS == 0) {
        add_piece_directly(1, format, product, piece);
        return;
    }
    if (product->rows == 2 && piece->count % TURN_INPUTS == 0) {
        add_piece_directly(2, format, product, piece);
        return;
    }
    struct widened widened;
    widened.scales = quantize_has_fp8_codes(format) ? piece->scales : NULL;
    widened.inputs = (struct range){piece->first, piece->count};
    widened.next_bytes = coded_bytes(format, PIECE_INPUTS);
    for (int i = 0; i < 2; i++)
        widened.next[i] = piece->codes[i] + coded_bytes(format, (size_t)piece->count);
    for (size_t turn = 0; turn < (size_t)piece->count; turn += TURN_INPUTS) {
        UNROLLED
        for (size_t step = 0; step < TURN_INPUTS; step++)
            widen_input(format, piece, turn, step, widened.weights[turn + step]);
    }
    add_widened(product, &widened);
}

INLINE void multiply_coded(enum weight_format format, const struct product *product)
{
    for (int32_t row = 0; row < product->rows; row++)
        memset(product->out + row * product->out_stride, 0, 2 * CODED_WIDTH * sizeof(float));
    struct piece piece = {.codes = {product->panels[0], product->panels[1]}};
    for (size_t span = 0; piece.first < product->inputs; span++) {
        int32_t end = MIN(piece.first + (span ? product->scale_span : product->first_span), product->inputs);
        read_span_header(format, product, span, &piece);
        for (; piece.first < end; piece.first += piece.count) {
            piece.count = MIN(end - piece.first, PIECE_INPUTS);
            add_piece(format, product, &piece);
            piece.codes[0] += coded_bytes(format, (size_t)piece.count);
            piece.codes[1] += coded_bytes(format, (size_t)piece.count);
        }
    }
}

#define DEFINE_MULTIPLY_CODED(function, format)         \
    static void function(const struct product *product) \
    {                                                   \
        multiply_coded(format, product);                \
    }

DEFINE_MULTIPLY_CODED(multiply_coded_int8, WEIGHT_INT8)
DEFINE_MULTIPLY_CODED(multiply_coded_int4, WEIGHT_INT4)
DEFINE_MULTIPLY_CODED(multiply_coded_fp8, WEIGHT_FP8)
DEFINE_MULTIPLY_CODED(multiply_coded_mxfp4, WEIGHT_MXFP4)
DEFINE_MULTIPLY_CODED(multiply_coded_nvfp4, WEIGHT_NVFP4)
DEFINE_MULTIPLY_CODED(multiply_coded_nf4, WEIGHT_NF4)
DEFINE_MULTIPLY_CODED(multiply_coded_mxfp8, WEIGHT_MXFP8)
