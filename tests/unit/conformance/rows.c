/* The operations that work a row at a time. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

#define ROWS 37

struct call {
    struct rig *rig;
    struct weight *table;
    float *partial;
    float *residual;
    float *scale;
    float *logits;
    void *normalized;
    void *selected;
};

static struct call make_call(struct rig *rig, float residual_scale)
{
    size_t hidden = (size_t)rig->options.hidden_size;
    struct call call = {.rig = rig};
    call.partial = rig_random_array(rig, ROWS * hidden, 1, DTYPE_FLOAT32);
    call.residual = rig_random_array(rig, ROWS * hidden, residual_scale, DTYPE_FLOAT32);
    call.scale = rig_random_array(rig, hidden, 2, DTYPE_FLOAT32);
    call.normalized = rig_random_array(rig, ROWS * hidden, 1, rig->backend->activation_dtype);
    return call;
}

static void normalize(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->sum_and_normalize(call->rig->backend, batch->row_count, call->partial, call->residual,
                                      call->scale, 0.01F, call->normalized);
}

static void run_normalize(struct rig *rig, const void *residual_scale)
{
    struct call call = make_call(rig, *(const float *)residual_scale);
    rig_step_rows(rig, ROWS, normalize, &call);
    rig_record(rig, call.normalized, (size_t)ROWS * rig->options.hidden_size, rig->backend->activation_dtype);
    /* A second pass shows what the first left in the residual. */
    call.partial = rig_random_array(rig, (size_t)ROWS * rig->options.hidden_size, 1, DTYPE_FLOAT32);
    rig_step_rows(rig, ROWS, normalize, &call);
    rig_record(rig, call.normalized, (size_t)ROWS * rig->options.hidden_size, rig->backend->activation_dtype);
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
    static const float scales[] = {0.5F, 32768};
    for (size_t i = 0; i < COUNT_OF(scales); i++)
        compare_at_each_width(run_normalize, &scales[i], 1);
}

UNIT_TEST(on_a_gpu_a_row_may_be_wider_than_a_block_of_threads)
{
    static const float scale = 0.5F;
    if (rig_subject_is_cpu())
        skip();
    rig_compare((struct rig_shape){rig_precisions[1], .hidden_size = 8200}, run_normalize, &scale, 1);
}

static void embed_and_draw(void *context, const struct batch *batch)
{
    const struct call *call = context;
    const struct rig *rig = call->rig;
    rig->ops->embed(rig->backend, batch, call->table, call->partial, call->residual);
    rig->ops->select_draw_rows(rig->backend, batch, call->normalized, call->selected);
    rig->ops->sample(rig->backend, batch, call->logits);
}

static void run_embed(struct rig *rig, const void *format)
{
    enum {
        DRAWS = 2
    };
    size_t hidden = (size_t)rig->options.hidden_size;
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
        ROWS,     1,        DIVIDE_UP(ROWS, KV_PAGE_TOKENS),        DRAWS,    tokens,
        counting, counting, &(struct batch_run){.row_count = ROWS}, counting, (int32_t[]){3, ROWS - 1},
        draws};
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

int run_row_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sum_and_normalize_matches_the_reference),
        cmocka_unit_test(integer_embeddings_are_exact),
        cmocka_unit_test(on_a_gpu_a_row_may_be_wider_than_a_block_of_threads),
        cmocka_unit_test(embedding_last_sampled_tokens_and_row_selection_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
