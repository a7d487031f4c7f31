/* Makes integer weights at load, and turns rows of them back into floats for cuBLASLt. This file is compiled
 * without fused multiply-adds, so that its codes are those of the CPU. */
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
