/* Long attention: a few new rows on a cached context, whose keys a GPU splits over blocks, and an encoder's
 * run, for which it takes larger tiles. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

enum {
    CONTEXT = 1400,
    PAGES = DIVIDE_UP(CONTEXT, KV_PAGE_TOKENS),
    RUNS = 3,
    LONG_RUN = 1541,
    PERIOD = 67, /* divides that */
};

struct long_case {
    struct head_layout heads;
    int precision;
    int32_t window;
    struct batch_run runs[RUNS]; /* all of one sequence */
    bool chunked;
    bool has_sinks; /* which come with a scale of the output */
    bool fp8_kv;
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
    struct attention_shape shape = {*heads, .unrotated = heads->head_size, .has_windows = tried->window > 0,
                                    .has_sinks = tried->has_sinks, .has_chunks = tried->chunked};
    struct long_call call = {
        rig, rig->ops->attention_kind_create(rig->backend, shape),
        rig->ops->kv_pool_create(rig->backend, heads, 1, PAGES),
        .rule = {2 / sqrtf((float)heads->head_size), .window = tried->window, .chunked = tried->chunked}};
    assert_true(call.kind && call.pool);
    if (tried->has_sinks) {
        call.rule.sinks = rig_random_array(rig, (size_t)heads->queries.count, 16, DTYPE_FLOAT32);
        call.rule.output_scale = 1.5F;
    }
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
    size_t count = (size_t)rows * heads->queries.count * head_value_size(heads);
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
 * tiles, and a window that leaves some shares empty. In the fourth, a chunk starts within a tile. */
UNIT_TEST(on_a_gpu_split_keys_match_the_reference)
{
    static const struct long_case cases[] = {
        {{{0, 2}, {0, 1}, 2, 64, 0}, 0, 0, .runs = {{0, 40, 1250, 0}, {40, 1, 1399, 0}, {41, 2, 3, 0}}},
        {{{0, 4}, {0, 1}, 4, 96, 0}, 1, 20, .runs = {{0, 1, 900, 0}, {1, 35, 1365, 0}, {36, 1, 7, 0}}},
        {{{0, 1}, {0, 1}, 1, 256, 0}, 1, 700, .runs = {{0, 3, 1100, 0}, {3, 1, 1300, 0}, {4, 1, 130, 0}}},
        {{{0, 3}, {0, 1}, 3, 192, 64},
         1,
         650,
         {{0, 9, 1295, 0}, {9, 1, 1200, 0}, {10, 1, 5, 0}},
         .chunked = true,
         .has_sinks = true},
        {{{0, 3}, {0, 1}, 3, 512, 0},
         1,
         0,
         {{0, 3, 600, 0}, {3, 1, 700, 0}, {4, 1, 40, 0}},
         .has_sinks = true,
         .fp8_kv = true},
    };
    if (rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rig_shape shape = {rig_precisions[cases[i].precision], .max_rows = CONTEXT,
                                  .max_context = CONTEXT, .fp8_kv = cases[i].fp8_kv};
        rig_compare(shape, run_long_context, &cases[i], 8);
    }
}

static const struct head_layout tower_heads = {{0, 1}, {0, 1}, 1, 72, 0};

static void attend_to_run(void *context, const struct batch *batch)
{
    const struct long_call *call = context;
    call->rig->ops->whole_attention(call->rig->backend, batch, call->qkv, &tower_heads, 0.25F, call->out);
}

/* The rows repeat, so the reference needs only one period of them. */
static void run_long_run(struct rig *rig, const void *unused)
{
    (void)unused;
    enum dtype dtype = rig->backend->activation_dtype;
    int32_t rows = rig->is_reference ? PERIOD : LONG_RUN;
    size_t width = (size_t)qkv_width(&tower_heads);
    size_t count = (size_t)rows * tower_heads.head_size;
    float *period = rig_random(rig, PERIOD * width, 2);
    float *all = memory_new(rows * width, sizeof *all);
    for (size_t i = 0; i < rows * width; i++)
        all[i] = period[i % (PERIOD * width)];
    struct long_call call = {rig, .qkv = rig_upload(rig, all, rows * width, dtype),
                             .out = rig_upload(rig, all, count, dtype)};
    free(period), free(all);
    rig_step_rows(rig, rows, attend_to_run, &call);
    for (int32_t done = 0; done < LONG_RUN; done += rows)
        rig_record(rig, call.out, count, dtype);
}

UNIT_TEST(on_a_gpu_a_long_whole_run_matches_the_reference)
{
    if (rig_subject_is_cpu())
        skip();
    struct rig_shape shape = {rig_precisions[1], .max_rows = LONG_RUN, .max_context = LONG_RUN,
                              .whole_runs = {LONG_RUN, tower_heads.head_size}};
    rig_compare(shape, run_long_run, NULL, 8);
}

int run_gpu_attention_tests(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(on_a_gpu_split_keys_match_the_reference),
                                       cmocka_unit_test(on_a_gpu_a_long_whole_run_matches_the_reference)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
