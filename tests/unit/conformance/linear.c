/* Matrix products at sizes below, at and above the tiles. */
#include "tests/unit/conformance/product.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/kernels.h"

struct product_case {
    int32_t rows;
    struct weight_shape shape;
    bool three_levels; /* inputs that int8 holds exactly, so that integer products must be exact too */
    const struct matrix_kernel *narrow; /* the reference gets the inputs as this rounds them; may be NULL */
};

/* AVX2's int8 kernel rounds inputs to fewer levels than the others, by a rule that is checked on its own. */
static const struct matrix_kernel *narrow_kernel(enum weight_format format)
{
#ifdef __x86_64__
    const struct kernel_set *set = rig_subject->detail;
    if (format == WEIGHT_INT8 && rig_subject_is_cpu() && set->integers == &cpu_kernels_avx2_integer)
        return &set->integers->matrix[format];
#endif
    (void)format;
    return NULL;
}

/* Rounds a group in place, and checks that one more level would not have been safe. */
static void round_narrowly(const struct matrix_kernel *kernel, float *values, size_t count)
{
    struct input_group group;
    kernel->prepare(&group, values, count);
    float peak = 0;
    float pair = 0;
    float eights[4] = {0};
    for (size_t i = 0; i < count; i++) {
        peak = fmaxf(peak, fabsf(values[i]));
        pair = fmaxf(pair, fabsf(values[i] + (i % 2 ? values[i - 1] : 0)));
        eights[i / 16 * 2 + i / 2 % 2] += fabsf(values[i]);
    }
    float eight = fmaxf(fmaxf(eights[0], eights[1]), fmaxf(eights[2], eights[3]));
    float finer = peak / (roundf(peak / group.scale) + 1.001F);
    assert_true(peak == 0 || fmaxf(peak, pair) / finer > 127 || eight / finer > 251);
    for (size_t i = 0; i < count; i++) {
        float rounded = (float)group.values[i] * group.scale;
        assert_true(fabsf(rounded - values[i]) <= 0.5001F * group.scale);
        values[i] = rounded;
    }
}

static void run_product(struct rig *rig, const void *detail)
{
    const struct product_case *product = detail;
    struct weight *weight = rig_random_weight(rig, product->shape, 0.25F);
    float *in = rig_random(rig, (size_t)product->rows * product->shape.inputs, 2);
    for (int32_t i = 0; product->three_levels && i < product->rows * product->shape.inputs; i++)
        in[i] = (float)((in[i] > 0.5F) - (in[i] < -0.5F)) *
                (float)(1 + (i / product->shape.inputs + i % product->shape.inputs / QUANTIZE_GROUP) % 5);
    size_t inputs = (size_t)product->shape.inputs;
    for (int32_t row = 0; product->narrow && rig->is_reference && row < product->rows; row++)
        for (size_t first = 0; first < inputs; first += QUANTIZE_GROUP)
            round_narrowly(product->narrow, in + row * inputs + first,
                           MIN(inputs - first, (size_t)QUANTIZE_GROUP));
    rig->rounds_inputs = product->shape.format != WEIGHT_FLOAT && !product->three_levels && !product->narrow;
    rig_record_products(rig, weight, product->shape, in, product->rows);
    free(in);
}

static struct rig_shape shape_for(struct precision precision, struct product_case product)
{
    return (struct rig_shape){precision, .max_rows = product.rows, .max_linear_inputs = product.shape.inputs,
                              .max_linear_outputs = product.shape.outputs,
                              .quantized = product.shape.format != WEIGHT_FLOAT};
}

