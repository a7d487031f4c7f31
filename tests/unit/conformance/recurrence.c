/* Recurrent layers. A state's order is the back end's own, so it is read only through later runs. */
#include "tests/unit/conformance/rig.h"

#include <stdlib.h>

enum {
    SEQUENCES = 3,
    LONGEST = 150,
    SLOTS = 8,
    MOST_RUNS = 3,
    PAGES = DIVIDE_UP(LONGEST, KV_PAGE_TOKENS),
};

/* Some rows of a sequence. A step ends before the first run without rows. */
struct piece {
    int32_t sequence;
    int32_t first;
    int32_t rows;
    struct batch_state slots;
};

struct schedule {
    int steps;
    struct piece pieces[5][MOST_RUNS + 1];
};

/* Both compute 150, 19 and 3 tokens last of all. This one has long and short runs side by side, moves a state
 * to another slot, and goes back to a snapshot from the middle of a run and to one from its end. */
static const struct schedule mixed = {
    5,
    {{{0, 0, 7, {-1, 0, -1, 0}}, {1, 0, 16, {-1, 1, 5, 16}}},
     {{0, 7, 140, {0, 0, 4, 73}}, {1, 16, 1, {1, 1, -1, 0}}, {2, 0, 1, {-1, 2, -1, 0}}},
     {{0, 147, 1, {0, 3, -1, 0}}, {1, 17, 1, {1, 1, -1, 0}}, {2, 1, 1, {2, 2, -1, 0}}},
     {{0, 148, 2, {3, 3, -1, 0}}, {1, 16, 3, {5, 6, -1, 0}}, {2, 2, 1, {2, 2, -1, 0}}},
     {{0, 80, 5, {4, 7, -1, 0}}}}};
static const struct schedule whole = {
    1, {{{0, 0, LONGEST, {-1, 0, -1, 0}}, {1, 0, 19, {-1, 1, -1, 0}}, {2, 0, 3, {-1, 2, -1, 0}}}}};

struct call {
    struct rig *rig;
    struct recurrence_shape shape;
    struct recurrence *recurrence;
    struct recurrence_weights weights;
    struct state_array states;
    struct recurrence_rows rows;
    /* In host memory, each [SEQUENCES, LONGEST] rows. */
    float *channels;
    float *gates;
    float *rates;
    float *outputs;
};

static size_t value_width(const struct call *call)
{
    return (size_t)recurrence_heads(&call->shape) * call->shape.value_size;
}

static struct call make_call(struct rig *rig, struct recurrence_shape shape)
{
    struct call call = {rig, shape, .recurrence = rig->ops->recurrence_create(rig->backend, shape)};
    assert_non_null(call.recurrence);
    size_t channels = (size_t)recurrence_channels(&shape);
    size_t heads = (size_t)recurrence_heads(&shape);
    bool is_mamba = shape.rule == RECURRENCE_MAMBA;
    call.weights = (struct recurrence_weights){
        .epsilon = 1e-3F, .least_step = is_mamba ? 0.05F : 0, .most_step = is_mamba ? 2 : 1e30F};
    call.weights.taps = rig_random_array(rig, shape.taps * channels, 1, DTYPE_FLOAT32);
    call.weights.tap_biases = is_mamba ? rig_random_array(rig, channels, 0.5F, DTYPE_FLOAT32) : NULL;
    call.weights.step_biases = rig_random_array(rig, heads, 1, DTYPE_FLOAT32);
    call.weights.skips = is_mamba ? rig_random_array(rig, heads, 1, DTYPE_FLOAT32) : NULL;
    call.weights.norm_scale =
        rig_random_array(rig, is_mamba ? value_width(&call) : (size_t)shape.value_size, 2, DTYPE_FLOAT32);
    /* Some heads remember for hundreds of tokens, and some forget at once. */
    float *log_decays = memory_new(heads, sizeof *log_decays);
    for (size_t head = 0; head < heads; head++)
        log_decays[head] = (const float[]){-5, 3, -2}[head % 3];
    call.weights.log_decays = rig_upload(rig, log_decays, heads, DTYPE_FLOAT32);
    free(log_decays);

    /* The slots start with what an earlier use left there, and have another layer's states between them. */
    call.states.stride = recurrence_state_floats(&shape) + RECURRENCE_ALIGNMENT;
    call.states.first = rig_random_array(rig, SLOTS * call.states.stride, 64, DTYPE_FLOAT32);
    size_t rows = (size_t)SEQUENCES * LONGEST;
    call.channels = rig_random(rig, rows * channels, 2);
    call.gates = rig_random(rig, rows * value_width(&call), 2);
    call.rates = rig_random(rig, rows * recurrence_rates(&shape), 4);
    call.outputs = memory_new(rows * value_width(&call), sizeof *call.outputs);
    return call;
}

static void recur(void *context, const struct batch *batch)
{
    const struct call *call = context;
    call->rig->ops->recur(call->rig->backend, batch, call->recurrence, &call->weights, call->states,
                          call->rows);
}

