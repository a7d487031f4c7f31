/* A tensor-core product that reads weights in their stored format, through a ring of asynchronous copies, and
 * dequantizes them in registers. It multiplies one weight, or all experts of a mixture in one launch, where
 * an expert that no row chose is never read.
 *
 * One accumulator takes a sum's inputs in one order in both tilings. Where the tiles are too few to fill the
 * GPU, several blocks may share the inputs of each, and a second kernel adds their sums. */
#include <initializer_list>

#include "kernels/cuda/pipelined_tile.cuh"

constexpr int WRITTEN_ROWS = 32; /* that a warp passes through shared memory at a time */
constexpr int FINISH_THREADS = 128;
constexpr int PREFETCHED_STEPS = 4;

template <typename Tiling> static __host__ __device__ int blocks_per_tile(weight_shape shape)
{
    return DIVIDE_UP(shape.outputs, Tiling::OUTPUTS);
}

/* The blocks of one tile of rows are neighbours, so they find those rows in L2. */
template <typename Tiling> DEVICE product_work find_work(const product_arguments &call)
{
    int blocks = blocks_per_tile<Tiling>(call.weight.shape);
    int index = (int)blockIdx.x / blocks;
    int first_row = index * call.tile_rows;
    device_weight weight = call.experts ? call.experts[call.tiles[index].expert] : call.weight;
    weight_shape shape = weight.shape;
    int width = weight_width(shape);
    int first = (int)blockIdx.x % blocks * (shape.gated ? Tiling::HALF : Tiling::OUTPUTS);
    int second = first + (shape.gated ? width : Tiling::HALF);
    return {weight,
            call.experts ? call.tiles[index].places
                         : range{first_row, MIN(call.rows - first_row, call.tile_rows)},
            {{first, width - first}, {second, shape.outputs - second}},
            {(uint32_t)first, (uint32_t)weight_scale_index(shape, second, 0)},
            weight_code_strides(shape),
            weight_row_bytes(shape),
            weight_scale_stride(shape),
            weight_scale_bytes(shape),
            (shape.inputs - 1) / QUANTIZE_GROUP,
            DIVIDE_UP(1U << 31, (uint32_t)weight_span(shape) / QUANTIZE_GROUP),
            1,
            1};
}

/* One thread calls this once the first copies are under way, so that they hide the wait for the shift. */
template <typename Element, typename Tiling> DEVICE void apply_scale_shift(product_work &work)
{
    int shift = *work.weight.scale_shift;
    work.scale_factor =
        __uint_as_float((uint32_t)(127 - shift) << 23) * (1 / operand_format<Element, Tiling::FORMAT>::UNIT);
    work.sum_factor = __uint_as_float((uint32_t)(127 + shift) << 23);
}

template <typename Tiling> DEVICE range own_steps(const product_arguments &call, const product_work &work)
{
    int steps = DIVIDE_UP(work.weight.shape.inputs, Tiling::STEP_INPUTS);
    int first = steps * (int)blockIdx.y / call.splits;
    return {first, steps * ((int)blockIdx.y + 1) / call.splits - first};
}

/* While the kernel before this one ends, the block's first steps can be on their way. Which experts are
 * wanted is not known yet. */
template <typename Tiling> DEVICE void prefetch_codes(const product_arguments &call)
{
    if (call.experts)
        return;
    product_work work = find_work<Tiling>(call);
    range steps = own_steps<Tiling>(call, work);
    for (int item = thread_index(); item < Tiling::OUTPUTS; item += Tiling::THREADS) {
        range rows = item < Tiling::HALF ? work.halves[0] : work.halves[1];
        const char *row =
            (const char *)work.weight.data + (int64_t)(rows.first + item % Tiling::HALF) * work.strides.row;
        for (int step = 0; item % Tiling::HALF < rows.count && step < MIN(steps.count, PREFETCHED_STEPS);
             step++)
            prefetch(row + (int64_t)(steps.first + step) * work.strides.step);
    }
}

/* The first `count` of a vector, to any address. */
DEVICE void store_some(void *out, enum dtype dtype, int64_t index, floats<VECTOR> values, int count)
{
    if (count >= VECTOR && index % VECTOR == 0) {
        store(out, dtype, index, values);
        return;
    }
    UNROLL
    for (int i = 0; i < VECTOR; i++) {
        if (i < count)
            store<1>(out, dtype, index + i, {{values.at[i]}});
    }
}

/* A warp's sums, turned so that a lane can store consecutive outputs. The padding keeps its writes in
 * different banks. */
