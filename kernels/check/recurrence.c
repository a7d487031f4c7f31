/* The cases of recurrent layers, on the model's own sizes of a group. A state's order is the back end's own,
 * so only later runs read it. */
#include <stdlib.h>

#include "kernels/check/cases.h"

enum {
    STATE_SLOTS = 4,
    STEP_RUNS = 2,
};

struct recurrent_step {
    struct batch_run runs[STEP_RUNS];
    struct batch_state slots[STEP_RUNS];
};

struct recurrent_call {
    struct trial *trial;
    struct recurrence *recurrence;
    struct recurrence_weights weights;
    struct state_array states;
    struct recurrence_rows rows;
};

static void allow_states(const struct backend_options *model, const void *detail,
                         struct backend_options *small)
{
    (void)model, (void)detail;
    small->has_states = true;
}

/* Within a quarter of `middle`. Gates and scales that differ more would let one output's rounding outweigh
 * the others' sizes. */
static void *array_near(struct trial *trial, size_t count, enum dtype dtype, float middle)
{
    void *host = memory_new(count, dtype_size(dtype));
    for (size_t i = 0; i < count; i++)
        dtype_store(host, dtype, i, middle + ((float)trial_draw(trial, 9) - 4) / 16);
    void *device = trial_upload(trial, host, count * dtype_size(dtype));
    free(host);
    return device;
}

static void recur(void *context, const struct batch *batch)
{
    const struct recurrent_call *call = context;
    call->trial->ops->recur(call->trial->backend, batch, call->recurrence, &call->weights, call->states,
                            call->rows);
}

static struct recurrent_call make_layer(struct trial *trial, struct recurrence_shape shape)
{
    size_t channels = (size_t)recurrence_channels(&shape);
    size_t heads = (size_t)recurrence_heads(&shape);
    struct recurrent_call call = {.trial = trial, .weights = {.epsilon = 1e-5F, .most_step = 1}};
    call.recurrence = trial_require(trial, trial->ops->recurrence_create(trial->backend, shape));
    call.weights.taps = trial_array(trial, (size_t)shape.taps * channels, DTYPE_FLOAT32, 1);
    call.weights.tap_biases = array_near(trial, channels, DTYPE_FLOAT32, 0.5F);
    call.weights.log_decays = array_near(trial, heads, DTYPE_FLOAT32, -2); /* a dozen tokens count */
    call.weights.step_biases = trial_array(trial, heads, DTYPE_FLOAT32, 0.5F);
    call.weights.skips = trial_array(trial, heads, DTYPE_FLOAT32, 32);
    call.weights.norm_scale = array_near(trial, heads * (size_t)shape.value_size, DTYPE_FLOAT32, 1);
    call.states.stride = recurrence_state_floats(&shape);
    call.states.first = trial_require(
        trial, trial->ops->allocate(trial->backend, STATE_SLOTS * call.states.stride * sizeof(float)));
    return call;
}

static void run_steps(struct trial *trial, const struct recurrent_step *steps, size_t count)
{
    struct recurrence_shape shape = *(const struct recurrence_shape *)trial->detail;
    shape.groups = MIN(shape.groups, 2);
    struct recurrent_call call = make_layer(trial, shape);
    enum dtype dtype = trial->backend->activation_dtype;
    for (const struct recurrent_step *step = steps; step < steps + count; step++) {
        size_t rows = (size_t)step->runs[0].row_count + (size_t)step->runs[1].row_count;
        size_t outputs = rows * (size_t)recurrence_heads(&shape) * (size_t)shape.value_size;
        call.rows.channels = trial_array(trial, rows * (size_t)recurrence_channels(&shape), dtype, 1);
        call.rows.gates = array_near(trial, outputs, dtype, 2);
        call.rows.rates = trial_array(trial, rows * (size_t)recurrence_rates(&shape), DTYPE_FLOAT32, 1);
        call.rows.out = trial_array(trial, outputs, dtype, 1);
        trial_step(trial, (struct batch){.run_count = STEP_RUNS, .runs = step->runs, .states = step->slots},
                   recur, &call);
        trial_record(trial, call.rows.out, outputs, dtype);
    }
}

/* A run of several chunks, and then one that goes on from its end and one that goes back to its snapshot. */
static void run_prefill(struct trial *trial)
{
    static const struct recurrent_step steps[] = {
        {{{0, 70, 0, 0}, {70, 2, 0, 0}}, {{-1, 0, 1, 32}, {-1, 2, -1, 0}}},
        {{{0, 3, 70, 0}, {3, 5, 32, 0}}, {{0, 0, -1, 0}, {1, 3, -1, 0}}},
    };
    run_steps(trial, steps, COUNT_OF(steps));
}

/* As many tokens as the convolution sees. The second sequence changes its slot. */
static void run_decode(struct trial *trial)
{
    static const struct recurrent_step steps[] = {
        {{{0, 1, 0, 0}, {1, 1, 0, 0}}, {{-1, 0, -1, 0}, {-1, 1, -1, 0}}},
        {{{0, 1, 1, 0}, {1, 1, 1, 0}}, {{0, 0, -1, 0}, {1, 2, -1, 0}}},
        {{{0, 1, 2, 0}, {1, 1, 2, 0}}, {{0, 0, -1, 0}, {2, 2, -1, 0}}},
        {{{0, 1, 3, 0}, {1, 1, 3, 0}}, {{0, 0, -1, 0}, {2, 2, -1, 0}}},
    };
    run_steps(trial, steps, COUNT_OF(steps));
}

const struct trial_case trial_recurrent_prefill = {allow_states, run_prefill};
const struct trial_case trial_recurrent_decoding = {allow_states, run_decode};
