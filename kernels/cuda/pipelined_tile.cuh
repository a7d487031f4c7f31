/* One block's tile of the pipelined product: its shared memory, the copies that fill a stage, and the product
 * of a stage.
 *
 * A stage is one step: 64 bytes of each weight row. Weights are the left operand of `mma`, so a row of
 * activations costs only an eighth of one. A sum does not depend on which input sits in which column of a
 * fragment. So each of a row's four lanes takes 16 consecutive bytes of codes, which have one scale or in
 * NVFP4 two, and reads the activations to match.
 *
 * A tile's weight rows are two halves, which are the upper and the lower rows of each fragment. In a gated
 * weight they are the gate and the up projection of the same outputs. */
#pragma once

#include "kernels/cuda/pipelined_formats.cuh"
#include "kernels/cuda/product_kernels.h"

constexpr int OUTPUT_WARPS = 4; /* side by side along the outputs; a block may have a second line of them */

template <weight_format FORMAT_, bool LARGE> struct product_tiling {
    static constexpr weight_format FORMAT = FORMAT_;
    static constexpr bool QUANTIZED = FORMAT != WEIGHT_FLOAT;
    static constexpr int OUTPUTS = LARGE ? LARGE_TILE_OUTPUTS : SMALL_TILE_OUTPUTS;
    static constexpr int ROWS = !LARGE      ? SMALL_TILE_ROWS
                                : QUANTIZED ? LARGE_TILE_ROWS
                                            : LARGE_FLOAT_TILE_ROWS;
    static constexpr int HALF = OUTPUTS / 2;
    static constexpr int WARP_ROWS = MIN(ROWS, (int)LARGE_TILE_ROWS);
    static constexpr int ROW_WARPS = ROWS / WARP_ROWS;
    static constexpr int THREADS = OUTPUT_WARPS * ROW_WARPS * WARP;
    static constexpr int FRAGMENTS = OUTPUTS / OUTPUT_WARPS / 16; /* of weights, in one warp */
    static constexpr int STEP_INPUTS = WEIGHT_STEP_BYTES * 8 / code_bits(FORMAT);
    static constexpr int STEP_VECTORS = STEP_INPUTS / VECTOR;
    static constexpr int LANE_VECTORS = STEP_VECTORS / 4;
    static constexpr int STEP_GROUPS = STEP_INPUTS / QUANTIZE_GROUP;
    static constexpr bool HAS_ZEROS = FORMAT == WEIGHT_INT8 || FORMAT == WEIGHT_INT4;
    static constexpr int MOST_SCALE_BYTES = FORMAT == WEIGHT_MXFP4 || FORMAT == WEIGHT_MXFP8 ? 1
                                            : FORMAT == WEIGHT_NVFP4                         ? 2
                                                                                             : 4;
    static constexpr bool HAS_BYTE_SCALES = MOST_SCALE_BYTES < 4;

    struct stage {
        uint4 codes[OUTPUT_WARPS][2 * FRAGMENTS][8][4]; /* each fragment's upper rows, then its lower ones */
        uint4 inputs[ROWS][STEP_VECTORS];
        /* The step's spans, as they lie in memory. The padding puts each span in other banks. */
        struct {
            uint4 scales[QUANTIZED ? OUTPUTS * MOST_SCALE_BYTES / 16 : 1];
            uint4 zeros[!QUANTIZED ? 1 : HAS_BYTE_SCALES ? 2 : OUTPUTS / 16 + 2];
        } spans[STEP_GROUPS];
    };

    /* An A100 then holds as many blocks as its registers allow, or two small ones, and any GPU holds one. */
    static constexpr size_t ROOM = (ROW_WARPS > 1 ? 99 : LARGE ? 81 : 75) * KIB;
    static constexpr int STAGES = (int)MIN(ROOM / sizeof(stage), (size_t)6);
    static constexpr int BLOCKS_PER_MULTIPROCESSOR = ROW_WARPS > 1 ? 1 : LARGE ? 2 : 3;
    static_assert(STAGES >= 2 && STEP_GROUPS <= OUTPUT_WARPS);
};

/* Where vector `index` of a row lies in a stage, so that the eight lanes that read or write together meet in
 * no bank. */
