/* A recurrent layer token by token, in float32. A block takes some of one head's values. Their rows of the
 * state stay in registers for the whole run, so decoding reads and writes each once, and the block convolves
 * the channels that it needs while those rows are on their way. */
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/recurrence.cuh"

constexpr int STEPWISE_THREADS = 256;
constexpr int STATE_LANES = 8;              /* that share a row of the state */
constexpr int STATE_SPAN = STATE_LANES * 4; /* the keys that they load together: one line */
constexpr int VECTOR_KEYS = 128;            /* up to this size, keys that are whole vectors move as such */

/* Keys are padded to KEYS with zeros. */
template <int KEYS> struct stepwise_shared {
    static constexpr int THREAD_ROWS = RECURRENCE_MAX_SIZE / KEYS;
    static constexpr int VALUES = STEPWISE_THREADS / STATE_LANES * THREAD_ROWS;
    static constexpr int CHANNELS = 2 * KEYS + VALUES;
    alignas(16) float channels[CHUNK_ROWS][CHANNELS]; /* the query, the key and the block's values */
    float decays[CHUNK_ROWS];
    float strengths[CHUNK_ROWS];
};

DEVICE floats<4> load_four(const float *source)
{
    float4 four = *(const float4 *)source;
    return {{four.x, four.y, four.z, four.w}};
}

DEVICE float add_dot(float sum, floats<4> left, floats<4> right)
{
    UNROLL
    for (int i = 0; i < 4; i++)
        sum = fmaf(left.at[i], right.at[i], sum);
    return sum;
}

DEVICE int own_key(int span)
{
    return span * STATE_SPAN + lane_index() % STATE_LANES * 4;
}

/* A thread's part of the state. */
template <int KEYS> struct state_rows {
    static constexpr int ROWS = stepwise_shared<KEYS>::THREAD_ROWS;
    static constexpr int SPANS = KEYS / STATE_SPAN;
    floats<4> at[ROWS][SPANS];

    /* `matrix` may be null. */
    template <bool STORES>
    __device__ __forceinline__ void move(float *matrix, const recurrence_shape &shape, int first_value)
    {
        UNROLL
        for (int item = 0; item < ROWS * SPANS; item++) {
            float(&own)[4] = at[item / SPANS][item % SPANS].at;
            int value = first_value + item / SPANS;
            int key = own_key(item % SPANS);
            if (!matrix || value >= shape.value_size || key >= shape.key_size)
                continue;
            float *place = &matrix[value * shape.key_size + key];
            if constexpr (KEYS != VECTOR_KEYS) {
                UNROLL
                for (int i = 0; i < 4; i++) {
                    if (key + i < shape.key_size)
                        (STORES ? place[i] : own[i]) = STORES ? own[i] : place[i];
                }
            } else if constexpr (STORES) {
                *(float4 *)place = make_float4(own[0], own[1], own[2], own[3]);
            } else {
                at[item / SPANS][item % SPANS] = load_four(place);
            }
        }
    }
};

/* Fills the shared memory for one chunk. A thread takes a channel at a time. */
template <int KEYS>
DEVICE void stage_chunk(const recurrence_arguments &call, const recurrent_run &run, range rows, int head,
                        int first_value, stepwise_shared<KEYS> &shared)
{
    const recurrence_shape &shape = call.shape;
    int token = STEPWISE_THREADS - 1 - thread_index(); /* the first threads may have a second channel */
    if (token < rows.count) {
        token_rates rates = rates_of(call, run.rows.first + rows.first + token, head);
        shared.decays[token] = expf(rates.log_decay);
        shared.strengths[token] = rates.strength;
    }
    UNROLL_BY(1)
    for (int column = thread_index(); column < stepwise_shared<KEYS>::CHANNELS; column += STEPWISE_THREADS) {
        int part = column / KEYS;
        int index = column % KEYS + (part == 2 ? first_value : 0);
        if (index >= (part == 2 ? shape.value_size : shape.key_size)) {
            for (int row = 0; row < rows.count; row++)
                shared.channels[row][column] = 0;
            continue;
        }
        int channel = index + (part == 0   ? query_channel(shape, head / shape.group_heads)
                               : part == 1 ? key_channel(shape, head / shape.group_heads)
                                           : value_channel(shape, head));
        auto input_of = [&](int row) {
            return load<1>(call.rows.channels, call.dtype,
                           channel_offset(call, run, rows.first + MIN(row, rows.count - 1), channel));
        };
        convolution<1> window(call, run, rows.first, channel);
        floats<1> input = input_of(0);
        UNROLL_BY(1)
        for (int row = 0; row < rows.count; row++) {
            floats<1> later = input_of(row + 1);
            shared.channels[row][column] = window.next(input).at[0];
            input = later;
        }
    }
}

/* Updates the state by one token, and gives its outputs. The lengths of the query and the key become factors
 * of the sums, which saves a pass over them. */
