#include "kernels/cuda/check_kernels.h"
#include "kernels/cuda/integer_weights.cuh"

constexpr int CHECK_THREADS = 128;
constexpr int VALUES_PER_THREAD = 16;

template <typename Visit> DEVICE void for_own_values(int64_t count, Visit visit)
{
    int64_t stride = (int64_t)gridDim.x * CHECK_THREADS;
    for (int64_t index = (int64_t)blockIdx.x * CHECK_THREADS + thread_index(); index < count; index += stride)
        visit(index);
}

template <typename Arguments>
static cudaError_t launch_over_values(void (*kernel)(Arguments), const Arguments &call, launch_queue queue)
{
    return launch(kernel, DIVIDE_UP(call.count, (int64_t)CHECK_THREADS * VALUES_PER_THREAD), CHECK_THREADS, 0,
                  queue, call);
}

static __global__ void seed_kernel(seed_arguments call)
{
    await_earlier_kernels();
    for_own_values(call.count, [&](int64_t index) {
        store<1>(call.values, call.dtype, index, {{(float)((int)(random_at(1, index) % 17) - 8) / 8}});
    });
}

cudaError_t launch_seed(const seed_arguments *arguments, launch_queue queue)
{
    return launch_over_values(seed_kernel, *arguments, queue);
}

/* Graphs hold such launches from CUDA 12.3 on. */
bool kernels_can_overlap()
{
    cudaFuncAttributes attributes = {};
    return CUDART_VERSION >= 12030 &&
           cudaFuncGetAttributes(&attributes, (const void *)seed_kernel) == cudaSuccess &&
           attributes.ptxVersion >= 90;
}

struct plain_sum {
    float value;
    float size; /* its own, plus the root of its terms' squares */
};

DEVICE plain_sum sum_plainly(const spot_arguments &call, int64_t row, int output)
{
    float sum = 0;
    float squares = 0;
    for (int column = lane_index(); column < call.weight.shape.inputs; column += WARP) {
        float term = load_input_for(call.weight, call.in, row * call.in_width, column) *
                     load_weights<1>(call.weight, output, column).at[0];
        sum += term;
        squares += term * term;
    }
    sum = warp_reduce<WARP>(sum, add());
    return {sum, fabsf(sum) + sqrtf(warp_reduce<WARP>(squares, add()))};
}

/* A warp takes one spot. The first is the product's last element, where an edge of each kind meets. */
static __global__ void spot_kernel(spot_arguments call)
{
    await_earlier_kernels();
    bool gated = call.gated;
    int width = call.weight.shape.outputs / (gated ? 2 : 1);
    int64_t count = (int64_t)call.rows * width;
    int64_t index = count <= call.spot_count ? blockIdx.x
                    : blockIdx.x == 0        ? count - 1
                                             : (int64_t)(random_at(count, blockIdx.x) % count);
    int row = (int)(index / width);
    int output = (int)(index % width);
    plain_sum sum = sum_plainly(call, row, output);
    if (gated) {
        plain_sum up = sum_plainly(call, row, width + output);
        /* No activation is larger than its argument, or much steeper. */
        sum = {gate<1>(call.weight.shape, {{sum.value}}, {{up.value}}).at[0], sum.size * up.size};
    }
    if (lane_index() == 0)
        call.spots[blockIdx.x] = {row, output, load<1>(call.out, call.out_dtype, index).at[0], sum.value,
                                  sum.size};
}

cudaError_t launch_spots(const spot_arguments *arguments, launch_queue queue)
{
    return launch(spot_kernel, arguments->spot_count, WARP, 0, queue, *arguments);
}

DEVICE uint64_t terms_key(const terms_arguments &call, int shard)
{
    return random_at(random_at(call.state->round, call.call), shard);
}

DEVICE float sum_of_terms(const terms_arguments &call, int64_t index)
{
    int sum = 0;
    for (int shard = call.shards.first; shard < call.shards.first + call.shards.count; shard++)
        sum += (int)(random_at(terms_key(call, shard), call.first + index) % 3) - 1;
    return (float)sum;
}

static __global__ void write_terms_kernel(terms_arguments call)
{
    await_earlier_kernels();
    if (call.most_nanoseconds > 0)
        __nanosleep((unsigned)(terms_key(call, call.shards.first) % call.most_nanoseconds));
    for_own_values(call.count, [&](int64_t index) {
        store<1>(call.values, call.dtype, index, {{sum_of_terms(call, index)}});
    });
}

cudaError_t launch_write_terms(const terms_arguments *arguments, launch_queue queue)
{
    return launch_over_values(write_terms_kernel, *arguments, queue);
}

static __global__ void count_wrong_kernel(terms_arguments call)
{
    await_earlier_kernels();
    for_own_values(call.count, [&](int64_t index) {
        if (load<1>(call.values, call.dtype, index).at[0] != sum_of_terms(call, index))
            atomicAdd(&call.state->wrong, 1U);
    });
}

cudaError_t launch_count_wrong(const terms_arguments *arguments, launch_queue queue)
{
    return launch_over_values(count_wrong_kernel, *arguments, queue);
}
