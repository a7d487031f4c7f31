/* The two products around absorbed attention, in which each head has a matrix of its own. In a decoding step
 * they are bound by reading those matrices, so a block takes a quarter of one, and fetches it all at once. */
#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/square_tile.cuh"

constexpr int HEAD_PRODUCT_THREADS = 4 * WARP;
constexpr int HEAD_PRODUCT_ROWS = 2 * MMA_ROWS;
constexpr int HEAD_PRODUCT_BLOCKS = 4; /* that share a head's outputs */

/* This is also the block's shared memory. Its warps lie two by two. */
template <bool ABSORBS> struct head_product_tiling {
    static constexpr int INPUTS = ABSORBS ? LATENT_UNROTATED : LATENT_RANK;
    static constexpr int IN_STRIDE = ABSORBS ? LATENT_UNROTATED + LATENT_ROTATED : LATENT_RANK;
    static constexpr int OUT_STRIDE = ABSORBS ? LATENT_RANK : LATENT_VALUE;
    static constexpr int OUTPUTS = OUT_STRIDE / HEAD_PRODUCT_BLOCKS;
    /* A key's matrix has a line for each input of the absorption, and a value's one for each output. */
    static constexpr int LINES = ABSORBS ? INPUTS : OUTPUTS, LINE = ABSORBS ? OUTPUTS : INPUTS;

    padded_row<LINE> weights[LINES];
    padded_row<INPUTS> rows[HEAD_PRODUCT_ROWS];
};

/* Starts copying lines that lie `stride` elements apart. Those from `valid` on become zeros. */
template <int LINES, int SIZE>
DEVICE void fetch_strided(padded_row<SIZE> (&target)[LINES], const uint16_t *source, int64_t stride,
                          int valid)
{
    UNROLL
    for (int first = 0; first < LINES * SIZE; first += HEAD_PRODUCT_THREADS * VECTOR) {
        int item = first + thread_index() * VECTOR;
        bool exists = item / SIZE < valid;
        copy_async(&target[item / SIZE].at[item % SIZE],
                   source + (exists ? item / SIZE * stride + item % SIZE : 0), exists);
    }
}

template <typename Element, bool ABSORBS>
static __global__ void __launch_bounds__(HEAD_PRODUCT_THREADS)
    head_product_kernel(head_product_arguments call)
{
    await_earlier_kernels();
    using tiling = head_product_tiling<ABSORBS>;
    constexpr int SQUARES = tiling::OUTPUTS / 2 / 16; /* of one warp */
    auto &shared = *(tiling *)shared_memory();
    int64_t heads = call.shape.heads;
    int64_t head = blockIdx.y / HEAD_PRODUCT_BLOCKS;
    int first_output = (int)blockIdx.y % HEAD_PRODUCT_BLOCKS * tiling::OUTPUTS;
    int rows = call.rows.count - (int)blockIdx.x * HEAD_PRODUCT_ROWS;
    int64_t first_head = (call.rows.first + (int64_t)blockIdx.x * HEAD_PRODUCT_ROWS) * heads + head;

    const uint16_t *matrix =
        (const uint16_t *)call.expansion + head * (LATENT_UNROTATED + LATENT_VALUE) * LATENT_RANK;
    fetch_strided(shared.weights,
                  matrix + (ABSORBS ? first_output : (LATENT_UNROTATED + first_output) * LATENT_RANK),
                  LATENT_RANK, tiling::LINES);
    fetch_strided(shared.rows, (const uint16_t *)call.in + first_head * tiling::IN_STRIDE,
                  heads * tiling::IN_STRIDE, rows);
    copy_async_commit();
    copy_async_wait<0>();
    __syncthreads();

    int warp_row = warp_index() / 2 * MMA_ROWS;
    int warp_output = warp_index() % 2 * (tiling::OUTPUTS / 2);
    if (warp_row >= rows)
        return;
    square_sums sums[SQUARES] = {};
    UNROLL
    for (int input = 0; input < tiling::INPUTS; input += 16) {
        square_operand in = load_square(shared.rows + warp_row, input);
        UNROLL
        for (int i = 0; i < SQUARES; i++) {
            int output = warp_output + i * 16;
            add_product<Element>(sums[i], in,
                                 ABSORBS ? load_square_transposed(shared.weights + input, output)
                                         : load_square(shared.weights + output, input));
        }
    }
    UNROLL
    for (int i = 0; i < SQUARES * 8; i += 2) {
        int row = warp_row + square_row(i % 8);
        int output = first_output + warp_output + i / 8 * 16 + square_column(i % 8);
        if (row < rows)
            *(uint32_t *)((uint16_t *)call.out + (first_head + row * heads) * tiling::OUT_STRIDE + output) =
                pack_pair(Element(), sums[i / 8][i % 8], sums[i / 8][i % 8 + 1]);
    }
}

/* For float32 and for any other shape. A block takes one head of one row. */
static __global__ void __launch_bounds__(WARP) plain_head_product_kernel(head_product_arguments call)
{
    await_earlier_kernels();
    const latent_shape &shape = call.shape;
    int64_t head = (call.rows.first + (int64_t)blockIdx.x) * shape.heads + blockIdx.y;
    int inputs = call.absorbs ? shape.unrotated : shape.rank;
    int outputs = call.absorbs ? shape.rank : shape.value_size;
    int64_t in = head * (call.absorbs ? shape.unrotated + shape.rotated : shape.rank);
    int64_t first_line =
        (int64_t)blockIdx.y * (shape.unrotated + shape.value_size) + (call.absorbs ? 0 : shape.unrotated);
    int64_t input_stride = call.absorbs ? shape.rank : 1;
    int64_t output_stride = call.absorbs ? 1 : shape.rank;
    for (int output = thread_index(); output < outputs; output += WARP) {
        int64_t weight = first_line * shape.rank + output * output_stride;
        float sum = 0;
        for (int input = 0; input < inputs; input++)
            sum = fmaf(load<1>(call.in, call.dtype, in + input).at[0],
                       load<1>(call.expansion, call.dtype, weight + input * input_stride).at[0], sum);
        store<1>(call.out, call.dtype, head * outputs + output, {{sum}});
    }
}

template <bool ABSORBS>
static cudaError_t launch_tiled_head_product(const head_product_arguments &call, launch_queue queue)
{
    CHECK(fits_vectors(LATENT_RANK, call.expansion, call.in, call.out));
    return launch(call.dtype == DTYPE_BFLOAT16 ? head_product_kernel<__nv_bfloat16, ABSORBS>
                                               : head_product_kernel<__half, ABSORBS>,
                  dim3(DIVIDE_UP(call.rows.count, HEAD_PRODUCT_ROWS), call.shape.heads * HEAD_PRODUCT_BLOCKS),
                  HEAD_PRODUCT_THREADS, sizeof(head_product_tiling<ABSORBS>), queue, call);
}

cudaError_t launch_head_product(const head_product_arguments *arguments, launch_queue queue)
{
    const head_product_arguments &call = *arguments;
    if (call.plain || !cuda_latent_is_tiled(call.dtype, &call.shape))
        return launch(plain_head_product_kernel, dim3(call.rows.count, call.shape.heads), WARP, 0, queue,
                      call);
    return call.absorbs ? launch_tiled_head_product<true>(call, queue)
                        : launch_tiled_head_product<false>(call, queue);
}
