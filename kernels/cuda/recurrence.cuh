/* What the kernels of recurrent layers share: a run's chunks and states, the convolution, and the rates. */
#pragma once

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/recurrence_kernels.h"

constexpr int EARLIER_TAPS = RECURRENCE_MAX_TAPS - 1;
constexpr float LENGTH_EPSILON = 1e-6F; /* of a query or a key in RECURRENCE_DELTA */

/* Counted from the run's first row. Past the last chunk, the count is not positive. */
DEVICE range chunk_rows(const recurrent_run &run, int chunk)
{
    int first = MAX(chunk * CHUNK_ROWS - run.shortfall, 0);
    return {first, MIN((chunk + 1) * CHUNK_ROWS - run.shortfall, run.rows.count) - first};
}

DEVICE bool ends_at_snapshot(const recurrent_run &run, range rows)
{
    return rows.first + rows.count == run.slots.snapshot_rows;
}

/* A head's matrix in a slot, or for the head after the last, the convolution's inputs. Null if there is no
 * such slot. */
DEVICE float *state_of(const recurrence_arguments &call, int32_t slot, int head)
{
    if (slot < 0 || !call.states.first)
        return nullptr;
    return call.states.first + slot * call.states.stride + head * recurrence_head_floats(&call.shape);
}

/* Where a group's query, its key, and a head's value start among the channels. */

DEVICE int query_channel(const recurrence_shape &shape, int group)
{
    return group * shape.key_size;
}

DEVICE int key_channel(const recurrence_shape &shape, int group)
{
    return (shape.groups + group) * shape.key_size;
}

DEVICE int value_channel(const recurrence_shape &shape, int head)
{
    return 2 * shape.groups * shape.key_size + head * shape.value_size;
}

DEVICE int64_t channel_offset(const recurrence_arguments &call, const recurrent_run &run, int row,
                              int channel)
{
    return (int64_t)(run.rows.first + row) * recurrence_channels(&call.shape) + channel;
}

/* The convolution's inputs before a row of a run, the oldest first. Those that no tap reads are zeros. */
template <int WIDTH> struct earlier_inputs {
    floats<WIDTH> at[EARLIER_TAPS];

    __device__ __forceinline__ earlier_inputs(const recurrence_arguments &call, const recurrent_run &run,
                                              int row, int channel)
        : at()
    {
        const float *kept = state_of(call, run.slots.source, recurrence_heads(&call.shape));
        UNROLL
        for (int back = 1; back <= EARLIER_TAPS; back++) {
            int64_t place = call.shape.taps - 1 + row - back;
            if (back < call.shape.taps && back <= row)
                at[EARLIER_TAPS - back] = load<WIDTH>(call.rows.channels, call.dtype,
                                                      channel_offset(call, run, row - back, channel));
            else if (back < call.shape.taps && kept)
                at[EARLIER_TAPS - back] =
                    load<WIDTH>(kept, DTYPE_FLOAT32, place * recurrence_channels(&call.shape) + channel);
        }
    }
};

/* WIDTH channels, from one row of a run on. */
template <int WIDTH> struct convolution {
    earlier_inputs<WIDTH> earlier;
    floats<WIDTH> taps[RECURRENCE_MAX_TAPS];
    floats<WIDTH> bias;

    __device__ __forceinline__ convolution(const recurrence_arguments &call, const recurrent_run &run,
                                           int row, int channel)
        : earlier(call, run, row, channel), taps(), bias()
    {
        UNROLL
        for (int tap = 0; tap < RECURRENCE_MAX_TAPS; tap++) {
            int64_t stored = tap - (RECURRENCE_MAX_TAPS - call.shape.taps);
            if (stored >= 0)
                taps[tap] = load<WIDTH>(call.weights.taps, DTYPE_FLOAT32,
                                        stored * recurrence_channels(&call.shape) + channel);
        }
        if (call.weights.tap_biases)
            bias = load<WIDTH>(call.weights.tap_biases, DTYPE_FLOAT32, channel);
    }

    /* The next row's result, after its SiLU. */
    __device__ __forceinline__ floats<WIDTH> next(floats<WIDTH> input)
    {
        floats<WIDTH> result;
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            float sum = bias.at[i];
            UNROLL
            for (int tap = 0; tap < EARLIER_TAPS; tap++)
                sum = fmaf(taps[tap].at[i], earlier.at[tap].at[i], sum);
            result.at[i] = fast_silu(fmaf(taps[EARLIER_TAPS].at[i], input.at[i], sum));
        }
        UNROLL
        for (int tap = 0; tap + 1 < EARLIER_TAPS; tap++)
            earlier.at[tap] = earlier.at[tap + 1];
        earlier.at[EARLIER_TAPS - 1] = input;
        return result;
    }
};

/* Of one token in one head. */
struct token_rates {
    float log_decay;
    float strength; /* of its write: in RECURRENCE_MAMBA, the step */
};

DEVICE token_rates rates_of(const recurrence_arguments &call, int64_t row, int head)
{
    const recurrence_weights &weights = call.weights;
    const float *rates = call.rows.rates + row * recurrence_rates(&call.shape);
    bool is_delta = call.shape.rule == RECURRENCE_DELTA;
    float rate = rates[head] + weights.step_biases[head];
    float strength = rates[(is_delta ? recurrence_heads(&call.shape) : 0) + head];
    float log_speed = weights.log_decays[head];
    float step = fmaxf(rate, 0) + log1pf(expf(-fabsf(rate)));
    step = step < weights.least_step  ? weights.least_step
           : step > weights.most_step ? weights.most_step
                                      : step;
    return {-expf(log_speed) * step, is_delta ? sigmoid(strength) : step};
}
