/* RoPE, the KV write and attention together, since a pool can only be read through attention. Three sequences
 * grow in chunks over scattered pages. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

enum {
    SEQUENCES = 3,
    LONGEST = 290,
    SEQUENCE_PAGES = DIVIDE_UP(LONGEST, KV_PAGE_TOKENS),
    HALF_PAGES = 67, /* of the pool; a prime above SEQUENCES * SEQUENCE_PAGES */
    MAX_ROWS = 320,
    LAYERS = 2,
    BESIDE_WINDOW = 40,
};

/* Rows per sequence in each step. Both end at 290, 18 and 2 tokens. */
struct schedule {
    int steps;
    int32_t rows[6][SEQUENCES];
};

static const struct schedule mixed = {5, {{250, 15, 0}, {38, 1, 0}, {1, 1, 1}, {0, 1, 0}, {1, 0, 1}}};
static const struct schedule other = {6,
                                      {{1, 0, 2}, {254, 0, 0}, {1, 0, 0}, {1, 0, 0}, {4, 0, 0}, {29, 18, 0}}};

/* All zeros is a Llama's attention. */
struct features {
    int32_t window;
    float cap;
    int32_t unrotated; /* which comes with an amplitude other than 1 */
    bool moves;        /* after each step, all pages are copied to the other half of the pool */
    /* NULL, or the heads of a second kind of attention that runs in the same steps. */
    const struct head_layout *beside;
    /* That kind uses a view of the first one's pool, and a second page table that starts at its window. */
    bool shares_pool;
    bool chunked;
    bool sinks; /* which come with a scale of the output */
    bool adjacent_pairs;
    /* The checkpoint has scales for an FP8 pool, and some tokens' keys and values are far outside its range.
     */
    bool scaled;
};

struct call {
    struct rig *rig;
    struct features features;
    struct head_layout heads;
    struct attention_kind *kind;
    struct call *beside;
    float *frequencies;
    float *rotations;
    struct attention_rule rule;
    struct kv_pool *pool;
    int32_t layer; /* the pool's last */
    int32_t table;
    int32_t first_page; /* of the half that is in use */
    void *qkv;
    void *other_qkv;
    void *out;
};

static void attend(void *context, const struct batch *whole)
{
    for (const struct call *call = context; call; call = call->beside) {
        struct batch own = batch_of_table(whole, call->table);
        const struct batch *batch = &own;
        const struct rig *rig = call->rig;
        int32_t size = call->heads.head_size;
        rig->ops->rope_rotations(rig->backend, batch, size - call->features.unrotated, call->frequencies,
                                 call->features.unrotated ? 1.125F : 1, call->rotations);
        if (call->features.scaled)
            rig->ops->normalize_and_store(rig->backend, batch, call->kind, &call->heads,
                                          &(struct head_norms){.stored = call->rule.stored}, call->rotations,
                                          call->qkv, call->pool, call->layer);
        else
            rig->ops->rope_and_store(rig->backend, batch, call->kind, call->rotations, call->qkv, call->pool,
                                     call->layer);
        /* The neighboring layer must leave those alone. */
        if (call != context)
            rig->ops->rope_and_store(rig->backend, batch, call->kind, call->rotations, call->other_qkv,
                                     call->pool, call->layer - 1);
        rig->ops->attention(rig->backend, batch, call->kind, call->qkv, call->pool, call->layer, call->rule,
                            call->out);
    }
}

static int32_t in_other_half(int32_t page)
{
    return (page + HALF_PAGES) % (2 * HALF_PAGES);
}

static void add_second_table(struct batch *batch, int32_t *pages, int32_t *kv_rows, int32_t *page_shifts)
{
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        int32_t first = MAX(run->first_position + 1 - BESIDE_WINDOW, 0) / KV_PAGE_TOKENS;
        for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++) {
            page_shifts[batch->row_count + row] = batch->page_count - first - run->first_page;
            kv_rows[batch->row_count + row] =
                in_other_half(kv_rows[row] / KV_PAGE_TOKENS) * KV_PAGE_TOKENS + kv_rows[row] % KV_PAGE_TOKENS;
        }
        for (int32_t page = first; page * KV_PAGE_TOKENS < run->first_position + run->row_count; page++)
            pages[batch->page_count++] = in_other_half(pages[run->first_page + page]);
    }
    batch->page_shifts = page_shifts;
}

