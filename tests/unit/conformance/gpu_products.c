/* Quantized products at the sizes where a GPU changes kernels: more steps than the ring of copies has stages,
 * inputs that are split over blocks, both tilings, and cuBLASLt's 8-bit products. Every dtype holds the
 * weights exactly, and both FP8 and int8 the inputs, so rounding either costs nothing. */
#include "tests/unit/conformance/product.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/check/random_codes.h"

enum {
    EXPERTS = 3
};

struct gpu_case {
    int32_t rows;
    struct weight_shape shape;
    int precision;
    bool reorders;    /* only of experts: each with other padding */
    bool from_floats; /* of an FP8 weight */
    int enlarged;     /* the weights are larger by this power of two, and the inputs smaller */
};

/* The smallest inputs must stay within float16. */
static float input_size(const struct gpu_case *product)
{
    return ldexpf(1, -MIN(product->enlarged, 16));
}

static uint32_t draw(struct rig *rig, uint32_t below)
{
    return (uint32_t)(random_at(3, rig->drawn++) % below);
}

static struct weight *coded_weight(struct rig *rig, struct weight_shape shape, int32_t padding, int enlarged)
{
    int32_t width = shape.inputs;
    shape.inputs += padding;
    shape.gate_limit = shape.gated ? rig->shape.gate_limit : 0;
    struct weight *weight = rig->ops->weight_create(rig->backend, shape);
    assert_non_null(weight);
    int32_t *sources = memory_new((size_t)shape.inputs, sizeof *sources);
    for (int32_t i = 0; i < shape.inputs; i++)
        sources[i] = i < width ? i : -1;
    for (int32_t i = 0; i < width; i += 3)
        sources[i] = (width - 1) / 3 * 3 - i;
    assert_true(padding == 0 || rig->ops->weight_reorder(rig->backend, weight, sources, width));

    size_t bytes = shape.outputs * quantize_row_bytes(shape.format, shape.inputs);
    size_t spans = (size_t)shape.outputs * DIVIDE_UP(shape.inputs, shape.scale_span);
    uint32_t levels = shape.format == WEIGHT_INT4 ? 16 : 256;
    uint8_t *codes = memory_new(bytes, 1);
    float *scales = memory_new(spans, sizeof *scales);
    uint8_t *zeros = memory_new(spans, 1);
    bool is_covered = random_codes_cover(shape.format);
    if (is_covered)
        random_codes_fill(shape.format, (size_t)shape.outputs, shape.inputs, shape.scale_span,
                          ldexpf(0.25F, enlarged), rig->drawn++, codes, scales, zeros);
    for (size_t i = 0; !is_covered && i < bytes; i++)
        do
            codes[i] = (uint8_t)draw(rig, 256);
        while (shape.format == WEIGHT_FP8 && isnan(fp8_to_float(codes[i])));
    for (size_t i = 0; !is_covered && i < spans; i++) {
        scales[i] = ldexpf(0.125F / (float)levels, enlarged - (int)draw(rig, 3));
        zeros[i] = (uint8_t)(shape.format == WEIGHT_FP8 ? 0 : draw(rig, levels));
    }
    rig->ops->weight_write_codes(rig->backend, weight, (struct range){0, shape.outputs},
                                 &(struct weight_codes){codes, scales, zeros});
    free(sources), free(codes), free(scales), free(zeros);
    return weight;
}

/* Rows differ in size, and in FP8 so do a row's spans. In int8 each row's first input makes its scale a power
 * of two.
 */
static float *exact_inputs(struct rig *rig, const struct gpu_case *product)
{
    size_t inputs = (size_t)product->shape.inputs;
    bool is_int8 = product->shape.format == WEIGHT_INT8;
    float *in = memory_new(product->rows * inputs, sizeof *in);
    for (size_t i = 0; i < product->rows * inputs; i++) {
        float steps = is_int8 && i % inputs == 0 ? 127 : (float)draw(rig, 31) - 15;
        in[i] = ldexpf(steps * input_size(product),
                       -4 - (int)(i / inputs % 3) - (is_int8 ? 0 : (int)(i % inputs / 128 % 2)));
    }
    return in;
}

static void run_product(struct rig *rig, const void *detail)
{
    const struct gpu_case *product = detail;
    struct weight_shape shape = product->shape;
    struct weight *weight = shape.scale_span && !product->from_floats
                                ? coded_weight(rig, shape, 0, product->enlarged)
                                : rig_random_weight(rig, shape, ldexpf(0.25F, product->enlarged));
    float *in = exact_inputs(rig, product);
    rig_record_products(rig, weight, shape, in, product->rows);
    free(in);
}

static struct rig_shape shape_for(const struct gpu_case *product)
{
    return (struct rig_shape){rig_precisions[product->precision],
                              .max_rows = product->rows,
                              .max_linear_inputs = product->shape.inputs,
                              .max_linear_outputs = product->shape.outputs,
                              .gate_limit = product->precision ? 1.5F : 0,
                              .quantized = true,
                              .widens_integer_weights = product->shape.scale_span == 0};
}

