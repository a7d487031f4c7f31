/* LoRA's thin products. Neighbouring rows with one slot, within an aligned eight, are a segment, which reads
 * its adapter once. The grid has blocks for every row, and those of a segment's first row do its work. So
 * decoding rows spread over the GPU, a prompt's rows share their reads, and no list of segments is needed.
 *
 * A row has sums of its own, in an order that the shapes alone decide. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/lora_kernels.h"

constexpr int SEGMENT_ROWS = 8;
constexpr int DOT_LINES = WARP / SEGMENT_ROWS; /* of a matrix, that a block takes at a time */
constexpr int DOT_THREADS = 256;
constexpr int EXPAND_THREADS = 128;
constexpr int REPLACING_BLOCKS = 256; /* for a segment */

struct dot_shared {
    float sums[DOT_THREADS / WARP][SEGMENT_ROWS * DOT_LINES];
};

/* Those of the segment that this block's row starts; 0 if it starts none. */
DEVICE int segment_rows(const lora_arguments &call)
{
    int first = (int)blockIdx.x;
    int32_t slot = call.slots[first];
    if (slot == 0 || (first % SEGMENT_ROWS != 0 && call.slots[first - 1] == slot))
        return 0;
    int end = first + 1;
    while (end % SEGMENT_ROWS != 0 && end < call.rows && call.slots[end] == slot)
        end++;
    return end - first;
}

/* Thread t gets row t / DOT_LINES of the segment times line t % DOT_LINES of `lines`, if both exist. */
template <int WIDTH>
DEVICE float dot_lines(const lora_arguments &call, int rows, const char *matrix, range lines)
{
    auto &shared = *(dot_shared *)shared_memory();
    int64_t inputs = call.site.inputs;
    float sums[SEGMENT_ROWS][DOT_LINES] = {};
    for (int column = thread_index() * WIDTH; column < inputs; column += thread_count() * WIDTH) {
        floats<WIDTH> weights[DOT_LINES];
        UNROLL
        for (int line = 0; line < DOT_LINES; line++)
            weights[line] = load<WIDTH>(matrix, call.site.dtype,
                                        (lines.first + MIN(line, lines.count - 1)) * inputs + column);
        UNROLL
        for (int row = 0; row < SEGMENT_ROWS; row++) {
            if (row >= rows)
                continue;
            floats<WIDTH> in = load<WIDTH>(call.in, call.in_dtype, (blockIdx.x + row) * inputs + column);
            UNROLL
            for (int i = 0; i < DOT_LINES * WIDTH; i++)
                sums[row][i / WIDTH] =
                    fmaf(in.at[i % WIDTH], weights[i / WIDTH].at[i % WIDTH], sums[row][i / WIDTH]);
        }
    }
    UNROLL
    for (int i = 0; i < SEGMENT_ROWS * DOT_LINES; i++) {
        if (i >= rows * DOT_LINES)
            continue;
        float sum = warp_reduce<WARP>(sums[i / DOT_LINES][i % DOT_LINES], add());
        if (lane_index() == 0)
            shared.sums[warp_index()][i] = sum;
    }
    __syncthreads();
    float total = 0;
    for (int warp = 0; thread_index() < rows * DOT_LINES && warp < thread_count() / WARP; warp++)
        total += shared.sums[warp][thread_index()];
    __syncthreads(); /* the next call may write */
    return total;
}

DEVICE bool holds_dot(int rows, range lines)
{
    return thread_index() < rows * DOT_LINES && thread_index() % DOT_LINES < lines.count;
}

DEVICE float *lows_of(const lora_arguments &call, int64_t row, int part)
{
    return call.lows + (row * LORA_MAX_PARTS + part) * call.max_rank;
}

template <int WIDTH> static __global__ void __launch_bounds__(DOT_THREADS) shrink_kernel(lora_arguments call)
{
    await_earlier_kernels();
    int rows = segment_rows(call);
    int part = (int)blockIdx.y % call.site.part_count;
    int32_t slot = call.slots[blockIdx.x];
    lora_state state = lora_state_of(&call.site, slot, part);
    int first = (int)blockIdx.y / call.site.part_count * DOT_LINES;
    if (rows == 0 || first >= state.rank)
        return;
    range lines = {first, MIN(DOT_LINES, state.rank - first)};
    float dot = dot_lines<WIDTH>(call, rows, lora_find(&call.site, slot, call.site.parts[part].a), lines);
    if (holds_dot(rows, lines))
        lows_of(call, blockIdx.x + thread_index() / DOT_LINES, part)[first + thread_index() % DOT_LINES] =
            state.scale * dot;
}

template <int WIDTH> static __global__ void __launch_bounds__(DOT_THREADS) replace_kernel(lora_arguments call)
{
    await_earlier_kernels();
    int rows = segment_rows(call);
    int32_t slot = call.slots[blockIdx.x];
    if (rows == 0 || !lora_state_of(&call.site, slot, 0).has_whole)
        return;
    int64_t row = blockIdx.x + thread_index() / DOT_LINES;
    for (int first = (int)blockIdx.y * DOT_LINES; first < call.outputs;
         first += REPLACING_BLOCKS * DOT_LINES) {
        range lines = {first, MIN(DOT_LINES, call.outputs - first)};
        float dot =
            dot_lines<WIDTH>(call, rows, lora_find(&call.site, slot, call.site.parts[0].whole), lines);
        if (holds_dot(rows, lines))
            store<1>(call.out, call.out_dtype, row * call.outputs + first + thread_index() % DOT_LINES,
                     {{dot}});
    }
}