/* `inputs` and `outputs` are [SEQUENCES, LONGEST] rows. */
static void run_step(struct call *call, const int32_t *rows, int32_t *lengths, const float *inputs,
                     float *outputs)
{
    struct rig *rig = call->rig;
    const struct head_layout *heads = &rig->shape.heads;
    size_t out_width = (size_t)heads->queries.count * head_value_size(heads);
    size_t in_width = (size_t)qkv_width(heads);
    int32_t positions[MAX_ROWS];
    int32_t kv_rows[2 * MAX_ROWS];
    int32_t page_shifts[2 * MAX_ROWS] = {0};
    size_t places[MAX_ROWS] = {0};
    int32_t pages[2 * SEQUENCES * SEQUENCE_PAGES];
    struct batch_run runs[SEQUENCES];
    struct batch batch = {
        .tokens = positions, .positions = positions, .kv_rows = kv_rows, .runs = runs, .pages = pages};
    float *qkv = memory_new(MAX_ROWS * in_width, sizeof *qkv);

    for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        if (rows[sequence] == 0)
            continue;
        const int32_t *table = pages + batch.page_count;
        runs[batch.run_count++] =
            (struct batch_run){batch.row_count, rows[sequence], lengths[sequence], batch.page_count};
        for (int32_t page = 0; page * KV_PAGE_TOKENS < lengths[sequence] + rows[sequence]; page++)
            pages[batch.page_count++] =
                call->first_page + (sequence * SEQUENCE_PAGES + page) * 23 % HALF_PAGES;
        for (int32_t i = 0; i < rows[sequence]; i++, batch.row_count++) {
            int32_t position = positions[batch.row_count] = lengths[sequence]++;
            kv_rows[batch.row_count] =
                table[position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
            places[batch.row_count] = (size_t)sequence * LONGEST + position;
            memcpy(qkv + batch.row_count * in_width, inputs + places[batch.row_count] * in_width,
                   in_width * sizeof *qkv);
        }
    }
    if (call->features.shares_pool)
        add_second_table(&batch, pages, kv_rows, page_shifts);
    enum dtype dtype = rig->backend->activation_dtype;
    call->qkv = rig_upload(rig, qkv, batch.row_count * in_width, dtype);
    call->out = rig_upload(rig, qkv, batch.row_count * out_width, dtype);
    struct call *beside = call->beside;
    size_t beside_count =
        beside ? (size_t)batch.row_count * beside->heads.queries.count * beside->heads.head_size : 0;
    if (beside) {
        beside->qkv = rig_random_array(rig, (size_t)batch.row_count * qkv_width(&beside->heads), 2, dtype);
        beside->other_qkv =
            rig_random_array(rig, (size_t)batch.row_count * qkv_width(&beside->heads), 2, dtype);
        beside->out = rig_random_array(rig, beside_count, 1, dtype);
    }
    rig_step(rig, &batch, attend, call);
    if (beside)
        rig_record(rig, beside->out, beside_count, dtype);

    size_t first = rig->results.count;
    rig_record(rig, call->out, batch.row_count * out_width, dtype);
    for (int32_t row = 0; row < batch.row_count; row++)
        memcpy(outputs + places[row] * out_width, rig->results.items + first + row * out_width,
               out_width * sizeof *outputs);
    free(qkv);
}

static void move_pages(struct call *call)
{
    struct page_copy copies[HALF_PAGES];
    for (int32_t i = 0; i < HALF_PAGES; i++)
        copies[i] = (struct page_copy){call->first_page + i, HALF_PAGES - call->first_page + i};
    call->rig->ops->kv_pool_copy(call->rig->backend, call->pool, copies, HALF_PAGES);
    call->first_page = HALF_PAGES - call->first_page;
}

