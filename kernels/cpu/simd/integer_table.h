/* Makes one `struct integer_kernels`. Inputs are rounded to int8 a group at a time; a group's products are
 * summed exactly, as integers, and groups are added in order. Beside what simd/table.h lists, the including
 * file defines:
 *
 *   integers                        a register of LANES 32-bit words
 *   INTEGER_TILE_ROWS
 *   SIGNED_CODES                    whether integers_dot takes int8 codes as signed
 *   integers_load, _all, _add, _low_nibbles, _high_nibbles
 *   integers_dot(sums, codes, in)   adds to each word the four products of its bytes
 *   integers_dot_nibbles            the same for codes below 16, for up to eight calls, in any form...
 *   integers_finish_nibbles         ...that this turns into words
 *   vector_from_integers, vector_load_bytes, vector_load_bfloat16, vector_store_int8
 *
 * With NARROW_SUMS, integers_dot gives sums in the form of integers_dot_nibbles, for half a group at a time.
 * narrow_levels and narrow_store see to it that they fit. */
#pragma once

#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/vector_math.h"

#define PANEL_WIDTH ((size_t)2 * LANES)
#define WORD_ROW_BYTES (4 * PANEL_WIDTH)

#ifndef NARROW_SUMS
#define NARROW_SUMS false
#define narrow_levels(values, peak) 0 /* never used */
#define narrow_store(group, rounded) ((void)0)
#endif

INLINE bool is_narrow(enum weight_format format)
{
    return NARROW_SUMS && format == WEIGHT_INT8;
}

/* Sets `scale`, and leaves its inverse in `negated_sum` for `round_group`. */
INLINE void measure_group(enum weight_format format, struct input_group *group, const float *values)
{
    vector peaks = vector_all(1e-30F);
    UNROLLED
    for (size_t i = 0; i < QUANTIZE_GROUP; i += LANES)
        peaks = vector_max(vector_subtract(vector_all(0), vector_load(values + i)),
                           vector_max(vector_load(values + i), peaks));
    float peak = vector_largest_lane(peaks);
    float levels = is_narrow(format) ? narrow_levels(values, peak) : 127;
    group->scale = peak * (1 / levels);
    group->negated_sum = levels / peak;
}

INLINE void round_group(enum weight_format format, struct input_group *group, const float *values)
{
    const vector rounder = vector_all(0x1.8p23F);
    vector inverse = vector_all(group->negated_sum);
    vector rounded[QUANTIZE_GROUP / LANES];
    vector sums = vector_all(0);
    UNROLLED
    for (size_t i = 0; i < QUANTIZE_GROUP / LANES; i++) {
        rounded[i] = vector_subtract(vector_fma(vector_load(values + i * LANES), inverse, rounder), rounder);
        sums = vector_add(sums, rounded[i]);
        if (!is_narrow(format))
            vector_store_int8(group->values + i * LANES, rounded[i]);
    }
    if (is_narrow(format))
        narrow_store(group, rounded);
    group->negated_sum = -vector_sum_lanes(sums);
    group->scale += 0 * group->negated_sum; /* a NaN must not get lost */
}

/* In two passes, each short enough that a core overlaps several groups. */
INLINE void quantize_inputs(enum weight_format format, void *out, const float *in, size_t count)
{
    struct input_group *groups = out;
    size_t whole = count / QUANTIZE_GROUP;
    for (size_t i = 0; i < whole; i++)
        measure_group(format, &groups[i], in + i * QUANTIZE_GROUP);
    for (size_t i = 0; i < whole; i++)
        round_group(format, &groups[i], in + i * QUANTIZE_GROUP);
    if (count % QUANTIZE_GROUP == 0)
        return;
    float padded[QUANTIZE_GROUP] = {0};
    memcpy(padded, in + whole * QUANTIZE_GROUP, count % QUANTIZE_GROUP * sizeof *in);
    measure_group(format, &groups[whole], padded);
    round_group(format, &groups[whole], padded);
}

INLINE size_t word_rows(enum weight_format format)
{
    return format == WEIGHT_INT8 ? QUANTIZE_GROUP / 4 : QUANTIZE_GROUP / 8;
}

/* A group's bytes in a panel. */
INLINE size_t group_bytes(enum weight_format format)
{
    return word_rows(format) * WORD_ROW_BYTES + panel_group_header_bytes(format, PANEL_WIDTH);
}

typedef integers integer_tile[TILE_ROWS][4];

/* Adds inputs 4 * quad to 4 * quad + 3 of a group. */
INLINE void add_quad(int rows, enum weight_format format, integer_tile dots, const char *in, size_t stride,
                     const char *const *codes, size_t quad)
{
    integers weights[4];
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i++) {
        integers words =
            integers_load(codes[i / 2] + (format == WEIGHT_INT8 ? quad : quad / 2) * WORD_ROW_BYTES +
                          (size_t)(i % 2) * 4 * LANES);
        weights[i] = format == WEIGHT_INT8 ? words
                     : quad % 2            ? integers_high_nibbles(words)
                                           : integers_low_nibbles(words);
    }
    UNROLLED
    for (int row = 0; row < rows; row++) {
        int32_t four;
        memcpy(&four, in + row * stride + 4 * quad, sizeof four);
        integers inputs = integers_all(four);
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++) {
            dots[row][i] = format == WEIGHT_INT8 ? integers_dot(dots[row][i], weights[i], inputs)
                                                 : integers_dot_nibbles(dots[row][i], weights[i], inputs);
            KEEP_IN_REGISTER(dots[row][i]);
        }
    }
}

