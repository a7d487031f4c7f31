/* Operations that a back end may do in one pass. */
#include "tests/unit/conformance/rig.h"

enum {
    ROWS = 9,
    WIDTH = 128,
};

struct heads_call {
    struct rig *rig;
    struct attention_shape shape;
    struct attention_kind *kind;
    struct kv_pool *pool;
    struct head_norms norms;
    float *frequencies, *rotations;
    void *qkv, *out;
};

static void attend(void *context, const struct batch *batch)
{
    const struct heads_call *call = context;
    struct backend *backend = call->rig->backend;
    const struct ops *ops = backend->ops;
    ops->rope_rotations(backend, batch, attention_rotated(&call->shape), call->frequencies, 1,
                        call->rotations);
    ops->normalize_and_store(backend, batch, call->kind, &call->shape.heads, &call->norms, call->rotations,
                             call->qkv, call->pool, 0);
    ops->attention(backend, batch, call->kind, call->qkv, call->pool, 0,
                   (struct attention_rule){.scale = 0.25F}, call->out);
}

static void run_head_norms(struct rig *rig, const void *detail)
{
    struct heads_call call = {rig, .shape = *(const struct attention_shape *)detail};
    const struct head_layout *heads = &call.shape.heads;
    enum dtype dtype = rig->backend->activation_dtype;
    size_t size = (size_t)heads->head_size;
    size_t count = ROWS * size * (size_t)heads->queries.count;
    call.kind = rig->ops->attention_kind_create(rig->backend, call.shape);
    call.pool = rig->ops->kv_pool_create(rig->backend, heads, 1, 1);
    assert_true(call.kind && call.pool);
    call.norms.query_scale = rig_random_array(rig, size, 2, DTYPE_FLOAT32);
    call.norms.key_scale = rig_random_array(rig, size, 1, DTYPE_FLOAT32);
    call.norms.epsilon = 0.25F;
    call.frequencies = rig_random_array(rig, size / 2, 1, DTYPE_FLOAT32);
    call.rotations = rig_random_array(rig, ROWS * size, 1, DTYPE_FLOAT32);
    call.qkv = rig_random_array(rig, (size_t)ROWS * qkv_width(heads), 4, dtype);
    call.out = rig_random_array(rig, count, 1, dtype);
    rig->reads_kv = true;
    rig_step_rows(rig, ROWS, attend, &call);
    rig_record(rig, call.out, count, dtype);
}

/* A GPU fuses the first two, whose heads do not fill their last warp. */
UNIT_TEST(head_norms_with_rope_match_the_reference)
{
    static const struct attention_shape shapes[] = {{.heads = {{0, 3}, {0, 1}, 3, 128, 0}},
                                                    {{{0, 1}, {0, 1}, 1, 64, 0}, .unrotated = 16},
                                                    {.heads = {{0, 2}, {0, 2}, 1, 48, 0}}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        rig_compare((struct rig_shape){.precision = rig_precisions[i]}, run_head_norms, &shapes[i], 8);
}

struct block_call {
    struct rig *rig;
    struct weight *gate_up, *down;
    float *scale, *partial, *residual;
    void *normalized, *activated;
    bool negates;
};

static void negate(const struct block_call *call, int32_t rows, void *values)
{
    struct backend *backend = call->rig->backend;
    if (call->negates)
        backend->ops->pointwise(backend, rows, WIDTH, values, backend->activation_dtype,
                                (struct pointwise){.function = POINTWISE_SCALE, .amount = -1});
}

/* The second round meets the plans of the first. */
static void run_blocks(void *context, const struct batch *batch)
{
    const struct block_call *call = context;
    struct backend *backend = call->rig->backend;
    int32_t rows = batch->row_count;
    for (int round = 0; round < 2; round++) {
        backend->ops->sum_and_normalize(backend, rows, call->partial, call->residual,
                                        &(struct norm){.scale = call->scale, .epsilon = 1, .width = WIDTH},
                                        call->normalized);
        negate(call, rows, call->normalized);
        backend->ops->gated_linear(backend, rows, call->normalized, call->gate_up, call->activated);
        negate(call, rows, call->activated);
        negate(call, rows, call->activated);
        backend->ops->linear(backend, rows, call->activated, call->down, call->partial, DTYPE_FLOAT32);
    }
}

/* One side negates the norm's scale, and the other its output afterwards. So what a norm has rounded early is
 * right for the first, and must not be used by the second, which also gives the gate's output a rounding
 * launch of its own. */
UNIT_TEST(on_a_gpu_eight_bit_inputs_are_the_same_if_rounded_early)
{
    if (rig_subject_is_cpu())
        skip();
    struct rig rigs[2];
    for (int side = 0; side < 2; side++) {
        struct rig *rig = &rigs[side];
        rig_open(rig, rig_subject,
                 (struct rig_shape){rig_precisions[0], WIDTH, .max_linear_inputs = WIDTH,
                                    .max_linear_outputs = 2 * WIDTH, .quantized = true});
        struct weight_shape shape = {WIDTH, WIDTH, .format = WEIGHT_FP8, .scale_span = WIDTH};
        size_t count = (size_t)ROWS * WIDTH;
        struct block_call call = {rig, .down = rig_random_weight(rig, shape, 0.25F), .negates = side};
        shape.outputs *= 2;
        shape.gated = true;
        call.gate_up = rig_random_weight(rig, shape, 0.25F);
        call.scale = rig_random_array(rig, WIDTH, side ? 1 : -1, DTYPE_FLOAT32);
        call.partial = rig_random_array(rig, count, 1, DTYPE_FLOAT32);
        call.residual = rig_random_array(rig, count, 1, DTYPE_FLOAT32);
        call.normalized = rig_random_array(rig, count, 1, rig->backend->activation_dtype);
        call.activated = rig_random_array(rig, count, 1, rig->backend->activation_dtype);
        rig_step_rows(rig, ROWS, run_blocks, &call);
        rig_record(rig, call.partial, count, DTYPE_FLOAT32);
    }
    assert_memory_equal(rigs[0].results.items, rigs[1].results.items, rigs[0].results.count * sizeof(float));
    assert_true(rigs[0].results.items[0] * rigs[0].results.items[0] > 0);
    rig_close(&rigs[0]);
    rig_close(&rigs[1]);
}

int run_fused_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(head_norms_with_rope_match_the_reference),
        cmocka_unit_test(on_a_gpu_eight_bit_inputs_are_the_same_if_rounded_early),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
