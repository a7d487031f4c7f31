/* Makes one `struct integer_kernels`. Inputs are rounded to int8 a group at a time; a group's products are
 * summed exactly, as integers, and groups are added in order. Beside what simd/table.h lists, the including
 * file defines:
 *
 *   integers                        a register of LANES 32-bit words
 *   INTEGER_TILE_ROWS
 *   SIGNED_CODES                    whether integers_dot takes int8 codes as signed
 *   integers_load, _all, _add, _low_nibbles, _high_nibbles
 *   HIGH_NIBBLE_FACTOR              16 if integers_high_nibbles leaves them in place, else 1
 *   integers_look_up                for each low or each high nibble, one of a table's sixteen bytes
 *   integers_dot(sums, codes, in)   adds to each word the four products of its bytes
 *   vector_of_bits, vector_load_bfloat16, vector_store_int8
 *
 * With NARROW_SUMS, integers_dot gives 16-bit sums that integers_widen turns into words. Those of int8 codes
 * cover half a group, and narrow_levels and narrow_store see to it that they fit. */
#pragma once

#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/round_inputs.h"
#include "kernels/cpu/simd/span_scales.h"

#define PANEL_WIDTH ((size_t)2 * LANES)
#define GROUP_QUADS (QUANTIZE_GROUP / 4)

/* A format with a table multiplies its values as whole numbers. E2M1's are exact in halves. */
#define E2M1_STEPS 2
#define E2M1_BYTE(value) (uint8_t)((int)((value)*E2M1_STEPS) + (SIGNED_CODES ? 0 : E2M1_ZERO))
#define NF4_BYTE(value) \
    (uint8_t)((int)((value)*NF4_STEPS + QUANTIZE_INT8_ZERO + 0.5F) - (SIGNED_CODES ? QUANTIZE_INT8_ZERO : 0))

static const uint8_t e2m1_bytes[FP4_CODES] = {E2M1_VALUES(E2M1_BYTE)};
static const uint8_t nf4_bytes[FP4_CODES] = {NF4_VALUES(NF4_BYTE)};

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

INLINE size_t span_header_bytes(struct form form)
{
    return PANEL_WIDTH * quantize_span_bytes(form.format);
}

/* Each with scales of its own. */
INLINE size_t group_spans(struct form form)
{
    return form.format == WEIGHT_NVFP4 ? 2 : 1;
}

/* A group's bytes in a panel, with its share of the headers. A span of float32 scales is taken to be four
 * groups or more, and in NF4 two. */
