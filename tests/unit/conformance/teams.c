/* Attention and latent attention in a team, against a reference that has the member's heads and the whole
 * cache. */
#include "tests/unit/conformance/growth.h"

#include <math.h>
#include <stdlib.h>

enum {
    QUERY_KEY = 1,
    CACHED_KEY,
};

struct team_case {
    struct team team;
    struct head_layout heads;   /* without the queries; all zeros for latent attention */
    struct latent_shape latent; /* without the heads */
    const struct growth_plan *plan;
    int precision;
    bool fp8_kv;
    bool deterministic;
};

struct call {
    struct growth growth;
    struct head_layout heads;
    struct attention_kind *kind;
    struct attention_rule rule;
    struct latent_shape shape;
    struct latent *latent;
    struct latent_layer layer; /* its pool is that of either kind */
    float *frequencies;
    float *rotations;
    void *cached; /* [rows, KV heads' keys and values], or the latent's first product */
    void *queries;
    void *out;
};

static void attend(void *context, const struct batch *whole)
{
    const struct call *call = context;
    struct backend *backend = call->growth.rig->backend;
    const struct ops *ops = backend->ops;
    struct batch batch = batch_of_table(whole, DIVIDED_TABLE);
    ops->rope_rotations(backend, &batch, call->latent ? call->shape.rotated : call->heads.head_size,
                        call->frequencies, 1, call->rotations);
    if (call->latent) {
        ops->latent_store(backend, &batch, call->latent, &call->layer, call->cached, NULL);
        if (call->growth.is_seen)
            ops->latent_attention(backend, &batch, call->latent, &call->layer, call->queries, call->out);
        return;
    }
    /* The keys and values are the same on every member, and follow its own queries. */
    int32_t own = call->heads.queries.count * call->heads.head_size;
    int32_t width = qkv_width(&call->heads);
    enum dtype dtype = backend->activation_dtype;
    ops->change_heads(backend, &batch, 1, &(struct head_change){.size = width - own},
                      (struct head_rows){call->cached, width - own, 0, dtype},
                      (struct head_rows){(char *)call->queries + own * dtype_size(dtype), width, 0, dtype});
    ops->rope_and_store(backend, &batch, call->kind, call->rotations, call->queries, call->layer.pool, 0);
    if (call->growth.is_seen)
        ops->attention(backend, &batch, call->kind, call->queries, call->layer.pool, 0, call->rule,
                       call->out);
}

static void run_step(void *context)
{
    struct call *call = context;
    struct growth *growth = &call->growth;
    enum dtype dtype = growth->rig->backend->activation_dtype;
    struct range heads = rig_heads(growth->rig, 0);
    int32_t size = call->latent ? call->shape.unrotated + call->shape.rotated : call->heads.head_size;
    int32_t cached =
        call->latent ? latent_compressed_width(&call->shape) : qkv_width(&call->heads) - heads.count * size;
    int32_t width = heads.count * (call->latent ? call->shape.value_size : head_value_size(&call->heads));
    call->cached = growth_matrix(growth, CACHED_KEY, (struct range){0, cached}, 1, dtype);
    call->queries = growth_matrix(
        growth, QUERY_KEY,
        (struct range){heads.first * size, heads.count * size + (call->latent ? 0 : cached)}, 1, dtype);
    call->out = rig_random_array(growth->rig, (size_t)growth->batch.row_count * width, 1, dtype);
    rig_step(growth->rig, &growth->batch, attend, call);
    if (growth->is_seen)
        growth_record(growth, call->out, width);
}

static void make_attention(struct call *call, const struct team_case *tried)
{
    struct rig *rig = call->growth.rig;
    call->heads = tried->heads;
    call->heads.queries = rig_heads(rig, 0);
    call->kind = rig->ops->attention_kind_create(
        rig->backend, (struct attention_shape){call->heads, .has_sinks = true, .team = rig_team(rig)});
    call->rule =
        (struct attention_rule){4 / sqrtf((float)call->heads.head_size),
                                .sinks = growth_sinks(rig, call->heads.queries), .output_scale = 1.5F};
}

static void make_latent(struct call *call, const struct team_case *tried)
{
    struct rig *rig = call->growth.rig;
    struct latent_shape *shape = &call->shape;
    *shape = tried->latent;
    shape->heads = rig_heads(rig, 0).count;
    shape->team = rig_team(rig);
    call->heads = latent_cached_heads(shape);
    call->latent = rig->ops->latent_create(rig->backend, *shape);
    call->layer = (struct latent_layer){.epsilon = 0.01F,
                                        .score_scale = 3 / sqrtf((float)(shape->unrotated + shape->rotated)),
                                        .rotations = call->rotations};
    call->layer.latent_scale = rig_random_array(rig, (size_t)shape->rank, 2, DTYPE_FLOAT32);
    rig->drawn += (uint64_t)rig->shape.team.place; /* from here on, the members differ */
    call->layer.expansion =
        rig_random_weight(rig,
                          (struct weight_shape){shape->heads * (shape->unrotated + shape->value_size),
                                                shape->rank, .read_by_heads = true},
                          shape->rank > 64 ? 0.0625F : 0.25F);
}