static struct call make_call(struct rig *rig, struct head_layout heads, struct features features)
{
    size_t size = (size_t)heads.head_size;
    float *frequencies = memory_new(size / 2, sizeof *frequencies);
    for (size_t i = 0; 2 * i < size; i++)
        frequencies[i] =
            rig->backend->kv_dtype == DTYPE_FP8 ? 0 : powf(10000, -2.0F * (float)i / (float)size);
    struct call call = {rig, features, heads,
                        .frequencies = rig_upload(rig, frequencies, size / 2, DTYPE_FLOAT32)};
    free(frequencies);
    call.rotations = rig_random_array(rig, MAX_ROWS * size, 1, DTYPE_FLOAT32);
    call.kind = rig->ops->attention_kind_create(
        rig->backend,
        (struct attention_shape){heads, features.unrotated, features.window > 0,
                                 .caps_scores = features.cap > 0, .has_sinks = features.sinks,
                                 .has_chunks = features.chunked, .adjacent_pairs = features.adjacent_pairs});
    call.rule = (struct attention_rule){2 / sqrtf((float)size), features.cap, features.window,
                                        .chunked = features.chunked};
    if (features.sinks) {
        call.rule.sinks = rig_random_array(rig, (size_t)heads.queries.count, 8, DTYPE_FLOAT32);
        call.rule.output_scale = 0.707F;
    }
    if (features.scaled)
        call.rule.stored = (struct kv_scales){rig_upload(rig, &(float){0.25F}, 1, DTYPE_FLOAT32),
                                              rig_upload(rig, &(float){8}, 1, DTYPE_FLOAT32)};
    call.pool = rig->ops->kv_pool_create(rig->backend, &heads, LAYERS, 2 * HALF_PAGES);
    call.layer = LAYERS - 1;
    assert_true(call.kind && call.pool);
    return call;
}

static void share_pool(struct call *call, const struct call *owner)
{
    const struct rig *rig = call->rig;
    call->pool = rig->ops->kv_pool_view(rig->backend, owner->pool, &call->heads);
    assert_non_null(call->pool);
    size_t side_by_side = rig->ops->kv_page_bytes(rig->backend, &owner->heads) /
                          rig->ops->kv_page_bytes(rig->backend, &call->heads);
    call->layer = LAYERS * (int32_t)side_by_side - 1;
    call->table = 1;
}

/* Returns the outputs by sequence and position. */
static float *run_schedule(struct rig *rig, const struct schedule *schedule, const struct features *features)
{
    const struct head_layout *heads = &rig->shape.heads;
    size_t size = (size_t)heads->head_size;
    struct call call = make_call(rig, *heads, *features);
    struct call beside;
    if (features->beside) {
        beside =
            make_call(rig, *features->beside, (struct features){.window = BESIDE_WINDOW, .unrotated = 4});
        call.beside = &beside;
        if (features->shares_pool)
            share_pool(&beside, &call);
    }
    rig->reads_kv = true;

    size_t width = (size_t)qkv_width(heads);
    size_t query_width = size * heads->queries.count;
    float *inputs = rig_random(rig, width * SEQUENCES * LONGEST, 2);
    /* The scores keep their size, and the values of every third token are small instead. */
    for (size_t i = 0; features->scaled && i < width * SEQUENCES * LONGEST; i++) {
        bool is_value = i % width >= query_width + size * heads->kv.count;
        inputs[i] *= i % width < query_width ? 0x1p-10F : is_value && i / width % 3 == 0 ? 0x1p-10F : 0x1p10F;
    }
    float *outputs = memory_new(size * SEQUENCES * LONGEST * heads->queries.count, sizeof *outputs);
    int32_t lengths[SEQUENCES] = {0};
    for (int step = 0; step < schedule->steps; step++) {
        run_step(&call, schedule->rows[step], lengths, inputs, outputs);
        if (features->moves)
            move_pages(&call);
    }
    free(inputs);
    return outputs;
}

static void run_mixed(struct rig *rig, const void *features)
{
    free(run_schedule(rig, &mixed, features));
}