static cudaError_t launch_dots(void (*vectors)(lora_arguments), void (*scalars)(lora_arguments), int blocks,
                               const lora_arguments &call, launch_queue queue)
{
    return launch(fits_vectors(call.site.inputs, call.in) ? vectors : scalars, dim3(call.rows, blocks),
                  threads_for(call.site.inputs / VECTOR, DOT_THREADS), sizeof(dot_shared), queue, call);
}

cudaError_t launch_lora_shrink(const lora_arguments *arguments, launch_queue queue)
{
    return launch_dots(shrink_kernel<VECTOR>, shrink_kernel<1>,
                       arguments->site.part_count * DIVIDE_UP(arguments->max_rank, DOT_LINES), *arguments,
                       queue);
}

cudaError_t launch_lora_replace(const lora_arguments *arguments, launch_queue queue)
{
    CHECK(arguments->site.part_count == 1);
    return launch_dots(replace_kernel<VECTOR>, replace_kernel<1>,
                       MIN(DIVIDE_UP(arguments->outputs, DOT_LINES), REPLACING_BLOCKS), *arguments, queue);
}

template <int WIDTH>
static __global__ void __launch_bounds__(EXPAND_THREADS) expand_kernel(lora_arguments call)
{
    await_earlier_kernels();
    int rows = segment_rows(call);
    int index = (int)blockIdx.y % call.site.part_count;
    int32_t slot = call.slots[blockIdx.x];
    lora_part part = call.site.parts[index];
    lora_state state = lora_state_of(&call.site, slot, index);
    int column = ((int)blockIdx.y / call.site.part_count * thread_count() + thread_index()) * WIDTH;
    if (rows == 0 || (state.rank == 0 && !state.has_shifts) || column >= part.outputs.count)
        return;

    float sums[SEGMENT_ROWS][WIDTH] = {};
    for (int64_t line = 0; line < state.rank; line++) {
        floats<WIDTH> weights = load<WIDTH>(lora_find(&call.site, slot, part.b), call.site.dtype,
                                            line * part.outputs.count + column);
        UNROLL
        for (int row = 0; row < SEGMENT_ROWS; row++) {
            if (row >= rows)
                continue;
            float low = lows_of(call, blockIdx.x + row, index)[line];
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                sums[row][i] = fmaf(low, weights.at[i], sums[row][i]);
        }
    }
    floats<WIDTH> factors = {};
    floats<WIDTH> shifts = {};
    if (state.has_shifts)
        shifts = load<WIDTH>(lora_find(&call.site, slot, part.shifts), DTYPE_FLOAT32, column);
    if (state.has_factors)
        factors = load<WIDTH>(lora_find(&call.site, slot, part.factors), DTYPE_FLOAT32, column);
    UNROLL
    for (int row = 0; row < SEGMENT_ROWS; row++) {
        if (row >= rows)
            continue;
        int64_t at = (int64_t)(blockIdx.x + row) * call.outputs + part.outputs.first + column;
        floats<WIDTH> values = load<WIDTH>(call.out, call.out_dtype, at);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            values.at[i] =
                (values.at[i] + sums[row][i]) * (state.has_factors ? factors.at[i] : 1) + shifts.at[i];
        store(call.out, call.out_dtype, at, values);
    }
}

cudaError_t launch_lora_expand(const lora_arguments *arguments, launch_queue queue)
{
    const lora_site &site = arguments->site;
    bool vectors = true;
    int widest = 0;
    for (int part = 0; part < site.part_count; part++) {
        vectors = vectors && fits_vectors(site.parts[part].outputs.count, arguments->out);
        widest = MAX(widest, site.parts[part].outputs.count);
    }
    int items = widest / (vectors ? VECTOR : 1);
    int threads = threads_for(items, EXPAND_THREADS);
    return launch(vectors ? expand_kernel<VECTOR> : expand_kernel<1>,
                  dim3(arguments->rows, site.part_count * DIVIDE_UP(items, threads)), threads, 0, queue,
                  *arguments);
}

static __global__ void __launch_bounds__(MAX_THREADS) adapt_embedding_kernel(lora_arguments call)
{
    await_earlier_kernels();
    const lora_site &site = call.site;
    int32_t slot = call.slots[blockIdx.x];
    int32_t token = call.tokens[blockIdx.x];
    int64_t entry = (token < 0 ? call.last_sampled[BATCH_LAST_SAMPLED(token)] : token) - call.first_token;
    lora_state state = lora_state_of(&site, slot, 0);
    if (entry < 0 || entry >= site.inputs || (state.rank == 0 && !state.has_whole))
        return;
    auto element = [&](size_t matrix, int64_t index) {
        return load<1>(lora_find(&site, slot, matrix), site.dtype, index).at[0];
    };
    float *out = (float *)call.out + (int64_t)blockIdx.x * call.outputs;
    for (int column = thread_index(); column < call.outputs; column += thread_count()) {
        float sum = 0;
        for (int64_t line = 0; line < state.rank; line++)
            sum = fmaf(element(site.parts[0].a, line * site.inputs + entry),
                       element(site.parts[0].b, line * call.outputs + column), sum);
        float base =
            state.has_whole ? element(site.parts[0].whole, entry * call.outputs + column) : out[column];
        float factor =
            state.has_factors ? ((const float *)lora_find(&site, slot, site.parts[0].factors))[column] : 1;
        out[column] = (base + state.scale * sum) * factor;
    }
}

cudaError_t launch_lora_embed(const lora_arguments *arguments, launch_queue queue)
{
    return launch(adapt_embedding_kernel, arguments->rows, threads_for(arguments->outputs / 4), 0, queue,
                  *arguments);
}