template <typename Tiling> struct alignas(16) turned_sums {
    static constexpr int HALF = 8 * Tiling::FRAGMENTS;
    float at[WRITTEN_ROWS][2 * HALF + 4];
};

/* `places` are those of the rows in `turned`. */
template <typename Tiling>
DEVICE void write_rows(const product_arguments &call, const product_work &work, range places,
                       const turned_sums<Tiling> &turned)
{
    constexpr int HALF = turned_sums<Tiling>::HALF;
    bool is_split = call.splits > 1;
    bool activates = call.activates && !is_split;
    int vectors = (activates ? 1 : 2) * HALF / VECTOR;
    int64_t stride = call.weight.shape.outputs / (activates ? 2 : 1);
    int column = lane_index() % vectors * VECTOR;
    range outputs = work.halves[column / HALF];
    int output = warp_index() % OUTPUT_WARPS * HALF + column % HALF;
    for (int place = lane_index() / vectors; place < places.count; place += WARP / vectors) {
        floats<VECTOR> values = load<VECTOR>(turned.at[place], DTYPE_FLOAT32, column);
        if (activates)
            values =
                gate(call.weight.shape, values, load<VECTOR>(turned.at[place], DTYPE_FLOAT32, HALF + column));
        int64_t row = (int64_t)blockIdx.y * call.rows + row_at(call, places.first + place);
        store_some(is_split ? call.split_sums : call.out, is_split ? DTYPE_FLOAT32 : call.out_dtype,
                   row * stride + outputs.first + output, values, outputs.count - output);
    }
}

/* What the sums of one of this lane's outputs still lack. */
template <typename Tiling> DEVICE float sum_factor(const product_work &work, int fragment, int half)
{
    float factor = Tiling::QUANTIZED ? work.sum_factor : 1;
    int output = (warp_index() * Tiling::FRAGMENTS + fragment) * 8 + lane_index() / 4;
    if (Tiling::FORMAT == WEIGHT_NVFP4 && output < work.halves[half].count)
        factor *= work.weight.factors[work.first_scales[half] + output];
    return factor;
}

template <typename Tiling>
DEVICE void write_sums(const product_arguments &call, const product_work &work, range places,
                       const tile_sums<Tiling> &sums)
{
    static_assert(Tiling::THREADS / WARP * sizeof(turned_sums<Tiling>) <=
                  sizeof(product_shared<Tiling>::stages));
    auto &turned = ((turned_sums<Tiling> *)shared_memory())[warp_index()];
    float factors[Tiling::FRAGMENTS][2];
    UNROLL
    for (int i = 0; i < 2 * Tiling::FRAGMENTS; i++)
        factors[i / 2][i % 2] = sum_factor<Tiling>(work, i / 2, i % 2);
    UNROLL
    for (int first = 0; first < Tiling::WARP_ROWS; first += WRITTEN_ROWS) {
        UNROLL
        for (int fragment = 0; fragment < Tiling::FRAGMENTS; fragment++) {
            UNROLL
            for (int i = 0; i < WRITTEN_ROWS / 2; i++)
                turned.at[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]
                         [i % 4 / 2 * turned_sums<Tiling>::HALF + fragment * 8 + lane_index() / 4] =
                    sums[fragment][first / 8 + i / 4][i % 4] * factors[fragment][i % 4 / 2];
        }
        __syncwarp();
        write_rows(call, work, {places.first + first, MIN(places.count - first, WRITTEN_ROWS)}, turned);
        __syncwarp();
    }
}

