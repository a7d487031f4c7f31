/* Matrix products at sizes below, at and above the tiles. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

struct product_case {
    int32_t rows;
    struct weight_shape shape;
};

struct call {
    struct rig *rig;
    const struct weight *weight;
    bool gated;
    const void *in;
    void *out;
    enum dtype out_dtype;
};

static void multiply(void *context, const struct batch *batch)
{
    const struct call *call = context;
    if (call->gated)
        call->rig->ops->gated_linear(call->rig->backend, batch->row_count, call->in, call->weight, call->out);
    else
        call->rig->ops->linear(call->rig->backend, batch->row_count, call->in, call->weight, call->out,
                               call->out_dtype);
}

static void record_product(struct rig *rig, const struct weight *weight, struct product_case product,
                           const float *in, enum dtype out_dtype)
{
    size_t count = (size_t)product.rows * product.shape.outputs / (product.shape.gated ? 2 : 1);
    struct call call = {
        rig,
        weight,
        product.shape.gated,
        rig_upload(rig, in, (size_t)product.rows * product.shape.inputs, rig->backend->activation_dtype),
        rig_random_array(rig, count, 1, out_dtype),
        out_dtype};
    rig_step_rows(rig, product.rows, multiply, &call);
    rig_record(rig, call.out, count, out_dtype);
}

static void run_product(struct rig *rig, const void *detail)
{
    const struct product_case *product = detail;
    struct weight *weight = rig_random_weight(rig, product->shape, 0.25F);
    float *in = rig_random(rig, (size_t)product->rows * product->shape.inputs, 2);
    record_product(rig, weight, *product, in, rig->backend->activation_dtype);
    if (!product->shape.gated)
        record_product(rig, weight, *product, in, DTYPE_FLOAT32);
    free(in);
}

static struct rig_shape shape_for(struct precision precision, struct product_case product)
{
    return (struct rig_shape){precision, .max_rows = product.rows, .max_linear_inputs = product.shape.inputs,
                              .max_linear_outputs = product.shape.outputs};
}

static void compare_products(bool gated)
{
    static const struct {
        int32_t rows, inputs, outputs;
    } sizes[] = {{1, 64, 64}, {1, 577, 130}, {2, 1, 1},     {3, 2, 31},    {4, 31, 33}, {5, 96, 16},
                 {6, 33, 32}, {7, 64, 65},   {13, 130, 17}, {101, 40, 72}, {3, 0, 40},  {3, 40, 0}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct product_case product = {sizes[i].rows,
                                       {sizes[i].outputs * (gated ? 2 : 1), sizes[i].inputs, gated}};
        for (size_t j = 0; j < COUNT_OF(rig_precisions); j++)
            rig_compare(shape_for(rig_precisions[j], product), run_product, &product, gated ? 4 : 1);
    }
}

UNIT_TEST(linear_matches_the_reference)
{
    compare_products(false);
}

UNIT_TEST(gated_linear_matches_the_reference)
{
    compare_products(true);
}

UNIT_TEST(on_a_cpu_a_row_has_the_same_bits_in_any_batch)
{
    for (size_t i = 0; i < 2 * COUNT_OF(rig_precisions); i++) {
        struct product_case product = {29, {70, 75, i % 2}};
        struct rig rig;
        rig_open(&rig, rig_subject, shape_for(rig_precisions[i / 2], product));
        if (!rig.backend->host_memory) {
            rig_close(&rig);
            skip();
            return;
        }
        struct weight *weight = rig_random_weight(&rig, product.shape, 0.25F);
        /* An odd scale makes the sums inexact, so that their order shows. */
        float *in = rig_random(&rig, (size_t)product.rows * product.shape.inputs, 1.2345F);
        record_product(&rig, weight, product, in, DTYPE_FLOAT32);
        size_t count = rig.results.count;
        for (int32_t first = 0, rows = 1; first < product.rows; first += rows++)
            record_product(&rig, weight,
                           (struct product_case){MIN(rows, product.rows - first), product.shape},
                           in + (size_t)first * product.shape.inputs, DTYPE_FLOAT32);
        assert_memory_equal(rig.results.items, rig.results.items + count, count * sizeof(float));
        free(in);
        rig_close(&rig);
    }
}

int run_linear_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linear_matches_the_reference),
        cmocka_unit_test(gated_linear_matches_the_reference),
        cmocka_unit_test(on_a_cpu_a_row_has_the_same_bits_in_any_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