/* Each with one of the precisions. The first two are the uneven halves of nine heads over three. */
static const struct {
    struct head_layout heads;
    int precision;
    struct features features;
} layouts[] = {
    {{{0, 5}, {0, 2}, 3, 64, 0}, 0, {0}},
    {{{5, 4}, {1, 2}, 3, 24, 0}, 2, {0}},
    {{{0, 1}, {0, 1}, 1, 64, 0}, 1, {.window = 21, .cap = 4, .unrotated = 16}},
    {{{0, 2}, {0, 1}, 2, 16, 0}, 2, {.window = 150, .cap = 4, .unrotated = 6}},
    {{{2, 1}, {2, 1}, 1, 96, 0}, 1, {0}},
    {{{0, 2}, {0, 1}, 4, 128, 0}, 0, {0}},
    {{{0, 1}, {0, 1}, 1, 256, 0}, 1, {0}},
    {{{0, 7}, {0, 1}, 7, 6, 0}, 0, {0}},
    {{{0, 3}, {0, 1}, 3, 96, 0}, 1, {.window = 1, .unrotated = 96}},
    {{{0, 1}, {0, 1}, 1, 256, 0}, 1, {.window = 270}},
    {{{1, 3}, {0, 2}, 2, 64, 0}, 0, {.window = 100, .chunked = true, .adjacent_pairs = true}},
    {{{0, 2}, {0, 1}, 2, 40, 22}, 2, {.sinks = true, .unrotated = 28, .adjacent_pairs = true}},
    {{{0, 2}, {0, 1}, 2, 192, 64}, 1, {.window = 129, .sinks = true, .unrotated = 128}},
    {{{0, 1}, {0, 1}, 1, 512, 0}, 0, {0}},
};

enum {
    CHUNKED_LAYOUT = 10, /* the next two have narrower values */
};

static struct rig_shape shape_for(size_t layout)
{
    return (struct rig_shape){rig_precisions[layouts[layout].precision], .max_rows = MAX_ROWS,
                              .max_context = LONGEST, .heads = layouts[layout].heads};
}

UNIT_TEST(attention_matches_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        rig_compare(shape_for(i), run_mixed, &layouts[i].features, 8);
}

/* On a GPU the first pair needs tiles of two sizes, and of the second only one has tensor-core kernels. */
UNIT_TEST(two_kinds_of_attention_run_in_one_step)
{
    static const struct head_layout others[] = {{{0, 4}, {0, 1}, 4, 64, 0}, {{0, 2}, {0, 2}, 1, 12, 0}};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        rig_compare(shape_for(4), run_mixed, &(struct features){.beside = &others[i]}, 8);
}

/* Of a page of two heads of 96, the first view fills all, and the others leave a part over. */
UNIT_TEST(a_view_with_a_table_of_its_own_gives_the_bits_of_a_pool_of_its_own)
{
    static const struct head_layout others[] = {
        {{0, 2}, {0, 1}, 2, 64, 0}, {{0, 1}, {0, 1}, 1, 128, 0}, {{0, 2}, {0, 2}, 1, 20, 0}};
    const struct subject *subjects[] = {rig_subject, &rig_reference};
    struct rig_shape shape = shape_for(4);
    shape.heads = (struct head_layout){{0, 2}, {0, 2}, 1, 96, 0};
    for (size_t i = 0; i <= COUNT_OF(others); i++) {
        struct rig rigs[2];
        for (int shares = 0; shares < 2; shares++) {
            shape.page_tables = 1 + shares;
            rig_open(&rigs[shares], subjects[i / COUNT_OF(others)], shape);
            run_mixed(&rigs[shares], &(struct features){.beside = &others[MIN(i, COUNT_OF(others) - 1)],
                                                        .shares_pool = shares});
        }
        assert_memory_equal(rigs[1].results.items, rigs[0].results.items,
                            rigs[0].results.count * sizeof(float));
        rig_close(&rigs[0]);
        rig_close(&rigs[1]);
    }
}

