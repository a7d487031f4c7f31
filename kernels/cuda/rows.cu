/* The kernels that pass once over rows: conversion, embedding, residual with RMS norm, gated activation and
 * row selection. */
#include "kernels/cuda/integer_weights.cuh"

constexpr int ROW_THREADS = 256;

template <int WIDTH> static __global__ void convert_kernel(convert_arguments call)
{
    int64_t index = ((int64_t)blockIdx.x * ROW_THREADS + thread_index()) * WIDTH;
    if (index < call.count)
        store(call.target, call.target_dtype, index, load<WIDTH>(call.source, call.source_dtype, index));
}

cudaError_t launch_convert(const convert_arguments *arguments, cudaStream_t stream)
{
    bool vectors = fits_vectors(arguments->count, arguments->target, arguments->source);
    int64_t items = arguments->count / (vectors ? VECTOR : 1);
    return launch(vectors ? convert_kernel<VECTOR> : convert_kernel<1>, DIVIDE_UP(items, ROW_THREADS),
                  ROW_THREADS, 0, stream, *arguments);
}

template <int WIDTH> static __global__ void __launch_bounds__(MAX_THREADS) embed_kernel(embed_arguments call)
{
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

cudaError_t launch_embed(const embed_arguments *arguments, cudaStream_t stream)
{
    bool vectors =
        fits_vectors(arguments->hidden, arguments->table.data, arguments->partial, arguments->residual);
    return launch(vectors ? embed_kernel<VECTOR> : embed_kernel<1>, arguments->rows,
                  threads_for(arguments->hidden / VECTOR), 0, stream, *arguments);
}

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) normalize_kernel(normalize_arguments call)
{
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
        scale = load<WIDTH>(call.scale, DTYPE_FLOAT32, column);
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            values.at[i] += sum.at[i];
            squares += values.at[i] * values.at[i];
        }
        store(call.residual, DTYPE_FLOAT32, row + column, values);
    }
    float inverse_rms = 1.0F / sqrtf(block_reduce(squares, add()) / call.hidden + call.epsilon);

    for (int column = first; column < call.hidden; column += stride) {
        if (call.hidden > stride) {
            values = load<WIDTH>(call.residual, DTYPE_FLOAT32, row + column);
            scale = load<WIDTH>(call.scale, DTYPE_FLOAT32, column);
        }
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] = values.at[i] * inverse_rms * scale.at[i];
        store(call.out, call.out_dtype, row + column, values);
    }
}

cudaError_t launch_normalize(const normalize_arguments *arguments, cudaStream_t stream)
{
    bool vectors = fits_vectors(arguments->hidden, arguments->sum, arguments->residual, arguments->scale,
                                arguments->out);
    return launch(vectors ? normalize_kernel<VECTOR> : normalize_kernel<1>, arguments->rows,
                  threads_for(arguments->hidden / VECTOR), sizeof(reduce_scratch), stream, *arguments);
}

template <int WIDTH> static __global__ void gate_kernel(gate_arguments call)
{
    int64_t row = blockIdx.x;
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH;
    if (column >= call.width)
        return;
    floats<WIDTH> gate = load<WIDTH>(call.in, call.dtype, 2 * row * call.width + column);
    floats<WIDTH> up = load<WIDTH>(call.in, call.dtype, (2 * row + 1) * call.width + column);
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        up.at[i] *= silu(gate.at[i]);
    store(call.out, call.dtype, row * call.width + column, up);
}

cudaError_t launch_gate(const gate_arguments *arguments, cudaStream_t stream)
{
    bool vectors = fits_vectors(arguments->width, arguments->in, arguments->out);
    int items = arguments->width / (vectors ? VECTOR : 1);
    int threads = threads_for(items, ROW_THREADS);
    return launch(vectors ? gate_kernel<VECTOR> : gate_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, stream, *arguments);
}

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) select_kernel(select_arguments call)
{
    int64_t source = (int64_t)call.indexes[blockIdx.x] * call.width;
    int64_t target = (int64_t)blockIdx.x * call.width;
    for (int column = thread_index() * WIDTH; column < call.width; column += thread_count() * WIDTH)
        store(call.out, call.dtype, target + column, load<WIDTH>(call.in, call.dtype, source + column));
}

cudaError_t launch_select(const select_arguments *arguments, cudaStream_t stream)
{
    bool vectors = fits_vectors(arguments->width, arguments->in, arguments->out);
    return launch(vectors ? select_kernel<VECTOR> : select_kernel<1>, arguments->rows,
                  threads_for(arguments->width / VECTOR), 0, stream, *arguments);
}