static void compare_products(const struct gpu_case *cases, size_t count)
{
    if (rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < count; i++)
        rig_compare(shape_for(&cases[i]), run_product, &cases[i], cases[i].shape.gated ? 4 : 1);
}

static const struct gpu_case pipelined_cases[] = {
    {27, {136, 1024, .format = WEIGHT_INT4, .scale_span = 128}, .precision = 0},
    {70, {2 * 140, 1152, true, .format = WEIGHT_INT4}, .precision = 1},
    {17, {2 * 21, 712, true, .format = WEIGHT_INT4, .scale_span = 96}, .precision = 1},
    {40, {267, 328, .format = WEIGHT_INT8}, .precision = 0},
    {9, {70, 776, .format = WEIGHT_INT8, .scale_span = 160}, .precision = 1},
    {33, {2 * 24, 1056, true, .format = WEIGHT_FP8, .scale_span = 64}, .precision = 0},
    {2, {130, 512, .format = WEIGHT_FP8, .scale_span = 128}, .precision = 1},
    {19, {136, 928, .format = WEIGHT_MXFP4, .scale_span = 32}, .precision = 0},
    {66, {2 * 20, 384, true, .format = WEIGHT_MXFP4, .scale_span = 32}, .precision = 1},
    {70, {267, 336, .format = WEIGHT_NVFP4, .scale_span = 16}, .precision = 0},
    {5, {2 * 70, 1024, true, .format = WEIGHT_NVFP4, .scale_span = 16}, .precision = 1},
    {34, {2 * 24, 640, true, .format = WEIGHT_NF4, .scale_span = 64}, .precision = 1},
    {35, {150, 480, .format = WEIGHT_MXFP8, .scale_span = 32}, .precision = 0},
};

UNIT_TEST(on_a_gpu_pipelined_products_match_the_reference)
{
    compare_products(pipelined_cases, COUNT_OF(pipelined_cases));
}

UNIT_TEST(on_a_gpu_deterministic_quantized_products_are_the_same_in_any_batch)
{
    if (rig_subject_is_cpu())
        skip();
    const struct gpu_case product = {70, {48, 1024, .format = WEIGHT_FP8, .scale_span = 128}, .precision = 0};
    struct rig_shape shape = shape_for(&product);
    shape.deterministic = true;
    struct rig rig;
    rig_open(&rig, rig_subject, shape);
    rig_require_same_bits_in_any_batch(&rig, coded_weight(&rig, product.shape, 0, 0), product.shape,
                                       product.rows, 6);
    rig_close(&rig);
}

/* With scales for spans, cuBLASLt leaves the last rows to the pipelined product. The second int8 weight has
 * more outputs than one stretch. */
UNIT_TEST(on_a_gpu_eight_bit_products_match_the_reference)
{
    static const struct gpu_case cases[] = {
        {67, {48, 384, .format = WEIGHT_FP8, .scale_span = 128}, .precision = 0},
        {66, {2 * 16, 256, true, .format = WEIGHT_FP8, .scale_span = 128}, .precision = 1},
        {65, {2 * 16, 70, true, .format = WEIGHT_INT8, .scale_span = 96}, .precision = 1},
        {65, {272, 40, .format = WEIGHT_INT8, .scale_span = 64}, .precision = 0},
    };
    compare_products(cases, COUNT_OF(cases));
}

struct mixture_call {
    struct rig *rig;
    struct mixture *mixture;
    int32_t hidden;
    void *in;
    float *out;
};

static void mix(void *context, const struct batch *batch)
{
    const struct mixture_call *call = context;
    call->rig->ops->run_mixture(
        call->rig->backend, batch->row_count, call->mixture,
        (struct mixture_rows){call->in, call->in, call->out, call->hidden, .out_dtype = DTYPE_FLOAT32});
}

static struct expert_routing routing_of(const struct gpu_case *product)
{
    return (struct expert_routing){EXPERTS, 2, product->shape.outputs / 2, .renormalize = true};
}

/* The last expert is left as floats, as a checkpoint may leave it, unless they are reordered. */
static void run_mixture(struct rig *rig, const void *detail)
{
    const struct gpu_case *product = detail;
    int32_t hidden = product->shape.inputs;
    struct weight *router = rig_random_weight(rig, (struct weight_shape){EXPERTS, .inputs = hidden}, 0.25F);
    const struct weight_shape shapes[] = {product->shape,
                                          {hidden, product->shape.outputs / 2,
                                           .format = product->shape.format,
                                           .scale_span = product->shape.scale_span}};
    struct expert experts[EXPERTS];
    for (int32_t i = 0; i < EXPERTS; i++) {
        struct weight *weights[2];
        for (int j = 0; j < 2; j++) {
            struct weight_shape floats = {shapes[j].outputs, shapes[j].inputs, .gated = shapes[j].gated};
            weights[j] = shapes[j].format == WEIGHT_FLOAT || (i == EXPERTS - 1 && !product->reorders)
                             ? rig_random_weight(rig, floats, 0.125F)
                             : coded_weight(rig, shapes[j], product->reorders ? i * QUANTIZE_GROUP : 0,
                                            j == 0 && i == 0 ? product->enlarged : 0);
        }
        experts[i] = (struct expert){weights[0], weights[1]};
    }
    size_t count = (size_t)product->rows * hidden;
    struct mixture_call call = {
        rig, .mixture = rig->ops->mixture_create(rig->backend, routing_of(product), router, experts),
        .hidden = hidden};
    call.in = rig_random_array(rig, count, input_size(product), rig->backend->activation_dtype);
    call.out = rig_random_array(rig, count, 1, DTYPE_FLOAT32);
    rig_step_rows(rig, product->rows, mix, &call);
    rig_record(rig, call.out, count, DTYPE_FLOAT32);
}

