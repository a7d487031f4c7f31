/* Latent attention. Two sequences grow over scattered pages, in long runs and in single rows. */
#include "tests/unit/conformance/rig.h"

#include <math.h>
#include <stdlib.h>

enum {
    SEQUENCES = 2,
    LONGEST = 280,
    SEQUENCE_PAGES = DIVIDE_UP(LONGEST, KV_PAGE_TOKENS),
    PAGES = 37, /* a prime above SEQUENCES * SEQUENCE_PAGES */
    MAX_ROWS = 420,
};

/* Rows per sequence in each step. */
struct schedule {
    int steps;
    int32_t rows[4][SEQUENCES];
    bool starts_unseen; /* the first step only fills the pool, which saves the reference its time */
};

/* Both end at 280 and 19 tokens. */
static const struct schedule mixed = {4, .rows = {{37, 17}, {240, 1}, {1, 1}, {2, 0}}};
static const struct schedule other = {2, .rows = {{257, 1}, {23, 18}}};
/* Few rows, whose long context a GPU splits over blocks. */
static const struct schedule late = {3, {{275, 30}, {1, 1}, {2, 3}}, .starts_unseen = true};
/* Together the contexts are longer than the MAX_ROWS tokens that a GPU expands at once. The second is cut
 * after the keys of its first 128 rows. */
static const struct schedule long_pair = {2, {{80, 1}, {200, 195}}, .starts_unseen = true};
/* A run that a GPU absorbs comes before one that it expands. */
static const struct schedule short_and_long = {2, {{5, 9}, {3, 192}}, .starts_unseen = true};

struct call {
    struct rig *rig;
    struct latent_shape shape;
    struct latent *latent;
    struct latent_layer layer;
    float *frequencies;
    float *rotations;
    void *compressed;
    void *query_in;
    void *queries;
    void *out;
    bool only_stores;
    /* In host memory, each [SEQUENCES, LONGEST] rows. */
    float *all_compressed;
    float *all_queries;
    float *outputs;
};

static void attend(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->rope_rotations(rig->backend, batch, call->shape.rotated, call->frequencies, 1, call->rotations);
    rig->ops->latent_store(rig->backend, batch, call->latent, &call->layer, call->compressed, call->query_in);
    if (!call->only_stores)
        rig->ops->latent_attention(rig->backend, batch, call->latent, &call->layer, call->queries, call->out);
}

static size_t query_width(const struct latent_shape *shape)
{
    return (size_t)shape->heads * (shape->unrotated + shape->rotated);
}

static struct call make_call(struct rig *rig, struct latent_shape shape)
{
    struct head_layout heads = latent_cached_heads(&shape);
    struct call call = {rig, shape, .latent = rig->ops->latent_create(rig->backend, shape)};
    call.frequencies = rig_random_array(rig, (size_t)shape.rotated / 2, 1, DTYPE_FLOAT32);
    call.rotations = rig_random_array(rig, (size_t)MAX_ROWS * shape.rotated, 1, DTYPE_FLOAT32);
    call.layer = (struct latent_layer){.epsilon = 0.01F,
                                       .score_scale = 2 / sqrtf((float)(shape.unrotated + shape.rotated)),
                                       .rotations = call.rotations,
                                       .pool = rig->ops->kv_pool_create(rig->backend, &heads, 2, PAGES),
                                       .layer = 1};
    assert_true(call.latent && call.layer.pool);
    call.layer.query_scale =
        shape.query_rank ? rig_random_array(rig, (size_t)shape.query_rank, 2, DTYPE_FLOAT32) : NULL;
    call.layer.latent_scale = rig_random_array(rig, (size_t)shape.rank, 2, DTYPE_FLOAT32);
    struct weight_shape expansion = {shape.heads * (shape.unrotated + shape.value_size), shape.rank,
                                     .read_by_heads = true};
    call.layer.expansion = rig_random_weight(rig, expansion, shape.rank > 64 ? 0.0625F : 0.25F);
    size_t rows = (size_t)SEQUENCES * LONGEST;
    call.all_compressed = rig_random(rig, rows * latent_compressed_width(&shape), 2);
    call.all_queries = rig_random(rig, rows * query_width(&shape), 2);
    call.outputs = memory_new(rows * shape.heads * shape.value_size, sizeof *call.outputs);
    return call;
}