static void compare_products(bool gated, enum weight_format format, bool three_levels)
{
    static const struct {
        int32_t rows, inputs, outputs;
    } sizes[] = {{1, 64, 64}, {1, 577, 130}, {2, 1, 1},     {3, 2, 31},    {4, 31, 33},
                 {5, 96, 16}, {6, 33, 32},   {7, 64, 65},   {13, 130, 17}, {101, 40, 72},
                 {3, 0, 40},  {3, 40, 0},    {8, 1184, 21}, {31, 261, 9}};
    bool is_cpu = rig_subject_is_cpu();
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct product_case product = {
            sizes[i].rows,
            {sizes[i].outputs * (gated ? 2 : 1), sizes[i].inputs, gated, .format = format},
            three_levels,
            narrow_kernel(format)};
        /* An input's rounding is up to 2^-8 of its group's largest; six such units are over five standard
         * deviations of a sum. */
        float roundings = (gated ? 4.0F : 1.0F) * (format != WEIGHT_FLOAT && !three_levels ? 6.0F : 1.0F);
        for (size_t j = 0; j < (format == WEIGHT_FLOAT ? COUNT_OF(rig_precisions) : 3); j++) {
            struct rig_shape shape = shape_for(rig_precisions[j], product);
            shape.widens_integer_weights = !is_cpu;
            shape.activation = (i + j) % 2 ? ACTIVATION_GELU_TANH : ACTIVATION_SILU;
            shape.gate_limit = (i + j) % 3 == 0 ? 1.5F : 0;
            rig_compare(shape, run_product, &product, roundings);
        }
    }
}

UNIT_TEST(linear_matches_the_reference)
{
    compare_products(false, WEIGHT_FLOAT, false);
}

UNIT_TEST(gated_linear_matches_the_reference)
{
    compare_products(true, WEIGHT_FLOAT, false);
}

UNIT_TEST(integer_products_match_the_reference)
{
    rig_require_integer_weights();
    for (enum weight_format format = WEIGHT_INT8; format <= WEIGHT_INT4; format++) {
        compare_products(false, format, true);
        compare_products(true, format, true);
        compare_products(false, format, false);
    }
}

/* Every pattern of zeros and equal magnitudes that repeats after eight inputs, against weights at the ends of
 * their range. */
static void run_extremes(struct rig *rig, const void *detail)
{
    const struct product_case *product = detail;
    struct weight *weight = rig->ops->weight_create(rig->backend, product->shape);
    float *values = memory_new((size_t)product->rows * QUANTIZE_GROUP, sizeof *values);
    for (int32_t i = 0; i < product->shape.outputs * QUANTIZE_GROUP; i++)
        values[i] = i / QUANTIZE_GROUP >> i % 4 & 1 ? -127.0F : 127.0F;
    rig->ops->weight_write(rig->backend, weight, (struct range){0, product->shape.outputs}, values,
                           DTYPE_FLOAT32);
    for (int32_t i = 0; i < product->rows * QUANTIZE_GROUP; i++)
        values[i] =
            (float)(i / QUANTIZE_GROUP >> i % 8 & 1) * (i / QUANTIZE_GROUP >> (8 + i % 2) & 1 ? -1.0F : 1.0F);
    rig_record_product(rig, weight, product->shape, values, product->rows, DTYPE_FLOAT32);
    free(values);
}

UNIT_TEST(integer_sums_do_not_overflow)
{
    rig_require_integer_weights();
    struct product_case product = {.rows = 1024, .shape = {16, QUANTIZE_GROUP, .format = WEIGHT_INT8}};
    rig_compare(shape_for(rig_precisions[2], product), run_extremes, &product, 1);
}

/* The first row's sums are past float16's range. A gate reads them, and stores their product. One row takes
 * the thin kernel, and nine take cuBLASLt, which stores an infinity. */
