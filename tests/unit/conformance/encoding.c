/* The operations of encoders and of forward-only tasks. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

enum {
    HEADS = 2,
    MOST_ROWS = 540,
    WIDTH = 72, /* the rig's hidden size is another */
};

struct call {
    struct rig *rig;
    struct head_layout heads;
    struct norm norm;
    struct pointwise change;
    enum pooling pooling;
    struct pooled_columns pooled;
    void *in;
    void *out;
    float *kept;
};

/* Submits runs of these lengths, which end with a 0, and returns their rows. */
static int32_t step_runs(struct call *call, const int32_t *lengths, struct batch batch,
                         forward_function forward)
{
    static const int32_t zeros[MOST_ROWS];
    struct batch_run runs[8];
    for (; lengths[batch.run_count]; batch.row_count += lengths[batch.run_count++])
        runs[batch.run_count] =
            (struct batch_run){.first_row = batch.row_count, .row_count = lengths[batch.run_count]};
    batch.runs = runs;
    batch.tokens = batch.positions = batch.kv_rows = zeros;
    rig_step(call->rig, &batch, forward, call);
    return batch.row_count;
}

static void attend(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->whole_attention(call->rig->backend, batch, call->in, &call->heads, 0.25F, call->out);
}

static void record_attention(struct rig *rig, const float *qkv, const int32_t *lengths, size_t rows)
{
    int32_t size = rig->options.whole_runs.head_size;
    enum dtype dtype = rig->backend->activation_dtype;
    struct call call = {.rig = rig,
                        .heads = {{1, HEADS}, {1, HEADS}, 1, size},
                        .in = rig_upload(rig, qkv, rows * 3 * HEADS * size, dtype),
                        .out = rig_random_array(rig, rows * HEADS * size, 1, dtype)};
    assert_int_equal(step_runs(&call, lengths, (struct batch){0}, attend), rows);
    rig_record(rig, call.out, rows * HEADS * size, dtype);
}

static struct rig_shape encoder_shape(struct precision precision, int32_t head_size)
{
    return (struct rig_shape){precision, .max_rows = MOST_ROWS, .hidden_size = WIDTH,
                              .whole_runs = {MOST_ROWS, head_size}};
}

struct attention_case {
    int32_t head_size;
    int32_t rows;
    int32_t lengths[8];
};

static void run_attention(struct rig *rig, const void *detail)
{
    const struct attention_case *test = detail;
    float *qkv = rig_random(rig, (size_t)test->rows * 3 * HEADS * test->head_size, 2);
    record_attention(rig, qkv, test->lengths, (size_t)test->rows);
    free(qkv);
}

UNIT_TEST(attention_over_whole_runs_matches_the_reference)
{
    static const struct attention_case cases[] = {
        {32, 151, {1, 64, 7, 33, 2, 32, 12}},
        {64, 82, {17, 65}},
        {72, 38, {35, 3}},
        {6, 203, {5, 198}},
        {96, 20, {20}},
        {16, 530, {530}}, /* longer than the span of keys that a CPU takes at once */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rig_compare(encoder_shape(rig_precisions[i % 2], cases[i].head_size), run_attention, &cases[i], 2);
        rig_compare(encoder_shape(rig_precisions[2], cases[i].head_size), run_attention, &cases[i], 2);
    }
}

UNIT_TEST(a_whole_run_has_the_same_bits_beside_any_other)
{
    enum {
        SIZE = 32,
        BEFORE = 45,
        OWN = 37,
        ROWS = BEFORE + OWN + 3
    };
    for (size_t precision = 1; precision <= 2; precision++) {
        struct rig rig;
        rig_open(&rig, rig_subject, encoder_shape(rig_precisions[precision], SIZE));
        size_t row = (size_t)HEADS * SIZE;
        float *qkv = rig_random(&rig, 3 * row * ROWS, 2);
        record_attention(&rig, qkv + 3 * row * BEFORE, (int32_t[]){OWN, 0}, OWN);
        record_attention(&rig, qkv, (int32_t[]){BEFORE, OWN, 3, 0}, ROWS);
        assert_memory_equal(rig.results.items, rig.results.items + (OWN + BEFORE) * row,
                            OWN * row * sizeof(float));
        free(qkv);
        rig_close(&rig);
    }
}

static void add_types_and_normalize(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->add_rows(rig->backend, batch->row_count, WIDTH, call->kept, call->in, DTYPE_FLOAT32,
                       batch->token_types);
    rig->ops->sum_and_normalize(rig->backend, batch->row_count, call->in, call->kept, &call->norm, call->out);
    rig->ops->add_rows(rig->backend, batch->row_count, WIDTH, call->out, call->pooled.values,
                       rig->backend->activation_dtype, NULL);
}

static void run_post_norm(struct rig *rig, const void *unused)
{
    (void)unused;
    static const int32_t types[] = {0, 1, 1, 0, 1};
    size_t count = COUNT_OF(types) * WIDTH;
    enum dtype dtype = rig->backend->activation_dtype;
    struct call call = {.rig = rig, .norm = {.epsilon = 1e-12F, .width = WIDTH, .replaces_residual = true}};
    call.norm.scale = rig_random_array(rig, WIDTH, 2, DTYPE_FLOAT32);
    call.norm.bias = rig_random_array(rig, WIDTH, 1, DTYPE_FLOAT32);
    call.in = rig_random_array(rig, count, 1, DTYPE_FLOAT32);
    call.kept = rig_random_array(rig, count, 1, DTYPE_FLOAT32);
    call.out = rig_random_array(rig, count, 1, dtype);
    call.pooled.values = rig_random_array(rig, count, 1, dtype);
    step_runs(&call, (int32_t[]){3, 2, 0}, (struct batch){.token_types = types}, add_types_and_normalize);
    rig_record(rig, call.kept, count, DTYPE_FLOAT32);
    rig_record(rig, call.out, count, dtype);
}