static void compare_mixtures(const struct gpu_case *cases, size_t count)
{
    if (rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < count; i++) {
        struct rig_shape shape = shape_for(&cases[i]);
        shape.hidden_size = cases[i].shape.inputs;
        shape.max_linear_outputs = MAX(shape.max_linear_outputs, shape.hidden_size);
        shape.routing = routing_of(&cases[i]);
        rig_compare(shape, run_mixture, &cases[i], 4);
    }
}

UNIT_TEST(on_a_gpu_grouped_products_match_the_reference)
{
    static const struct gpu_case cases[] = {
        {2, {2 * 32, 544, true, .format = WEIGHT_INT4, .scale_span = 128}, .precision = 0},
        {110, {2 * 24, 136, true, .format = WEIGHT_FP8, .scale_span = 64}, .precision = 1},
        {7, {2 * 32, 96, true, .format = WEIGHT_INT4, .scale_span = 32}, .precision = 1, .reorders = true},
        {5, {2 * 32, 64, true, .format = WEIGHT_INT8, .scale_span = 32}, .precision = 2, .reorders = true},
        {3, {2 * 32, 160, true, .format = WEIGHT_MXFP4, .scale_span = 32}, .precision = 0},
        {70, {2 * 16, 144, true, .format = WEIGHT_NVFP4, .scale_span = 16}, .precision = 0},
        {3, {2 * 32, 128, true, .format = WEIGHT_NF4, .scale_span = 64}, .precision = 1},
        {3, {2 * 32, 96, true, .format = WEIGHT_MXFP8, .scale_span = 32}, .precision = 1},
        {210, {2 * 16, 168, true, .format = WEIGHT_FLOAT}, .precision = 0},
    };
    compare_mixtures(cases, COUNT_OF(cases));
}

/* Scales of 512 and more, which would overflow a 16-bit operand. */
UNIT_TEST(on_a_gpu_weights_with_large_scales_match_the_reference)
{
    static const struct gpu_case cases[] = {
        {3, {24, 256, .format = WEIGHT_INT4, .scale_span = 128}, .precision = 1, .enlarged = 16},
        {40, {2 * 16, 96, true, .format = WEIGHT_INT8, .scale_span = 32}, .precision = 1, .enlarged = 20},
        {3, {24, 512, .format = WEIGHT_FP8, .scale_span = 128}, .precision = 0, .enlarged = 20},
        {3, {24, 96, .format = WEIGHT_FP8, .scale_span = 96}, .precision = 1, .enlarged = 20},
        {3, {24, 96, .format = WEIGHT_MXFP4, .scale_span = 32}, .precision = 0, .enlarged = 16},
        {3, {24, 96, .format = WEIGHT_MXFP8, .scale_span = 32}, .precision = 1, .enlarged = 20},
        {3, {24, 96, .format = WEIGHT_INT4}, .precision = 1, .enlarged = 14},
        {3, {24, 96, .format = WEIGHT_FP8, .scale_span = 96}, .from_floats = true, .enlarged = 20},
    };
    compare_products(cases, COUNT_OF(cases));
}

UNIT_TEST(on_a_gpu_experts_with_large_scales_match_the_reference)
{
    static const struct gpu_case cases[] = {
        {5, {2 * 32, 64, true, .format = WEIGHT_INT4, .scale_span = 32}, .precision = 1, .enlarged = 16},
        {5, {2 * 32, 64, true, .format = WEIGHT_FP8, .scale_span = 32}, .precision = 0, .enlarged = 20},
    };
    compare_mixtures(cases, COUNT_OF(cases));
}

int run_gpu_product_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(on_a_gpu_pipelined_products_match_the_reference),
        cmocka_unit_test(on_a_gpu_deterministic_quantized_products_are_the_same_in_any_batch),
        cmocka_unit_test(on_a_gpu_eight_bit_products_match_the_reference),
        cmocka_unit_test(on_a_gpu_grouped_products_match_the_reference),
        cmocka_unit_test(on_a_gpu_weights_with_large_scales_match_the_reference),
        cmocka_unit_test(on_a_gpu_experts_with_large_scales_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
