/* Products with coded weights. Every dtype holds their values exactly, but for NF4's, and FP8 the inputs, so
 * a back end that rounds either is held to the same bound as one that does not. */
#include "tests/unit/conformance/product.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/check/random_codes.h"
#include "kernels/cpu/kernels.h"

struct coded_case {
    int32_t rows;
    struct weight_shape shape;
    int32_t source_width; /* 0 unless the inputs are reordered */
    bool from_floats;
};

static uint32_t draw(struct rig *rig, uint32_t below)
{
    return (uint32_t)(random_at(2, rig->drawn++) % below);
}

static int32_t span_for(enum weight_format format, int32_t wanted)
{
    return quantize_byte_scale_span(format) ? quantize_byte_scale_span(format) : wanted;
}

/* Scatters the inputs among the columns, of which the rest are padding. */
static void shuffle_columns(struct rig *rig, struct weight *weight, const struct coded_case *product)
{
    int32_t *sources = memory_new((size_t)product->shape.inputs, sizeof *sources);
    for (int32_t i = 0; i < product->shape.inputs; i++) {
        uint32_t other = draw(rig, (uint32_t)i + 1);
        sources[i] = sources[other];
        sources[other] = i < product->source_width ? i : -1;
    }
    assert_true(rig->ops->weight_reorder(rig->backend, weight, sources, product->source_width));
    free(sources);
}

/* A CPU's integer kernels round NF4's values, so the reference gets those values, as int8. */
static bool takes_nf4_as_int8(const struct rig *rig, struct weight_shape shape)
{
    return rig->is_reference && shape.format == WEIGHT_NF4 && rig->options.compute.dtype != DTYPE_FLOAT32 &&
           shape.exact_block % QUANTIZE_GROUP == 0 && rig_subject_is_cpu();
}

/* Returns new codes in place of `codes`, which it frees. */
static uint8_t *turn_nf4_into_int8(uint8_t *codes, size_t bytes, float *scales, uint8_t *zeros, size_t spans)
{
    uint8_t *wide = memory_new(2, bytes);
    for (size_t i = 0; i < 2 * bytes; i++)
        wide[i] = (uint8_t)(QUANTIZE_INT8_ZERO +
                            lrintf(nf4_values()[quantize_code_at(WEIGHT_NF4, codes, i)] * NF4_STEPS));
    for (size_t i = 0; i < spans; i++) {
        scales[i] /= NF4_STEPS;
        zeros[i] = QUANTIZE_INT8_ZERO;
    }
    free(codes);
    return wide;
}

static void write_random_codes(struct rig *rig, struct weight *weight, struct weight_shape shape,
                               struct range rows)
{
    size_t stride = quantize_row_bytes(shape.format, shape.inputs);
    size_t used = (size_t)DIVIDE_UP(shape.inputs, shape.format == WEIGHT_INT4 ? 2 : 1);
    size_t spans = (size_t)rows.count * DIVIDE_UP(shape.inputs, shape.scale_span);
    uint8_t *codes = memory_new((size_t)rows.count, stride);
    float *scales = memory_new(spans, sizeof *scales);
    uint8_t *zeros = memory_new(spans, 1);
    bool is_covered = random_codes_cover(shape.format);
    if (is_covered)
        random_codes_fill(shape.format, (size_t)rows.count, shape.inputs, shape.scale_span, 0.25F,
                          rig->drawn++, codes, scales, zeros);
    for (size_t i = 0; !is_covered && i < rows.count * used; i++) {
        uint8_t code = (uint8_t)draw(rig, 256);
        codes[i / used * stride + i % used] =
            shape.format == WEIGHT_FP8 && isnan(fp8_to_float(code)) ? 0 : code;
    }
    for (size_t i = 0; !is_covered && i < spans; i++) {
        scales[i] = shape.format == WEIGHT_INT8   ? ldexpf(0x1p-12F, (int)draw(rig, 3))
                    : shape.format == WEIGHT_INT4 ? 0x1p-8F * (float)(1 + draw(rig, 7))
                                                  : 0x1p-13F * (float)(1 + draw(rig, 7));
        zeros[i] = (uint8_t)draw(rig, shape.format == WEIGHT_INT8   ? 256
                                      : shape.format == WEIGHT_INT4 ? 16
                                                                    : 1);
    }
    if (takes_nf4_as_int8(rig, shape))
        codes = turn_nf4_into_int8(codes, rows.count * stride, scales, zeros, spans);
    rig->ops->weight_write_codes(rig->backend, weight, rows, &(struct weight_codes){codes, scales, zeros});
    free(codes);
    free(scales);
    free(zeros);
}

