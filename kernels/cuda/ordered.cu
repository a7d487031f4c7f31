/* The sums of --deterministic, whose order nothing about the batch can change.
 *
 * In a product, one accumulator takes all inputs of an output and a row, first to last. So the tiling, which
 * does depend on the row count, decides only where a sum is made. */
#include "kernels/cuda/device.cuh"

constexpr int ORDERED_THREADS = 4 * WARP;
constexpr int STEP_INPUTS = 32; /* two `mma` */

/* A block's warps lie two by two. Each has OUTPUT_TILES of 16 outputs by ROW_TILES of 8 rows. */
template <int OUTPUT_TILES_, int ROW_TILES_, int DEPTH_, int STAGES_> struct tiling {
    static constexpr int OUTPUT_TILES = OUTPUT_TILES_, ROW_TILES = ROW_TILES_;
    static constexpr int DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr int OUTPUTS = 2 * 16 * OUTPUT_TILES, ROWS = 2 * 8 * ROW_TILES;

    /* The padding puts the eight lines that `ldmatrix` reads in different banks. */
    struct alignas(16) line {
        uint16_t at[DEPTH + VECTOR];
    };
    line weights[STAGES][OUTPUTS];
    line rows[STAGES][ROWS];
};

using small_tiling = tiling<1, 1, 128, 6>; /* many bytes in flight, for steps that only read the weights */
using medium_tiling = tiling<2, 4, 64, 4>;
using large_tiling = tiling<4, 8, 32, 4>;

/* Starts copying a tile of matrix[count, inputs]. What lies past an edge becomes zeros. */
template <int LINES, int DEPTH, typename Line>
DEVICE void fetch_lines(Line *target, const void *matrix, range lines, int first_input, int inputs)
{
    UNROLL
    for (int first = 0; first < LINES * DEPTH; first += ORDERED_THREADS * VECTOR) {
        int item = first + thread_index() * VECTOR;
        int64_t line = lines.first + item / DEPTH;
        int input = first_input + item % DEPTH;
        bool exists = item / DEPTH < lines.count && input < inputs;
        copy_async(&target[item / DEPTH].at[item % DEPTH],
                   (const uint16_t *)matrix + (exists ? line * inputs + input : 0), exists);
    }
}

template <typename Element, int OUTPUT_TILES, int ROW_TILES, typename Line>
DEVICE void multiply_step(float (&sums)[OUTPUT_TILES][ROW_TILES][4], const Line *weights, const Line *rows,
                          int column)
{
    int lane = lane_index();
    uint32_t input[ROW_TILES][4];
    UNROLL
    for (int j = 0; j < ROW_TILES; j++)
        load_matrices(input[j], &rows[j * 8 + lane % 8].at[column + lane / 8 * 8]);
    UNROLL
    for (int part = 0; part < 4; part += 2) {
        UNROLL
        for (int i = 0; i < OUTPUT_TILES; i++) {
            uint32_t weight[4];
            load_matrices(weight, &weights[i * 16 + lane % 16].at[column + part * 8 + lane / 16 * 8]);
            UNROLL
            for (int j = 0; j < ROW_TILES; j++)
                mma(Element(), sums[i][j], weight, input[j][part], input[j][part + 1]);
        }
    }
}

DEVICE void store_product(const ordered_linear_arguments &call, int64_t row, int output, float sum)
{
    if (row < call.rows && output < call.outputs)
        store<1>(call.out, call.out_dtype, row * call.out_stride + output, {{sum}});
}

template <typename Element, typename Tiling>
static __global__ void __launch_bounds__(ORDERED_THREADS) ordered_linear_kernel(ordered_linear_arguments call)
{
    await_earlier_kernels();
    constexpr int DEPTH = Tiling::DEPTH, STAGES = Tiling::STAGES;
    auto &shared = *(Tiling *)shared_memory();
    int first_row = (int)blockIdx.x * Tiling::ROWS;
    int first_output = (int)blockIdx.y * Tiling::OUTPUTS;
    auto fetch = [&](int tile) {
        if (tile * DEPTH < call.inputs) {
            fetch_lines<Tiling::OUTPUTS, DEPTH>(shared.weights[tile % STAGES], call.weight,
                                                {first_output, call.outputs - first_output}, tile * DEPTH,
                                                call.inputs);
            fetch_lines<Tiling::ROWS, DEPTH>(shared.rows[tile % STAGES], call.in,
                                             {first_row, call.rows - first_row}, tile * DEPTH, call.inputs);
        }
        copy_async_commit();
    };
    for (int tile = 0; tile < STAGES - 1; tile++)
        fetch(tile);

    int warp_output = warp_index() % 2 * (Tiling::OUTPUTS / 2);
    int warp_row = warp_index() / 2 * (Tiling::ROWS / 2);
    float sums[Tiling::OUTPUT_TILES][Tiling::ROW_TILES][4] = {};
    for (int tile = 0; tile * DEPTH < call.inputs; tile++) {
        copy_async_wait<STAGES - 2>();
        __syncthreads(); /* this tile is there, and the one before is done with */
        fetch(tile + STAGES - 1);
        UNROLL
        for (int column = 0; column < DEPTH; column += STEP_INPUTS) {
            if (tile * DEPTH + column < call.inputs && first_row + warp_row < call.rows)
                multiply_step<Element>(sums, shared.weights[tile % STAGES] + warp_output,
                                       shared.rows[tile % STAGES] + warp_row, column);
        }
    }

    UNROLL
    for (int i = 0; i < Tiling::OUTPUT_TILES; i++) {
        UNROLL
        for (int j = 0; j < Tiling::ROW_TILES * 4; j++)
            store_product(call, first_row + warp_row + j / 4 * 8 + lane_index() % 4 * 2 + j % 2,
                          first_output + warp_output + i * 16 + j % 4 / 2 * 8 + lane_index() / 4,
                          sums[i][j / 4][j % 4]);
    }
}

