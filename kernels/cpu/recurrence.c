/* A recurrent layer in three passes: the convolution by groups, the scan by heads, and the norm by rows. A
 * state has each head's matrix, and then the convolution's latest inputs as [taps - 1, channels]. */
#include <math.h>

#include "kernels/cpu/tuned.h"

/* A decay below this forgets all that float32 could show, and would only make slow subnormal numbers. */
#define LEAST_DECAY 0x1p-60F

struct recurrence {
    struct recurrence_shape shape;
    float *convolved;         /* [rows, channels] */
    struct head_rates *rates; /* [rows, heads] */
    float *zeros;             /* a head's state, or a token's channels */
    float *unkept;            /* [threads] heads' states, for a call without states */
};

struct recurrence *tuned_recurrence_create(struct backend *backend, struct recurrence_shape shape)
{
    struct tuned *tuned = (struct tuned *)backend;
    size_t rows = (size_t)tuned->host.options.max_rows;
    size_t channels = (size_t)recurrence_channels(&shape);
    struct recurrence made = {
        .shape = shape,
        .convolved = tuned_allocate(tuned, rows * channels, sizeof(float)),
        .rates = tuned_allocate(tuned, rows * recurrence_heads(&shape), sizeof(struct head_rates)),
        .zeros = tuned_allocate(tuned, MAX(recurrence_head_floats(&shape), channels), sizeof(float)),
        .unkept = tuned_allocate(tuned, tuned->threads * recurrence_head_floats(&shape), sizeof(float)),
    };
    struct recurrence *recurrence = tuned_allocate(tuned, 1, sizeof made);
    if (tuned->out_of_memory)
        return NULL;
    *recurrence = made;
    return recurrence;
}

struct recurrence_job {
    const struct tuned *tuned;
    const struct batch *batch;
    const struct recurrence *recurrence;
    const struct recurrence_shape *shape;
    const struct recurrence_weights *weights;
    struct state_array states;
    struct recurrence_rows rows;
    int32_t parts; /* the work items of each run */
};

/* A run, and its three states. Each may be NULL. */
struct run_states {
    const struct batch_run *run;
    const float *source;
    float *target;
    float *snapshot;
    int32_t snapshot_rows;
};

static float *state_in(struct state_array states, int32_t slot)
{
    return slot < 0 ? NULL : states.first + slot * states.stride;
}

static struct run_states states_of(const struct recurrence_job *job, int32_t run)
{
    struct batch_state slots =
        job->states.first ? job->batch->states[run] : (struct batch_state){-1, -1, -1, 0};
    return (struct run_states){&job->batch->runs[run], state_in(job->states, slots.source),
                               state_in(job->states, slots.target), state_in(job->states, slots.snapshot),
                               slots.snapshot < 0 ? 0 : slots.snapshot_rows};
}

static size_t latest_inputs_at(const struct recurrence_shape *shape)
{
    return recurrence_heads(shape) * recurrence_head_floats(shape);
}

/* The channels of the run's row number `row`, which is negative for a token before the run. */
static const float *inputs_of(const struct recurrence_job *job, const struct run_states *states, int32_t row)
{
    size_t channels = (size_t)recurrence_channels(job->shape);
    if (row >= 0)
        return (const float *)job->rows.channels + (size_t)(states->run->first_row + row) * channels;
    return states->source
               ? states->source + latest_inputs_at(job->shape) + (job->shape->taps - 1 + row) * channels
               : job->recurrence->zeros;
}

/* Gives `state` the inputs that precede row `end`. It may be the source, since the oldest is written first.
 */
static void keep_inputs(const struct recurrence_job *job, const struct run_states *states,
                        struct range channels, int32_t end, float *state)
{
    int32_t kept = job->shape->taps - 1;
    for (int32_t i = 0; state && i < kept; i++)
        memcpy(state + latest_inputs_at(job->shape) + (size_t)i * recurrence_channels(job->shape) +
                   channels.first,
               inputs_of(job, states, end - kept + i) + channels.first, channels.count * sizeof *state);
}