template <typename Element, typename Tiling>
static __global__ void __launch_bounds__(Tiling::THREADS, Tiling::BLOCKS_PER_MULTIPROCESSOR)
    pipelined_linear_kernel(product_arguments call)
{
    constexpr int STAGES = Tiling::STAGES;
    prefetch_codes<Tiling>(call);
    await_earlier_kernels();
    auto *stages = ((product_shared<Tiling> *)shared_memory())->stages;
    product_work &work = ((product_shared<Tiling> *)shared_memory())->work;
    if (thread_index() == 0)
        work = find_work<Tiling>(call);
    __syncthreads();
    if (work.places.count == 0 || work.weight.shape.format != Tiling::FORMAT)
        return;
    range steps = own_steps<Tiling>(call, work);
    int end_step = steps.first + steps.count;
    int first_row = Tiling::ROW_WARPS == 1 ? 0 : warp_index() / OUTPUT_WARPS * Tiling::WARP_ROWS;

    tile_fetcher<Tiling> fetcher(call, work);
    auto fetch = [&](int stage, int step) {
        if (step < end_step)
            fetcher.fetch(stages[stage], step);
        copy_async_commit();
    };
    UNROLL_BY(1)
    for (int stage = 0; stage < STAGES - 1; stage++)
        fetch(stage, steps.first + stage);
    if constexpr (Tiling::QUANTIZED) {
        if (thread_index() == 0)
            apply_scale_shift<Element, Tiling>(work);
    }

    tile_sums<Tiling> sums = {};
    UNROLL_BY(1)
    for (int step = steps.first, stage = 0, spare = STAGES - 1; step < end_step; step++) {
        copy_async_wait<STAGES - 2>();
        __syncthreads(); /* this stage is there, and the one before is done with */
        fetch(spare, step + STAGES - 1);
        if constexpr (Tiling::QUANTIZED)
            multiply_codes<Element, Tiling>(sums, stages[stage], work, step);
        else if (work.places.count > first_row)
            multiply_floats<Element, Tiling>(sums, stages[stage], work.places.count - first_row);
        spare = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    __syncthreads(); /* the stages are done with */
    write_sums<Tiling>(call, work, {work.places.first + first_row, work.places.count - first_row}, sums);
}

/* Adds the splits' sums, first to last. */
template <int WIDTH> static __global__ void finish_splits_kernel(product_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    int outputs = call.weight.shape.outputs;
    int width = call.activates ? outputs / 2 : outputs;
    int column = ((int)blockIdx.y * FINISH_THREADS + thread_index()) * WIDTH;
    if (column >= width)
        return;
    auto total_at = [&](int output) {
        return add_terms<WIDTH>(call.split_sums + row * outputs + output, (int64_t)call.rows * outputs,
                                call.splits);
    };
    floats<WIDTH> values = total_at(column);
    if (call.activates)
        values = gate(call.weight.shape, values, total_at(width + column));
    store(call.out, call.out_dtype, row * width + column, values);
}

static cudaError_t finish_splits(const product_arguments &call, launch_queue queue)
{
    int width = call.weight.shape.outputs / (call.activates ? 2 : 1);
    bool vectors = fits_vectors(width);
    return launch(vectors ? finish_splits_kernel<VECTOR> : finish_splits_kernel<1>,
                  dim3(call.rows, DIVIDE_UP(width, FINISH_THREADS * (vectors ? VECTOR : 1))), FINISH_THREADS,
                  0, queue, call);
}

template <typename Tiling> static cudaError_t launch_tiling(const product_arguments &call, launch_queue queue)
{
    CHECK(call.tile_rows <= Tiling::ROWS);
    return launch(call.weight.dtype == DTYPE_BFLOAT16 ? pipelined_linear_kernel<__nv_bfloat16, Tiling>
                                                      : pipelined_linear_kernel<__half, Tiling>,
                  dim3(call.tile_count * blocks_per_tile<Tiling>(call.weight.shape), call.splits),
                  Tiling::THREADS, sizeof(product_shared<Tiling>), queue, call);
}

template <weight_format FORMAT>
static cudaError_t launch_format(const product_arguments &call, launch_queue queue)
{
    if (!(call.formats & 1U << FORMAT))
        return cudaSuccess;
    return call.tile_rows == SMALL_TILE_ROWS ? launch_tiling<product_tiling<FORMAT, false>>(call, queue)
                                             : launch_tiling<product_tiling<FORMAT, true>>(call, queue);
}

bool pipelined_linear_takes(const product_arguments *arguments)
{
    return arguments->weight.dtype != DTYPE_FLOAT32 && arguments->in_stride > 0 &&
           fits_vectors(arguments->in_stride, arguments->in, arguments->out);
}

cudaError_t launch_pipelined_linear(const product_arguments *arguments, launch_queue queue)
{
    CHECK(pipelined_linear_takes(arguments) && arguments->splits > 0);
    for (auto launcher : {launch_format<WEIGHT_FLOAT>, launch_format<WEIGHT_INT8>, launch_format<WEIGHT_INT4>,
                          launch_format<WEIGHT_FP8>, launch_format<WEIGHT_MXFP4>, launch_format<WEIGHT_NVFP4>,
                          launch_format<WEIGHT_NF4>, launch_format<WEIGHT_MXFP8>}) {
        cudaError_t status = launcher(*arguments, queue);
        if (status != cudaSuccess)
            return status;
    }
    return arguments->splits > 1 && !arguments->leaves_splits ? finish_splits(*arguments, queue)
                                                              : cudaSuccess;
}