static struct weight *make_weight(struct rig *rig, const struct coded_case *product)
{
    struct weight_shape shape = product->shape;
    if (product->from_floats)
        return rig_random_weight(rig, shape, 0.25F);
    struct weight_shape stored = shape;
    stored.format = takes_nf4_as_int8(rig, shape) ? WEIGHT_INT8 : shape.format;
    struct weight *weight = rig->ops->weight_create(rig->backend, stored);
    assert_non_null(weight);
    if (product->source_width)
        shuffle_columns(rig, weight, product);
    for (int32_t first = 0; shape.inputs > 0 && first < shape.outputs; first += 23)
        write_random_codes(rig, weight, shape, (struct range){first, MIN(23, shape.outputs - first)});
    return weight;
}

static void run_product(struct rig *rig, const void *detail)
{
    const struct coded_case *product = detail;
    struct weight *weight = make_weight(rig, product);
    struct weight_shape shape = product->shape;
    shape.inputs = product->source_width ? product->source_width : shape.inputs;
    size_t count = (size_t)product->rows * shape.inputs;
    float *in = memory_new(count, sizeof *in);
    for (size_t i = 0; i < count; i++) /* rows differ in size, so that their scales do */
        in[i] = ldexpf((float)draw(rig, 31) - 15, -3 - (int)(i / shape.inputs % 2));
    /* A CPU may round the inputs of integer weights to int8, which holds three levels exactly. */
    bool three_levels = rig_subject_is_cpu() && !quantize_has_fp8_codes(product->shape.format) &&
                        rig->options.compute.dtype != DTYPE_FLOAT32;
    for (size_t i = 0; three_levels && i < count; i++)
        in[i] = (float)((in[i] > 0.25F) - (in[i] < -0.25F)) * (float)(1 + i / shape.inputs % 3);
    /* For NVFP4 it rounds each half of a group by itself. */
    for (size_t i = 0; product->shape.format == WEIGHT_NVFP4 && !product->source_width && i < count; i++)
        in[i] *= (float)(1 + i % shape.inputs / 16 % 2);
    rig_record_products(rig, weight, shape, in, product->rows);
    free(in);
}

static struct rig_shape shape_for(struct precision precision, struct coded_case product)
{
    return (struct rig_shape){precision,
                              .hidden_size = product.shape.exact_block ? product.shape.outputs : 0,
                              .max_rows = product.rows,
                              .max_linear_inputs =
                                  product.source_width ? product.source_width : product.shape.inputs,
                              .max_linear_outputs = product.shape.outputs,
                              .quantized = true,
                              .deterministic = product.shape.exact_block > 0};
}

static void compare(struct coded_case product, struct precision precision)
{
    /* Where cuBLASLt cannot apply FP8's scales, a sum is rounded before and after them. */
    bool twice = product.shape.format == WEIGHT_FP8 && !product.from_floats && product.rows > 8;
    /* A GPU rounds NF4's values before and after their scales. */
    twice |= product.shape.format == WEIGHT_NF4 && precision.dtype != DTYPE_FLOAT32 && !rig_subject_is_cpu();
    rig_compare(shape_for(precision, product), run_product, &product,
                (product.shape.gated ? 4.0F : 1.0F) * (twice ? 2.0F : 1.0F));
}