/* `length` is 0, or the length that each key-sized vector among these channels is then given. */
static void convolve_channels(const struct recurrence_job *job, const struct run_states *states,
                              struct range channels, float length)
{
    const struct recurrence_shape *shape = job->shape;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    struct convolution convolution = {
        .taps = job->weights->taps + channels.first,
        .tap_stride = (size_t)recurrence_channels(shape),
        .tap_count = shape->taps,
        .biases = job->weights->tap_biases ? job->weights->tap_biases + channels.first : NULL,
        .count = (size_t)channels.count};
    for (int32_t row = 1 - shape->taps; row < 0; row++)
        fetch_floats(inputs_of(job, states, row) + channels.first, convolution.count);
    for (int32_t row = 0; row < states->run->row_count; row++) {
        float *out = job->recurrence->convolved + (states->run->first_row + row) * convolution.tap_stride +
                     channels.first;
        convolution.out = out;
        for (int32_t tap = 0; tap < shape->taps; tap++)
            convolution.inputs[tap] = inputs_of(job, states, row + 1 - shape->taps + tap) + channels.first;
        kernels->convolve(&convolution);
        kernels->gate(out, out, NULL, convolution.count, ACTIVATION_SILU);
        for (float *vector = out; length > 0 && vector < out + channels.count; vector += shape->key_size) {
            float factor = length / sqrtf(kernels->sum_of_squares(vector, (size_t)shape->key_size) + 1e-6F);
            for (int32_t i = 0; i < shape->key_size; i++)
                vector[i] *= factor;
        }
    }
    keep_inputs(job, states, channels, states->snapshot_rows, states->snapshot);
    keep_inputs(job, states, channels, states->run->row_count, states->target);
}

static struct head_rates rates_of(const struct recurrence_job *job, size_t row, int32_t head)
{
    const struct recurrence_weights *weights = job->weights;
    const float *rates = job->rows.rates + row * recurrence_rates(job->shape);
    float rate = rates[head] + weights->step_biases[head];
    float step = (rate > 0 ? rate : 0) + log1pf(expf(-fabsf(rate)));
    step = step < weights->least_step  ? weights->least_step
           : step > weights->most_step ? weights->most_step
                                       : step;
    float decay = expf(-expf(weights->log_decays[head]) * step);
    return (struct head_rates){decay < LEAST_DECAY ? 0 : decay,
                               job->shape->rule == RECURRENCE_DELTA
                                   ? 1 / (1 + expf(-rates[recurrence_heads(job->shape) + head]))
                                   : step};
}

static void prepare_groups(void *argument, int32_t item, int32_t thread)
{
    (void)thread;
    const struct recurrence_job *job = argument;
    const struct recurrence_shape *shape = job->shape;
    struct run_states states = states_of(job, item / job->parts);
    struct range groups = range_split(shape->groups, job->parts, item % job->parts);
    struct range heads = {groups.first * shape->group_heads, groups.count * shape->group_heads};
    int32_t size = shape->key_size;
    float length = shape->rule == RECURRENCE_DELTA ? 1 : 0;
    convolve_channels(job, &states, (struct range){groups.first * size, groups.count * size},
                      length / sqrtf((float)size));
    convolve_channels(job, &states,
                      (struct range){(shape->groups + groups.first) * size, groups.count * size}, length);
    convolve_channels(job, &states,
                      (struct range){2 * shape->groups * size + heads.first * shape->value_size,
                                     heads.count * shape->value_size},
                      0);
    size_t first_row = (size_t)states.run->first_row;
    for (size_t row = first_row; row < first_row + states.run->row_count; row++)
        for (int32_t head = heads.first; head < heads.first + heads.count; head++)
            job->recurrence->rates[row * recurrence_heads(shape) + head] = rates_of(job, row, head);
}

