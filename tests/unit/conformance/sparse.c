/* The indexer's selection, against a search by brute force, and sparse attention over what it selects.
 * Entries and scores are exact on every back end. The scores are coarse, so many of them tie. */
#include "tests/unit/conformance/growth.h"

#include <math.h>
#include <stdlib.h>

enum {
    LATEST_KEY = 1,
    ENTRY_KEY,
    INDEX_KEY,
    INDEX_QUERY_KEY,
    WEIGHT_KEY,
    QUERY_KEY,
};

struct sparse_case {
    struct sparse_shape shape; /* in a team, with its members' heads */
    const struct growth_plan *plan;
    int precision;
    bool fp8_kv;
    bool deterministic;
};

/* A cache whose entry e has the values of `key` at index e. */
struct filled_cache {
    struct compressor compressor; /* of period 1 only its entries count */
    uint64_t key;
    void *in;
};

struct call {
    struct growth growth;
    struct range heads;
    struct sparse_shape shape;
    struct sparse *sparse;
    struct filled_cache caches[3]; /* the window's, the entries, the indexer's keys */
    struct sparse_layer layer;
    struct indexer_rows indexer;
    int32_t *selection;
    void *queries;
    void *out;
};

static struct filled_cache make_cache(const struct growth *growth, uint64_t key, int32_t width,
                                      int32_t period, int32_t table)
{
    struct filled_cache cache = {.compressor.change.size = width, .key = key};
    cache.compressor.entries = growth_entry_cache(growth, (struct entry_layout){width, period, false}, table);
    if (period > 1) {
        cache.compressor.inputs =
            growth_entry_cache(growth, (struct entry_layout){2 * width, 1, true}, WHOLE_TABLE);
        cache.compressor.biases = rig_random_array(growth->rig, (size_t)period * width, 0, DTYPE_FLOAT32);
    }
    return cache;
}

/* All positions of a period have the same values and gates, so their mean is exact. */
static void fill(const struct rig *rig, const struct batch *batch, const struct filled_cache *cache)
{
    const struct compressor *compressor = &cache->compressor;
    bool is_pooled = compressor->entries.layout.period > 1;
    const struct entry_cache *first = is_pooled ? &compressor->inputs : &compressor->entries;
    rig->ops->store_entries(
        rig->backend, batch, &(struct head_change){.size = first->layout.width},
        (struct head_rows){cache->in, first->layout.width, 0, rig->backend->activation_dtype}, first);
    if (is_pooled)
        rig->ops->compress_entries(rig->backend, batch, compressor);
}

static void forward(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->growth.rig;
    for (size_t i = 0; i < COUNT_OF(call->caches); i++)
        if (call->caches[i].key)
            fill(rig, batch, &call->caches[i]);
    if (!call->growth.is_seen)
        return;
    if (call->shape.most_selected > 0)
        rig->ops->select_entries(rig->backend, batch, call->sparse, &call->indexer, call->selection);
    rig->ops->sparse_attention(rig->backend, batch, call->sparse, &call->layer, call->queries, call->out);
}

struct scored {
    float score;
    int32_t entry;
};

static int by_entry(const void *one, const void *other)
{
    return ((const struct scored *)one)->entry - ((const struct scored *)other)->entry;
}

static int by_score(const void *one, const void *other)
{
    float difference = ((const struct scored *)other)->score - ((const struct scored *)one)->score;
    return difference != 0 ? (difference > 0 ? 1 : -1) : by_entry(one, other);
}

static void score_entries(const struct sparse_shape *shape, int32_t sequence, int32_t position,
                          struct scored *all, int32_t count)
{
    size_t size = (size_t)shape->index_size;
    float *key = memory_new(size * (1 + shape->index_heads), sizeof *key);
    float *query = key + size;
    for (int32_t i = 0; i < shape->index_heads * shape->index_size; i++)
        query[i] = growth_value(INDEX_QUERY_KEY, sequence, position, i);
    for (int32_t entry = 0; entry < count; entry++) {
        all[entry] = (struct scored){0, entry};
        for (int32_t i = 0; i < shape->index_size; i++)
            key[i] = growth_value(INDEX_KEY, sequence, entry, i);
        for (int32_t head = 0; head < shape->index_heads; head++) {
            float sum = 0;
            for (size_t i = 0; i < size; i++)
                sum += query[head * size + i] * key[i];
            all[entry].score += growth_value(WEIGHT_KEY, sequence, position, head) * fmaxf(sum, 0);
        }
    }
    free(key);
}

static void assert_selected_best(const struct call *call)
{
    const struct growth *growth = &call->growth;
    int32_t wanted = call->shape.most_selected;
    size_t count = (size_t)growth->batch.row_count * wanted;
    int32_t *found = memory_new(count, sizeof *found);
    growth->rig->ops->download(growth->rig->backend, found, call->selection, count * sizeof *found);
    for (int32_t row = 0; row < growth->batch.row_count; row++) {
        int32_t position = growth->batch.positions[row];
        int32_t seen = (position + 1) / call->shape.period;
        struct scored *all = memory_new((size_t)seen + 1, sizeof *all);
        score_entries(&call->shape, growth->sequences[row], position, all, seen);
        qsort(all, (size_t)seen, sizeof *all, by_score);
        qsort(all, (size_t)MIN(seen, wanted), sizeof *all, by_entry);
        for (int32_t i = 0; i < wanted; i++)
            assert_int_equal(found[row * wanted + i], i < seen ? all[i].entry : -1);
        free(all);
    }
    free(found);
}

