/* Products in which each head has a matrix of its own, as around absorbed attention. In a decoding step they
 * are bound by reading those matrices, so a block takes a part of one, and fetches it all at once. */
#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/square_tile.cuh"

constexpr int HEAD_PRODUCT_THREADS = 4 * WARP;
constexpr int HEAD_PRODUCT_ROWS = 2 * MMA_ROWS;

/* This is also the block's shared memory. Its warps lie two by two. */
template <int INPUTS, bool TO_COLUMNS> struct head_product_tiling {
    static constexpr int OUTPUTS = TO_COLUMNS ? 128 : 32;
    static constexpr int LINES = TO_COLUMNS ? INPUTS : OUTPUTS, LINE = TO_COLUMNS ? OUTPUTS : INPUTS;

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

/* Where the lines that the product takes of a head's matrix start. */
DEVICE int64_t first_weight(const head_product &product, int64_t head)
{
    return (head * product.head_lines + product.lines.first) * product.columns;
}

template <typename Element, int INPUTS, bool TO_COLUMNS>
static __global__ void __launch_bounds__(HEAD_PRODUCT_THREADS)
    head_product_kernel(head_product_arguments call)
{
    await_earlier_kernels();
    using tiling = head_product_tiling<INPUTS, TO_COLUMNS>;
    constexpr int SQUARES = tiling::OUTPUTS / 2 / 16; /* of one warp */
    auto &shared = *(tiling *)shared_memory();
    int64_t head = blockIdx.y;
    int first_output = (int)blockIdx.z * tiling::OUTPUTS;
    int rows = call.rows.count - (int)blockIdx.x * HEAD_PRODUCT_ROWS;
    int64_t first_row = call.rows.first + (int64_t)blockIdx.x * HEAD_PRODUCT_ROWS;

    fetch_strided(shared.weights,
                  (const uint16_t *)call.matrix + first_weight(call.product, head) +
                      (TO_COLUMNS ? first_output : first_output * INPUTS),
                  call.product.columns, tiling::LINES);
    fetch_strided(shared.rows, (const uint16_t *)call.in.values + head_offset(call.in, first_row, head),
                  call.in.row_stride, rows);
    copy_async_commit();
    copy_async_wait<0>();
    __syncthreads();

    int warp_row = warp_index() / 2 * MMA_ROWS;
    int warp_output = warp_index() % 2 * (tiling::OUTPUTS / 2);
    if (warp_row >= rows)
        return;
    square_sums sums[SQUARES] = {};
    UNROLL
    for (int input = 0; input < INPUTS; input += 16) {
        square_operand in = load_square(shared.rows + warp_row, input);
        UNROLL
        for (int i = 0; i < SQUARES; i++) {
            int output = warp_output + i * 16;
            add_product<Element>(sums[i], in,
                                 TO_COLUMNS ? load_square_transposed(shared.weights + input, output)
                                            : load_square(shared.weights + output, input));
        }
    }
    UNROLL
    for (int i = 0; i < SQUARES * 8; i += 2) {
        int row = warp_row + square_row(i % 8);
        int output = first_output + warp_output + i / 8 * 16 + square_column(i % 8);
        if (row < rows)
            *(uint32_t *)((uint16_t *)call.out.values + head_offset(call.out, first_row + row, head) +
                          output) = pack_pair(Element(), sums[i / 8][i % 8], sums[i / 8][i % 8 + 1]);
    }
}

/* For float32 and for any other shape. A block takes one head of one row. */
static __global__ void __launch_bounds__(WARP) plain_head_product_kernel(head_product_arguments call)
{
    await_earlier_kernels();
    const head_product &product = call.product;
    enum dtype dtype = call.in.dtype;
    int64_t row = call.rows.first + (int64_t)blockIdx.x;
    int64_t head = blockIdx.y;
    int inputs = product.to_columns ? product.lines.count : product.columns;
    int outputs = product.to_columns ? product.columns : product.lines.count;
    int64_t in = head_offset(call.in, row, head);
    int64_t input_stride = product.to_columns ? product.columns : 1;
    int64_t output_stride = product.to_columns ? 1 : product.columns;
    for (int output = thread_index(); output < outputs; output += WARP) {
        int64_t weight =
            (product.lines.first + head * product.head_lines) * product.columns + output * output_stride;
        float sum = 0;
        for (int input = 0; input < inputs; input++)
            sum = fmaf(load<1>(call.in.values, dtype, in + input).at[0],
                       load<1>(call.matrix, dtype, weight + input * input_stride).at[0], sum);
        store<1>(call.out.values, dtype, head_offset(call.out, row, head) + output, {{sum}});
    }
}

template <int INPUTS, bool TO_COLUMNS>
static cudaError_t launch_tiled_head_product(const head_product_arguments &call, launch_queue queue)
{
    using tiling = head_product_tiling<INPUTS, TO_COLUMNS>;
    int outputs = TO_COLUMNS ? call.product.columns : call.product.lines.count;
    return launch(
        call.in.dtype == DTYPE_BFLOAT16 ? head_product_kernel<__nv_bfloat16, INPUTS, TO_COLUMNS>
                                        : head_product_kernel<__half, INPUTS, TO_COLUMNS>,
        dim3(DIVIDE_UP(call.rows.count, HEAD_PRODUCT_ROWS), call.product.heads, outputs / tiling::OUTPUTS),
        HEAD_PRODUCT_THREADS, sizeof(tiling), queue, call);
}

cudaError_t launch_head_product(const head_product_arguments *arguments, launch_queue queue)
{
    const head_product_arguments &call = *arguments;
    const head_product &product = call.product;
    int lines = product.lines.count;
    if (!call.plain && call.in.dtype != DTYPE_FLOAT32 && product.columns == LATENT_RANK &&
        rows_fit_vectors(call.in) && rows_fit_vectors(call.out)) {
        if (product.to_columns && lines == 128)
            return launch_tiled_head_product<128, true>(call, queue);
        if (product.to_columns && lines == 192)
            return launch_tiled_head_product<192, true>(call, queue);
        if (!product.to_columns && lines > 0 && lines % head_product_tiling<LATENT_RANK, false>::OUTPUTS == 0)
            return launch_tiled_head_product<LATENT_RANK, false>(call, queue);
    }
    return launch(plain_head_product_kernel, dim3(call.rows.count, product.heads), WARP, 0, queue, call);
}