static void scan_rows(const struct recurrence_job *job, int32_t head, struct range rows, const float *source,
                      float *target)
{
    const struct recurrence_shape *shape = job->shape;
    size_t stride = (size_t)recurrence_channels(shape);
    size_t heads = (size_t)recurrence_heads(shape);
    size_t key_size = (size_t)shape->key_size;
    size_t value_size = (size_t)shape->value_size;
    const float *channels = job->recurrence->convolved + rows.first * stride;
    const float *queries = channels + head / shape->group_heads * key_size;
    job->tuned->kernels->scan(&(struct head_scan){
        .queries = queries,
        .keys = queries + shape->groups * key_size,
        .values = channels + 2 * key_size * shape->groups + head * value_size,
        .stride = stride,
        .rates = job->recurrence->rates + rows.first * heads + head,
        .rate_stride = heads,
        .out = (float *)job->rows.out + (rows.first * heads + head) * value_size,
        .out_stride = heads * value_size,
        .tokens = rows.count,
        .key_size = key_size,
        .value_size = value_size,
        .corrects = shape->rule == RECURRENCE_DELTA,
        .skip = shape->rule == RECURRENCE_MAMBA ? job->weights->skips[head] : 0,
        .source = source,
        .target = target,
    });
}

static void scan_heads(void *argument, int32_t item, int32_t thread)
{
    const struct recurrence_job *job = argument;
    struct run_states states = states_of(job, item / job->parts);
    struct range heads = range_split(recurrence_heads(job->shape), job->parts, item % job->parts);
    size_t floats = recurrence_head_floats(job->shape);
    struct range before = {states.run->first_row, states.snapshot_rows};
    struct range after = {before.first + before.count, states.run->row_count - before.count};
    for (int32_t head = heads.first; head < heads.first + heads.count; head++) {
        const float *source = states.source ? states.source + head * floats : job->recurrence->zeros;
        float *target =
            states.target ? states.target + head * floats : job->recurrence->unkept + thread * floats;
        if (states.snapshot) {
            scan_rows(job, head, before, source, states.snapshot + head * floats);
            source = states.snapshot + head * floats;
        }
        if (after.count > 0)
            scan_rows(job, head, after, source, target);
        else
            memmove(target, source, floats * sizeof *target);
    }
}

static void finish_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct recurrence_job *job = argument;
    const struct recurrence_shape *shape = job->shape;
    const struct cpu_kernels *kernels = job->tuned->kernels;
    bool is_mamba = shape->rule == RECURRENCE_MAMBA;
    size_t width = (size_t)recurrence_heads(shape) * shape->value_size;
    size_t span = (size_t)shape->value_size * (is_mamba ? shape->group_heads : 1);
    for (size_t at = rows.first * width; at < (rows.first + rows.count) * width; at += width) {
        float *out = (float *)job->rows.out + at;
        const float *gates = (const float *)job->rows.gates + at;
        if (is_mamba)
            kernels->gate(out, gates, out, width, ACTIVATION_SILU);
        for (size_t first = 0; first < width; first += span)
            kernels->normalize(out + first, job->weights->norm_scale + (is_mamba ? first : 0),
                               job->weights->epsilon, span);
        if (!is_mamba)
            kernels->gate(out, gates, out, width, ACTIVATION_SILU);
    }
}

void tuned_recur(struct backend *backend, const struct batch *batch, const struct recurrence *recurrence,
                 const struct recurrence_weights *weights, struct state_array states,
                 struct recurrence_rows rows)
{
    struct tuned *tuned = (struct tuned *)backend;
    const struct recurrence_shape *shape = &recurrence->shape;
    struct recurrence_job job = {tuned, batch, recurrence, shape, weights, states, rows, 0};
    if (shape->groups == 0)
        return;
    job.parts = MIN(tuned->threads, shape->groups);
    pool_run(tuned->pool, batch->run_count * job.parts, prepare_groups, &job);
    job.parts = MIN(tuned->threads, recurrence_heads(shape));
    pool_run(tuned->pool, batch->run_count * job.parts, scan_heads, &job);
    tuned_for_rows(tuned, batch->row_count, (size_t)recurrence_heads(shape) * shape->value_size, finish_rows,
                   &job);
}
