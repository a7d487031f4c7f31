#include "tests/unit/conformance/product.h"

#include <stdlib.h>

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

void rig_record_product(struct rig *rig, const struct weight *weight, struct weight_shape shape,
                        const float *in, int32_t rows, enum dtype out_dtype)
{
    size_t count = (size_t)rows * shape.outputs / (shape.gated ? 2 : 1);
    struct call call = {rig,
                        weight,
                        shape.gated,
                        rig_upload(rig, in, (size_t)rows * shape.inputs, rig->backend->activation_dtype),
                        rig_random_array(rig, count, 1, out_dtype),
                        out_dtype};
    rig_step_rows(rig, rows, multiply, &call);
    rig_record(rig, call.out, count, out_dtype);
}

void rig_record_products(struct rig *rig, const struct weight *weight, struct weight_shape shape,
                         const float *in, int32_t rows)
{
    rig_record_product(rig, weight, shape, in, rows, rig->backend->activation_dtype);
    if (!shape.gated)
        rig_record_product(rig, weight, shape, in, rows, DTYPE_FLOAT32);
}

void rig_require_same_bits_in_any_batch(struct rig *rig, const struct weight *weight,
                                        struct weight_shape shape, int32_t rows, int32_t growth)
{
    /* An odd scale makes the sums inexact, so that their order shows. */
    float *in = rig_random(rig, (size_t)rows * shape.inputs, 1.2345F);
    enum dtype out_dtype = shape.gated ? rig->backend->activation_dtype : DTYPE_FLOAT32;
    rig_record_product(rig, weight, shape, in, rows, out_dtype);
    size_t count = rig->results.count;
    for (int32_t first = 0, some = 1; first < rows; first += some, some = some * growth + 1)
        rig_record_product(rig, weight, shape, in + (size_t)first * shape.inputs, MIN(some, rows - first),
                           out_dtype);
    assert_memory_equal(rig->results.items, rig->results.items + count, count * sizeof(float));
    free(in);
}