static void run_step(void *context)
{
    struct call *call = context;
    struct growth *growth = &call->growth;
    struct rig *rig = growth->rig;
    const struct sparse_shape *shape = &call->shape;
    enum dtype dtype = rig->backend->activation_dtype;
    for (struct filled_cache *cache = call->caches; cache < call->caches + COUNT_OF(call->caches); cache++) {
        struct entry_layout layout = cache->compressor.entries.layout;
        if (cache->key)
            cache->in =
                growth_matrix(growth, cache->key, (struct range){0, layout.width * MIN(layout.period, 2)},
                              layout.period, dtype);
    }
    if (!growth->is_seen) {
        rig_step(rig, &growth->batch, forward, call);
        return;
    }
    struct range queries = {call->heads.first * shape->size, call->heads.count * shape->size};
    call->indexer.queries = growth_matrix(
        growth, INDEX_QUERY_KEY, (struct range){0, shape->index_heads * shape->index_size}, 1, dtype);
    call->indexer.weights =
        growth_matrix(growth, WEIGHT_KEY, (struct range){0, shape->index_heads}, 1, DTYPE_FLOAT32);
    call->selection =
        rig_random_array(rig, (size_t)growth->batch.row_count * shape->most_selected, 1, DTYPE_FLOAT32);
    call->layer.selection = shape->most_selected > 0 ? call->selection : NULL;
    call->queries = growth_matrix(growth, QUERY_KEY, queries, 1, dtype);
    call->out =
        rig_random_array(rig, (size_t)growth->batch.row_count * shape->heads * shape->value_size, 1, dtype);
    rig_step(rig, &growth->batch, forward, call);
    if (shape->most_selected > 0 && !rig->is_reference)
        assert_selected_best(call);
    growth_record(growth, call->out, shape->heads * shape->value_size);
}

static struct growth grow(struct rig *rig, const struct growth_plan *plan, const void *detail)
{
    struct sparse_shape shape = ((const struct sparse_case *)detail)->shape;
    struct call call = {growth_start(rig), .heads = rig_heads(rig, shape.heads)};
    shape.heads = call.heads.count;
    shape.team = rig_team(rig);
    call.shape = shape;
    call.sparse = rig->ops->sparse_create(rig->backend, shape);
    assert_non_null(call.sparse);
    if (shape.window > 0) {
        call.caches[0] = make_cache(&call.growth, LATEST_KEY, shape.size, 1, WHOLE_TABLE);
        call.layer.sinks = growth_sinks(rig, call.heads);
    }
    if (shape.period > 0)
        call.caches[1] = make_cache(&call.growth, ENTRY_KEY, shape.size, shape.period, DIVIDED_TABLE);
    if (shape.most_selected > 0)
        call.caches[2] = make_cache(&call.growth, INDEX_KEY, shape.index_size, shape.period, DIVIDED_TABLE);
    call.layer.latest = call.caches[0].compressor.entries;
    call.layer.entries = call.caches[1].compressor.entries;
    call.layer.scale = 4 / sqrtf((float)shape.size);
    call.indexer.keys = call.caches[2].compressor.entries;
    growth_run(&call.growth, plan, run_step, &call);
    return call.growth;
}

static void run_case(struct rig *rig, const void *detail)
{
    struct growth grown = grow(rig, ((const struct sparse_case *)detail)->plan, detail);
    growth_end(&grown);
}

static void compare(struct rig_shape shape, const void *detail)
{
    rig_compare(growth_shape(shape, ((const struct sparse_case *)detail)->plan), run_case, detail, 8);
}

static void compare_bits(struct rig_shape shape, const void *detail)
{
    growth_assert_same_bits(shape, ((const struct sparse_case *)detail)->plan, grow, detail);
}

static void try_cases(const struct sparse_case *cases, size_t count,
                      void (*attempt)(struct rig_shape shape, const void *detail))
{
    for (const struct sparse_case *tried = cases; tried < cases + count; tried++) {
        struct rig_shape shape = {rig_precisions[tried->precision], .fp8_kv = tried->fp8_kv,
                                  .deterministic = tried->deterministic};
        if (team_divides(&tried->shape.team))
            rig_in_team(tried->shape.team, shape, attempt, tried);
        else
            attempt(shape, tried);
    }
}

/* Two ways to the same lengths. */
static const struct growth_plan mixed[2] = {{4, .rows = {{37, 17}, {60, 1}, {1, 1}, {2, 0}}},
                                            {2, .rows = {{81, 1}, {19, 18}}}};
static const struct growth_plan short_ones[2] = {{3, .rows = {{21, 3}, {19, 1}, {1, 1}}},
                                                 {2, .rows = {{33, 1}, {8, 4}}}};
