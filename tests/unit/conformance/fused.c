/* Operations that a back end may do in one pass. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

enum {
    ROWS = 9,
    WIDTH = 128,
    DISTINCT_EXPERTS = 7,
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
    size_t count = (size_t)ROWS * head_value_size(heads) * heads->queries.count;
    call.kind = rig->ops->attention_kind_create(rig->backend, call.shape);
    call.pool = rig->ops->kv_pool_create(rig->backend, heads, 1, 1);
    assert_true(call.kind && call.pool);
    call.norms.query_scale = rig_random_array(rig, size, 2, DTYPE_FLOAT32);
    call.norms.key_scale = rig_random_array(rig, size, 1, DTYPE_FLOAT32);
    if (size > WIDTH)
        call.norms.value_scale = rig_random_array(rig, size, 2, DTYPE_FLOAT32);
    call.norms.epsilon = 0.25F;
    call.frequencies = rig_random_array(rig, size / 2, 1, DTYPE_FLOAT32);
    call.rotations = rig_random_array(rig, ROWS * size, 1, DTYPE_FLOAT32);
    call.qkv = rig_random_array(rig, (size_t)ROWS * qkv_width(heads), 4, dtype);
    call.out = rig_random_array(rig, count, 1, dtype);
    rig->reads_kv = true;
    rig_step_rows(rig, ROWS, attend, &call);
    rig_record(rig, call.out, count, dtype);
}

/* Heads that do not fill their last warp, and heads that leave lanes over. The large ones have a norm of
 * their values. */
UNIT_TEST(head_norms_with_rope_match_the_reference)
{
    static const struct attention_shape shapes[] = {
        {.heads = {{0, 3}, {0, 1}, 3, 128, 0}},
        {{{0, 1}, {0, 1}, 1, 64, 0}, .unrotated = 16},
        {.heads = {{0, 2}, {0, 2}, 1, 48, 0}},
        {{{0, 2}, {0, 2}, 1, 192, 64}, .unrotated = 128, .adjacent_pairs = true},
        {.heads = {{0, 1}, {0, 1}, 1, 512, 0}}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        rig_compare((struct rig_shape){.precision = rig_precisions[i % 3]}, run_head_norms, &shapes[i], 8);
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

struct routing_call {
    struct rig *rig;
    struct mixture *mixture;
    struct mixture_rows matrices;
};

static void route(void *context, const struct batch *batch)
{
    const struct routing_call *call = context;
    call->rig->ops->run_mixture(call->rig->backend, batch->row_count, call->mixture, call->matrices);
}

/* A few distinct experts repeat, each time with a factor of its own. */
static void run_routing(struct rig *rig, const void *unused)
{
    (void)unused;
    struct expert_routing routing = rig->shape.routing;
    int32_t hidden = rig->shape.hidden_size;
    struct weight_shape gate_up = {2 * routing.width, hidden, .gated = true};
    routing.rank_biases = rig_random_array(rig, (size_t)routing.experts, 1, DTYPE_FLOAT32);
    routing.expert_factors = rig_random_array(rig, (size_t)routing.experts, 2, DTYPE_FLOAT32);
    struct weight *router =
        rig_random_weight(rig, (struct weight_shape){routing.experts, .inputs = hidden}, 0.25F);
    struct expert *experts = memory_new((size_t)routing.experts, sizeof *experts);
    for (int32_t i = 0; i < DISTINCT_EXPERTS; i++) {
        experts[i].gate_up = rig_random_weight(rig, gate_up, 0.25F);
        experts[i].down =
            rig_random_weight(rig, (struct weight_shape){hidden, .inputs = routing.width}, 0.25F);
    }
    for (int32_t i = DISTINCT_EXPERTS; i < routing.experts; i++)
        experts[i] = experts[i % DISTINCT_EXPERTS];
    struct routing_call call = {rig,
                                .mixture = rig->ops->mixture_create(rig->backend, routing, router, experts)};
    free(experts);
    assert_non_null(call.mixture);
    for (int32_t rows = 1; rows <= 2; rows++) {
        size_t count = (size_t)rows * (size_t)hidden;
        void *in = rig_random_array(rig, count, 1, rig->backend->activation_dtype);
        call.matrices = (struct mixture_rows){in, in, rig_random_array(rig, count, 1, DTYPE_FLOAT32), hidden,
                                              .out_dtype = DTYPE_FLOAT32};
        rig_step_rows(rig, rows, route, &call);
        rig_record(rig, call.matrices.out, count, DTYPE_FLOAT32);
    }
}

/* One block routes the first step's row, with more groups than lanes and more experts than threads. */
UNIT_TEST(on_a_gpu_the_most_experts_are_routed_in_one_launch_or_in_two)
{
    if (rig_subject_is_cpu())
        skip();
    struct rig_shape shape = {rig_precisions[1],
                              .routing = {4096, 35, 8, true, SCORING_SIGMOID, 64, .chosen_groups = 9}};
    rig_compare(shape, run_routing, NULL, 4);
}

int run_fused_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(head_norms_with_rope_match_the_reference),
        cmocka_unit_test(on_a_gpu_eight_bit_inputs_are_the_same_if_rounded_early),
        cmocka_unit_test(on_a_gpu_the_most_experts_are_routed_in_one_launch_or_in_two),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
