/* Hyper-connections: a first block, two in the middle, and the end of the model. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

enum {
    BLOCKS = 4
};

struct streams_case {
    int32_t rows;
    int32_t hidden;
    int32_t streams;
    int32_t rounds;
};

struct call {
    struct rig *rig;
    struct stream_mixing mixing;
    struct norm norm;
    float *partial;
    float *streams;
    float *weights;
    void *out;
};

static void mix(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->sum_and_mix(call->rig->backend, batch->row_count, call->partial, call->streams,
                                call->weights, &call->mixing, &call->norm, call->out);
}

/* Of the case's rows from `first` on. The last row's results come last. */
static void mix_rows(struct rig *rig, const struct streams_case *tried, int32_t first)
{
    enum dtype dtype = rig->backend->activation_dtype;
    struct call call = {rig, .mixing = {tried->streams, tried->rounds, .epsilon = 0.01F}};
    size_t rows = (size_t)(tried->rows - first);
    size_t hidden = (size_t)tried->hidden;
    size_t width = tried->streams * hidden;
    size_t logits = (size_t)stream_logits(&call.mixing);
    size_t weights = rows * stream_weights(tried->streams);
    call.mixing.projection =
        rig_random_array(rig, logits * width, hidden > 256 ? 0x1p-5F : 0x1p-3F, DTYPE_FLOAT32);
    call.mixing.biases = rig_random_array(rig, logits, 1, DTYPE_FLOAT32);
    call.mixing.scales = rig_upload(rig, (float[]){0.5F, 1, 0.75F}, 3, DTYPE_FLOAT32);
    call.norm = (struct norm){rig_random_array(rig, hidden, 2, DTYPE_FLOAT32), .epsilon = 0.01F,
                              .width = tried->hidden};
    float *outputs = rig_random(rig, (size_t)BLOCKS * tried->rows * hidden, 1);
    call.streams = rig_random_array(rig, rows * width, 1, DTYPE_FLOAT32);
    call.weights = rig_random_array(rig, weights, 1, DTYPE_FLOAT32);
    call.out = rig_random_array(rig, rows * hidden, 1, dtype);
    for (size_t block = 0; block < BLOCKS; block++) {
        call.mixing.is_first = block == 0;
        call.mixing.is_last = block == BLOCKS - 1;
        call.partial =
            rig_upload(rig, outputs + (block * tried->rows + first) * hidden, rows * hidden, DTYPE_FLOAT32);
        rig_step_rows(rig, (int32_t)rows, mix, &call);
        rig_record(rig, call.weights, weights, DTYPE_FLOAT32);
        rig_record(rig, call.streams, rows * width, DTYPE_FLOAT32);
        rig_record(rig, call.out, rows * hidden, dtype);
    }
    free(outputs);
}

static void run_case(struct rig *rig, const void *detail)
{
    mix_rows(rig, detail, 0);
}

static const struct streams_case cases[] = {{19, 328, 4, 20}, {3, 37, 3, 1}, {2, 72, 8, 3}, {2, 16, 1, 2}};

static void compare(const struct streams_case *tried)
{
    for (size_t precision = 1; precision < 3; precision++)
        rig_compare((struct rig_shape){rig_precisions[precision], .hidden_size = tried->hidden}, run_case,
                    tried, 2);
}

UNIT_TEST(hyper_connections_match_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        compare(&cases[i]);
}

UNIT_TEST(streams_may_be_wider_than_a_gpu_s_block)
{
    compare(&(struct streams_case){1, 8200, 2, 2});
}

UNIT_TEST(a_row_of_streams_has_the_same_bits_in_any_batch)
{
    const struct streams_case *tried = &cases[0];
    struct rig rigs[2];
    for (int turn = 0; turn < 2; turn++) {
        rig_open(&rigs[turn], rig_subject,
                 (struct rig_shape){rig_precisions[2], .hidden_size = tried->hidden, .deterministic = true});
        mix_rows(&rigs[turn], tried, turn * (tried->rows - 1));
    }
    assert_memory_equal(rigs[0].results.items + rigs[0].results.count - tried->hidden,
                        rigs[1].results.items + rigs[1].results.count - tried->hidden,
                        tried->hidden * sizeof(float));
    rig_close(&rigs[0]);
    rig_close(&rigs[1]);
}

int run_stream_tests(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(hyper_connections_match_the_reference),
                                       cmocka_unit_test(streams_may_be_wider_than_a_gpu_s_block),
                                       cmocka_unit_test(a_row_of_streams_has_the_same_bits_in_any_batch)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