/* Few rows, whose entries a GPU splits over blocks. Eight rows of the last step share the indexer's keys. */
static const struct growth_plan late = {3, {{600, 3}, {1, 1}, {9, 2}}, .unseen_steps = 1};
/* More entries than a GPU lists at once, and than its smaller blocks select from. */
static const struct growth_plan very_late = {2, {{2200, 0}, {1, 1}}, .unseen_steps = 1};
static const struct growth_plan latest = {3, {{4200, 1100}, {4100}, {2, 1}}, .unseen_steps = 2};
/* Runs whose pages a team on GPUs gathers, after and before one whose queries it exchanges. */
static const struct growth_plan long_runs = {3, .rows = {{3, 200}, {200, 193}, {192, 2}}};
/* More rows than a team on GPUs exchanges at once. */
static const struct growth_plan many_rows = {1, .rows = {{700, 400}}};

#define TEAM(size, ...) .team = {size, 0, {__VA_ARGS__}}

/* In the manner of DeepSeek-V3.2, and of V4's three kinds of layer, in sizes that no vector divides. */
UNIT_TEST(sparse_attention_matches_the_reference)
{
    static const struct sparse_case cases[] = {
        {{3, 22, 13, 0, 1, 21, 2, .index_size = 3}, mixed, .precision = 2},
        {{5, 40, 32, 0, 1, 40, 5, .index_size = 24}, mixed, .precision = 0, .fp8_kv = true},
        {{2, 24, 24, .window = 20}, mixed, .precision = 1},
        {{4, 18, 18, 7, 4, 6, 3, .index_size = 16}, mixed, .precision = 1},
        {{3, 32, 32, 20, .period = 32}, mixed, .precision = 2, .fp8_kv = true},
        {{1, 8, 8, 0, 1, 50, 1, .index_size = 2}, &latest, .precision = 2},
    };
    try_cases(cases, COUNT_OF(cases), compare);
}

/* Members with unequal heads and with none, and with fewer entries than are selected. */
UNIT_TEST(sparse_attention_in_a_team_matches_the_reference)
{
    static const struct sparse_case cases[] = {
        {{0, 22, 13, 0, 1, 21, 2, 3, TEAM(3, 2, 4, 5, 8)}, mixed, .precision = 2},
        {{0, 16, 16, 7, 4, 6, 3, 16, TEAM(3, 0, 2, 2, 4)}, mixed, .precision = 1, .fp8_kv = true},
        {{0, 8, 8, 20, 32, 2, 2, 8, TEAM(2, 0, 1, 2)}, mixed, .precision = 2},
    };
    try_cases(cases, COUNT_OF(cases), compare);
}

UNIT_TEST(sparse_attention_has_the_same_bits_in_any_chunks)
{
    static const struct sparse_case cases[] = {
        {{2, 24, 16, 0, 1, 40, 5, .index_size = 24}, mixed, .precision = 1},
        {{0, 16, 16, 7, 4, 6, 3, 16, TEAM(2, 0, 1, 3)}, mixed, .precision = 0},
    };
    try_cases(cases, COUNT_OF(cases), compare_bits);
}

/* Heads that do not fill a tile, and that take a second, short one. */
UNIT_TEST(on_a_gpu_sparse_attention_takes_any_heads_runs_and_cache)
{
    static const struct sparse_case cases[] = {
        {{3, 576, 512, 0, 1, 200, 64, .index_size = 128}, &late, .precision = 0},
        {{35, 576, 512, 0, 1, 70, 5, .index_size = 128}, &late, .precision = 1, .fp8_kv = true},
        {{8, 512, 512, 128, 4, 45, 33, .index_size = 128}, &late, .precision = 0, .fp8_kv = true},
        {{17, 512, 512, 20, .period = 128}, &late, .precision = 1},
        {{1, 512, 512, 0, .period = 1}, &very_late, .precision = 1, .deterministic = true},
        {{0, 576, 512, 0, 1, 260, 32, 128, TEAM(2, 0, 8, 17)}, &late, .precision = 1},
        {{0, 512, 512, 20, 4, 7, 3, 128, TEAM(3, 0, 2, 2, 3)}, short_ones, .precision = 0},
        {{0, 16, 16, 5, 4, 9, 2, 8, TEAM(2, 0, 1, 3)}, &long_runs, .precision = 1, .fp8_kv = true},
        {{0, 8, 8, 3, 4, 5, 1, 4, TEAM(2, 0, 1, 2)}, &many_rows, .precision = 2, .deterministic = true},
    };
    static const struct sparse_case tiled = {
        {2, 576, 512, 0, 1, 35, 4, .index_size = 128}, short_ones, .precision = 1};
    if (rig_subject_is_cpu())
        skip();
    try_cases(cases, COUNT_OF(cases), compare);
    try_cases(&tiled, 1, compare_bits);
}

int run_sparse_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sparse_attention_matches_the_reference),
        cmocka_unit_test(sparse_attention_in_a_team_matches_the_reference),
        cmocka_unit_test(sparse_attention_has_the_same_bits_in_any_chunks),
        cmocka_unit_test(on_a_gpu_sparse_attention_takes_any_heads_runs_and_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
