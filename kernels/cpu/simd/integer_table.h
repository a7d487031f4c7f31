/* Makes one `struct integer_kernels`. Inputs are rounded to int8 a group at a time; a group's products are
 * summed exactly, as integers, and groups are added in order. Beside what simd/table.h lists, the including
 * file defines:
 *
 *   integers                        a register of LANES 32-bit words
 *   INTEGER_TILE_ROWS
 *   SIGNED_CODES                    whether integers_dot takes int8 codes as signed
 *   integers_load, _all, _add, _low_nibbles, _high_nibbles
 *   HIGH_NIBBLE_FACTOR              16 if integers_high_nibbles leaves them in place, else 1
 *   integers_dot(sums, codes, in)   adds to each word the four products of its bytes
 *   vector_of_bits, vector_load_bfloat16, vector_store_int8
 *
 * With NARROW_SUMS, integers_dot gives 16-bit sums that integers_widen turns into words. Those of int8 codes
 * cover half a group, and narrow_levels and narrow_store see to it that they fit. */
#pragma once

#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/round_inputs.h"

#define PANEL_WIDTH ((size_t)2 * LANES)
#define GROUP_QUADS (QUANTIZE_GROUP / 4)

/* A constant of each kernel. */
struct form {
    enum weight_format format;
    bool coded; /* its headers are those of a coded panel */
};

/* Of four inputs, across a panel. */
INLINE size_t quad_bytes(struct form form)
{
    return (form.format == WEIGHT_INT8 ? 4 : 2) * PANEL_WIDTH;
}

/* A group's bytes in a panel, with its share of the headers. A span is taken to be four groups or more. */
INLINE size_t group_bytes(struct form form)
{
    return GROUP_QUADS * quad_bytes(form) + (form.coded ? PANEL_WIDTH * QUANTIZE_SPAN_BYTES / 4
                                                        : panel_group_header_bytes(form.format, PANEL_WIDTH));
}

typedef integers integer_tile[TILE_ROWS][4];

/* Adds inputs 4 * quad to 4 * quad + 3 of a group. */
INLINE void add_quad(int rows, struct form form, integer_tile dots, const char *in, size_t stride,
                     const char *const *codes, size_t quad)
{
    integers weights[4];
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i += 2) {
        const char *words = codes[i / 2] + quad * quad_bytes(form);
        integers first = integers_load(words);
        KEEP_IN_REGISTER(first);
        bool nibbles = form.format == WEIGHT_INT4;
        weights[i] = nibbles ? integers_low_nibbles(first) : first;
        weights[i + 1] = nibbles ? integers_high_nibbles(first) : integers_load(words + sizeof first);
    }
    UNROLLED
    for (int row = 0; row < rows; row++) {
        int32_t four;
        memcpy(&four, in + row * stride + 4 * quad, sizeof four);
        integers inputs = integers_all(four);
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++) {
            dots[row][i] = integers_dot(dots[row][i], weights[i], inputs);
            KEEP_IN_REGISTER(dots[row][i]);
        }
    }
}

/* dots = the bits of SUM_BASE + the sums of a group's products. */
INLINE void sum_group(int rows, struct form form, integer_tile dots, const char *in, size_t stride,
                      const char *const *codes)
{
    size_t parts = is_narrow(form.format) ? 2 : 1;
    size_t quads = GROUP_QUADS / parts;
    UNROLLED
    for (size_t part = 0; part < parts; part++) {
        integer_tile running;
        UNROLLED
        for (int row = 0; row < rows; row++) {
            int32_t start = NARROW_SUMS ? 0 : SUM_BASE_BITS;
            if (form.format == WEIGHT_INT8 && !SIGNED_CODES)
                start = ((const struct input_group *)(in + row * stride))->starts[part];
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++)
                running[row][i] = integers_all(start);
        }
        UNROLLED
        for (size_t quad = part * quads; quad < (part + 1) * quads; quad++)
            add_quad(rows, form, running, in, stride, codes, quad);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++)
                dots[row][i] = NARROW_SUMS ? integers_add(part ? dots[row][i] : integers_all(SUM_BASE_BITS),
                                                          integers_widen(running[row][i]))
                                           : running[row][i];
        }
    }
}

/* The zeros of a vector of outputs. In int8 they are less the usual zero, which the sums have taken off. */
INLINE vector load_zeros(struct form form, const char *header, size_t place)
{
    vector zeros = vector_load_bits(header + (form.coded ? 4 : 2) * PANEL_WIDTH + place, 0, 255);
    if (form.format == WEIGHT_INT8)
        return vector_subtract(zeros, vector_all(QUANTIZE_INT8_ZERO));
    return form.coded ? zeros : vector_multiply(zeros, vector_all(1.0F / QUANTIZE_ZERO_STEPS));
}