static void run_step(struct call *call, const struct piece *pieces)
{
    struct rig *rig = call->rig;
    int32_t positions[2 * LONGEST];
    size_t places[2 * LONGEST] = {0};
    int32_t pages[MOST_RUNS * PAGES] = {0};
    struct batch_run runs[MOST_RUNS];
    struct batch_state slots[MOST_RUNS];
    struct batch batch = {.tokens = positions,
                          .positions = positions,
                          .kv_rows = positions,
                          .runs = runs,
                          .pages = pages,
                          .states = slots};
    for (const struct piece *piece = pieces; piece->rows > 0; piece++) {
        slots[batch.run_count] = piece->slots;
        runs[batch.run_count++] =
            (struct batch_run){batch.row_count, piece->rows, piece->first, batch.page_count};
        batch.page_count += DIVIDE_UP(piece->first + piece->rows, KV_PAGE_TOKENS);
        for (int32_t position = piece->first; position < piece->first + piece->rows; position++) {
            places[batch.row_count] = (size_t)piece->sequence * LONGEST + position;
            positions[batch.row_count++] = position;
        }
    }
    enum dtype dtype = rig->backend->activation_dtype;
    size_t width = value_width(call);
    call->rows = (struct recurrence_rows){
        rig_upload_rows(rig, call->channels, (size_t)recurrence_channels(&call->shape), places,
                        batch.row_count, dtype),
        rig_upload_rows(rig, call->gates, width, places, batch.row_count, dtype),
        rig_upload_rows(rig, call->rates, (size_t)recurrence_rates(&call->shape), places, batch.row_count,
                        DTYPE_FLOAT32),
        rig_upload_rows(rig, call->gates, width, places, batch.row_count, dtype)};
    rig_step(rig, &batch, recur, call);
    size_t first = rig->results.count;
    rig_record(rig, call->rows.out, batch.row_count * width, dtype);
    for (int32_t row = 0; width > 0 && row < batch.row_count; row++)
        memcpy(call->outputs + places[row] * width, rig->results.items + first + row * width,
               width * sizeof(float));
}

/* Returns the outputs by sequence and position. With `copies`, the last step reads a copy of its source. */
static float *run_schedule(struct rig *rig, struct recurrence_shape shape, const struct schedule *schedule,
                           bool copies)
{
    struct call call = make_call(rig, shape);
    for (int step = 0; step < schedule->steps; step++) {
        struct piece pieces[MOST_RUNS + 1];
        memcpy(pieces, schedule->pieces[step], sizeof pieces);
        struct batch_state *slots = &pieces[0].slots;
        if (copies && step == schedule->steps - 1) {
            rig->ops->copy(rig->backend, call.states.first + slots->target * call.states.stride,
                           call.states.first + slots->source * call.states.stride,
                           call.states.stride * sizeof(float));
            slots->source = slots->target;
        }
        run_step(&call, pieces);
    }
    free(call.channels);
    free(call.gates);
    free(call.rates);
    return call.outputs;
}

static void run_mixed(struct rig *rig, const void *shape)
{
    free(run_schedule(rig, *(const struct recurrence_shape *)shape, &mixed, true));
}

/* Sizes that no vector divides, a shard without heads, and the real sizes. */
static const struct {
    struct recurrence_shape shape;
    int precision;
} cases[] = {
    {{RECURRENCE_DELTA, 3, 2, 10, 22, 4}, 2},  {{RECURRENCE_MAMBA, 2, 3, 20, 72, 2}, 2},
    {{RECURRENCE_DELTA, 0, 2, 16, 16, 4}, 0},  {{RECURRENCE_DELTA, 1, 2, 128, 128, 4}, 1},
    {{RECURRENCE_MAMBA, 1, 3, 128, 64, 4}, 0},
};

static struct rig_shape shape_for(size_t i)
{
    return (struct rig_shape){rig_precisions[cases[i].precision], .max_rows = 2 * LONGEST,
                              .has_states = true};
}

UNIT_TEST(recurrent_layers_match_the_reference)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        rig_compare(shape_for(i), run_mixed, &cases[i].shape, 8);
}

UNIT_TEST(recurrent_layers_have_the_same_bits_in_any_chunks)
{
    for (size_t i = 0; i < COUNT_OF(cases); i += i == 1 ? 2 : 1) {
        struct rig rigs[2];
        float *outputs[2];
        struct rig_shape shape = shape_for(i);
        shape.deterministic = true;
        for (int turn = 0; turn < 2; turn++) {
            rig_open(&rigs[turn], rig_subject, shape);
            outputs[turn] = run_schedule(&rigs[turn], cases[i].shape, turn ? &whole : &mixed, false);
        }
        assert_memory_equal(outputs[0], outputs[1],
                            sizeof(float) * SEQUENCES * LONGEST * recurrence_heads(&cases[i].shape) *
                                cases[i].shape.value_size);
        for (int turn = 0; turn < 2; turn++) {
            free(outputs[turn]);
            rig_close(&rigs[turn]);
        }
    }
}

int run_recurrence_tests(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(recurrent_layers_match_the_reference),
        cmocka_unit_test(recurrent_layers_have_the_same_bits_in_any_chunks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
