/* The operations that work a row at a time. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

#define ROWS 37

struct call {
    struct rig *rig;
    struct weight *table;
    float *partial;
    float *residual;
    struct norm norm;
    int32_t gate_width;
    struct pointwise change;
    enum dtype dtype; /* of `normalized`, for a pointwise change */
    float *logits;
    void *normalized;
    void *selected;
};

static struct call make_call(struct rig *rig, float residual_scale)
{
    size_t hidden = (size_t)rig->shape.hidden_size;
    struct call call = {.rig = rig};
    call.partial = rig_random_array(rig, ROWS * hidden, 1, DTYPE_FLOAT32);
    call.residual = rig_random_array(rig, ROWS * hidden, residual_scale, DTYPE_FLOAT32);
    call.norm = (struct norm){.scale = rig_random_array(rig, hidden, 2, DTYPE_FLOAT32),
                              .epsilon = 0.01F,
                              .width = rig->shape.hidden_size};
    call.normalized = rig_random_array(rig, ROWS * hidden, 1, rig->backend->activation_dtype);
    return call;
}

static void normalize(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->sum_and_normalize(call->rig->backend, batch->row_count, call->partial, call->residual,
                                      &call->norm, call->normalized);
}

struct norm_case {
    float residual_scale;
    bool bias;
    bool sum_scale;
    bool residual_factor;
    bool lacks_norm;
};

static void run_normalize(struct rig *rig, const void *detail)
{
    const struct norm_case *norm = detail;
    struct call call = make_call(rig, norm->residual_scale);
    if (norm->bias)
        call.norm.bias = rig_random_array(rig, (size_t)rig->shape.hidden_size, 1, DTYPE_FLOAT32);
    if (norm->sum_scale)
        call.norm.sum_scale = rig_random_array(rig, (size_t)rig->shape.hidden_size, 2, DTYPE_FLOAT32);
    if (norm->residual_factor)
        call.norm.residual_factor = rig_upload(rig, &(float){0.3F}, 1, DTYPE_FLOAT32);
    if (norm->lacks_norm)
        call.norm.scale = NULL;
    rig_step_rows(rig, ROWS, normalize, &call);
    rig_record(rig, call.normalized, (size_t)ROWS * rig->shape.hidden_size, rig->backend->activation_dtype);
    /* A second pass shows what the first left in the residual. */
    call.partial = rig_random_array(rig, (size_t)ROWS * rig->shape.hidden_size, 1, DTYPE_FLOAT32);
    rig_step_rows(rig, ROWS, normalize, &call);
    rig_record(rig, call.normalized, (size_t)ROWS * rig->shape.hidden_size, rig->backend->activation_dtype);
}

static void compare_at_each_width(void (*run)(struct rig *, const void *), const void *detail,
                                  float roundings)
{
    static const int32_t widths[] = {6, 64, 75, 576};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        for (size_t j = 0; j < COUNT_OF(rig_precisions); j++)
            rig_compare((struct rig_shape){rig_precisions[j], .hidden_size = widths[i],
                                           .max_linear_inputs = widths[i], .vocabulary = {0, 70},
                                           .quantized = true},
                        run, detail, roundings);
}