template <int ROW_VECTORS> DEVICE int swizzled(int row, int index)
{
    return index ^ (ROW_VECTORS == 4 ? row >> 1 & 3 : (row & 1) * 5 ^ (index >> 3 << 1));
}

/* What one block multiplies. It lies in shared memory, since a large tile's sums and operands leave no
 * registers for it. */
struct alignas(16) product_work {
    device_weight weight;
    range places; /* its rows of activations */
    range
        halves[2]; /* the weight rows from the start of each half to the end of the gate, or of the matrix */
    uint32_t first_scales[2]; /* of each half */
    code_strides strides;
    int row_bytes;
    int scale_stride;
    int scale_bytes;
    int last_group;
    uint32_t reciprocal; /* of a span's groups, times 2^31 */
    float scale_factor;  /* undoes the format's UNIT, and applies the weight's `scale_shift` */
    float sum_factor;    /* takes that shift back */
};

template <typename Tiling> struct product_shared {
    typename Tiling::stage stages[Tiling::STAGES];
    product_work work;
};

DEVICE int row_at(const product_arguments &call, int place)
{
    return call.experts ? call.order[place] : place;
}

/* The span of one of a step's groups, without a division. Groups past a row's end take its last span, so that
 * their weights are finite. */
template <typename Tiling> DEVICE int span_at(const product_work &work, int step, int group)
{
    group = MIN(step * Tiling::STEP_GROUPS + group, work.last_group);
    return Tiling::HAS_BYTE_SCALES ? group : (int)__umulhi(2 * group, work.reciprocal);
}

/* One thread's part of the copies. Four lanes share a row. What lies past an edge becomes zeros. */
template <typename Tiling> struct tile_fetcher {
    static constexpr int HALVES = 2 / Tiling::ROW_WARPS; /* a second line of warps takes the second half */
    static constexpr int ROWS_AT_ONCE = Tiling::THREADS / 4;
    static constexpr int INPUT_ROWS = Tiling::ROWS / ROWS_AT_ONCE;

    const product_work &work;
    const uint4 *in;
    uint32_t input_starts[INPUT_ROWS]; /* in vectors */

    __device__ __forceinline__ tile_fetcher(const product_arguments &call, const product_work &block_work)
        : work(block_work), in((const uint4 *)call.in), input_starts()
    {
        UNROLL
        for (int i = 0; i < INPUT_ROWS; i++) {
            int place = MIN(i * ROWS_AT_ONCE + thread_index() / 4, work.places.count - 1);
            uint32_t row = row_at(call, work.places.first + place) / call.rows_per_input;
            input_starts[i] = row * (call.in_stride / VECTOR) + lane_index() % 4;
        }
    }

    __device__ __forceinline__ void fetch_codes(typename Tiling::stage &stage, int step) const
    {
        int warp = warp_index() % OUTPUT_WARPS;
        int row = lane_index() / 4;
        int own = lane_index() % 4;
        int first = warp * Tiling::FRAGMENTS * 8 + row;
        bool exists = step * WEIGHT_STEP_BYTES + own * 16 < work.row_bytes;
        uint64_t stride = work.strides.row;
        const char *codes = (const char *)work.weight.data + (uint64_t)work.strides.step * (uint32_t)step +
                            own * sizeof(uint4);
        UNROLL
        for (int i = 0; i < HALVES; i++) {
            int half = HALVES == 2 ? i : warp_index() / OUTPUT_WARPS;
            range rows = work.halves[half];
            UNROLL
            for (int fragment = 0; fragment < Tiling::FRAGMENTS; fragment++)
                copy_async(&stage.codes[warp][2 * fragment + half][row][swizzled<4>(row, own)],
                           codes + stride * (uint32_t)(rows.first + first + 8 * fragment),
                           exists && 8 * fragment < rows.count - first);
        }
    }

    __device__ __forceinline__ void fetch_inputs(typename Tiling::stage &stage, int step) const
    {
        int row = thread_index() / 4;
        int own = lane_index() % 4;
        int first = step * Tiling::STEP_VECTORS;
        int inputs_left = work.weight.shape.inputs - (first + own) * VECTOR;
        int rows = work.places.count;
        UNROLL
        for (int i = 0; i < INPUT_ROWS; i++) {
            UNROLL
            for (int vector = 0; vector < Tiling::STEP_VECTORS; vector += 4)
                copy_async(
                    &stage.inputs[i * ROWS_AT_ONCE + row][swizzled<Tiling::STEP_VECTORS>(row, vector + own)],
                    in + (input_starts[i] + first) + vector,
                    vector * VECTOR < inputs_left && i * ROWS_AT_ONCE + row < rows);
        }
    }

    /* A warp takes one of the step's spans, and 16 of its lanes each half of the tile. */
    __device__ __forceinline__ void fetch_scales(typename Tiling::stage &stage, int step) const
    {
        int span = span_at<Tiling>(work, step, 0) + warp_index();
        if (span > span_at<Tiling>(work, step, Tiling::STEP_GROUPS - 1))
            return;
        int half = lane_index() / 16;
        int scales_left = MIN(work.halves[half].count, Tiling::HALF);
        uint32_t start = work.first_scales[half] + span * work.scale_stride;
        auto fetch = [&](uint4 *target, const void *array, int size, int vector) {
            if (vector * 16 < scales_left * size)
                copy_async(target + half * (Tiling::HALF / 16) * size + vector,
                           (const char *)array + (start * size + vector * 16), true);
        };
        auto &target = stage.spans[warp_index()];
        UNROLL
        for (int vector = 0; vector < Tiling::HALF * Tiling::MOST_SCALE_BYTES / 16; vector += 16)
            fetch(target.scales, work.weight.scales,
                  Tiling::HAS_BYTE_SCALES ? Tiling::MOST_SCALE_BYTES : work.scale_bytes,
                  vector + lane_index() % 16);
        if (Tiling::HAS_ZEROS && work.weight.zeros)
            fetch(target.zeros, work.weight.zeros, 1, lane_index() % 16);
    }

    __device__ __forceinline__ void fetch(typename Tiling::stage &stage, int step) const
    {
        fetch_codes(stage, step);
        fetch_inputs(stage, step);
        if constexpr (Tiling::QUANTIZED)
            fetch_scales(stage, step);
    }
};

