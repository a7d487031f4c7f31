/* Changes of heads, products by head, and the making of entries, which are read back in their public layout.
 */
#include "tests/unit/conformance/growth.h"

#include <stdlib.h>

static const struct growth_plan plan = {3, .rows = {{37, 17}, {30, 1}, {1, 2}}};

/* With vectors of its own for those that `change` has. */
static struct head_change with_vectors(struct rig *rig, struct head_change change)
{
    change.scale = change.scale ? rig_random_array(rig, (size_t)change.normed.count, 2, DTYPE_FLOAT32) : NULL;
    change.bias = change.bias ? rig_random_array(rig, (size_t)change.normed.count, 1, DTYPE_FLOAT32) : NULL;
    change.frequencies = rig_random_array(rig, (size_t)change.rotated.count / 2, 1, DTYPE_FLOAT32);
    return change;
}

static const float PRESENT[1];

/* As DeepSeek's latent vectors, its indexer's keys, V4's queries and its results; and a copy. */
static const struct head_change changes[] = {
    {72, {0, 64}, 0.01F, PRESENT, .rotated = {64, 8}, .amplitude = 1.25F, .adjacent_pairs = true},
    {27, {0, 27}, 0.01F, PRESENT, PRESENT, .rotated = {0, 10}, .amplitude = 1},
    {512, {0, 512}, .epsilon = 0.01F, .rotated = {448, 64}, .amplitude = 1, .adjacent_pairs = true},
    {40, .rotated = {32, 8}, .amplitude = 0.5F, .adjacent_pairs = true, .turns_back = true},
    {.size = 13},
};

struct call {
    struct growth growth;
    struct head_change change;
    struct head_product product;
    struct compressor compressor;
    int32_t heads;
    struct head_rows in;
    struct head_rows out;
};

/* With a gap after each head and after each row. */
static struct head_rows make_heads(struct rig *rig, int32_t rows, int32_t heads, int32_t size,
                                   enum dtype dtype)
{
    int32_t width = heads * (size + 8) + 16;
    return (struct head_rows){rig_random_array(rig, (size_t)rows * width, 2, dtype), width, size + 8, dtype};
}

static void record_heads(struct rig *rig, struct head_rows heads, int32_t rows)
{
    rig_record(rig, heads.values, (size_t)rows * heads.row_stride, heads.dtype);
}

static void change_heads(void *context, const struct batch *batch)
{
    const struct call *call = context;
    struct backend *backend = call->growth.rig->backend;
    backend->ops->change_heads(backend, batch, call->heads, &call->change, call->in, call->out);
}

/* In place, and from float32 to another matrix. */
static void run_change(struct rig *rig, const void *detail)
{
    const int32_t rows = 19;
    struct call call = {{.rig = rig}, .change = with_vectors(rig, *(const struct head_change *)detail)};
    for (call.heads = 1; call.heads <= 11; call.heads += 10) {
        call.out = make_heads(rig, rows, call.heads, call.change.size, rig->backend->activation_dtype);
        call.in =
            call.heads > 1 ? call.out : make_heads(rig, rows, call.heads, call.change.size, DTYPE_FLOAT32);
        rig_step_rows(rig, rows, change_heads, &call);
        record_heads(rig, call.out, rows);
    }
}

UNIT_TEST(changed_heads_match_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(changes); i++)
        for (size_t precision = 0; precision < 3; precision++)
            rig_compare((struct rig_shape){.precision = rig_precisions[precision]}, run_change, &changes[i],
                        2);
}

static void multiply(void *context, const struct batch *batch)
{
    const struct call *call = context;
    struct backend *backend = call->growth.rig->backend;
    backend->ops->multiply_by_heads(backend, batch->row_count, &call->product, call->in, call->out);
}

static void run_product(struct rig *rig, const void *detail)
{
    struct call call = {{.rig = rig}, .product = *(const struct head_product *)detail};
    struct head_product *product = &call.product;
    enum dtype dtype = rig->backend->activation_dtype;
    int32_t lines = product->lines.count;
    product->weight = rig_random_weight(
        rig,
        (struct weight_shape){product->heads * product->head_lines, product->columns, .read_by_heads = true},
        0.125F);
    for (int32_t rows = 1; rows <= 35; rows += 34) {
        call.in =
            make_heads(rig, rows, product->heads, product->to_columns ? lines : product->columns, dtype);
        call.out =
            make_heads(rig, rows, product->heads, product->to_columns ? product->columns : lines, dtype);
        rig_step_rows(rig, rows, multiply, &call);
        record_heads(rig, call.out, rows);
    }
}

