/* The products of all experts in one launch. A block multiplies a tile of pairs by some outputs of their
 * expert's weight, so an expert that no row chose is never read. A pair's sums do not depend on its place,
 * nor on the size of the tiles. */
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/integer_weights.cuh"

constexpr int EXPERT_WARPS = 4;
constexpr int EXPERT_THREADS = EXPERT_WARPS * WARP;
constexpr int DEPTH = 64; /* inputs to a stage */
constexpr int ROW_VECTORS = DEPTH / VECTOR;
constexpr int ROWS_AT_ONCE = EXPERT_THREADS / ROW_VECTORS;

/* What one block multiplies. */
struct expert_work {
    device_weight weight;
    range places;
    int width; /* of the output */
};

DEVICE expert_work find_work(const expert_linear_arguments &call, int tile_index)
{
    int first = tile_index * call.tile_pairs;
    expert_tile tile = call.tiles ? call.tiles[tile_index]
                                  : expert_tile{0, {first, MIN(call.pairs - first, call.tile_pairs)}};
    return {call.weights[tile.expert], tile.places, call.shape.outputs / (call.shape.gated ? 2 : 1)};
}

DEVICE int64_t pair_at(const expert_linear_arguments &call, int place)
{
    return call.tiles ? call.order[place] : place;
}

/* A warp has TILES tiles of 16 weight rows. With a gate, each is 8 rows of it and their 8 of the up
 * projection. */
template <int TILES, int PAIRS> struct expert_shared {
    static constexpr int ROWS = EXPERT_WARPS * TILES * 16;
    static constexpr int STAGES = TILES == 1 ? 4 : 3;
    struct alignas(16) padded {
        uint16_t at[DEPTH + VECTOR]; /* puts the eight rows that `ldmatrix` reads in different banks */
    };
    struct {
        padded weights[ROWS];
        padded inputs[PAIRS];
    } stages[STAGES];
};

/* The output that a row of the block's weights belongs to. It may lie past the end. */
DEVICE int output_of(bool gated, int row)
{
    return gated ? row / 16 * 8 + row % 8 : row;
}

/* Floats are copied as they are. Any other format passes through registers. */
DEVICE void stage_weights(const device_weight &weight, uint16_t *target, int64_t row, int column)
{
    bool inside = column < weight.shape.inputs;
    if (weight.shape.format == WEIGHT_FLOAT)
        copy_async(target, (const uint16_t *)weight.data + (inside ? row * weight.shape.inputs + column : 0),
                   inside);
    else
        store(target, weight.dtype, 0,
              inside ? load_weights_for<VECTOR>(weight, row, column) : floats<VECTOR>{});
}

template <typename Element, int TILES, int PAIRS, typename Stage>
DEVICE void multiply_stage(float (&sums)[TILES][PAIRS / 8][4], const Stage &stage, int pairs)
{
    int lane = lane_index();
    UNROLL
    for (int column = 0; column < DEPTH; column += 16) {
        uint32_t weights[TILES][4];
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            load_matrices(
                weights[tile],
                &stage.weights[(warp_index() * TILES + tile) * 16 + lane % 16].at[column + lane / 16 * 8]);
        UNROLL
        for (int group = 0; group < PAIRS / 8; group += 2) {
            if (group * 8 >= pairs)
                continue;
            uint32_t inputs[4];
            load_matrices(inputs,
                          &stage.inputs[group * 8 + lane / 16 * 8 + lane % 8].at[column + lane / 8 % 2 * 8]);
            UNROLL
            for (int tile = 0; tile < TILES; tile++) {
                mma(Element(), sums[tile][group], weights[tile], inputs[0], inputs[1]);
                mma(Element(), sums[tile][group + 1], weights[tile], inputs[2], inputs[3]);
            }
        }
    }
}

template <int TILES, int GROUPS>
DEVICE void write_sums(const expert_linear_arguments &call, const expert_work &work, int first_row,
                       const float (&sums)[TILES][GROUPS][4])
{
    bool gated = call.shape.gated;
    UNROLL
    for (int i = 0; i < GROUPS * 2; i++) {
        int place = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        if (place >= work.places.count)
            continue;
        int64_t start = pair_at(call, work.places.first + place) * work.width;
        UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            int output = output_of(gated, first_row + (warp_index() * TILES + tile) * 16 + lane_index() / 4);
            float upper = sums[tile][i / 2][i % 2];
            float lower = sums[tile][i / 2][2 + i % 2];
            if (output < work.width)
                store<1>(call.out, call.out_dtype, start + output,
                         {{gated ? activate(call.activation, upper) * lower : upper}});
            if (!gated && output + 8 < work.width)
                store<1>(call.out, call.out_dtype, start + output + 8, {{lower}});
        }
    }
}

