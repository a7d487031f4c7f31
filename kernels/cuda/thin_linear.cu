/* A linear layer for up to eight rows, where the only cost is reading the weights once. They go straight from
 * device memory into tensor-core fragments, codes by way of registers, and a gated layer gets its
 * activation in the same launch.
 *
 * A block takes 16 rows of the weight, or 8 of the gate with their 8 of the up projection, and its warps
 * share the inputs between them. A sum does not depend on which input sits in which column of a fragment, so
 * a lane loads 16 consecutive bytes of both operands and hands them to two `mma` as they come. */
#include "kernels/cuda/integer_weights.cuh"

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

/* The two weights from `index` on of the 16 bytes of codes that a lane loaded. */
template <typename Element, weight_format FORMAT>
DEVICE uint32_t weight_pair(uint4 codes, int index, group_scale group)
{
    constexpr int WORD_CODES = 32 / code_bits(FORMAT);
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
    uint32_t word = words[index / WORD_CODES];
    return pack_operands(Element(), dequantize(FORMAT, word, index % WORD_CODES, group),
                     dequantize(FORMAT, word, index % WORD_CODES + 1, group));
}

static constexpr __host__ __device__ int inputs_per_load(weight_format format)
{
    return format == WEIGHT_FLOAT ? VECTOR : 128 / code_bits(format);
}

template <typename Element, weight_format FORMAT, bool CODED>
DEVICE float4 multiply_quantized_share(const device_weight &weight, int upper, int lower, const uint16_t *in)
{
    constexpr int SPAN = inputs_per_load(FORMAT);
    int inputs = weight.shape.inputs;
    float sums[4] = {};
    for (int start = warp_index() * LOADS * 4 * SPAN; start < inputs;
         start += thread_count() / WARP * LOADS * 4 * SPAN) {
        auto column_of = [&](int load) { return start + (load * 4 + lane_index() % 4) * SPAN; };
        uint4 codes[2 * LOADS];
        group_scale groups[2 * LOADS];
        UNROLL
        for (int i = 0; i < 2 * LOADS; i++) {
            int column = MIN(column_of(i / 2), inputs - SPAN);
            codes[i] = load_streaming(codes_at(weight, FORMAT, i % 2 ? lower : upper, column));
            groups[i] = scale_at(weight, FORMAT, CODED, i % 2 ? lower : upper, column);
        }
        UNROLL
        for (int item = 0; item < LOADS * SPAN; item += VECTOR) {
            int load = item / SPAN;
            int column = column_of(load) + item % SPAN;
            uint4 input = column < inputs ? *(const uint4 *)(in + column) : make_uint4(0, 0, 0, 0);
            uint32_t fragments[2][4];
            UNROLL
            for (int i = 0; i < 8; i++)
                fragments[i / 4][i % 4] = weight_pair<Element, FORMAT>(
                    codes[2 * load + i % 2], item % SPAN + i / 2 * 2, groups[2 * load + i % 2]);
            mma(Element(), sums, fragments[0], input.x, input.y);
            mma(Element(), sums, fragments[1], input.z, input.w);
        }
    }
    return make_float4(sums[0], sums[1], sums[2], sums[3]);
}

template <typename Element, weight_format FORMAT, bool CODED>
static __global__ void __launch_bounds__(THIN_WARPS *WARP, FORMAT == WEIGHT_FLOAT ? 3 : 2)
    thin_linear_kernel(thin_linear_arguments call)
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
    float4 &mine = shared.sums[warp_index()][lane_index()];
    if constexpr (FORMAT == WEIGHT_FLOAT)
        mine =
            multiply_share<Element>(data + upper_read * inputs, data + lower_read * inputs, in, shape.inputs);
    else
        mine = multiply_quantized_share<Element, FORMAT, CODED>(call.weight, upper_read, lower_read, in);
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
                 {{gated ? activate(call.activation, sums[i]) * sums[2 + i] : sums[i]}});
        if (!gated && lower < width)
            store<1>(call.out, call.out_dtype, row * width + lower, {{sums[2 + i]}});
    }
}

bool thin_linear_takes(const thin_linear_arguments *arguments)
{
    const device_weight &weight = arguments->weight;
    return arguments->rows <= THIN_ROWS && weight.dtype != DTYPE_FLOAT32 &&
           weight.shape.inputs % inputs_per_load(weight.shape.format) == 0 &&
           fits_vectors(weight.shape.inputs, arguments->in, weight.data);
}

template <typename Element> static auto kernel_for(weight_shape shape)
{
    if (shape.scale_span > 0)
        return shape.format == WEIGHT_FP8    ? thin_linear_kernel<Element, WEIGHT_FP8, true>
               : shape.format == WEIGHT_INT8 ? thin_linear_kernel<Element, WEIGHT_INT8, true>
                                             : thin_linear_kernel<Element, WEIGHT_INT4, true>;
    return shape.format == WEIGHT_FLOAT  ? thin_linear_kernel<Element, WEIGHT_FLOAT, false>
           : shape.format == WEIGHT_INT8 ? thin_linear_kernel<Element, WEIGHT_INT8, false>
                                         : thin_linear_kernel<Element, WEIGHT_INT4, false>;
}

cudaError_t launch_thin_linear(const thin_linear_arguments *arguments, cudaStream_t stream)
{
    CHECK(thin_linear_takes(arguments) && arguments->rows > 0);
    weight_shape shape = arguments->weight.shape;
    int warps = DIVIDE_UP(shape.inputs, LOADS * 4 * inputs_per_load(shape.format));
    return launch(arguments->weight.dtype == DTYPE_BFLOAT16 ? kernel_for<__nv_bfloat16>(shape)
                                                            : kernel_for<__half>(shape),
                  DIVIDE_UP(shape.outputs, 16), MIN(warps, THIN_WARPS) * WARP, sizeof(thin_shared), stream,
                  *arguments);
}
