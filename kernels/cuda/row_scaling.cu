/* The kernels that scale rows within a block of a layer: sigmoid gates, and RMS norms that stand apart from
 * the residual stream. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/lanes.cuh"

constexpr int GATE_THREADS = 256;

template <int WIDTH> static __global__ void gate_rows_kernel(gate_rows_arguments call)
{
    await_earlier_kernels();
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH;
    if (column >= call.width)
        return;
    int64_t index = (int64_t)blockIdx.x * call.width + column;
    floats<WIDTH> values = load<WIDTH>(call.values, call.dtype, index);
    if (call.gate_width == 1) {
        float factor = sigmoid(load<1>(call.gates, call.dtype, blockIdx.x).at[0]);
        UNROLL
        for (float &value : values.at)
            value *= factor;
    } else {
        floats<WIDTH> gates = load<WIDTH>(call.gates, call.dtype, index);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] *= sigmoid(gates.at[i]);
    }
    store(call.values, call.dtype, index, values);
}

cudaError_t launch_gate_rows(const gate_rows_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->width, arguments->values, arguments->gates);
    int items = arguments->width / (vectors ? VECTOR : 1);
    int threads = threads_for(items, GATE_THREADS);
    return launch(vectors ? gate_rows_kernel<VECTOR> : gate_rows_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}

/* It reads a row twice, the second time from the cache. */
template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) normalize_rows_kernel(normalize_rows_arguments call)
{
    await_earlier_kernels();
    const row_norm &norm = call.norm;
    int64_t start = (int64_t)blockIdx.x * norm.width;
    float squares = 0;
    for (int column = thread_index() * WIDTH; column < norm.width; column += thread_count() * WIDTH)
        squares += sum_of_squares(load<WIDTH>(call.in, norm.in_dtype, start + column));
    float factor = norm.factor / sqrtf(block_reduce(squares, add()) / norm.width + norm.epsilon);
    for (int column = thread_index() * WIDTH; column < norm.width; column += thread_count() * WIDTH) {
        floats<WIDTH> before =
            norm.adds ? load<WIDTH>(call.out, norm.out_dtype, start + column) : floats<WIDTH>{};
        floats<WIDTH> values = multiplied(load<WIDTH>(call.in, norm.in_dtype, start + column), factor,
                                          load<WIDTH>(norm.scale, DTYPE_FLOAT32, column));
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] += before.at[i];
        store(call.out, norm.out_dtype, start + column, values);
    }
}

cudaError_t launch_normalize_rows(const normalize_rows_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->norm.width, arguments->in, arguments->out, arguments->norm.scale);
    return launch(vectors ? normalize_rows_kernel<VECTOR> : normalize_rows_kernel<1>, arguments->rows,
                  threads_for(arguments->norm.width / VECTOR), sizeof(reduce_scratch), queue, *arguments);
}