static void compare_products(enum weight_format format, bool from_floats, size_t stride)
{
    static const struct {
        int32_t rows, inputs, outputs, span, source_width;
    } sizes[] = {{1, 64, 64, 32, 0},  {1, 577, 33, 608, 0},  {2, 416, 31, 128, 0}, {3, 7, 5, 32, 0},
                 {7, 200, 17, 64, 0}, {13, 130, 24, 160, 0}, {50, 96, 136, 96, 0}, {3, 0, 40, 32, 0},
                 {3, 40, 0, 64, 0},   {8, 1184, 8, 160, 0},  {2, 96, 20, 32, 70},  {11, 160, 16, 160, 131}};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i += stride) {
        bool gated = i % 2;
        struct coded_case product = {sizes[i / 2].rows,
                                     {sizes[i / 2].outputs * (gated ? 2 : 1), sizes[i / 2].inputs, gated,
                                      .format = format, .scale_span = span_for(format, sizes[i / 2].span)},
                                     sizes[i / 2].source_width,
                                     from_floats};
        if (from_floats && (product.source_width || product.shape.scale_span < product.shape.inputs))
            continue;
        compare(product, rig_precisions[(i + format) % 3]);
    }
}

UNIT_TEST(coded_integers_match_the_reference)
{
    compare_products(WEIGHT_INT8, false, 1);
    compare_products(WEIGHT_INT4, false, 1);
}

UNIT_TEST(fp8_products_match_the_reference)
{
    compare_products(WEIGHT_FP8, false, 1);
    compare_products(WEIGHT_FP8, true, 1);
}

/* A GPU has more cases in gpu_products.c. */
UNIT_TEST(fp4_and_mx_products_match_the_reference)
{
    size_t stride = rig_subject_is_cpu() ? 1 : 5;
    for (enum weight_format format = WEIGHT_MXFP4; format <= WEIGHT_MXFP8; format++)
        compare_products(format, false, stride);
}

/* The shapes that a GPU gives to its FP8 tensor cores. */
UNIT_TEST(many_rows_times_fp8_match_the_reference)
{
    for (size_t i = 0; i < 4; i++) {
        struct coded_case product = {
            13, {48, 130, i / 2, .format = WEIGHT_FP8, .scale_span = 160}, .from_floats = i == 3};
        compare(product, rig_precisions[i % 2]);
    }
}

UNIT_TEST(on_a_cpu_coded_sums_by_blocks_match_the_reference)
{
    if (!rig_subject_is_cpu())
        skip();
    for (int32_t i = 0; i < 2 * (WEIGHT_FORMAT_COUNT - 1); i++) {
        enum weight_format format = (enum weight_format)(WEIGHT_INT8 + i / 2);
        struct coded_case product = {i % 2 ? 13 : 1,
                                     .shape = {70, 158, .format = format, .exact_block = i % 2 ? 22 : 96,
                                               .scale_span = span_for(format, 64)}};
        rig_compare(shape_for(rig_precisions[2], product), run_product, &product, 1);
        rig_compare(shape_for(rig_precisions[0], product), run_product, &product, 1);
    }
}

UNIT_TEST(on_a_cpu_a_coded_product_has_the_same_bits_in_any_batch)
{
    if (!rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < (size_t)2 * (WEIGHT_FORMAT_COUNT - 1); i++) {
        enum weight_format format = (enum weight_format)(WEIGHT_INT8 + i / 2);
        struct coded_case product = {
            55, .shape = {70, 331, .format = format, .scale_span = span_for(format, 192)}};
        struct rig rig;
        rig_open(&rig, rig_subject, shape_for(rig_precisions[i % 2 * 2], product));
        struct weight *weight = make_weight(&rig, &product);
        rig_require_same_bits_in_any_batch(&rig, weight, product.shape, product.rows, 1);
        rig_close(&rig);
    }
}

int run_coded_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(coded_integers_match_the_reference),
        cmocka_unit_test(fp8_products_match_the_reference),
        cmocka_unit_test(fp4_and_mx_products_match_the_reference),
        cmocka_unit_test(many_rows_times_fp8_match_the_reference),
        cmocka_unit_test(on_a_cpu_coded_sums_by_blocks_match_the_reference),
        cmocka_unit_test(on_a_cpu_a_coded_product_has_the_same_bits_in_any_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
