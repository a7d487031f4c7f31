/* The reference back end's recurrent layers, token by token. A state is [heads, key size, value size], and
 * then the convolution's latest inputs, [taps - 1, channels]. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/reference.h"

struct recurrence {
    struct recurrence_shape shape;
};

static struct recurrence *recurrence_create(struct backend *backend, struct recurrence_shape shape)
{
    struct recurrence *recurrence = host_backend_allocate(backend, sizeof *recurrence);
    if (recurrence)
        recurrence->shape = shape;
    return recurrence;
}

/* One token on its way through a layer. */
struct token {
    const struct recurrence_shape *shape;
    const struct recurrence_weights *weights;
    float *state;
    double *channels; /* after the convolution */
    double *outputs;  /* [heads, value size] */
};

static void convolve(const struct token *token, const float *inputs)
{
    const struct recurrence_weights *weights = token->weights;
    size_t channels = (size_t)recurrence_channels(token->shape);
    size_t earlier = (size_t)token->shape->taps - 1;
    float *latest = token->state + recurrence_heads(token->shape) * recurrence_head_floats(token->shape);
    for (size_t i = 0; i < channels; i++) {
        double sum = (double)weights->taps[earlier * channels + i] * inputs[i];
        for (size_t tap = 0; tap < earlier; tap++)
            sum += (double)weights->taps[tap * channels + i] * latest[tap * channels + i];
        token->channels[i] =
            reference_activate(ACTIVATION_SILU, sum + (weights->tap_biases ? weights->tap_biases[i] : 0));
    }
    memmove(latest, latest + channels, (earlier - 1) * channels * sizeof *latest);
    memcpy(latest + (earlier - 1) * channels, inputs, channels * sizeof *latest);
}

static double sum_of_squares(const double *values, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += values[i] * values[i];
    return sum;
}

static void normalize_queries_and_keys(const struct token *token)
{
    size_t size = (size_t)token->shape->key_size;
    for (int32_t vector = 0; vector < 2 * token->shape->groups; vector++) {
        double *values = token->channels + vector * size;
        double length = sqrt(sum_of_squares(values, size) + 1e-6);
        for (size_t i = 0; i < size; i++)
            values[i] /= vector < token->shape->groups ? length * sqrt((double)size) : length;
    }
}

static void update_head(const struct token *token, int32_t head, const float *rates)
{
    const struct recurrence_shape *shape = token->shape;
    const struct recurrence_weights *weights = token->weights;
    size_t keys = (size_t)shape->key_size;
    size_t size = (size_t)shape->value_size;
    const double *query = token->channels + head / shape->group_heads * keys;
    const double *key = query + shape->groups * keys;
    const double *value = token->channels + 2 * keys * shape->groups + head * size;
    float *matrix = token->state + head * recurrence_head_floats(shape);

    double rate = (double)rates[head] + weights->step_biases[head];
    double step = fmax(rate, 0) + log1p(exp(-fabs(rate)));
    step = step < weights->least_step  ? weights->least_step
           : step > weights->most_step ? weights->most_step
                                       : step;
    double decay = exp(-exp((double)weights->log_decays[head]) * step);
    for (size_t column = 0; column < size; column++) {
        double written = step * value[column];
        if (shape->rule == RECURRENCE_DELTA) {
            double remembered = 0;
            for (size_t i = 0; i < keys; i++)
                remembered += decay * matrix[i * size + column] * key[i];
            written = reference_activate(ACTIVATION_SIGMOID, rates[recurrence_heads(shape) + head]) *
                      (value[column] - remembered);
        }
        double output = shape->rule == RECURRENCE_MAMBA ? weights->skips[head] * value[column] : 0;
        for (size_t i = 0; i < keys; i++) {
            matrix[i * size + column] = (float)(decay * matrix[i * size + column] + key[i] * written);
            output += matrix[i * size + column] * query[i];
        }
        token->outputs[head * size + column] = output;
    }
}

static void gate_and_normalize(const struct token *token, const float *gates, float *out)
{
    const struct recurrence_shape *shape = token->shape;
    bool is_mamba = shape->rule == RECURRENCE_MAMBA;
    size_t width = (size_t)recurrence_heads(shape) * shape->value_size;
    size_t span = (size_t)shape->value_size * (is_mamba ? shape->group_heads : 1);
    for (size_t i = 0; is_mamba && i < width; i++)
        token->outputs[i] *= reference_activate(ACTIVATION_SILU, gates[i]);
    for (size_t first = 0; first < width; first += span) {
        double size =
            sqrt(sum_of_squares(token->outputs + first, span) / (double)span + token->weights->epsilon);
        for (size_t i = first; i < first + span; i++)
            out[i] = (float)(token->outputs[i] / size *
                             (is_mamba ? token->weights->norm_scale[i]
                                       : token->weights->norm_scale[i - first] *
                                             reference_activate(ACTIVATION_SILU, gates[i])));
    }
}

static void pass_row(const struct token *token, struct recurrence_rows rows, size_t row)
{
    const struct recurrence_shape *shape = token->shape;
    size_t width = (size_t)recurrence_heads(shape) * shape->value_size;
    convolve(token, (const float *)rows.channels + row * recurrence_channels(shape));
    if (shape->rule == RECURRENCE_DELTA)
        normalize_queries_and_keys(token);
    for (int32_t head = 0; head < recurrence_heads(shape); head++)
        update_head(token, head, rows.rates + row * recurrence_rates(shape));
    gate_and_normalize(token, (const float *)rows.gates + row * width, (float *)rows.out + row * width);
}

static void recur(struct backend *backend, const struct batch *batch, const struct recurrence *recurrence,
                  const struct recurrence_weights *weights, struct state_array states,
                  struct recurrence_rows rows)
{
    (void)backend;
    const struct recurrence_shape *shape = &recurrence->shape;
    size_t bytes = recurrence_state_floats(shape) * sizeof(float);
    size_t channels = (size_t)recurrence_channels(shape);
    struct token token = {shape, weights, memory_new(bytes, 1), memory_new(channels, sizeof(double)),
                          memory_new(channels, sizeof(double))};
    for (int32_t index = 0; index < batch->run_count; index++) {
        const struct batch_run *run = &batch->runs[index];
        struct batch_state slots = states.first ? batch->states[index] : (struct batch_state){-1, -1, -1, 0};
        memset(token.state, 0, bytes);
        if (slots.source >= 0)
            memcpy(token.state, states.first + slots.source * states.stride, bytes);
        for (int32_t done = 1; done <= run->row_count; done++) {
            pass_row(&token, rows, (size_t)run->first_row + done - 1);
            if (slots.snapshot >= 0 && done == slots.snapshot_rows)
                memcpy(states.first + slots.snapshot * states.stride, token.state, bytes);
        }
        if (slots.target >= 0)
            memcpy(states.first + slots.target * states.stride, token.state, bytes);
    }
    free(token.state);
    free(token.channels);
    free(token.outputs);
}

void reference_add_recurrence(struct ops *ops)
{
    ops->recurrence_create = recurrence_create;
    ops->recur = recur;
}