/* dots = the sums of a group's products, as words. */
INLINE void sum_group(int rows, enum weight_format format, integer_tile dots, const char *in, size_t stride,
                      const char *const *codes)
{
    size_t parts = is_narrow(format) ? 2 : 1;
    size_t quads = QUANTIZE_GROUP / 4 / parts;
    UNROLLED
    for (size_t part = 0; part < parts; part++) {
        integer_tile running;
        UNROLLED
        for (int row = 0; row < rows; row++) {
            const struct input_group *group = (const struct input_group *)(in + row * stride);
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++)
                running[row][i] = integers_all(is_narrow(format) ? group->starts[part] : 0);
        }
        UNROLLED
        for (size_t quad = part * quads; quad < (part + 1) * quads; quad++)
            add_quad(rows, format, running, in, stride, codes, quad);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++) {
                integers words = format == WEIGHT_INT4 || NARROW_SUMS
                                     ? integers_finish_nibbles(running[row][i])
                                     : running[row][i];
                dots[row][i] = part ? integers_add(dots[row][i], words) : words;
            }
        }
    }
}

INLINE void add_group(int rows, enum weight_format format, tile sums, integer_tile dots, const char *in,
                      size_t stride, const char *const *headers)
{
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i++) {
        const char *header = headers[i / 2];
        vector scales = vector_load_bfloat16(header + (size_t)(i % 2) * 2 * LANES);
        vector zeros = vector_all(QUANTIZE_INT8_ZERO);
        if (format == WEIGHT_INT4)
            zeros = vector_multiply(vector_load_bytes(header + 2 * PANEL_WIDTH + (size_t)(i % 2) * LANES),
                                    vector_all(1.0F / QUANTIZE_ZERO_STEPS));
        UNROLLED
        for (int row = 0; row < rows; row++) {
            const struct input_group *group = (const struct input_group *)(in + row * stride);
            vector dot = vector_from_integers(dots[row][i]);
            if (format == WEIGHT_INT4 || (!SIGNED_CODES && !NARROW_SUMS))
                dot = vector_fma(zeros, vector_all(group->negated_sum), dot);
            sums[row][i] = vector_fma(vector_multiply(dot, scales), vector_all(group->scale), sums[row][i]);
        }
    }
}

INLINE void multiply_tile(int rows, enum weight_format format, const struct product *product,
                          int32_t first_row, int panel, struct lookahead ahead)
{
    if (rows > INTEGER_TILE_ROWS)
        return; /* never asked for */
    size_t groups = DIVIDE_UP((size_t)product->inputs, QUANTIZE_GROUP);
    size_t stride = product->in_stride;
    const char *in = product->in + first_row * stride;
    const char *headers[2] = {product->headers[panel], product->headers[1]};
    const char *codes[2] = {product->panels[panel], product->panels[1]};
    tile sums;
    tile_clear(rows, sums);

    for (; groups > 0; groups--, in += sizeof(struct input_group)) {
        lookahead_turn(&ahead, group_bytes(format), tile_vectors(rows) == 4);
        integer_tile dots;
        sum_group(rows, format, dots, in, stride, codes);
        add_group(rows, format, sums, dots, in, stride, headers);
        for (int i = 0; i < 2; i++) {
            headers[i] += panel_group_header_bytes(format, PANEL_WIDTH);
            codes[i] += word_rows(format) * WORD_ROW_BYTES;
        }
    }
    tile_store(rows, sums, product->out + first_row * product->out_stride + panel * PANEL_WIDTH,
               product->out_stride);
}

INLINE void multiply(enum weight_format format, const struct product *product)
{
    struct tiling tiling = tiling_plan(product, INTEGER_TILE_ROWS, group_bytes(format));
    for (int panel = 0; panel < 2; panel++) {
        for (int32_t index = 0; index < tiling.count; index++) {
            struct range rows = tiling_rows(tiling, index);
            if (panel == 1 && tile_vectors(rows.count) == 4)
                continue; /* a wide tile has done both panels */
            struct lookahead ahead = lookahead_plan(product, panel, tiling, index);
            WITH_CONSTANT_ROWS(rows.count, multiply_tile, format, product, rows.first, panel, ahead)
        }
    }
}

#define DEFINE_KERNEL(name, format)                                      \
    static void multiply_##name(const struct product *product)           \
    {                                                                    \
        multiply(format, product);                                       \
    }                                                                    \
    static void prepare_##name(void *out, const float *in, size_t count) \
    {                                                                    \
        quantize_inputs(format, out, in, count);                         \
    }

DEFINE_KERNEL(int8, WEIGHT_INT8)
DEFINE_KERNEL(int4, WEIGHT_INT4)

#define MATRIX_KERNEL(name)                                                                          \
    {                                                                                                \
        multiply_##name, prepare_##name, sizeof(struct input_group), PANEL_WIDTH, INTEGER_TILE_ROWS, \
            SIGNED_CODES                                                                             \
    }

const struct integer_kernels KERNELS = {
    .matrix = {[WEIGHT_INT8] = MATRIX_KERNEL(int8), [WEIGHT_INT4] = MATRIX_KERNEL(int4)}};