INLINE void add_group(int rows, struct form form, tile sums, integer_tile dots, const char *in, size_t stride,
                      const char *const *headers)
{
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i++) {
        const char *header = headers[i / 2];
        size_t place = (size_t)(i % 2) * LANES;
        bool has_zeros = form.coded || form.format == WEIGHT_INT4;
        vector scales = form.coded ? vector_load((const float *)header + place)
                                   : vector_load_bfloat16(header + 2 * place);
        vector zeros = has_zeros ? vector_multiply(load_zeros(form, header, place), scales) : scales;
        if (form.format == WEIGHT_INT4 && i % 2 && HIGH_NIBBLE_FACTOR > 1)
            scales = vector_multiply(scales, vector_all(1.0F / HIGH_NIBBLE_FACTOR));
        vector bases =
            vector_multiply(scales, vector_all(-SUM_BASE)); /* exact for a scale of up to 22 bits */
        UNROLLED
        for (int row = 0; row < rows; row++) {
            const struct input_group *group = (const struct input_group *)(in + row * stride);
            vector dot = vector_fma(vector_of_bits(dots[row][i]), scales, bases);
            if (has_zeros)
                dot = vector_fma(zeros, vector_all(group->negated_sum), dot);
            sums[row][i] = vector_fma(dot, vector_all(group->scale), sums[row][i]);
        }
    }
}

INLINE void multiply_tile(int rows, struct form form, const struct product *product, int32_t first_row,
                          int panel, struct lookahead ahead)
{
    if (rows > INTEGER_TILE_ROWS)
        return; /* never asked for */
    size_t groups = DIVIDE_UP((size_t)product->inputs, QUANTIZE_GROUP);
    size_t stride = product->in_stride;
    const char *in = product->in + first_row * stride;
    const char *headers[2] = {product->headers[panel], product->headers[1]};
    const char *codes[2] = {product->panels[panel], product->panels[1]};
    int32_t span_left = product->first_span;
    tile sums;
    tile_clear(rows, sums);

    for (; groups > 0; groups--, in += sizeof(struct input_group)) {
        lookahead_turn(&ahead, group_bytes(form), tile_vectors(rows) == 4);
        integer_tile dots;
        sum_group(rows, form, dots, in, stride, codes);
        add_group(rows, form, sums, dots, in, stride, headers);
        size_t header_bytes = panel_group_header_bytes(form.format, PANEL_WIDTH);
        if (form.coded) {
            span_left -= QUANTIZE_GROUP;
            header_bytes = span_left == 0 ? PANEL_WIDTH * QUANTIZE_SPAN_BYTES : 0;
            span_left = span_left == 0 ? product->scale_span : span_left;
        }
        for (int i = 0; i < 2; i++) {
            headers[i] += header_bytes;
            codes[i] += GROUP_QUADS * quad_bytes(form);
        }
    }
    tile_store(rows, sums, product->out + first_row * product->out_stride + panel * PANEL_WIDTH,
               product->out_stride);
}

INLINE void multiply(struct form form, const struct product *product)
{
    struct tiling tiling = tiling_plan(product, INTEGER_TILE_ROWS, group_bytes(form));
    for (int panel = 0; panel < 2; panel++) {
        for (int32_t index = 0; index < tiling.count; index++) {
            struct range rows = tiling_rows(tiling, index);
            if (panel == 1 && tile_vectors(rows.count) == 4)
                continue; /* a wide tile has done both panels */
            struct lookahead ahead = lookahead_plan(product, panel, tiling, index);
            WITH_CONSTANT_ROWS(rows.count, multiply_tile, form, product, rows.first, panel, ahead)
        }
    }
}

#define DEFINE_MULTIPLY(name, format, coded)             \
    static void name(const struct product *product)      \
    {                                                    \
        multiply((struct form){format, coded}, product); \
    }

DEFINE_MULTIPLY(multiply_int8, WEIGHT_INT8, false)
DEFINE_MULTIPLY(multiply_int4, WEIGHT_INT4, false)
DEFINE_MULTIPLY(multiply_coded_int8, WEIGHT_INT8, true)
DEFINE_MULTIPLY(multiply_coded_int4, WEIGHT_INT4, true)

static void prepare_int8(void *out, const float *in, size_t count)
{
    quantize_inputs(WEIGHT_INT8, out, in, count);
}

static void prepare_int4(void *out, const float *in, size_t count)
{
    quantize_inputs(WEIGHT_INT4, out, in, count);
}

#define MATRIX_KERNEL(multiply, prepare)                                                            \
    {                                                                                               \
        multiply, prepare, sizeof(struct input_group), PANEL_WIDTH, INTEGER_TILE_ROWS, SIGNED_CODES \
    }

const struct integer_kernels KERNELS = {
    .matrix = {[WEIGHT_INT8] = MATRIX_KERNEL(multiply_int8, prepare_int8),
               [WEIGHT_INT4] = MATRIX_KERNEL(multiply_int4, prepare_int4)},
    .coded = {[WEIGHT_INT8] = MATRIX_KERNEL(multiply_coded_int8, prepare_int8),
              [WEIGHT_INT4] = MATRIX_KERNEL(multiply_coded_int4, prepare_int4)},
};
