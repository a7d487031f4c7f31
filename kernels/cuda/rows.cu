/* The kernels that pass once over rows: conversion, embedding, norms, activations and row selection. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/integer_weights.cuh"
#include "kernels/cuda/rounding.cuh"

constexpr int ROW_THREADS = 256;

template <int WIDTH> static __global__ void convert_kernel(convert_arguments call)
{
    await_earlier_kernels();
    int64_t index = ((int64_t)blockIdx.x * ROW_THREADS + thread_index()) * WIDTH;
    if (index < call.count)
        store(call.target, call.target_dtype, index, load<WIDTH>(call.source, call.source_dtype, index));
}

cudaError_t launch_convert(const convert_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->count, arguments->target, arguments->source);
    int64_t items = arguments->count / (vectors ? VECTOR : 1);
    return launch(vectors ? convert_kernel<VECTOR> : convert_kernel<1>, DIVIDE_UP(items, ROW_THREADS),
                  ROW_THREADS, 0, queue, *arguments);
}

template <int WIDTH> static __global__ void __launch_bounds__(MAX_THREADS) embed_kernel(embed_arguments call)
{
    await_earlier_kernels();
    int32_t token = call.tokens[blockIdx.x];
    if (token < 0)
        token = call.last_sampled[BATCH_LAST_SAMPLED(token)]; /* the encoding is its own inverse */
    int64_t entry = token - call.vocabulary.first;
    bool here = entry >= 0 && entry < call.vocabulary.count;

    int64_t row = (int64_t)blockIdx.x * call.hidden;
    const floats<WIDTH> zeros = {};
    for (int column = thread_index() * WIDTH; column < call.hidden; column += thread_count() * WIDTH) {
        store(call.partial, DTYPE_FLOAT32, row + column,
              here ? load_weights<WIDTH>(call.table, entry, column) : zeros);
        store(call.residual, DTYPE_FLOAT32, row + column, zeros);
    }
}

cudaError_t launch_embed(const embed_arguments *arguments, launch_queue queue)
{
    bool vectors =
        fits_vectors(arguments->hidden, arguments->table.data, arguments->partial, arguments->residual);
    return launch(vectors ? embed_kernel<VECTOR> : embed_kernel<1>, arguments->rows,
                  threads_for(arguments->hidden / VECTOR), 0, queue, *arguments);
}

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) normalize_kernel(normalize_arguments call)
{
    await_earlier_kernels();
    int64_t row = (int64_t)blockIdx.x * call.hidden;
    int first = thread_index() * WIDTH;
    int stride = thread_count() * WIDTH;

    /* Up to a hidden size of 8,192 a thread has one vector, which stays in registers across the reduction. */
    floats<WIDTH> values = {};
    floats<WIDTH> scale = {};
    float squares = 0;
    for (int column = first; column < call.hidden; column += stride) {
        floats<WIDTH> sum = load<WIDTH>(call.sum, call.sum_dtype, row + column);
        values = load<WIDTH>(call.residual, DTYPE_FLOAT32, row + column);
        scale = load<WIDTH>(call.norm.scale, DTYPE_FLOAT32, column);
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            values.at[i] += sum.at[i];
            squares += values.at[i] * values.at[i];
        }
        store(call.residual, DTYPE_FLOAT32, row + column, values);
    }
    float inverse_rms = 1.0F / sqrtf(block_reduce(squares, add()) / call.hidden + call.norm.epsilon);

    for (int column = first; column < call.hidden; column += stride) {
        if (call.hidden > stride) {
            values = load<WIDTH>(call.residual, DTYPE_FLOAT32, row + column);
            scale = load<WIDTH>(call.norm.scale, DTYPE_FLOAT32, column);
        }
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] = values.at[i] * inverse_rms * scale.at[i];
        store(call.out, call.out_dtype, row + column, values);
    }
    round_row<WIDTH>(call.rounded, call.out, call.out_dtype, blockIdx.x, call.hidden);
}

