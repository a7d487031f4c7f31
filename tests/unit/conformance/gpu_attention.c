/* A few new rows on a long cached context, whose keys a GPU splits over blocks. */
#include "tests/unit/conformance/rig.h"

#include <math.h>

enum {
    CONTEXT = 1400,
    PAGES = DIVIDE_UP(CONTEXT, KV_PAGE_TOKENS),
    RUNS = 3,
};

struct long_case {
    struct head_layout heads;
    int precision;
    int32_t window;
    struct batch_run runs[RUNS]; /* all of one sequence */
};

struct long_call {
    struct rig *rig;
    struct attention_kind *kind;
    struct kv_pool *pool;
    struct attention_rule rule;
    void *qkv;
    void *out;
};

static void store(void *context, const struct batch *batch)
{
    const struct long_call *call = context;
    call->rig->ops->rope_and_store(call->rig->backend, batch, call->kind, NULL, call->qkv, call->pool, 0);
}

static void attend(void *context, const struct batch *batch)
{
    const struct long_call *call = context;
    call->rig->ops->attention(call->rig->backend, batch, call->kind, call->qkv, call->pool, 0, call->rule,
                              call->out);
}

static void run_long_context(struct rig *rig, const void *detail)
{
    const struct long_case *tried = detail;
    const struct head_layout *heads = &tried->heads;
    enum dtype dtype = rig->backend->activation_dtype;
    struct attention_shape shape = {*heads, .unrotated = heads->head_size, .has_windows = tried->window > 0};
    struct long_call call = {rig, rig->ops->attention_kind_create(rig->backend, shape),
                             rig->ops->kv_pool_create(rig->backend, heads, 1, PAGES),
                             .rule = {2 / sqrtf((float)heads->head_size), .window = tried->window}};
    assert_true(call.kind && call.pool);
    call.qkv = rig_random_array(rig, (size_t)CONTEXT * qkv_width(heads), 2, dtype);
    rig_step_rows(rig, CONTEXT, store, &call);

    int32_t counting[PAGES];
    int32_t positions[PAGES];
    int32_t rows = 0;
    for (int32_t i = 0; i < PAGES; i++)
        counting[i] = i;
    for (const struct batch_run *run = tried->runs; run < tried->runs + RUNS; run++)
        for (int32_t i = 0; i < run->row_count; i++)
            positions[rows++] = run->first_position + i;
    size_t count = (size_t)rows * heads->queries.count * heads->head_size;
    call.out = rig_random_array(rig, count, 1, dtype);
    struct batch batch = {rows,
                          RUNS,
                          PAGES,
                          .tokens = counting,
                          .positions = positions,
                          .kv_rows = positions,
                          .runs = tried->runs,
                          .pages = counting};
    rig_step(rig, &batch, attend, &call);
    rig_record(rig, call.out, count, dtype);
}

/* In the first, the last share starts within the tile, so its first rows see none of it. The second has two
 * tiles, and a window that leaves some shares empty. */
UNIT_TEST(on_a_gpu_split_keys_match_the_reference)
{
    static const struct long_case cases[] = {
        {{{0, 2}, {0, 1}, 2, 64, 0}, 0, 0, {{0, 40, 1250, 0}, {40, 1, 1399, 0}, {41, 2, 3, 0}}},
        {{{0, 4}, {0, 1}, 4, 96, 0}, 1, 20, {{0, 1, 900, 0}, {1, 35, 1365, 0}, {36, 1, 7, 0}}},
        {{{0, 1}, {0, 1}, 1, 256, 0}, 1, 700, {{0, 3, 1100, 0}, {3, 1, 1300, 0}, {4, 1, 130, 0}}},
    };
    if (rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig_shape shape = {rig_precisions[cases[i].precision], .max_rows = CONTEXT,
                                  .max_context = CONTEXT};
        rig_compare(shape, run_long_context, &cases[i], 8);
    }
}

int run_gpu_attention_tests(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(on_a_gpu_split_keys_match_the_reference)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