template <int KEYS>
DEVICE void pass_token(const recurrence_shape &shape, const stepwise_shared<KEYS> &shared, int token,
                       const float *values, state_rows<KEYS> &state, float (&outputs)[state_rows<KEYS>::ROWS])
{
    constexpr int ROWS = state_rows<KEYS>::ROWS, SPANS = state_rows<KEYS>::SPANS;
    const float *query = shared.channels[token];
    const float *key = query + KEYS;
    bool is_delta = shape.rule == RECURRENCE_DELTA;
    float decay = shared.decays[token];
    float writes[ROWS];
    UNROLL
    for (int row = 0; row < ROWS; row++)
        writes[row] = values[row] * shared.strengths[token];
    if (is_delta) {
        float squares = 0;
        float remembered[ROWS] = {};
        UNROLL
        for (int span = 0; span < SPANS; span++) {
            floats<4> keys = load_four(key + own_key(span));
            squares = add_dot(squares, keys, keys);
            UNROLL
            for (int row = 0; row < ROWS; row++)
                remembered[row] = add_dot(remembered[row], state.at[row][span], keys);
        }
        float inverse = 1 / sqrtf(warp_reduce<STATE_LANES>(squares, add()) + LENGTH_EPSILON);
        UNROLL
        for (int row = 0; row < ROWS; row++)
            writes[row] =
                shared.strengths[token] * inverse *
                fmaf(-decay * inverse, warp_reduce<STATE_LANES>(remembered[row], add()), values[row]);
    }

    float squares = 0;
    UNROLL
    for (int span = 0; span < SPANS; span++) {
        floats<4> keys = load_four(key + own_key(span));
        floats<4> queries = load_four(query + own_key(span));
        squares = add_dot(squares, queries, queries);
        UNROLL
        for (int row = 0; row < ROWS; row++) {
            floats<4> &own = state.at[row][span];
            UNROLL
            for (int i = 0; i < 4; i++)
                own.at[i] = fmaf(decay, own.at[i], writes[row] * keys.at[i]);
            outputs[row] = add_dot(outputs[row], own, queries);
        }
    }
    float factor =
        is_delta ? 1 / sqrtf((warp_reduce<STATE_LANES>(squares, add()) + LENGTH_EPSILON) * shape.key_size)
                 : 1;
    UNROLL
    for (int row = 0; row < ROWS; row++)
        outputs[row] = warp_reduce<STATE_LANES>(outputs[row], add()) * factor;
}

/* `slots` are the run's, in device memory: the loop has no registers for those that it writes. */
template <int KEYS>
DEVICE void pass_run(const recurrence_arguments &call, const recurrent_run &run, const batch_state &slots)
{
    constexpr int ROWS = state_rows<KEYS>::ROWS, VALUES = stepwise_shared<KEYS>::VALUES;
    auto &shared = *(stepwise_shared<KEYS> *)shared_memory();
    const recurrence_shape &shape = call.shape;
    int slices = DIVIDE_UP(shape.value_size, VALUES);
    int head = (int)blockIdx.x / slices;
    int first_value = (int)blockIdx.x % slices * VALUES;
    int place = thread_index() / STATE_LANES * ROWS; /* of the thread's values, among the block's */
    int value = first_value + place;
    bool warp_has_values = first_value + warp_index() * (WARP / STATE_LANES) * ROWS < shape.value_size;

    state_rows<KEYS> state = {};
    state.template move<false>(state_of(call, run.slots.source, head), shape, value);
    float skip = shape.rule == RECURRENCE_MAMBA ? call.weights.skips[head] : 0;
    for (int chunk = 0; chunk < recurrent_chunks(&run); chunk++) {
        range rows = chunk_rows(run, chunk);
        stage_chunk(call, run, rows, head, first_value, shared);
        __syncthreads();
        UNROLL_BY(1)
        for (int token = 0; warp_has_values && token < rows.count; token++) {
            const float *values = &shared.channels[token][2 * KEYS + place];
            float outputs[ROWS] = {};
            pass_token(shape, shared, token, values, state, outputs);
            int64_t own_head =
                (int64_t)(run.rows.first + rows.first + token) * recurrence_heads(&shape) + head;
            UNROLL
            for (int row = 0; row < ROWS; row++) {
                if (lane_index() % STATE_LANES == 0 && value + row < shape.value_size)
                    store<1>(call.rows.out, call.dtype, own_head * shape.value_size + value + row,
                             {{fmaf(skip, values[row], outputs[row])}});
            }
        }
        if (ends_at_snapshot(run, rows))
            state.template move<true>(state_of(call, slots.snapshot, head), shape, value);
        __syncthreads(); /* the chunk is done with */
    }
    state.template move<true>(state_of(call, slots.target, head), shape, value);
}

template <int KEYS>
static __global__ void __launch_bounds__(STEPWISE_THREADS, KEYS == VECTOR_KEYS ? 3 : 2)
    stepwise_recurrence_kernel(recurrence_arguments call)
{
    await_earlier_kernels();
    for (int index = (int)blockIdx.y; index < call.run_count; index += call.runs_at_once) {
        recurrent_run run = call.runs[index];
        if (run.rows.count == 0)
            return;
        pass_run<KEYS>(call, run, call.runs[index].slots);
    }
}

template <int KEYS> static cudaError_t launch_stepwise(const recurrence_arguments &call, launch_queue queue)
{
    int slices = DIVIDE_UP(call.shape.value_size, stepwise_shared<KEYS>::VALUES);
    return launch(stepwise_recurrence_kernel<KEYS>,
                  dim3(recurrence_heads(&call.shape) * slices, call.runs_at_once), STEPWISE_THREADS,
                  sizeof(stepwise_shared<KEYS>), queue, call);
}

cudaError_t launch_stepwise_recurrence(const recurrence_arguments *arguments, launch_queue queue)
{
    int key_size = arguments->shape.key_size;
    CHECK(key_size <= RECURRENCE_MAX_SIZE);
    return key_size <= VECTOR_KEYS && key_size % 4 == 0
               ? launch_stepwise<VECTOR_KEYS>(*arguments, queue)
               : launch_stepwise<RECURRENCE_MAX_SIZE>(*arguments, queue);
}