UNIT_TEST(added_rows_and_a_post_norm_of_another_width_match_the_reference)
{
    for (size_t precision = 0; precision <= 2; precision++)
        rig_compare(encoder_shape(rig_precisions[precision], 2), run_post_norm, NULL, 2);
}

enum {
    ACTIVATED = 1001
};

static void activate(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->pointwise(call->rig->backend, batch->row_count, ACTIVATED, call->out, DTYPE_FLOAT32,
                              call->change);
}

static void run_activation(struct rig *rig, const void *activation)
{
    float values[ACTIVATED];
    for (int i = 0; i < ACTIVATED; i++)
        values[i] = (float)(i - 800) / 100;
    values[0] = -200;
    values[ACTIVATED - 1] = 7;
    struct call call = {
        .rig = rig,
        .change = {.function = POINTWISE_ACTIVATE, .activation = *(const enum activation *)activation},
        .out = rig_upload(rig, values, ACTIVATED, DTYPE_FLOAT32)};
    rig_step_rows(rig, 1, activate, &call);
    rig_record(rig, call.out, ACTIVATED, DTYPE_FLOAT32);
}

UNIT_TEST(each_activation_matches_the_reference)
{
    for (enum activation activation = ACTIVATION_SILU; activation <= ACTIVATION_SIGMOID; activation++)
        rig_compare((struct rig_shape){.precision = rig_precisions[2]}, run_activation, &activation, 0.5F);
}

static void pool(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->pool(rig->backend, batch, call->pooling, rig->shape.hidden_size, call->in, call->kept,
                   call->pooled);
    if (batch->vector_count > 0)
        rig->ops->return_vectors(rig->backend, batch, call->pooled.values);
}

/* The back ends share the arithmetic of pooling, so these answers are worked by hand. */
UNIT_TEST(each_pooling_gives_its_vector_in_one_step_or_in_two)
{
    enum {
        HIDDEN = 130
    };
    static const float column[] = {100, -3, -1, -2,
                                   -6}; /* at positions 0 to 4, of which the first is left out */
    static const float wanted[] = {[POOLING_FIRST] = -3,
                                   [POOLING_MAX] = -1,
                                   [POOLING_MEAN] = -3,
                                   [POOLING_MEAN_ROOT] = -6,
                                   [POOLING_WEIGHTED_MEAN] = -47.0F / 14,
                                   [POOLING_LAST] = -6};
    const struct batch_pool begun = {1, 3, 1, .slot = 2, .vector = -1};
    const struct batch_pool ended[] = {{1, 4, 1, .slot = 0, .vector = 1}, {4, 1, 4, .earlier = 3, .slot = 2}};
    float rows[COUNT_OF(column)][HIDDEN];
    for (size_t i = 0; i < COUNT_OF(column) * HIDDEN; i++)
        rows[i / HIDDEN][i % HIDDEN] = column[i / HIDDEN] * (float)(1 << i % HIDDEN % 3);

    struct rig rig;
    rig_open(&rig, rig_subject, (struct rig_shape){rig_precisions[0], HIDDEN, .vector_width = HIDDEN + 1});
    struct call call = {
        .rig = &rig,
        .in = rig_upload(&rig, (const float *)rows, COUNT_OF(column) * HIDDEN, rig.backend->activation_dtype),
        .kept = rig_random_array(&rig, (size_t)3 * HIDDEN, 64, DTYPE_FLOAT32),
        .pooled = {rig_random_array(&rig, (size_t)2 * (HIDDEN + 1), 1, DTYPE_FLOAT32), DTYPE_FLOAT32,
                   HIDDEN + 1, 1}};
    const int32_t lengths[] = {COUNT_OF(column), 0};
    for (call.pooling = POOLING_FIRST; call.pooling <= POOLING_LAST; call.pooling++) {
        step_runs(&call, lengths, (struct batch){.pool_count = 1, .pools = &begun}, pool);
        step_runs(&call, lengths, (struct batch){.pool_count = 2, .vector_count = 2, .pools = ended}, pool);
        for (int i = 0; i < 2 * HIDDEN; i++)
            assert_true(rig.backend->vectors[i / HIDDEN * (HIDDEN + 1) + 1 + i % HIDDEN] ==
                        wanted[call.pooling] * (float)(1 << i % HIDDEN % 3));
    }
    rig_close(&rig);
}

int run_encoding_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_over_whole_runs_matches_the_reference),
        cmocka_unit_test(a_whole_run_has_the_same_bits_beside_any_other),
        cmocka_unit_test(added_rows_and_a_post_norm_of_another_width_match_the_reference),
        cmocka_unit_test(each_activation_matches_the_reference),
        cmocka_unit_test(each_pooling_gives_its_vector_in_one_step_or_in_two),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
