/* The passes over a mixture's pairs that its products do not make: the shares on the inputs, the activation
 * of experts without a gated weight, and the sum of each row's outputs. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/expert_kernels.h"

constexpr int PAIR_THREADS = 128;
constexpr int COMBINED_AT_ONCE = 4; /* outputs in flight in each thread */

template <int WIDTH> DEVICE int column_of_thread()
{
    return ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH;
}

/* Only 16-bit values move as vectors here. Saying so lets the compiler start several loads before it widens
 * the first. */
template <int WIDTH> DEVICE enum dtype dtype_for(const pair_arguments &call)
{
    return WIDTH == 1 || call.dtype == DTYPE_BFLOAT16 ? call.dtype : DTYPE_FLOAT16;
}

/* `count` blocks of rows, each with as many blocks as `call.width` needs. */
static cudaError_t launch_by_column(void (*vector_kernel)(pair_arguments),
                                    void (*plain_kernel)(pair_arguments), int count,
                                    const pair_arguments &call, launch_queue queue)
{
    bool vectors =
        call.dtype != DTYPE_FLOAT32 &&
        fits_vectors(call.width, call.in, call.out, call.routing.up_biases, call.routing.down_biases);
    int items = call.width / (vectors ? VECTOR : 1);
    int threads = threads_for(items, PAIR_THREADS);
    return launch(vectors ? vector_kernel : plain_kernel, dim3(count, DIVIDE_UP(items, threads)), threads, 0,
                  queue, call);
}

template <int WIDTH> static __global__ void share_inputs_kernel(pair_arguments call)
{
    await_earlier_kernels();
    int64_t pair = blockIdx.x;
    int64_t row = blockIdx.x / call.routing.per_token;
    int column = column_of_thread<WIDTH>();
    if (column >= call.width)
        return;
    floats<WIDTH> values = load<WIDTH>(call.in, dtype_for<WIDTH>(call), row * call.width + column);
    UNROLL
    for (float &value : values.at)
        value *= call.shares[pair];
    store(call.out, dtype_for<WIDTH>(call), pair * call.width + column, values);
}

cudaError_t launch_share_inputs(const pair_arguments *arguments, launch_queue queue)
{
    return launch_by_column(share_inputs_kernel<VECTOR>, share_inputs_kernel<1>,
                            arguments->rows * arguments->routing.per_token, *arguments, queue);
}

DEVICE float clamped_pair(expert_function function, float gate, float up)
{
    gate = gate > function.limit ? function.limit : gate;
    up = fabsf(up) > function.limit ? copysignf(function.limit, up) : up;
    return (up + 1) * __fdividef(gate, 1 + fast_exp2(-LOG2_E * function.steepness * gate));
}

template <int WIDTH> static __global__ void activate_experts_kernel(pair_arguments call)
{
    await_earlier_kernels();
    const expert_routing &routing = call.routing;
    enum dtype dtype = dtype_for<WIDTH>(call);
    int column = column_of_thread<WIDTH>();
    int64_t expert = call.chosen[blockIdx.x];
    if (column >= call.width || !expert_is_held(call.held, (int32_t)expert))
        return;
    int64_t index = (int64_t)blockIdx.x * call.width + column;
    floats<WIDTH> values;
    if (routing.function.form == EXPERT_PLAIN) {
        values = load<WIDTH>(call.in, dtype, index);
        UNROLL
        for (float &value : values.at)
            value = activate_alone(routing.function.activation, value);
    } else {
        float pairs[2 * WIDTH];
        UNROLL
        for (int first = 0; first < 2 * WIDTH; first += WIDTH) {
            floats<WIDTH> sums = load<WIDTH>(call.in, dtype, 2 * index + first);
            floats<WIDTH> biases = routing.up_biases ? load<WIDTH>(routing.up_biases, DTYPE_FLOAT32,
                                                                   2 * (expert * call.width + column) + first)
                                                     : floats<WIDTH>{};
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                pairs[first + i] = sums.at[i] + biases.at[i];
        }
        UNROLL
        for (int i = 0; i < 2 * WIDTH; i += 2)
            values.at[i / 2] = clamped_pair(routing.function, pairs[i], pairs[i + 1]);
    }
    store(call.out, dtype, index, values);
}

cudaError_t launch_activate_experts(const pair_arguments *arguments, launch_queue queue)
{
    return launch_by_column(activate_experts_kernel<VECTOR>, activate_experts_kernel<1>,
                            arguments->rows * arguments->routing.per_token, *arguments, queue);
}

/* Adds COMBINED_AT_ONCE pairs, or those before `end`, first to last. No product has written the outputs of an
 * expert that another shard has. */
template <int WIDTH>
DEVICE void add_pairs(const pair_arguments &call, int64_t first, int64_t end, int column, floats<WIDTH> &sum)
{
    const expert_routing &routing = call.routing;
    bool needs_experts = call.held.count < routing.experts || routing.down_biases;
    int32_t experts[COMBINED_AT_ONCE];
    float shares[COMBINED_AT_ONCE];
    UNROLL
    for (int i = 0; i < COMBINED_AT_ONCE; i++) {
        experts[i] = first + i >= end ? -1 : needs_experts ? call.chosen[first + i] : 0;
        shares[i] = first + i < end && !routing.scales_input ? call.shares[first + i] : 1;
    }
    floats<WIDTH> outputs[COMBINED_AT_ONCE] = {};
    if constexpr (WIDTH == VECTOR) {
        uint4 bits[COMBINED_AT_ONCE] = {};
        UNROLL
        for (int i = 0; i < COMBINED_AT_ONCE; i++) {
            if (expert_is_held(call.held, experts[i]))
                bits[i] = *(const uint4 *)((const uint16_t *)call.in + (first + i) * call.width + column);
        }
        UNROLL
        for (int i = 0; i < COMBINED_AT_ONCE; i++)
            outputs[i] = load<WIDTH>(&bits[i], dtype_for<WIDTH>(call), 0);
    }
    UNROLL
    for (int i = 0; i < COMBINED_AT_ONCE; i++) {
        if (WIDTH == 1 && expert_is_held(call.held, experts[i]))
            outputs[i] = load<WIDTH>(call.in, call.dtype, (first + i) * call.width + column);
        floats<WIDTH> biases =
            routing.down_biases && experts[i] >= 0
                ? load<WIDTH>(routing.down_biases, DTYPE_FLOAT32, (int64_t)experts[i] * call.width + column)
                : floats<WIDTH>{};
        UNROLL
        for (int j = 0; j < WIDTH; j++)
            sum.at[j] += shares[i] * (outputs[i].at[j] + biases.at[j]);
    }
}

template <int WIDTH>
static __global__ void __launch_bounds__(PAIR_THREADS, 4) combine_kernel(pair_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    int column = column_of_thread<WIDTH>();
    if (column >= call.width)
        return;
    int64_t index = row * call.width + column;
    floats<WIDTH> sum = call.adds ? load<WIDTH>(call.out, DTYPE_FLOAT32, index) : floats<WIDTH>{};
    int64_t end = (row + 1) * call.routing.per_token;
    for (int64_t first = row * call.routing.per_token; first < end; first += COMBINED_AT_ONCE)
        add_pairs(call, first, end, column, sum);
    store(call.out, call.out_dtype, index, sum);
}

cudaError_t launch_combine(const pair_arguments *arguments, launch_queue queue)
{
    return launch_by_column(combine_kernel<VECTOR>, combine_kernel<1>, arguments->rows, *arguments, queue);
}
