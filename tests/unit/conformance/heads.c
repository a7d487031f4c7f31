/* The operations that change attention heads in place. */
#include "tests/unit/conformance/rig.h"

enum {
    ROWS = 37,
    MODEL_QUERY_HEADS = 12,
};

struct call {
    struct rig *rig;
    const struct head_layout *heads;
    struct head_norms norms;
    float *floats; /* squares, or rotations */
    float *frequencies;
    void *qkv;
};

/* Runs `forward` on a new `qkv` whose rows have these coordinates, and records it. */
static void change_heads(struct call *call, forward_function forward)
{
    struct rig *rig = call->rig;
    int32_t positions[ROWS];
    int32_t coordinates[3 * ROWS];
    for (int32_t row = 0; row < ROWS; row++)
        positions[row] = row;
    for (int32_t i = 0; i < 3 * ROWS; i++)
        coordinates[i] = (int32_t)(random_at(2, (uint64_t)i) % 200);
    size_t count = (size_t)ROWS * qkv_width(call->heads);
    call->qkv = rig_random_array(rig, count, 2, rig->backend->activation_dtype);
    struct batch batch = {.row_count = ROWS,
                          .run_count = 1,
                          .page_count = DIVIDE_UP(ROWS, KV_PAGE_TOKENS),
                          .tokens = positions,
                          .positions = positions,
                          .kv_rows = positions,
                          .runs = &(struct batch_run){.row_count = ROWS},
                          .pages = positions,
                          .coordinates = coordinates};
    rig_step(rig, &batch, forward, call);
    rig_record(rig, call->qkv, count, rig->backend->activation_dtype);
}

/* With scalar and with vector accesses, in float32 and in 16 bits. Another shard counts the first KV head. */
static void compare(void (*run)(struct rig *, const void *), bool narrows_values, float roundings)
{
    for (int32_t i = 0; i < 2; i++)
        rig_compare(
            (struct rig_shape){rig_precisions[2 - i], .has_coordinates = true,
                               .heads = {{1, 7}, {0, 2}, 4, i ? 72 : 6, narrows_values ? 2 + 6 * i : 0}},
            run, NULL, roundings);
}

static struct call make_call(struct rig *rig, size_t query_scales, size_t key_scales)
{
    struct call call = {rig, &rig->shape.heads, .norms.epsilon = 0.25F};
    call.norms.query_scale = rig_random_array(rig, query_scales, 2, DTYPE_FLOAT32);
    call.norms.key_scale = rig_random_array(rig, key_scales, 2, DTYPE_FLOAT32);
    call.floats = rig_random_array(rig, (size_t)ROWS * MAX(call.heads->head_size, 2 * MODEL_QUERY_HEADS), 1,
                                   DTYPE_FLOAT32);
    return call;
}

static void normalize_each(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->normalize_heads(call->rig->backend, batch->row_count, call->qkv, call->heads,
                                    &call->norms);
}

static void run_normalize_each(struct rig *rig, const void *unused)
{
    (void)unused;
    size_t size = (size_t)rig->shape.heads.head_size;
    struct call call = make_call(rig, size, size);
    change_heads(&call, normalize_each);
    call.norms.value_scale = rig_random_array(rig, (size_t)head_value_size(call.heads), 2, DTYPE_FLOAT32);
    change_heads(&call, normalize_each);
}

UNIT_TEST(norms_of_heads_match_the_reference)
{
    compare(run_normalize_each, false, 1);
    compare(run_normalize_each, true, 1);
}

static void normalize_across(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->normalize_across_heads(call->rig->backend, batch->row_count, call->qkv, call->heads,
                                           MODEL_QUERY_HEADS, &call->norms, call->floats);
}

static void run_normalize_across(struct rig *rig, const void *unused)
{
    (void)unused;
    const struct head_layout *heads = &rig->shape.heads;
    struct call call = make_call(rig, (size_t)heads->queries.count * heads->head_size,
                                 (size_t)heads->kv.count * heads->head_size);
    change_heads(&call, normalize_across);
}

UNIT_TEST(norms_across_heads_match_the_reference)
{
    compare(run_normalize_across, false, 1);
}

static void scale_queries(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->scale_queries(call->rig->backend, batch, call->qkv, call->heads,
                                  (struct query_temperature){0.3F, 5, 1});
}

static void run_scale_queries(struct rig *rig, const void *unused)
{
    (void)unused;
    struct call call = make_call(rig, 1, 1);
    change_heads(&call, scale_queries);
}

UNIT_TEST(query_temperatures_match_the_reference)
{
    compare(run_scale_queries, true, 1);
}

static void rotate_by_axis(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->rope_rotations_by_axis(rig->backend, batch, call->heads->head_size, call->frequencies, 1.125F,
                                     (struct rope_sections){7, 5}, call->floats);
    rig->ops->rotate_heads(rig->backend, batch->row_count, call->qkv, call->heads, call->floats);
}

static void run_rotate_by_axis(struct rig *rig, const void *unused)
{
    (void)unused;
    struct call call = make_call(rig, 1, 1);
    call.frequencies = rig_random_array(rig, (size_t)call.heads->head_size / 2, 1, DTYPE_FLOAT32);
    change_heads(&call, rotate_by_axis);
}

UNIT_TEST(rotations_by_three_coordinates_match_the_reference)
{
    compare(run_rotate_by_axis, false, 1);
}

int run_head_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(norms_of_heads_match_the_reference),
        cmocka_unit_test(norms_across_heads_match_the_reference),
        cmocka_unit_test(query_temperatures_match_the_reference),
        cmocka_unit_test(rotations_by_three_coordinates_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
