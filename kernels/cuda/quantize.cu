/* Quantizes weights at load, and turns them or a product's inputs into what cuBLASLt takes. This file is
 * compiled without fused multiply-adds, so that its codes are those of the CPU. */
#include "kernels/cuda/integer_weights.cuh"

constexpr int QUANTIZE_THREADS = 128;

/* A thread takes one group. */
static __global__ void quantize_kernel(quantize_arguments call)
{
    const device_weight &weight = call.weight;
    weight_format format = weight.shape.format;
    int inputs = weight.shape.inputs;
    int groups = DIVIDE_UP(inputs, QUANTIZE_GROUP);
    int item = (int)blockIdx.x * QUANTIZE_THREADS + thread_index();
    int64_t row = item / groups;
    int first = item % groups * QUANTIZE_GROUP;
    if (row >= call.rows.count)
        return;

    float values[QUANTIZE_GROUP];
    for (int i = 0; i < QUANTIZE_GROUP; i++)
        values[i] = first + i < inputs ? load<1>(call.floats, call.dtype, row * inputs + first + i).at[0] : 0;
    quantized_group group = quantize_group(format, values);

    row += call.rows.first;
    auto *codes = (uint8_t *)codes_at(weight, format, row, first);
    weight.scales[group_index(weight, row, first)] = (uint16_t)(__float_as_uint(group.scale) >> 16);
    if (format == WEIGHT_INT8) {
        memcpy(codes, group.codes, QUANTIZE_GROUP);
        return;
    }
    weight.zeros[group_index(weight, row, first)] = group.zero_steps;
    for (int i = 0; i < QUANTIZE_GROUP; i += 2)
        codes[i / 2] = (uint8_t)(group.codes[i] | group.codes[i + 1] << 4);
}

cudaError_t launch_quantize(const quantize_arguments *arguments, cudaStream_t stream)
{
    int items = arguments->rows.count * DIVIDE_UP(arguments->weight.shape.inputs, QUANTIZE_GROUP);
    return launch(quantize_kernel, DIVIDE_UP(items, QUANTIZE_THREADS), QUANTIZE_THREADS, 0, stream,
                  *arguments);
}

template <int WIDTH> static __global__ void dequantize_kernel(quantize_arguments call)
{
    int64_t row = blockIdx.x;
    int inputs = call.weight.shape.inputs;
    for (int column = thread_index() * WIDTH; column < inputs; column += thread_count() * WIDTH)
        store(call.floats, call.dtype, row * inputs + column,
              load_weights<WIDTH>(call.weight, call.rows.first + row, column));
}

cudaError_t launch_dequantize(const quantize_arguments *arguments, cudaStream_t stream)
{
    int inputs = arguments->weight.shape.inputs;
    return launch(fits_vectors(inputs, arguments->floats) ? dequantize_kernel<VECTOR> : dequantize_kernel<1>,
                  arguments->rows.count, threads_for(inputs / VECTOR, 2 * QUANTIZE_THREADS), 0, stream,
                  *arguments);
}

/* A block takes one row, which it reads twice; the second time from the cache. */
template <int WIDTH> static __global__ void __launch_bounds__(MAX_THREADS) fp8_rows_kernel(fp8_arguments call)
{
    int64_t row = blockIdx.x;
    int stride = thread_count() * WIDTH;
    uint32_t peak = 0;
    for (int column = thread_index() * WIDTH; column < call.width; column += stride) {
        floats<WIDTH> values = load<WIDTH>(call.source, call.dtype, row * call.width + column);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            peak = MAX(peak, __float_as_uint(values.at[i]) & 0x7FFFFFFFU);
    }
    float scale = fp8_scale_for(block_reduce(peak, larger()));
    if (thread_index() == 0)
        call.scales[row] = scale;

    float inverse = 1 / scale;
    int padded = (int)quantize_row_bytes(WEIGHT_FP8, call.width);
    for (int column = thread_index() * WIDTH; column < padded; column += stride) {
        floats<WIDTH> values = {};
        if (column < call.width)
            values = load<WIDTH>(call.source, call.dtype, row * call.width + column);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] *= inverse;
        store_fp8(call.codes + row * padded + column, values);
    }
}

cudaError_t launch_fp8_rows(const fp8_arguments *arguments, cudaStream_t stream)
{
    bool vectors = fits_vectors(arguments->width, arguments->source, arguments->codes);
    return launch(vectors ? fp8_rows_kernel<VECTOR> : fp8_rows_kernel<1>, arguments->rows,
                  threads_for(arguments->width / VECTOR, MAX_THREADS / 2), sizeof(reduce_scratch), stream,
                  *arguments);
}

static __global__ void rescale_kernel(rescale_arguments call)
{
    int64_t row = blockIdx.x;
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * VECTOR;
    if (column >= call.width)
        return;
    float row_scale = call.factor * call.row_scales[row];
    floats<VECTOR> scales = load<VECTOR>(call.column_scales, DTYPE_FLOAT32, column);
    floats<VECTOR> values = load<VECTOR>(call.values, call.dtype, row * call.width + column);
    UNROLL
    for (int i = 0; i < VECTOR; i++)
        values.at[i] *= row_scale * scales.at[i];
    store(call.values, call.dtype, row * call.width + column, values);
}

cudaError_t launch_rescale(const rescale_arguments *arguments, cudaStream_t stream)
{
    CHECK(fits_vectors(arguments->width, arguments->values, arguments->column_scales));
    int items = arguments->width / VECTOR;
    int threads = threads_for(items, 2 * QUANTIZE_THREADS);
    return launch(rescale_kernel, dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, stream,
                  *arguments);
}

static __global__ void reorder_kernel(reorder_arguments call)
{
    int64_t row = blockIdx.x;
    int column = (int)blockIdx.y * thread_count() + thread_index();
    if (column >= call.out_width)
        return;
    int32_t source = call.sources[column];
    store(call.out, call.dtype, row * call.out_width + column,
          source < 0 ? floats<1>{} : load<1>(call.in, call.dtype, row * call.in_width + source));
}

cudaError_t launch_reorder(const reorder_arguments *arguments, cudaStream_t stream)
{
    int threads = threads_for(arguments->out_width, 2 * QUANTIZE_THREADS);
    return launch(reorder_kernel, dim3(arguments->rows, DIVIDE_UP(arguments->out_width, threads)), threads, 0,
                  stream, *arguments);
}