/* These keys are not rotated, since a last bit could send one to the next FP8 value. */
UNIT_TEST(attention_over_fp8_matches_the_reference)
{
    /* Only a GPU has a kernel for each head size. */
    for (size_t i = 2; i < (rig_subject_is_cpu() ? 4 : 8); i++) {
        struct rig_shape shape = shape_for(i);
        shape.fp8_kv = true;
        rig_compare(shape, run_mixed, &layouts[i].features, 8);
    }
}

UNIT_TEST(an_fp8_pool_takes_the_scales_of_a_checkpoint_and_clamps_nothing)
{
    for (size_t i = CHUNKED_LAYOUT; i < CHUNKED_LAYOUT + 3; i++) {
        struct rig_shape shape = shape_for(i);
        struct features features = layouts[i].features;
        shape.fp8_kv = features.scaled = true;
        features.unrotated = shape.heads.head_size;
        rig_compare(shape, run_mixed, &features, 8);
    }
}

/* Groups of 17 and 1 heads: the first needs two tensor-core tiles, and the other leaves its second empty. */
UNIT_TEST(on_a_gpu_a_group_of_heads_may_be_larger_than_a_tile)
{
    if (rig_subject_is_cpu())
        skip();
    struct rig_shape shape = shape_for(4);
    shape.heads = (struct head_layout){{1, 18}, {0, 2}, 18, 64, 0};
    rig_compare(shape, run_mixed, &(struct features){.window = 200}, 8);
}

UNIT_TEST(on_a_cpu_attention_has_the_same_bits_in_any_chunks)
{
    static const size_t tried[] = {0, 1, 2, 3, CHUNKED_LAYOUT, CHUNKED_LAYOUT + 1};
    for (size_t turn = 0; turn < COUNT_OF(tried); turn++) {
        size_t i = tried[turn];
        struct rig first;
        struct rig second;
        rig_open(&first, rig_subject, shape_for(i));
        if (!first.backend->host_memory) {
            rig_close(&first);
            skip();
            return;
        }
        rig_open(&second, rig_subject, shape_for(i));
        float *wanted = run_schedule(&first, &mixed, &layouts[i].features);
        float *got = run_schedule(&second, &other, &layouts[i].features);
        assert_memory_equal(got, wanted,
                            sizeof(float) * SEQUENCES * LONGEST * layouts[i].heads.queries.count *
                                head_value_size(&layouts[i].heads));
        free(wanted);
        free(got);
        rig_close(&first);
        rig_close(&second);
    }
}

UNIT_TEST(a_copied_page_serves_as_the_original_did)
{
    const struct subject *subjects[] = {rig_subject, &rig_reference};
    struct rig_shape shape = {rig_precisions[0], .max_rows = MAX_ROWS, .max_context = LONGEST,
                              .heads = {{0, 2}, {0, 2}, 1, 6, 0}};
    for (size_t i = 0; i < COUNT_OF(subjects); i++) {
        struct rig rigs[2];
        for (int moves = 0; moves < 2; moves++) {
            rig_open(&rigs[moves], subjects[i], shape);
            run_mixed(&rigs[moves], &(struct features){.moves = moves});
        }
        assert_memory_equal(rigs[1].results.items, rigs[0].results.items,
                            rigs[0].results.count * sizeof(float));
        rig_close(&rigs[0]);
        rig_close(&rigs[1]);
    }
}

int run_attention_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_matches_the_reference),
        cmocka_unit_test(two_kinds_of_attention_run_in_one_step),
        cmocka_unit_test(a_view_with_a_table_of_its_own_gives_the_bits_of_a_pool_of_its_own),
        cmocka_unit_test(a_copied_page_serves_as_the_original_did),
        cmocka_unit_test(attention_over_fp8_matches_the_reference),
        cmocka_unit_test(an_fp8_pool_takes_the_scales_of_a_checkpoint_and_clamps_nothing),
        cmocka_unit_test(on_a_gpu_a_group_of_heads_may_be_larger_than_a_tile),
        cmocka_unit_test(on_a_cpu_attention_has_the_same_bits_in_any_chunks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
