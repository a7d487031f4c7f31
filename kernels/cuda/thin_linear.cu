/* A linear layer of 16-bit weights for up to eight rows, where the only cost is reading the weights once.
 * They go straight from device memory into tensor-core fragments, and a gated layer gets its activation in
 * the same launch.
 *
 * A block takes 16 rows of the weight, or 8 of the gate with their 8 of the up projection, and its warps
 * share the inputs between them. A sum does not depend on which input sits in which column of a fragment, so
 * a lane loads 16 consecutive bytes of both operands and hands them to two `mma` as they come. */
#include "kernels/cuda/device.cuh"

constexpr int THIN_ROWS = 8;
constexpr int THIN_WARPS = 8;
constexpr int LOADS = 4;              /* of each weight row, in flight in each lane */
constexpr int LOAD_SPAN = 4 * VECTOR; /* the inputs that the four lanes of a row load together */

struct thin_shared {
    float4 sums[THIN_WARPS][WARP];
};

template <typename Element>
DEVICE float4 multiply_share(const uint16_t *upper, const uint16_t *lower, const uint16_t *in, int inputs)
{
    const uint4 zeros = make_uint4(0, 0, 0, 0);
    float sums[4] = {};
    for (int start = warp_index() * LOADS * LOAD_SPAN; start < inputs; start += thread_count() * LOADS) {
        uint4 top[LOADS];
        uint4 bottom[LOADS];
        uint4 input[LOADS];
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            int column = start + i * LOAD_SPAN + lane_index() % 4 * VECTOR;
            top[i] = column < inputs ? load_streaming(upper + column) : zeros;
            bottom[i] = column < inputs ? load_streaming(lower + column) : zeros;
            input[i] = column < inputs ? *(const uint4 *)(in + column) : zeros;
        }
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            const uint32_t first[4] = {top[i].x, bottom[i].x, top[i].y, bottom[i].y};
            const uint32_t second[4] = {top[i].z, bottom[i].z, top[i].w, bottom[i].w};
            mma(Element(), sums, first, input[i].x, input[i].y);
            mma(Element(), sums, second, input[i].z, input[i].w);
        }
    }
    return make_float4(sums[0], sums[1], sums[2], sums[3]);
}

template <typename Element>
static __global__ void __launch_bounds__(THIN_WARPS *WARP, 3) thin_linear_kernel(thin_linear_arguments call)
{
    auto &shared = *(thin_shared *)shared_memory();
    weight_shape shape = call.weight.shape;
    bool gated = shape.gated;
    int64_t inputs = shape.inputs;
    int width = gated ? shape.outputs / 2 : shape.outputs;
    int upper = (int)blockIdx.x * (gated ? 8 : 16) + lane_index() / 4;
    int lower = upper + (gated ? width : 8);

    /* A lane past the edge repeats the last row, and its sums are dropped. */
    int upper_read = MIN(upper, width - 1);
    int lower_read = MIN(lower, shape.outputs - 1);
    const uint16_t *in = (const uint16_t *)call.in + MIN(lane_index() / 4, call.rows - 1) * inputs;
    const uint16_t *data = (const uint16_t *)call.weight.data;
    /* While the kernel before this one ends, the first 2 KiB of each weight row can be on their way. */
    int ahead = (warp_index() * 2 + lane_index() % 2) * LINE_BYTES / 2;
    if (ahead < inputs)
        prefetch(data + (lane_index() & 2 ? lower_read : upper_read) * inputs + ahead);
    await_earlier_kernels();
    shared.sums[warp_index()][lane_index()] =
        multiply_share<Element>(data + upper_read * inputs, data + lower_read * inputs, in, shape.inputs);
    __syncthreads();
    if (warp_index() != 0)
        return;

    float sums[4] = {};
    for (int warp = 0; warp < thread_count() / WARP; warp++) {
        float4 share = shared.sums[warp][lane_index()];
        sums[0] += share.x, sums[1] += share.y, sums[2] += share.z, sums[3] += share.w;
    }
    UNROLL
    for (int i = 0; i < 2; i++) {
        int64_t row = lane_index() % 4 * 2 + i;
        if (row >= call.rows || upper >= width)
            continue;
        store<1>(call.out, call.out_dtype, row * width + upper,
                 {{gated ? gate<1>(shape, {{sums[i]}}, {{sums[2 + i]}}).at[0] : sums[i]}});
        if (!gated && lower < width)
            store<1>(call.out, call.out_dtype, row * width + lower, {{sums[2 + i]}});
    }
}

bool thin_linear_takes(const thin_linear_arguments *arguments)
{
    const device_weight &weight = arguments->weight;
    return arguments->rows <= THIN_ROWS && weight.dtype != DTYPE_FLOAT32 &&
           weight.shape.format == WEIGHT_FLOAT &&
           fits_vectors(weight.shape.inputs, arguments->in, weight.data);
}

cudaError_t launch_thin_linear(const thin_linear_arguments *arguments, launch_queue queue)
{
    CHECK(thin_linear_takes(arguments) && arguments->rows > 0);
    weight_shape shape = arguments->weight.shape;
    int warps = DIVIDE_UP(shape.inputs, LOADS * LOAD_SPAN);
    return launch(arguments->weight.dtype == DTYPE_BFLOAT16 ? thin_linear_kernel<__nv_bfloat16>
                                                            : thin_linear_kernel<__half>,
                  DIVIDE_UP(shape.outputs, 16), MIN(warps, THIN_WARPS) * WARP, sizeof(thin_shared), queue,
                  *arguments);
}