/* `line` counts the warp's halves of fragments, as `stage.codes` does. */
template <typename Element, typename Tiling, typename Span>
DEVICE operand_scale read_scale(const Span &span, float scale_factor, [[maybe_unused]] bool coded, int line)
{
    int row = line % 2 * Tiling::HALF + (warp_index() * Tiling::FRAGMENTS + line / 2) * 8 + lane_index() / 4;
    using format = operand_format<Element, Tiling::FORMAT>;
    if constexpr (Tiling::FORMAT == WEIGHT_NVFP4) {
        uint32_t both = ((const uint16_t *)span.scales)[row];
        return format::prepare(widen_fp8(both, 0) * scale_factor, widen_fp8(both, 1) * scale_factor);
    } else if constexpr (Tiling::HAS_BYTE_SCALES) {
        uint32_t exponent = ((const uint8_t *)span.scales)[row];
        return format::prepare(__uint_as_float(exponent << 23) * scale_factor, 0);
    } else {
        float scale = load<1>(span.scales, coded ? DTYPE_FLOAT32 : DTYPE_BFLOAT16, row).at[0];
        float steps = __uint_as_float(SIXTEENTHS | ((const uint8_t *)span.zeros)[row]);
        float factor = Tiling::FORMAT == WEIGHT_INT8 || coded ? QUANTIZE_ZERO_STEPS : 1;
        float zero = fmaf(steps, factor, -__uint_as_float(SIXTEENTHS) * factor);
        if (Tiling::FORMAT == WEIGHT_INT8 && !coded)
            zero = QUANTIZE_INT8_ZERO;
        return format::prepare(scale * scale_factor, zero);
    }
}

template <typename Tiling> using tile_sums = float[Tiling::FRAGMENTS][Tiling::WARP_ROWS / 8][4];