/* Sizes that no vector divides, and GLM-5's. */
UNIT_TEST(products_by_head_match_the_reference)
{
    static const struct head_product products[] = {{NULL, 3, 23, {0, 10}, 22, true},
                                                   {NULL, 3, 23, {10, 13}, 22, false},
                                                   {NULL, 2, 448, {0, 192}, 512, true},
                                                   {NULL, 2, 448, {192, 256}, 512, false}};
    for (size_t i = 0; i < COUNT_OF(products); i++)
        rig_compare((struct rig_shape){rig_precisions[(i + 2) % 3], .hidden_size = 512}, run_product,
                    &products[i], 2);
}

struct entry_case {
    const struct head_change *change;
    int32_t period; /* of 1 for entries that are stored as they come */
    bool overlaps;
};

static void make_entries(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct compressor *compressor = &call->compressor;
    struct backend *backend = call->growth.rig->backend;
    if (compressor->entries.layout.period == 1) {
        backend->ops->store_entries(backend, batch, &compressor->change, call->in, &compressor->entries);
        return;
    }
    backend->ops->store_entries(backend, batch, &(struct head_change){.size = call->in.row_stride}, call->in,
                                &compressor->inputs);
    backend->ops->compress_entries(backend, batch, compressor);
}

/* With its padding. */
static void record_entry(struct rig *rig, const struct entry_cache *cache, int32_t page, int32_t entry)
{
    char *host = memory_new(cache->stride, 1);
    size_t place = (size_t)(entry % entries_in_a_page(cache->layout));
    rig->ops->download(rig->backend, host, cache->pages + page * cache->stride, cache->stride);
    float scale = dtype_load(host + entry_scales_offset(cache->layout, cache->dtype), DTYPE_FLOAT32, place);
    for (size_t i = 0; i < ROUND_UP((size_t)cache->layout.width, ENTRY_ALIGNMENT); i++)
        ARRAY_PUSH(&rig->results, scale * dtype_load(host + place * entry_bytes(cache->layout, cache->dtype),
                                                     cache->dtype, i));
    free(host);
}

static void run_step(void *context)
{
    struct call *call = context;
    struct rig *rig = call->growth.rig;
    const struct entry_cache *cache = &call->compressor.entries;
    struct batch batch = batch_of_table(&call->growth.batch, cache->table);
    int32_t period = cache->layout.period;
    int32_t width = period == 1 ? cache->layout.width : call->compressor.inputs.layout.width;
    enum dtype dtype = period == 1 ? rig->backend->activation_dtype : DTYPE_FLOAT32;
    call->in = (struct head_rows){growth_matrix(&call->growth, 1, (struct range){0, width}, 1, dtype), width,
                                  0, dtype};
    rig_step(rig, &call->growth.batch, make_entries, call);
    for (int32_t row = 0; row < batch.row_count; row++)
        if ((batch.positions[row] + 1) % period == 0)
            record_entry(rig, cache, batch.kv_rows[row] / KV_PAGE_TOKENS, batch.positions[row] / period);
}

static void run_entries(struct rig *rig, const void *detail)
{
    const struct entry_case *tried = detail;
    struct call call = {growth_start(rig), .compressor = {.change = with_vectors(rig, *tried->change),
                                                          .overlaps = tried->overlaps}};
    int32_t size = tried->change->size;
    int32_t values = tried->overlaps ? 2 * size : size;
    call.compressor.entries =
        growth_entry_cache(&call.growth, (struct entry_layout){size, tried->period, false}, DIVIDED_TABLE);
    call.compressor.inputs =
        growth_entry_cache(&call.growth, (struct entry_layout){2 * values, 1, true}, WHOLE_TABLE);
    call.compressor.biases = rig_random_array(rig, (size_t)tried->period * values, 2, DTYPE_FLOAT32);
    growth_run(&call.growth, &plan, run_step, &call);
    growth_end(&call.growth);
}

UNIT_TEST(entries_match_the_reference)
{
    static const struct entry_case cases[] = {{&changes[0], 1, false},
                                              {&changes[1], 1, false},
                                              {&changes[0], 4, true},
                                              {&changes[1], 2, false},
                                              {&changes[2], 32, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (size_t precision = 0; precision < 3; precision++)
            rig_compare(growth_shape((struct rig_shape){.precision = rig_precisions[precision]}, &plan),
                        run_entries, &cases[i], 2);
}

int run_entry_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(changed_heads_match_the_reference),
        cmocka_unit_test(products_by_head_match_the_reference),
        cmocka_unit_test(entries_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