/* The same with all else that a `struct norm` can ask for. A thread reads back only what it wrote. */
template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) general_normalize_kernel(normalize_arguments call)
{
    await_earlier_kernels();
    const struct norm &norm = call.norm;
    int64_t row = (int64_t)blockIdx.x * call.hidden;
    auto mean_of = [&](const void *array, enum dtype dtype, auto term) {
        float total = 0;
        for (int column = thread_index() * WIDTH; column < call.hidden; column += thread_count() * WIDTH) {
            for (float value : load<WIDTH>(array, dtype, row + column).at)
                total += term(value);
        }
        return block_reduce(total, add()) / call.hidden;
    };
    auto inverse_deviation = [&](const void *array, enum dtype dtype, float mean) {
        return 1.0F /
               sqrtf(mean_of(array, dtype, [=](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
    };

    float kept = norm.residual_factor ? *norm.residual_factor : 1;
    float factor = norm.sum_scale ? inverse_deviation(call.sum, call.sum_dtype, 0) : 1;
    for (int column = thread_index() * WIDTH; column < call.hidden; column += thread_count() * WIDTH) {
        floats<WIDTH> sum = load<WIDTH>(call.sum, call.sum_dtype, row + column);
        floats<WIDTH> values = load<WIDTH>(call.residual, DTYPE_FLOAT32, row + column);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] =
                (values.at[i] + sum.at[i] * (norm.sum_scale ? factor * norm.sum_scale[column + i] : 1)) *
                kept;
        store(call.residual, DTYPE_FLOAT32, row + column, values);
    }

    float mean = norm.bias ? mean_of(call.residual, DTYPE_FLOAT32, [](float x) { return x; }) : 0;
    factor = norm.scale ? inverse_deviation(call.residual, DTYPE_FLOAT32, mean) : 1;
    for (int column = thread_index() * WIDTH; column < call.hidden; column += thread_count() * WIDTH) {
        floats<WIDTH> values = load<WIDTH>(call.residual, DTYPE_FLOAT32, row + column);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] = (values.at[i] - mean) * factor * (norm.scale ? norm.scale[column + i] : 1) +
                           (norm.bias ? norm.bias[column + i] : 0);
        if (norm.replaces_residual)
            store(call.residual, DTYPE_FLOAT32, row + column, values);
        store(call.out, call.out_dtype, row + column, values);
    }
    round_row<WIDTH>(call.rounded, call.out, call.out_dtype, blockIdx.x, call.hidden);
}

cudaError_t launch_normalize(const normalize_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->hidden, arguments->sum, arguments->residual, arguments->norm.scale,
                                arguments->out);
    auto kernel = vectors ? normalize_kernel<VECTOR> : normalize_kernel<1>;
    const struct norm &norm = arguments->norm;
    if (norm.bias || norm.sum_scale || norm.residual_factor || !norm.scale)
        kernel = vectors ? general_normalize_kernel<VECTOR> : general_normalize_kernel<1>;
    return launch(kernel, arguments->rows, threads_for(arguments->hidden / VECTOR), sizeof(reduce_scratch),
                  queue, *arguments);
}

template <int WIDTH> static __global__ void pointwise_kernel(pointwise_arguments call)
{
    await_earlier_kernels();
    const pointwise &change = call.change;
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH;
    if (column >= call.width)
        return;
    int64_t index = (int64_t)blockIdx.x * call.width + column;
    floats<WIDTH> values = load<WIDTH>(call.values, call.dtype, index);
    floats<WIDTH> bias = change.bias ? load<WIDTH>(change.bias, DTYPE_FLOAT32, column) : floats<WIDTH>{};
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        float value = values.at[i] + bias.at[i];
        values.at[i] = change.function == POINTWISE_SCALE      ? value * change.amount
                       : change.function == POINTWISE_ACTIVATE ? activate_alone(change.activation, value)
                       : change.function == POINTWISE_CAP      ? soft_cap(value, change.amount)
                                                               : value;
    }
    store(call.values, call.dtype, index, values);
}