/* Nothing is rotated for an FP8 pool, so that every back end rounds the keys alike. */
static struct growth grow(struct rig *rig, const struct growth_plan *plan, const void *detail)
{
    const struct team_case *tried = detail;
    struct call call = {.growth = growth_start(rig)};
    size_t rotated = (size_t)tried->heads.head_size + (size_t)tried->latent.rotated;
    call.frequencies = rig_random_array(rig, rotated / 2, tried->fp8_kv ? 0 : 1, DTYPE_FLOAT32);
    call.rotations = rig_random_array(rig, rig->options.max_rows * rotated, 1, DTYPE_FLOAT32);
    (tried->latent.rank > 0 ? make_latent : make_attention)(&call, tried);
    call.layer.pool = rig->ops->kv_pool_create(rig->backend, &call.heads, 1, call.growth.pages);
    assert_true((call.kind || call.latent) && call.layer.pool);
    growth_run(&call.growth, plan, run_step, &call);
    return call.growth;
}

static void run_case(struct rig *rig, const void *detail)
{
    struct growth grown = grow(rig, ((const struct team_case *)detail)->plan, detail);
    growth_end(&grown);
}

static void compare(struct rig_shape shape, const void *detail)
{
    rig_compare(growth_shape(shape, ((const struct team_case *)detail)->plan), run_case, detail, 8);
}

static void compare_bits(struct rig_shape shape, const void *detail)
{
    growth_assert_same_bits(shape, ((const struct team_case *)detail)->plan, grow, detail);
}

static void try_cases(const struct team_case *cases, size_t count,
                      void (*attempt)(struct rig_shape shape, const void *detail))
{
    for (const struct team_case *tried = cases; tried < cases + count; tried++)
        rig_in_team(tried->team,
                    (struct rig_shape){rig_precisions[tried->precision], .hidden_size = 512,
                                       .fp8_kv = tried->fp8_kv, .deterministic = tried->deterministic},
                    attempt, tried);
}

/* Two ways to the same lengths. In the first step, some members hold nothing. */
static const struct growth_plan mixed[2] = {{4, .rows = {{1, 5}, {54, 13}, {1, 1}, {2, 0}}},
                                            {2, .rows = {{41, 1}, {17, 18}}}};
/* Few rows, whose long context a GPU splits over blocks. */
static const struct growth_plan late = {5, {{300, 3}, {300}, {300}, {1, 1}, {3, 2}}, .unseen_steps = 3};
static const struct growth_plan less_late = {3, {{290, 3}, {1, 1}, {2}}, .unseen_steps = 1};
/* Runs whose pages a GPU gathers, after and before one whose queries it exchanges. */
static const struct growth_plan long_runs = {3, .rows = {{3, 200}, {200, 193}, {192, 2}}};
/* Together the contexts are longer than the tokens that a GPU expands at once, so the second is cut. */
static const struct growth_plan long_pair = {3, {{70, 30}, {192, 192}, {1, 1}}, .unseen_steps = 1};
/* More rows than a GPU exchanges at once; in the second plan, a gathered run reaches into the second band. */
static const struct growth_plan many_rows = {1, .rows = {{700, 400}}};
static const struct growth_plan past_a_band = {1, .rows = {{1030, 20}}};

#define HEADS(first_kv, kv, group_size, size, shortfall) \
    .heads = {{0}, {first_kv, kv}, group_size, size, shortfall}

/* Unequal members, some of whose KV heads serve none of their queries. */
UNIT_TEST(attention_in_a_team_matches_the_reference)
{
    static const struct team_case cases[] = {
        {{3, 0, {2, 4, 7, 8}}, HEADS(0, 3, 3, 18, 4), .plan = mixed, .precision = 2},
        {{2, 0, {4, 6, 8}}, HEADS(1, 1, 4, 64, 0), .plan = mixed, .precision = 1, .fp8_kv = true},
        {{3, 0, {0, 1, 3, 4}}, .latent = {0, 0, 22, 6, 10, .value_size = 13}, mixed, .precision = 2},
    };
    try_cases(cases, COUNT_OF(cases), compare);
}

UNIT_TEST(attention_in_a_team_has_the_same_bits_in_any_chunks)
{
    static const struct team_case tried = {
        {2, 0, {0, 1, 3}}, HEADS(0, 1, 3, 64, 0), .plan = mixed, .precision = 1};
    try_cases(&tried, 1, compare_bits);
}

#define DEEPSEEK .latent = {0, 0, 512, 64, 128, 128, .adjacent_pairs = true}

UNIT_TEST(on_a_gpu_a_team_takes_any_heads_runs_and_pool)
{
    static const struct team_case cases[] = {
        {{2, 0, {0, 9, 18}}, HEADS(0, 1, 18, 128, 0), .plan = &late, .precision = 0},
        {{3, 0, {0, 1, 2, 3}}, HEADS(0, 1, 3, 512, 0), .plan = &late, .precision = 1, .fp8_kv = true},
        {{2, 0, {0, 1, 3}}, HEADS(0, 2, 2, 64, 0), .plan = &long_runs, .precision = 1, .fp8_kv = true},
        {{2, 0, {0, 1, 2}}, HEADS(0, 1, 2, 8, 0), .plan = &many_rows, .precision = 2, .deterministic = true},
        {{2, 0, {0, 1, 2}}, HEADS(0, 1, 2, 8, 0), .plan = &past_a_band, .precision = 2},
        {{2, 0, {0, 17, 35}}, DEEPSEEK, &less_late, .precision = 1},
        {{2, 0, {0, 1, 3}}, DEEPSEEK, mixed, .precision = 0, .fp8_kv = true},
        {{2, 0, {0, 1, 2}}, DEEPSEEK, &long_pair, .precision = 1},
    };
    if (rig_subject_is_cpu())
        skip();
    try_cases(cases, COUNT_OF(cases), compare);
}

int run_team_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_in_a_team_matches_the_reference),
        cmocka_unit_test(attention_in_a_team_has_the_same_bits_in_any_chunks),
        cmocka_unit_test(on_a_gpu_a_team_takes_any_heads_runs_and_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