/* For float32, and for rows that are not whole vectors: 32 rows by 32 outputs, with a lane to an output. */
struct plain_shared {
    float weights[WARP][WARP + 1];
    float rows[WARP][WARP];
};

static __global__ void __launch_bounds__(ORDERED_THREADS) plain_linear_kernel(ordered_linear_arguments call)
{
    await_earlier_kernels();
    constexpr int LINES = WARP / (ORDERED_THREADS / WARP); /* of each tile, for one warp */
    auto &shared = *(plain_shared *)shared_memory();
    int first_row = (int)blockIdx.x * WARP;
    int first_output = (int)blockIdx.y * WARP;
    int first_line = warp_index() * LINES;
    float sums[LINES] = {};
    for (int first_input = 0; first_input < call.inputs; first_input += WARP) {
        int input = MIN(first_input + lane_index(), call.inputs - 1);
        for (int line = first_line; line < first_line + LINES; line++) {
            int64_t output = MIN(first_output + line, call.outputs - 1);
            int64_t row = MIN(first_row + line, call.rows - 1);
            shared.weights[line][lane_index()] =
                load<1>(call.weight, call.dtype, output * call.inputs + input).at[0];
            shared.rows[line][lane_index()] = load<1>(call.in, call.dtype, row * call.inputs + input).at[0];
        }
        __syncthreads();
        int depth = first_row + first_line < call.rows ? MIN(call.inputs - first_input, WARP) : 0;
        for (int column = 0; column < depth; column++) {
            UNROLL
            for (int i = 0; i < LINES; i++)
                sums[i] =
                    fmaf(shared.weights[lane_index()][column], shared.rows[first_line + i][column], sums[i]);
        }
        __syncthreads();
    }
    UNROLL
    for (int i = 0; i < LINES; i++)
        store_product(call, first_row + first_line + i, first_output + lane_index(), sums[i]);
}

template <typename Tiling> static dim3 grid_of(const ordered_linear_arguments &call)
{
    return dim3(DIVIDE_UP(call.rows, Tiling::ROWS), DIVIDE_UP(call.outputs, Tiling::OUTPUTS));
}

/* Whether more than half of a block's rows are real, and at least half of the GPU gets a block. */
template <typename Tiling> static bool is_filled(const ordered_linear_arguments &call)
{
    dim3 grid = grid_of<Tiling>(call);
    return call.rows > Tiling::ROWS / 2 && 2 * (int64_t)grid.x * grid.y >= call.multiprocessors;
}

template <typename Tiling>
static cudaError_t launch_tiled(const ordered_linear_arguments &call, launch_queue queue)
{
    return launch(call.dtype == DTYPE_BFLOAT16 ? ordered_linear_kernel<__nv_bfloat16, Tiling>
                                               : ordered_linear_kernel<__half, Tiling>,
                  grid_of<Tiling>(call), ORDERED_THREADS, sizeof(Tiling), queue, call);
}

cudaError_t launch_ordered_linear(const ordered_linear_arguments *arguments, launch_queue queue)
{
    const ordered_linear_arguments &call = *arguments;
    if (call.plain || call.dtype == DTYPE_FLOAT32 || !fits_vectors(call.inputs, call.in, call.weight))
        return launch(plain_linear_kernel, dim3(DIVIDE_UP(call.rows, WARP), DIVIDE_UP(call.outputs, WARP)),
                      ORDERED_THREADS, sizeof(plain_shared), queue, call);
    return is_filled<large_tiling>(call)    ? launch_tiled<large_tiling>(call, queue)
           : is_filled<medium_tiling>(call) ? launch_tiled<medium_tiling>(call, queue)
                                            : launch_tiled<small_tiling>(call, queue);
}

static __global__ void ordered_sum_kernel(ordered_sum_arguments call)
{
    await_earlier_kernels();
    int64_t index = ((int64_t)blockIdx.x * ORDERED_THREADS + thread_index()) * VECTOR;
    if (index >= call.count)
        return;
    store(call.sum, DTYPE_FLOAT32, index, add_terms<VECTOR>(call.terms + index, call.count, call.shards));
}

cudaError_t launch_ordered_sum(const ordered_sum_arguments *arguments, launch_queue queue)
{
    CHECK(fits_vectors(arguments->count, arguments->terms, arguments->sum));
    return launch(ordered_sum_kernel, DIVIDE_UP(arguments->count / VECTOR, ORDERED_THREADS), ORDERED_THREADS,
                  0, queue, *arguments);
}