cudaError_t launch_pointwise(const pointwise_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->width, arguments->values, arguments->change.bias);
    int items = arguments->width / (vectors ? VECTOR : 1);
    int threads = threads_for(items, ROW_THREADS);
    return launch(vectors ? pointwise_kernel<VECTOR> : pointwise_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}

/* One block takes a whole row if it also rounds it. */
template <int WIDTH> static __global__ void __launch_bounds__(MAX_THREADS) gate_kernel(gate_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    for (int column = ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH; column < call.width;
         column += (int)gridDim.y * thread_count() * WIDTH) {
        floats<WIDTH> gates = load<WIDTH>(call.in, call.dtype, 2 * row * call.width + column);
        floats<WIDTH> up = load<WIDTH>(call.in, call.dtype, (2 * row + 1) * call.width + column);
        store(call.out, call.dtype, row * call.width + column, gate(call.activation, call.limit, gates, up));
    }
    round_row<WIDTH>(call.rounded, call.out, call.dtype, row, call.width);
}

cudaError_t launch_gate(const gate_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->width, arguments->in, arguments->out);
    bool rounds = arguments->rounded.rows > 0;
    int items = arguments->width / (vectors ? VECTOR : 1);
    int threads = threads_for(items, rounds ? MAX_THREADS / 2 : ROW_THREADS);
    return launch(vectors ? gate_kernel<VECTOR> : gate_kernel<1>,
                  dim3(arguments->rows, rounds ? 1 : DIVIDE_UP(items, threads)), threads,
                  sizeof(reduce_scratch), queue, *arguments);
}

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) select_kernel(select_arguments call)
{
    await_earlier_kernels();
    int64_t source = ((int64_t)call.indexes[blockIdx.x] - call.first_index) * call.width;
    if (source < 0)
        return;
    int64_t target = (int64_t)blockIdx.x * call.width;
    for (int column = thread_index() * WIDTH; column < call.width; column += thread_count() * WIDTH) {
        floats<WIDTH> values = load<WIDTH>(call.in, call.dtype, source + column);
        if (call.adds) {
            floats<WIDTH> before = load<WIDTH>(call.out, call.dtype, target + column);
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                values.at[i] += before.at[i];
        }
        store(call.out, call.dtype, target + column, values);
    }
}

cudaError_t launch_select(const select_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->width, arguments->in, arguments->out);
    return launch(vectors ? select_kernel<VECTOR> : select_kernel<1>, arguments->rows,
                  threads_for(arguments->width / VECTOR), 0, queue, *arguments);
}

template <int WIDTH> static __global__ void move_kernel(move_arguments call)
{
    await_earlier_kernels();
    const row_move &move = call.move;
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH;
    int64_t from = move.in.rows ? move.in.rows[blockIdx.x] : (int64_t)blockIdx.x;
    int64_t to = move.out.rows ? move.out.rows[blockIdx.x] : (int64_t)blockIdx.x;
    if (column >= move.columns || from < 0 || to < 0)
        return;
    int target = move.out.first + column + (move.shifts ? (int)move.shifts[column] : 0);
    if (target < 0 || target >= move.out.width)
        return;
    floats<WIDTH> values;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] = move.fill;
    if (move.in.values)
        values = load<WIDTH>(move.in.values, move.in.dtype, from * move.in.width + move.in.first + column);
    store(move.out.values, move.out.dtype, to * move.out.width + target, values);
}

cudaError_t launch_move(const move_arguments *arguments, launch_queue queue)
{
    const row_move &move = arguments->move;
    int sizes = move.columns | move.in.width | move.in.first | move.out.width | move.out.first;
    bool vectors = !move.shifts && fits_vectors(sizes, move.in.values, move.out.values);
    int items = move.columns / (vectors ? VECTOR : 1);
    int threads = threads_for(items, ROW_THREADS);
    return launch(vectors ? move_kernel<VECTOR> : move_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}