UNIT_TEST(on_a_gpu_float16_saturates)
{
    if (rig_subject_is_cpu())
        skip();
    struct product_case product = {.rows = 9, .shape = {16, 32, .gated = true}};
    float values[16 * 32];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = i / 32 == 1 || i / 32 == 8 ? -512.0F : i / 32 == 10 ? 0 : 512;
    struct rig rig;
    rig_open(&rig, rig_subject, shape_for(rig_precisions[1], product));
    struct weight *weight = rig.ops->weight_create(rig.backend, product.shape);
    rig.ops->weight_write(rig.backend, weight, (struct range){0, 16}, values, DTYPE_FLOAT32);
    for (int32_t rows = 1; rows <= product.rows; rows += 8) {
        rig.results.count = 0;
        rig_record_product(&rig, weight, product.shape, values, rows, DTYPE_FLOAT16);
        const float expected[] = {-65504, 0, 0, 65504};
        for (size_t i = 0; i < COUNT_OF(expected); i++)
            assert_true(rig.results.items[i] == expected[i]);
    }
    rig_close(&rig);
}

UNIT_TEST(on_a_cpu_sums_by_blocks_match_the_reference)
{
    rig_require_integer_weights();
    if (!rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < 3 * COUNT_OF(rig_precisions); i++) {
        enum weight_format format = (enum weight_format)(i % 3);
        struct product_case product = {
            i % 2 ? 13 : 1,
            {70, 150, .format = format, .exact_block = format == WEIGHT_FLOAT ? 20 : 64},
            .three_levels = true};
        struct rig_shape shape = shape_for(rig_precisions[i / 3], product);
        shape.hidden_size = product.shape.outputs;
        shape.deterministic = true;
        rig_compare(shape, run_product, &product, 1);
    }
}

static void require_same_bits_in_any_batch(struct rig *rig, struct product_case product, int32_t growth)
{
    struct weight *weight = rig_random_weight(rig, product.shape, 0.25F);
    rig_require_same_bits_in_any_batch(rig, weight, product.shape, product.rows, growth);
}

UNIT_TEST(on_a_cpu_a_row_has_the_same_bits_in_any_batch)
{
    rig_require_integer_weights();
    if (!rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < 3 * COUNT_OF(rig_precisions); i++) {
        struct product_case product = {.rows = 36,
                                       .shape = {70, 139, i % 2, .format = (enum weight_format)(i % 3)}};
        struct rig rig;
        rig_open(&rig, rig_subject, shape_for(rig_precisions[i / 3], product));
        require_same_bits_in_any_batch(&rig, product, 1);
        rig_close(&rig);
    }
}

/* In the harness the first case meets all three tilings. The others wrap the smallest one's ring of buffers,
 * or have no tensor cores. */
UNIT_TEST(on_a_gpu_deterministic_products_are_right_and_the_same_in_any_batch)
{
    static const struct {
        int precision;
        struct product_case product;
    } cases[] = {{0, {.rows = 131, .shape = {202, 264}}},
                 {1, {.rows = 18, .shape = {34, 904, .gated = true}}},
                 {1, {.rows = 9, .shape = {21, 96, .format = WEIGHT_INT4}}},
                 {0, {.rows = 35, .shape = {33, 75}}},
                 {2, {.rows = 35, .shape = {70, 64, .gated = true}}}};
    if (rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct product_case product = cases[i].product;
        product.three_levels = product.shape.format != WEIGHT_FLOAT;
        struct rig_shape shape = shape_for(rig_precisions[cases[i].precision], product);
        shape.deterministic = shape.widens_integer_weights = true;
        rig_compare(shape, run_product, &product, product.shape.gated ? 4 : 1);
        struct rig rig;
        rig_open(&rig, rig_subject, shape);
        require_same_bits_in_any_batch(&rig, product, 6);
        rig_close(&rig);
    }
}

int run_linear_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linear_matches_the_reference),
        cmocka_unit_test(gated_linear_matches_the_reference),
        cmocka_unit_test(integer_products_match_the_reference),
        cmocka_unit_test(integer_sums_do_not_overflow),
        cmocka_unit_test(on_a_gpu_float16_saturates),
        cmocka_unit_test(on_a_cpu_sums_by_blocks_match_the_reference),
        cmocka_unit_test(on_a_cpu_a_row_has_the_same_bits_in_any_batch),
        cmocka_unit_test(on_a_gpu_deterministic_products_are_right_and_the_same_in_any_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
