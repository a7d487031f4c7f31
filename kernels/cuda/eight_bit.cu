/* The kernels around cuBLASLt's 8-bit products: rounding their inputs, and scaling their sums. */
#include "kernels/cuda/product_kernels.h"
#include "kernels/cuda/rounding.cuh"

constexpr int RESCALE_THREADS = 256;

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) rounding_kernel(rounding_arguments call)
{
    await_earlier_kernels();
    round_row<WIDTH>(call.target, call.source, call.dtype, blockIdx.x, call.width);
}

cudaError_t launch_rounding(const rounding_arguments *arguments, launch_queue queue)
{
    const rounding_arguments &call = *arguments;
    bool vectors = fits_vectors(call.width, call.source, call.target.codes);
    CHECK(call.target.rounding != ROUNDING_FP8_SPANS || (vectors && call.width % ROUNDING_SPAN == 0));
    return launch(vectors ? rounding_kernel<VECTOR> : rounding_kernel<1>, call.target.rows,
                  threads_for(call.width / VECTOR, MAX_THREADS / 2), sizeof(reduce_scratch), queue, call);
}

DEVICE floats<VECTOR> load_integer_sums(const rescale_arguments &call, int64_t row, int column)
{
    const auto *vectors = (const int4 *)((const int32_t *)call.sums + row * call.width + column);
    int4 low = vectors[0];
    int4 high = vectors[1];
    const int32_t sums[VECTOR] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint2 zeros = *(const uint2 *)(call.zeros + column);
    float code_sum = (float)call.inputs.code_sums[row];
    floats<VECTOR> values;
    UNROLL
    for (int i = 0; i < VECTOR; i++) {
        int zero = (int)((i < 4 ? zeros.x : zeros.y) >> i % 4 * 8 & 255U) - QUANTIZE_INT8_ZERO;
        values.at[i] = fmaf((float)-zero, code_sum, (float)sums[i]);
    }
    return values;
}

static __global__ void rescale_kernel(rescale_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * VECTOR;
    if (column >= call.width)
        return;
    float row_scale = call.factor * call.inputs.scales[row];
    floats<VECTOR> scales = load<VECTOR>(call.column_scales, DTYPE_FLOAT32, column);
    floats<VECTOR> values = call.zeros ? load_integer_sums(call, row, column)
                                       : load<VECTOR>(call.sums, call.dtype, row * call.width + column);
    UNROLL
    for (int i = 0; i < VECTOR; i++)
        values.at[i] *= row_scale * scales.at[i];
    store(call.out, call.dtype, row * call.out_stride + column, values);
}

cudaError_t launch_rescale(const rescale_arguments *arguments, launch_queue queue)
{
    const rescale_arguments &call = *arguments;
    CHECK(fits_vectors(call.width | call.out_stride, call.sums, call.out, call.column_scales, call.zeros));
    int items = call.width / VECTOR;
    int threads = threads_for(items, RESCALE_THREADS);
    return launch(rescale_kernel, dim3(call.inputs.rows, DIVIDE_UP(items, threads)), threads, 0, queue, call);
}