static void run_step(struct call *call, const int32_t *rows, int32_t *lengths)
{
    struct rig *rig = call->rig;
    int32_t positions[MAX_ROWS];
    int32_t kv_rows[MAX_ROWS];
    size_t places[MAX_ROWS] = {0};
    int32_t pages[SEQUENCES * SEQUENCE_PAGES];
    struct batch_run runs[SEQUENCES];
    struct batch batch = {.page_count = COUNT_OF(pages),
                          .tokens = positions,
                          .positions = positions,
                          .kv_rows = kv_rows,
                          .runs = runs,
                          .pages = pages};
    for (int32_t i = 0; i < batch.page_count; i++)
        pages[i] = i * 23 % PAGES;
    for (int32_t sequence = 0; sequence < SEQUENCES && rows[sequence] > 0; sequence++) {
        runs[batch.run_count++] =
            (struct batch_run){batch.row_count, rows[sequence], lengths[sequence], sequence * SEQUENCE_PAGES};
        for (int32_t i = 0; i < rows[sequence]; i++, batch.row_count++) {
            int32_t position = positions[batch.row_count] = lengths[sequence]++;
            kv_rows[batch.row_count] =
                pages[sequence * SEQUENCE_PAGES + position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS +
                position % KV_PAGE_TOKENS;
            places[batch.row_count] = (size_t)sequence * LONGEST + position;
        }
    }
    enum dtype dtype = rig->backend->activation_dtype;
    size_t count = (size_t)batch.row_count;
    size_t width = (size_t)call->shape.heads * call->shape.value_size;
    call->compressed =
        rig_upload_rows(rig, call->all_compressed, (size_t)latent_compressed_width(&call->shape), places,
                        batch.row_count, dtype);
    call->queries =
        rig_upload_rows(rig, call->all_queries, query_width(&call->shape), places, batch.row_count, dtype);
    call->query_in = rig_random_array(rig, count * call->shape.query_rank, 1, dtype);
    call->out = rig_random_array(rig, count * width, 1, dtype);
    rig_step(rig, &batch, attend, call);
    rig_record(rig, call->query_in, count * call->shape.query_rank, dtype);
    if (call->only_stores)
        return;
    size_t first = rig->results.count;
    rig_record(rig, call->out, count * width, dtype);
    for (size_t row = 0; row < count; row++)
        memcpy(call->outputs + places[row] * width, rig->results.items + first + row * width,
               width * sizeof(float));
}

/* Returns the outputs by sequence and position. */
static float *run_schedule(struct rig *rig, struct latent_shape shape, const struct schedule *schedule)
{
    struct call call = make_call(rig, shape);
    int32_t lengths[SEQUENCES] = {0};
    rig->reads_kv = true;
    for (int step = 0; step < schedule->steps; step++) {
        call.only_stores = step == 0 && schedule->starts_unseen;
        run_step(&call, schedule->rows[step], lengths);
    }
    free(call.all_compressed);
    free(call.all_queries);
    return call.outputs;
}

struct latent_case {
    struct latent_shape shape;
    const struct schedule *schedule;
    int precision;
    bool fp8_kv;
};

static void run_case(struct rig *rig, const void *detail)
{
    const struct latent_case *tried = detail;
    free(run_schedule(rig, tried->shape, tried->schedule));
}

/* Sizes that no vector divides, and DeepSeek's. */
static const struct latent_case cases[] = {
    {{3, 0, 22, 6, 10, 13, .adjacent_pairs = false}, &mixed, .precision = 2},
    {{5, 40, 32, 8, 24, 16, .adjacent_pairs = true}, &mixed, .precision = 1},
    {{1, 64, 512, 64, 128, 128, .adjacent_pairs = true}, &mixed, .precision = 0},
};

static struct rig_shape shape_for(const struct latent_case *tried)
{
    return (struct rig_shape){rig_precisions[tried->precision], .hidden_size = 512, .max_rows = MAX_ROWS,
                              .max_context = LONGEST, .fp8_kv = tried->fp8_kv};
}

UNIT_TEST(latent_attention_matches_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(shape_for(&cases[i]), run_case, &cases[i], 8);
}

static void assert_same_bits_in_any_chunks(struct latent_case tried)
{
    struct rig rigs[2];
    float *outputs[2];
    struct rig_shape shape = shape_for(&tried);
    shape.deterministic = true;
    for (int turn = 0; turn < 2; turn++) {
        rig_open(&rigs[turn], rig_subject, shape);
        outputs[turn] = run_schedule(&rigs[turn], tried.shape, turn ? &other : &mixed);
    }
    assert_memory_equal(outputs[0], outputs[1],
                        sizeof(float) * SEQUENCES * LONGEST * tried.shape.heads * tried.shape.value_size);
    for (int turn = 0; turn < 2; turn++) {
        free(outputs[turn]);
        rig_close(&rigs[turn]);
    }
}

UNIT_TEST(latent_attention_has_the_same_bits_in_any_chunks)
{
    struct latent_case tried = cases[1];
    assert_same_bits_in_any_chunks(tried);
    tried.fp8_kv = true;
    assert_same_bits_in_any_chunks(tried);
}

/* Heads that do not fill a tile, that fill a decoding tile, and that take a second, short slice. */
UNIT_TEST(on_a_gpu_latent_attention_takes_any_heads_runs_and_pool)
{
    static const struct latent_case tiled[] = {
        {{3, 0, 512, 64, 128, 128, .adjacent_pairs = false}, &late, .precision = 1, .fp8_kv = true},
        {{16, 24, 512, 64, 128, 128, .adjacent_pairs = true}, &late, .precision = 0, .fp8_kv = true},
        {{35, 24, 512, 64, 128, 128, .adjacent_pairs = true}, &late, .precision = 1},
        {{2, 24, 512, 64, 128, 128, .adjacent_pairs = true}, &long_pair, .precision = 1},
        {{1, 24, 512, 64, 128, 128, .adjacent_pairs = true}, &short_and_long, .precision = 0, .fp8_kv = true},
        {{3, 5, 22, 6, 10, 13, .adjacent_pairs = true}, &late, .precision = 2, .fp8_kv = true},
    };
    if (rig_subject_is_cpu())
        skip();
    for (size_t i = 0; i < COUNT_OF(tiled); i++)
        rig_compare(shape_for(&tiled[i]), run_case, &tiled[i], 8);
}

UNIT_TEST(on_a_gpu_latent_tiles_have_the_same_bits_in_any_chunks)
{
    if (rig_subject_is_cpu())
        skip();
    assert_same_bits_in_any_chunks(cases[2]);
}

int run_latent_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(latent_attention_matches_the_reference),
        cmocka_unit_test(latent_attention_has_the_same_bits_in_any_chunks),
        cmocka_unit_test(on_a_gpu_latent_attention_takes_any_heads_runs_and_pool),
        cmocka_unit_test(on_a_gpu_latent_tiles_have_the_same_bits_in_any_chunks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