DEVICE uint32_t word_of(uint4 words, int index)
{
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

template <int COUNT> DEVICE uint4 without_first_words(uint4 words)
{
    return COUNT == 1 ? make_uint4(words.y, words.z, words.w, words.w)
                      : make_uint4(words.z, words.w, words.z, words.w);
}

/* A warp's weights for 32 inputs: [which `mma`][fragment][register]. */
template <typename Tiling> using weight_operands = uint32_t[2][Tiling::FRAGMENTS][4];

/* `read_inputs(first of eight rows)` gives their operands for the same inputs. `rows` counts from the warp's
 * first. */
template <typename Element, typename Tiling, typename ReadInputs>
DEVICE void multiply_rows(tile_sums<Tiling> &sums, const weight_operands<Tiling> &weights, int rows,
                          ReadInputs read_inputs)
{
    UNROLL
    for (int group = 0; group < Tiling::WARP_ROWS / 8; group++) {
        /* A large tile has no branches, so that its loads run ahead of its products. */
        if (Tiling::ROWS == SMALL_TILE_ROWS && group > 0 && group * 8 >= rows)
            continue;
        uint4 input = read_inputs(group * 8);
        UNROLL
        for (int i = 0; i < Tiling::FRAGMENTS; i++)
            mma(Element(), sums[i][group], weights[0][i], input.x, input.y);
        UNROLL
        for (int i = 0; i < Tiling::FRAGMENTS; i++)
            mma(Element(), sums[i][group], weights[1][i], input.z, input.w);
    }
}

template <typename Element, typename Tiling>
DEVICE void multiply_codes(tile_sums<Tiling> &sums, const typename Tiling::stage &stage,
                           const product_work &work, int step)
{
    constexpr int LINES = 2 * Tiling::FRAGMENTS;
    int row = lane_index() / 4;
    int own = lane_index() % 4;
    int rows = work.places.count;
    int span = span_at<Tiling>(work, step, own * Tiling::STEP_GROUPS / 4) - span_at<Tiling>(work, step, 0);
    bool coded = !Tiling::HAS_ZEROS || work.scale_bytes == sizeof(float);
    uint4 codes[LINES];
    operand_scale scales[LINES];
    UNROLL
    for (int line = 0; line < LINES; line++) {
        codes[line] = stage.codes[warp_index()][line][row][swizzled<4>(row, own)];
        scales[line] = read_scale<Element, Tiling>(stage.spans[span], work.scale_factor, coded, line);
    }
    /* Unrolled, a large tile's loads would run so far ahead that registers spill. */
    UNROLL_BY(Tiling::ROWS == SMALL_TILE_ROWS ? Tiling::LANE_VECTORS : 1)
    for (int vector = 0; vector < Tiling::LANE_VECTORS; vector++) {
        weight_operands<Tiling> weights;
        UNROLL
        for (int line = 0; line < LINES; line++) {
            uint4 pairs = operand_format<Element, Tiling::FORMAT>::widen(codes[line], scales[line]);
            codes[line] = without_first_words<4 / Tiling::LANE_VECTORS>(codes[line]);
            if constexpr (Tiling::FORMAT == WEIGHT_NVFP4)
                scales[line] >>= vector % 2 * 16; /* after 16 inputs, the second scale takes over */
            UNROLL
            for (int pair = 0; pair < 4; pair++)
                weights[pair / 2][line / 2][pair % 2 * 2 + line % 2] = word_of(pairs, pair);
        }
        int place = swizzled<Tiling::STEP_VECTORS>(row, own * Tiling::LANE_VECTORS + vector);
        multiply_rows<Element, Tiling>(sums, weights, rows,
                                       [&](int first) { return stage.inputs[first + row][place]; });
    }
}

/* Floats need no work in registers, and `ldmatrix` puts them where `mma` wants them. */
template <typename Element, typename Tiling>
DEVICE void multiply_floats(tile_sums<Tiling> &sums, const typename Tiling::stage &stage, int rows)
{
    int row = lane_index() % 8;
    int matrix = lane_index() / 8;
    weight_operands<Tiling> weights;
    UNROLL
    for (int i = 0; i < 2 * Tiling::FRAGMENTS; i++)
        load_matrices(weights[i % 2][i / 2], &stage.codes[warp_index() % OUTPUT_WARPS][i / 2 * 2 + matrix % 2]
                                                         [row][swizzled<4>(row, i % 2 * 2 + matrix / 2)]);
    int warp_row = warp_index() / OUTPUT_WARPS * Tiling::WARP_ROWS;
    multiply_rows<Element, Tiling>(sums, weights, rows, [&](int first) {
        uint32_t input[4];
        load_matrices(input, &stage.inputs[warp_row + first + row][swizzled<4>(row, matrix)]);
        return make_uint4(input[0], input[1], input[2], input[3]);
    });
}