INLINE size_t group_bytes(struct form form)
{
    if (quantize_has_table(form.format))
        return GROUP_QUADS * quad_bytes(form) +
               span_header_bytes(form) * group_spans(form) / (form.format == WEIGHT_NF4 ? 2 : 1);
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
        if (quantize_has_table(form.format)) {
            const uint8_t *table = form.format == WEIGHT_NF4 ? nf4_bytes : e2m1_bytes;
            weights[i] = integers_look_up(table, first, false);
            weights[i + 1] = integers_look_up(table, first, true);
            continue;
        }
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

/* dots = the bits of SUM_BASE + the sums of the products in one of a group's spans. */
INLINE void sum_group(int rows, struct form form, integer_tile dots, const char *in, size_t stride,
                      const char *const *codes, size_t span)
{
    size_t parts = sums_in_halves(form.format) ? 2 : 1;
    size_t quads = GROUP_QUADS / parts;
    UNROLLED
    for (size_t part = span; part < span + parts / group_spans(form); part++) {
        integer_tile running;
        UNROLLED
        for (int row = 0; row < rows; row++) {
            int32_t start = NARROW_SUMS ? 0 : SUM_BASE_BITS;
            if (common_zero(form.format))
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
                dots[row][i] = NARROW_SUMS
                                   ? integers_add(part > span ? dots[row][i] : integers_all(SUM_BASE_BITS),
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
                      const char *const *headers, size_t span)
{
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i++) {
        const char *header = headers[i / 2] + span * span_header_bytes(form);
        size_t place = (size_t)(i % 2) * LANES;
        bool has_zeros = form.coded ? !quantize_has_table(form.format) : form.format == WEIGHT_INT4;
        vector scales = form.coded ? load_span_scales(form.format, header, place)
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
            sums[row][i] =
                vector_fma(dot, vector_all(span ? group->second_scale : group->scale), sums[row][i]);
        }
    }
}

/* Turns a table's steps back into values, and applies NVFP4's factors. */
INLINE void finish_table_sums(int rows, struct form form, tile sums, const float *const *factors)
{
    UNROLLED
    for (int i = 0; i < tile_vectors(rows); i++) {
        vector factor = vector_all(1.0F / (form.format == WEIGHT_NF4 ? NF4_STEPS : E2M1_STEPS));
        if (form.format == WEIGHT_NVFP4)
            factor = vector_multiply(vector_load(factors[i / 2] + (size_t)(i % 2) * LANES),
                                     vector_all(FP8_LOAD_DIVISOR / E2M1_STEPS));
        UNROLLED
        for (int row = 0; row < rows; row++)
            sums[row][i] = vector_multiply(sums[row][i], factor);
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
        UNROLLED
        for (size_t span = 0; span < group_spans(form); span++) {
            integer_tile dots;
            sum_group(rows, form, dots, in, stride, codes, span);
            add_group(rows, form, sums, dots, in, stride, headers, span);
        }
        size_t header_bytes = panel_group_header_bytes(form.format, PANEL_WIDTH);
        if (quantize_byte_scale_span(form.format)) {
            header_bytes = group_spans(form) * span_header_bytes(form);
        } else if (form.coded) {
            span_left -= QUANTIZE_GROUP;
            header_bytes = span_left == 0 ? span_header_bytes(form) : 0;
            span_left = span_left == 0 ? product->scale_span : span_left;
        }
        for (int i = 0; i < 2; i++) {
            headers[i] += header_bytes;
            codes[i] += GROUP_QUADS * quad_bytes(form);
        }
    }
    if (quantize_has_table(form.format))
        finish_table_sums(rows, form, sums, product->factors + panel);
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
DEFINE_MULTIPLY(multiply_mxfp4, WEIGHT_MXFP4, true)
DEFINE_MULTIPLY(multiply_nvfp4, WEIGHT_NVFP4, true)
DEFINE_MULTIPLY(multiply_nf4, WEIGHT_NF4, true)

#define DEFINE_PREPARE(name, format)                           \
    static void name(void *out, const float *in, size_t count) \
    {                                                          \
        quantize_inputs(format, out, in, count);               \
    }

DEFINE_PREPARE(prepare_int8, WEIGHT_INT8)
DEFINE_PREPARE(prepare_int4, WEIGHT_INT4)
DEFINE_PREPARE(prepare_mxfp4, WEIGHT_MXFP4)
DEFINE_PREPARE(prepare_nvfp4, WEIGHT_NVFP4)

#define MATRIX_KERNEL(multiply, prepare)                                                            \
    {                                                                                               \
        multiply, prepare, sizeof(struct input_group), PANEL_WIDTH, INTEGER_TILE_ROWS, SIGNED_CODES \
    }

const struct integer_kernels KERNELS = {
    .matrix = {[WEIGHT_INT8] = MATRIX_KERNEL(multiply_int8, prepare_int8),
               [WEIGHT_INT4] = MATRIX_KERNEL(multiply_int4, prepare_int4)},
    .coded = {[WEIGHT_INT8] = MATRIX_KERNEL(multiply_coded_int8, prepare_int8),
              [WEIGHT_INT4] = MATRIX_KERNEL(multiply_coded_int4, prepare_int4),
              [WEIGHT_MXFP4] = MATRIX_KERNEL(multiply_mxfp4, prepare_mxfp4),
              [WEIGHT_NVFP4] = MATRIX_KERNEL(multiply_nvfp4, prepare_nvfp4),
              [WEIGHT_NF4] = MATRIX_KERNEL(multiply_nf4, prepare_int8)},
};