UNIT_TEST(sum_and_normalize_matches_the_reference)
{
    /* The second is far beyond what a float16 could square. */
    static const struct norm_case cases[] = {{.residual_scale = 0.5F}, {.residual_scale = 32768}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        compare_at_each_width(run_normalize, &cases[i], 1);
}

/* With scalar and with vector accesses, in float32 and in 16 bits. */
static void compare_briefly(void (*run)(struct rig *, const void *), const void *detail, float roundings)
{
    for (size_t i = 0; i < 2; i++)
        rig_compare((struct rig_shape){rig_precisions[2 - i], .hidden_size = i ? 328 : 75,
                                       .max_linear_inputs = 328, .activation = ACTIVATION_GELU_TANH},
                    run, detail, roundings);
}

UNIT_TEST(layer_norms_and_norms_of_the_sum_match_the_reference)
{
    compare_briefly(run_normalize, &(struct norm_case){0.5F, .bias = true}, 1);
    compare_briefly(run_normalize, &(struct norm_case){0.5F, .sum_scale = true}, 1);
    compare_briefly(run_normalize, &(struct norm_case){0.5F, .sum_scale = true, .residual_factor = true}, 1);
    compare_briefly(run_normalize, &(struct norm_case){0.5F, .sum_scale = true, .lacks_norm = true}, 1);
}

/* As Gemma 4's mixture does: once in the activation type, and then twice into one float32 sum. */
static void normalize_apart(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    enum dtype dtype = rig->backend->activation_dtype;
    struct row_norm norm = {
        call->norm.scale, call->norm.epsilon, call->norm.width, 0.75F, dtype, dtype, false};
    rig->ops->normalize_rows(rig->backend, batch->row_count, call->normalized, &norm, call->selected);
    norm.in_dtype = norm.out_dtype = DTYPE_FLOAT32;
    rig->ops->sum_over_shards(rig->backend, batch->row_count, norm.width, call->partial);
    rig->ops->normalize_rows(rig->backend, batch->row_count, call->partial, &norm, call->partial);
    norm.adds = true;
    rig->ops->normalize_rows(rig->backend, batch->row_count, call->residual, &norm, call->partial);
}

static void run_normalize_apart(struct rig *rig, const void *unused)
{
    (void)unused;
    size_t count = (size_t)ROWS * rig->shape.hidden_size;
    struct call call = make_call(rig, 8);
    call.selected = rig_random_array(rig, count, 1, rig->backend->activation_dtype);
    rig_step_rows(rig, ROWS, normalize_apart, &call);
    rig_record(rig, call.selected, count, rig->backend->activation_dtype);
    rig_record(rig, call.partial, count, DTYPE_FLOAT32);
}

UNIT_TEST(norms_of_rows_match_the_reference)
{
    compare_briefly(run_normalize_apart, NULL, 1);
}

static void gate_rows(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->gate_rows(call->rig->backend, batch->row_count, call->norm.width, call->normalized,
                              call->selected, call->gate_width);
}

static void run_gate_rows(struct rig *rig, const void *unused)
{
    (void)unused;
    enum dtype dtype = rig->backend->activation_dtype;
    for (int whole = 0; whole < 2; whole++) {
        struct call call = make_call(rig, 1);
        call.gate_width = whole ? call.norm.width : 1;
        call.selected = rig_random_array(rig, (size_t)ROWS * call.gate_width, whole ? 128 : 4, dtype);
        rig_step_rows(rig, ROWS, gate_rows, &call);
        rig_record(rig, call.normalized, (size_t)ROWS * call.norm.width, dtype);
    }
}

UNIT_TEST(gates_of_elements_and_of_rows_match_the_reference)
{
    compare_briefly(run_gate_rows, NULL, 1);
}

static void change_values(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->pointwise(rig->backend, batch->row_count, rig->shape.hidden_size, call->normalized, call->dtype,
                        call->change);
}

/* Without a bias, the values are large enough to overflow an exponential. */
struct pointwise_case {
    enum pointwise_function function;
    bool bias;
};

static void run_pointwise(struct rig *rig, const void *detail)
{
    const struct pointwise_case *change = detail;
    size_t hidden = (size_t)rig->shape.hidden_size;
    struct call call = {
        .rig = rig, .change = {NULL, change->function, 3, rig->shape.activation}, .dtype = DTYPE_FLOAT32};
    if (change->bias) {
        call.change.bias = rig_random_array(rig, hidden, 1, DTYPE_FLOAT32);
        call.dtype = rig->backend->activation_dtype;
    }
    call.normalized = rig_random_array(rig, ROWS * hidden, change->bias ? 4 : 256, call.dtype);
    rig_step_rows(rig, ROWS, change_values, &call);
    rig_record(rig, call.normalized, ROWS * hidden, call.dtype);
}

UNIT_TEST(pointwise_changes_match_the_reference)
{
    static const struct pointwise_case cases[] = {{POINTWISE_KEEP, true},     {POINTWISE_SCALE, false},
                                                  {POINTWISE_CAP, true},      {POINTWISE_CAP, false},
                                                  {POINTWISE_ACTIVATE, true}, {POINTWISE_ACTIVATE, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        compare_briefly(run_pointwise, &cases[i], 1);
    rig_compare((struct rig_shape){rig_precisions[1], .activation = ACTIVATION_RELU_SQUARED}, run_pointwise,
                &cases[4], 1);
}

static void embed_positions(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->embed_positions(call->rig->backend, batch, call->rig->shape.hidden_size, call->partial,
                                    call->residual);
}

static void run_embed_positions(struct rig *rig, const void *unused)
{
    (void)unused;
    struct call call = make_call(rig, 1);
    const int32_t positions[] = {ROWS - 2, ROWS - 1};
    struct batch batch = {.row_count = 2,
                          .run_count = 1,
                          .page_count = 3,
                          .tokens = positions,
                          .positions = positions,
                          .kv_rows = positions,
                          .runs = &(struct batch_run){.row_count = 2, .first_position = ROWS - 2},
                          .pages = (int32_t[]){0, 1, 2}};
    rig_step(rig, &batch, embed_positions, &call);
    rig_record(rig, call.residual, (size_t)ROWS * rig->shape.hidden_size, DTYPE_FLOAT32);
}

UNIT_TEST(learned_positions_are_exact)
{
    compare_briefly(run_embed_positions, NULL, 0);
}

enum {
    FIRST_SUPPLIED_ID = 1000
};

static void embed_supplied(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->embed_supplied(call->rig->backend, batch, call->rig->shape.hidden_size, call->partial,
                                   FIRST_SUPPLIED_ID, call->residual);
    call->rig->ops->add_supplied(call->rig->backend, batch, call->rig->shape.hidden_size, call->logits,
                                 FIRST_SUPPLIED_ID, call->residual);
}

static void run_embed_supplied(struct rig *rig, const void *unused)
{
    (void)unused;
    struct call call = make_call(rig, 1);
    call.logits = rig_random_array(rig, (size_t)ROWS * rig->shape.hidden_size, 1, DTYPE_FLOAT32);
    const int32_t positions[] = {0, 1, 2, 3};
    struct batch batch = {.row_count = 4,
                          .run_count = 1,
                          .page_count = 1,
                          .tokens = (int32_t[]){FIRST_SUPPLIED_ID + ROWS - 1, FIRST_SUPPLIED_ID - 1,
                                                BATCH_LAST_SAMPLED(0), FIRST_SUPPLIED_ID},
                          .positions = positions,
                          .kv_rows = positions,
                          .runs = &(struct batch_run){.row_count = 4},
                          .pages = positions};
    rig_step(rig, &batch, embed_supplied, &call);
    rig_record(rig, call.residual, (size_t)ROWS * rig->shape.hidden_size, DTYPE_FLOAT32);
}

UNIT_TEST(supplied_rows_change_only_their_own)
{
    compare_briefly(run_embed_supplied, NULL, 0);
}

UNIT_TEST(on_a_gpu_a_row_may_be_wider_than_a_block_of_threads)
{
    if (rig_subject_is_cpu())
        skip();
    rig_compare((struct rig_shape){rig_precisions[1], .hidden_size = 8200}, run_normalize,
                &(struct norm_case){.residual_scale = 0.5F}, 1);
}

static void embed_and_draw(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->embed(rig->backend, batch, call->table, call->partial, call->residual);
    rig->ops->select_draw_rows(rig->backend, batch, rig->shape.hidden_size, call->normalized, call->selected);
    rig->ops->sample(rig->backend, batch, call->logits);
}

static void run_embed(struct rig *rig, const void *format)
{
    enum {
        DRAWS = 2
    };
    size_t hidden = (size_t)rig->shape.hidden_size;
    struct call call = make_call(rig, 1);
    call.table = rig_random_weight(rig,
                                   (struct weight_shape){rig->vocabulary.count, (int32_t)hidden, false,
                                                         .format = *(const enum weight_format *)format},
                                   1);
    call.logits = rig_random_array(rig, (size_t)DRAWS * rig->vocabulary.count, 8, DTYPE_FLOAT32);
    call.selected = rig_random_array(rig, DRAWS * hidden, 1, rig->backend->activation_dtype);

    int32_t tokens[ROWS];
    int32_t counting[ROWS];
    for (int32_t row = 0; row < ROWS; row++) {
        tokens[row] = row * 29 % 90; /* those from 70 up are another shard's */
        counting[row] = row;
    }
    const struct batch_draw draws[DRAWS] = {
        {{.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS}, .slot = 5, .position = 1},
        {{.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS}, .slot = 0, .position = 1}};
    struct batch batch = {
        ROWS,          1,        DIVIDE_UP(ROWS, KV_PAGE_TOKENS),        DRAWS,    tokens,
        counting,      counting, &(struct batch_run){.row_count = ROWS}, counting, (int32_t[]){3, ROWS - 1},
        .draws = draws};
    for (int step = 0; step < 2; step++) {
        rig_step(rig, &batch, embed_and_draw, &call);
        rig_record(rig, call.partial, ROWS * hidden, DTYPE_FLOAT32);
        rig_record(rig, call.residual, ROWS * hidden, DTYPE_FLOAT32);
        rig_record(rig, call.selected, DRAWS * hidden, rig->backend->activation_dtype);
        tokens[1] = BATCH_LAST_SAMPLED(0);
        tokens[8] = BATCH_LAST_SAMPLED(5);
    }
}

UNIT_TEST(embedding_last_sampled_tokens_and_row_selection_are_exact)
{
    compare_at_each_width(run_embed, &(enum weight_format){WEIGHT_FLOAT}, 0);
}

UNIT_TEST(integer_embeddings_are_exact)
{
    rig_require_integer_weights();
    for (enum weight_format format = WEIGHT_INT8; format <= WEIGHT_INT4; format++)
        compare_at_each_width(run_embed, &format, 0);
}

enum {
    MOVES = 5
};

struct move_call {
    struct rig *rig;
    struct row_move moves[MOVES];
};

static void move_all(void *context, const struct batch *batch)
{
    const struct move_call *call = context;
    for (int i = 0; i < MOVES; i++)
        call->rig->ops->move_rows(call->rig->backend, batch->row_count, &call->moves[i]);
}

static void run_moves(struct rig *rig, const void *unused)
{
    (void)unused;
    int32_t width = rig->shape.hidden_size;
    int32_t places[ROWS];
    for (int32_t row = 0; row < ROWS; row++)
        places[row] = row % 5 == 3 ? -1 : row * 7 % ROWS;
    int32_t *rows = rig->ops->allocate(rig->backend, sizeof places);
    rig->ops->upload(rig->backend, rows, places, sizeof places);
    float *shifts = memory_new((size_t)width, sizeof *shifts);
    for (int32_t column = 0; column < width; column++)
        shifts[column] = (float)(2 * column);

    /* Values of the activation type are exact in both types. */
    enum dtype narrow = rig->backend->activation_dtype;
    struct moved_rows in = {rig_random_array(rig, (size_t)ROWS * 2 * width, 1, narrow), narrow, 2 * width,
                            .first = width};
    struct moved_rows picked = {in.values, narrow, 2 * width, 0, rows};
    struct moved_rows wide = {rig_random_array(rig, (size_t)ROWS * 3 * width, 1, DTYPE_FLOAT32),
                              DTYPE_FLOAT32, 3 * width, .first = 0};
    struct moved_rows out = {rig_random_array(rig, (size_t)ROWS * 2 * width, 1, narrow), narrow, 2 * width,
                             .first = -width / 2};
    struct move_call call = {
        rig,
        {{picked, wide, .columns = width},
         {in, {wide.values, DTYPE_FLOAT32, wide.width, width, rows}, .columns = width},
         {.out = {wide.values, DTYPE_FLOAT32, wide.width, 2 * width, NULL}, .columns = width / 2, .fill = -3},
         {wide, out, width, .shifts = rig_upload(rig, shifts, (size_t)width, DTYPE_FLOAT32)},
         {in, wide, .columns = 0}}};
    free(shifts);
    rig_step_rows(rig, ROWS, move_all, &call);
    rig_record(rig, wide.values, (size_t)ROWS * wide.width, DTYPE_FLOAT32);
    rig_record(rig, out.values, (size_t)ROWS * out.width, narrow);
}

UNIT_TEST(moved_rows_are_exact_and_leave_the_others)
{
    compare_at_each_width(run_moves, NULL, 0);
}

int run_row_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sum_and_normalize_matches_the_reference),
        cmocka_unit_test(layer_norms_and_norms_of_the_sum_match_the_reference),
        cmocka_unit_test(norms_of_rows_match_the_reference),
        cmocka_unit_test(gates_of_elements_and_of_rows_match_the_reference),
        cmocka_unit_test(pointwise_changes_match_the_reference),
        cmocka_unit_test(learned_positions_are_exact),
        cmocka_unit_test(supplied_rows_change_only_their_own),
        cmocka_unit_test(moved_rows_are_exact_and_leave_the_others),
        cmocka_unit_test(integer_embeddings_are_exact),
        cmocka_unit_test(on_a_gpu_a_row_may_be_wider_than_a_block_of_threads),
        cmocka_unit_test(embedding_last_sampled_tokens_and_row_selection_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