template <typename Element, int TILES, int PAIRS>
static __global__ void __launch_bounds__(EXPERT_THREADS) expert_linear_kernel(expert_linear_arguments call)
{
    using Shared = expert_shared<TILES, PAIRS>;
    auto &shared = *(Shared *)shared_memory();
    int blocks = DIVIDE_UP(call.shape.outputs, Shared::ROWS);
    expert_work work = find_work(call, (int)blockIdx.x / blocks);
    if (work.places.count == 0)
        return;
    int first_row = (int)blockIdx.x % blocks * Shared::ROWS;
    int my_row = thread_index() / ROW_VECTORS;
    int my_column = thread_index() % ROW_VECTORS * VECTOR;

    /* Rows and pairs past the end repeat the last, and their sums are dropped. */
    const uint16_t *inputs[PAIRS / ROWS_AT_ONCE];
    UNROLL
    for (int i = 0; i < PAIRS / ROWS_AT_ONCE; i++) {
        int place = work.places.first + MIN(i * ROWS_AT_ONCE + my_row, work.places.count - 1);
        inputs[i] =
            (const uint16_t *)call.in + pair_at(call, place) / call.pairs_per_input * call.shape.inputs;
    }
    auto fetch = [&](int step) {
        auto &stage = shared.stages[step % Shared::STAGES];
        int column = step * DEPTH + my_column;
        bool inside = column < call.shape.inputs;
        if (step * DEPTH < call.shape.inputs) {
            for (int row = my_row; row < Shared::ROWS; row += ROWS_AT_ONCE) {
                int output = MIN(output_of(call.shape.gated, first_row + row), work.width - 1);
                stage_weights(work.weight, &stage.weights[row].at[my_column],
                              output + (call.shape.gated && row % 16 >= 8 ? work.width : 0), column);
            }
            UNROLL
            for (int i = 0; i < PAIRS / ROWS_AT_ONCE; i++)
                copy_async(&stage.inputs[i * ROWS_AT_ONCE + my_row].at[my_column],
                           inputs[i] + (inside ? column : 0), inside);
        }
        copy_async_commit();
    };

    float sums[TILES][PAIRS / 8][4] = {};
    for (int step = 0; step < Shared::STAGES - 1; step++)
        fetch(step);
    for (int step = 0; step * DEPTH < call.shape.inputs; step++) {
        copy_async_wait<Shared::STAGES - 2>();
        __syncthreads(); /* this stage is there, and the one before is done with */
        fetch(step + Shared::STAGES - 1);
        multiply_stage<Element, TILES, PAIRS>(sums, shared.stages[step % Shared::STAGES], work.places.count);
    }
    write_sums(call, work, first_row, sums);
}

/* For float32, and for rows that are no whole vectors. A thread takes one output. */
static __global__ void plain_expert_linear_kernel(expert_linear_arguments call)
{
    int blocks = DIVIDE_UP(call.shape.outputs, EXPERT_THREADS);
    expert_work work = find_work(call, (int)blockIdx.x / blocks);
    int output = (int)blockIdx.x % blocks * EXPERT_THREADS + thread_index();
    for (int place = 0; output < work.width && place < work.places.count; place++) {
        int64_t pair = pair_at(call, work.places.first + place);
        auto dot = [&](int row) {
            int64_t start = pair / call.pairs_per_input * call.shape.inputs;
            float sum = 0;
            for (int column = 0; column < call.shape.inputs; column++)
                sum += load<1>(call.in, call.dtype, start + column).at[0] *
                       load_weights_for<1>(work.weight, row, column).at[0];
            return sum;
        };
        float sum = dot(output);
        store<1>(call.out, call.out_dtype, pair * work.width + output,
                 {{call.shape.gated ? activate(call.activation, sum) * dot(work.width + output) : sum}});
    }
}

template <int TILES, int PAIRS>
static cudaError_t launch_tiles(const expert_linear_arguments &call, cudaStream_t stream)
{
    using Shared = expert_shared<TILES, PAIRS>;
    return launch(call.dtype == DTYPE_BFLOAT16 ? expert_linear_kernel<__nv_bfloat16, TILES, PAIRS>
                                               : expert_linear_kernel<__half, TILES, PAIRS>,
                  call.tile_count * DIVIDE_UP(call.shape.outputs, Shared::ROWS), EXPERT_THREADS,
                  sizeof(Shared), stream, call);
}

cudaError_t launch_expert_linear(const expert_linear_arguments *arguments, cudaStream_t stream)
{
    const expert_linear_arguments &call = *arguments;
    CHECK(call.tile_pairs == EXPERT_SMALL_TILE || call.tile_pairs == EXPERT_LARGE_TILE);
    if (call.plain || call.dtype == DTYPE_FLOAT32 || !fits_vectors(call.shape.inputs, call.in))
        return launch(plain_expert_linear_kernel,
                      call.tile_count * DIVIDE_UP(call.shape.outputs, EXPERT_THREADS), EXPERT_THREADS, 0,
                      stream, call);
    return call.tile_pairs == EXPERT_SMALL_TILE ? launch_tiles<1, EXPERT_SMALL_TILE>(call, stream)
                                                : launch_tiles<2, EXPERT_LARGE_TILE>(call, stream);
}
