/* Quantizes and repacks weights at load, and turns them or a product's inputs into what other kernels take.
 * This file is compiled without fused multiply-adds, so that its codes are those of the CPU. */
#include "kernels/cuda/integer_weights.cuh"

constexpr int QUANTIZE_THREADS = 128;

/* `code_of(input)` counts from the group's first input. */
template <typename CodeOf>
DEVICE void store_group(const device_weight &weight, int row, int first, CodeOf code_of)
{
    weight_format format = weight.shape.format;
    int word_codes = 32 / code_bits(format);
    uint32_t *words = code_word(weight, row, first);
    for (int input = 0; input < QUANTIZE_GROUP; input += word_codes) {
        uint32_t word = format == WEIGHT_INT8 ? INT8_FLIPS : 0;
        for (int i = 0; i < word_codes; i++)
            word ^= (uint32_t)code_of(input + i) << code_shift(format, i);
        words[input / word_codes] = word;
    }
}

template <typename Arguments>
static cudaError_t launch_over_groups(void (*kernel)(Arguments), const Arguments &call, launch_queue queue)
{
    int items = call.rows.count * DIVIDE_UP(call.weight.shape.inputs, QUANTIZE_GROUP);
    return launch(kernel, DIVIDE_UP(items, QUANTIZE_THREADS), QUANTIZE_THREADS, 0, queue, call);
}

/* A thread takes one group. */
static __global__ void quantize_kernel(quantize_arguments call)
{
    await_earlier_kernels();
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

    int output = call.rows.first + (int)row;
    int64_t index = weight_scale_index(weight.shape, output, first / QUANTIZE_GROUP);
    store_group(weight, output, first, [&](int input) { return group.codes[input]; });
    ((uint16_t *)weight.scales)[index] = (uint16_t)(__float_as_uint(group.scale) >> 16);
    if (weight.zeros)
        weight.zeros[index] = group.zero_steps;
}

cudaError_t launch_quantize(const quantize_arguments *arguments, launch_queue queue)
{
    return launch_over_groups(quantize_kernel, *arguments, queue);
}

/* A group's scales, from the span `source` on. Half a group of padding gets a scale of zero. */
DEVICE void store_byte_scales(const repack_arguments &call, int row, int first, int source)
{
    weight_shape shape = call.weight.shape;
    int count = weight_scale_bytes(shape);
    uint8_t *bytes =
        (uint8_t *)call.weight.scales + weight_scale_index(shape, row, first / QUANTIZE_GROUP) * count;
    for (int i = 0; i < count; i++)
        bytes[i] = first + i * shape.scale_span < shape.inputs ? call.source.zeros[source + i] : 0;
    if (call.weight.factors && first == 0)
        call.weight.factors[weight_scale_index(shape, row, 0)] = call.source.scales[source];
}

/* A thread takes one group, and the scale of a span that starts with it. */
static __global__ void repack_kernel(repack_arguments call)
{
    await_earlier_kernels();
    weight_shape shape = call.weight.shape;
    int groups = DIVIDE_UP(shape.inputs, QUANTIZE_GROUP);
    int item = (int)blockIdx.x * QUANTIZE_THREADS + thread_index();
    int row = item / groups;
    int first = item % groups * QUANTIZE_GROUP;
    if (row >= call.rows.count)
        return;
    const uint8_t *codes = call.source.codes + (int64_t)item * QUANTIZE_GROUP * code_bits(shape.format) / 8;
    store_group(call.weight, call.rows.first + row, first, [&](int input) {
        int code = code_bits(shape.format) == 4 ? codes[input / 2] >> input % 2 * 4 & 15 : codes[input];
        return quantize_is_e2m1(shape.format) ? (code << 1 | code >> 3) & 15 : code;
    });
    if (first % shape.scale_span != 0)
        return;
    int source = row * DIVIDE_UP(shape.inputs, shape.scale_span) + first / shape.scale_span;
    if (quantize_byte_scale_span(shape.format)) {
        store_byte_scales(call, call.rows.first + row, first, source);
        return;
    }
    int64_t target = weight_scale_index(shape, call.rows.first + row, first / shape.scale_span);
    ((float *)call.weight.scales)[target] = call.source.scales[source];
    if (call.weight.zeros)
        call.weight.zeros[target] = call.source.zeros[source];
}

cudaError_t launch_repack(const repack_arguments *arguments, launch_queue queue)
{
    return launch_over_groups(repack_kernel, *arguments, queue);
}

/* A thread takes one row. A scale that is not finite spoils only its own outputs. */
static __global__ void fit_scale_shift_kernel(quantize_arguments call)
{
    await_earlier_kernels();
    weight_shape shape = call.weight.shape;
    int row = (int)blockIdx.x * QUANTIZE_THREADS + thread_index();
    int span = shape.scale_span > 0 ? shape.scale_span : (int)QUANTIZE_GROUP;
    int shift = 0;
    for (int column = 0; row < call.rows.count && column < shape.inputs; column += span) {
        float scale = scale_at(call.weight, call.rows.first + row, column).scale;
        int exponent = (int)(__float_as_uint(scale) >> 23 & 255) - 127;
        if (exponent < 128)
            shift = MAX(shift, exponent + 1 - scale_limit_exponent(shape.format));
    }
    if (shift > 0)
        atomicMax(call.weight.scale_shift, MIN(shift, 126));
}

cudaError_t launch_fit_scale_shift(const quantize_arguments *arguments, launch_queue queue)
{
    return launch(fit_scale_shift_kernel, DIVIDE_UP(arguments->rows.count, QUANTIZE_THREADS),
                  QUANTIZE_THREADS, 0, queue, *arguments);
}

template <int WIDTH> static __global__ void dequantize_kernel(quantize_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    int inputs = call.weight.shape.inputs;
    for (int column = thread_index() * WIDTH; column < inputs; column += thread_count() * WIDTH)
        store(call.floats, call.dtype, row * inputs + column,
              load_weights<WIDTH>(call.weight, call.rows.first + row, column));
}

cudaError_t launch_dequantize(const quantize_arguments *arguments, launch_queue queue)
{
    int inputs = arguments->weight.shape.inputs;
    return launch(fits_vectors(inputs, arguments->floats) ? dequantize_kernel<VECTOR> : dequantize_kernel<1>,
                  arguments->rows.count, threads_for(inputs / VECTOR, 2 * QUANTIZE_THREADS), 0, queue,
                  *arguments);
}

static __global__ void reorder_kernel(reorder_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    int column = (int)blockIdx.y * thread_count() + thread_index();
    if (column >= call.out_width)
        return;
    int32_t source = call.sources[column];
    store(call.out, call.dtype, row * call.out_width + column,
          source < 0 ? floats<1>{} : load<1>(call.in, call.dtype, row * call.in_width + source));
}

cudaError_t launch_reorder(const reorder_arguments *arguments, launch_queue queue)
{
    int threads = threads_for(arguments->out_width, 2 * QUANTIZE_THREADS);
    return launch(reorder_kernel, dim3(arguments->rows, DIVIDE_UP(arguments->out_width, threads)), threads, 0,
                  queue, *arguments);
}
