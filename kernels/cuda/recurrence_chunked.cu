/* A recurrent layer 16 tokens at a time, on the tensor cores. A warp keeps 16 values' rows of a head's state
 * in its accumulators for the whole run, in float32, and rounds only the copies that it multiplies. Warps
 * share nothing but the ring of asynchronous copies that brings the chunks.
 *
 * With the state S at a chunk's start, and the chunk's Q, K, V and `chunk_factors`:
 *
 *     writes = V, or in RECURRENCE_DELTA solving x (V - decays * K x S)
 *     outputs = decays * Q x S + mixing x writes
 *     S = the last decay * S + K^T x (carries * writes) */
#include "kernels/cuda/recurrence.cuh"
#include "kernels/cuda/square_tile.cuh"

constexpr int CHUNKED_THREADS = CHUNKED_VALUE_SLICE / MMA_ROWS * WARP;
constexpr int CHUNK_STAGES = 4;
constexpr int STATE_TILES = CHUNKED_KEY_SIZE / MMA_ROWS;
constexpr int FETCH_LANES = CHUNKED_THREADS / CHUNK_ROWS; /* that share a row */
static_assert(FETCH_LANES * VECTOR == CHUNKED_VALUE_SLICE);

struct chunk_stage {
    padded_row<CHUNKED_KEY_SIZE> queries[CHUNK_ROWS];
    padded_row<CHUNKED_KEY_SIZE> keys[CHUNK_ROWS];
    padded_row<CHUNKED_VALUE_SLICE> values[CHUNK_ROWS];
    chunk_factors factors;
};

/* What a block takes of each run. */
struct value_slice {
    int head;
    int group;
    int first_value;
};

using state_tiles = square_sums[STATE_TILES]; /* [16 values, keys] */

/* `matrix` may be null. */
template <bool STORES> DEVICE void move_state(state_tiles &state, float *matrix, int first_value)
{
    if (!matrix)
        return;
    auto *rows = (float(*)[CHUNKED_KEY_SIZE])matrix + first_value;
    UNROLL
    for (int item = 0; item < STATE_TILES * 8; item += 2) {
        square_sums &tile = state[item / 8];
        auto &pair = *(float2 *)&rows[square_row(item % 8)][item / 8 * MMA_ROWS + square_column(item % 8)];
        if constexpr (STORES) {
            pair = make_float2(tile[item % 8], tile[item % 8 + 1]);
        } else {
            float2 loaded = pair;
            tile[item % 8] = loaded.x;
            tile[item % 8 + 1] = loaded.y;
        }
    }
}

/* Rows past the chunk's last become zeros. */
template <bool IS_DELTA>
DEVICE void fetch_chunk(const recurrence_arguments &call, const recurrent_run &run, value_slice slice,
                        int chunk, chunk_stage &stage)
{
    constexpr int FACTOR_VECTORS =
        (IS_DELTA ? sizeof(chunk_factors) : offsetof(chunk_factors, solving)) / sizeof(uint4);
    range rows = chunk_rows(run, chunk);
    if (rows.count > 0) {
        int row = thread_index() / FETCH_LANES;
        int column = thread_index() % FETCH_LANES * VECTOR;
        bool exists = row < rows.count;
        const uint16_t *source = (const uint16_t *)call.convolved +
                                 channel_offset(call, run, rows.first + (exists ? row : 0), column);
        UNROLL
        for (int first = 0; first < CHUNKED_KEY_SIZE; first += FETCH_LANES * VECTOR) {
            copy_async(&stage.queries[row].at[first + column],
                       source + query_channel(call.shape, slice.group) + first, exists);
            copy_async(&stage.keys[row].at[first + column],
                       source + key_channel(call.shape, slice.group) + first, exists);
        }
        copy_async(&stage.values[row].at[column],
                   source + value_channel(call.shape, slice.head) + slice.first_value, exists);
        const chunk_factors *factors =
            call.factors + (int64_t)(run.first_chunk + chunk) * recurrence_heads(&call.shape) + slice.head;
        if (thread_index() < FACTOR_VECTORS)
            copy_async((uint4 *)&stage.factors + thread_index(), (const uint4 *)factors + thread_index(),
                       true);
    }
    copy_async_commit();
}

/* Advances the state, and returns the outputs as [token, value]. The writes are [value, token]. */
template <typename Element, bool IS_DELTA>
DEVICE square_sums pass_chunk(const chunk_stage &stage, state_tiles &state)
{
    const chunk_factors &factors = stage.factors;
    square_sums outputs = {};
    square_sums remembered = {};
    UNROLL
    for (int tile = 0; tile < STATE_TILES; tile++) {
        square_operand rounded = narrow_square<Element>(state[tile]);
        if constexpr (IS_DELTA)
            add_product<Element>(remembered, rounded, load_square(stage.keys, tile * MMA_ROWS));
        add_product<Element>(outputs, load_square(stage.queries, tile * MMA_ROWS), rounded);
    }

    square_operand rounded_writes = load_square_transposed(stage.values, warp_index() * MMA_ROWS);
    square_sums writes = widen_square<Element>(rounded_writes);
    if constexpr (IS_DELTA) {
        UNROLL
        for (int i = 0; i < 8; i++)
            writes[i] = fmaf(-factors.decays[square_column(i)], remembered[i], writes[i]);
        /* Like keys make the terms of this product cancel, and its errors stay in the state. */
        square_operand lacking = narrow_square<Element>(writes);
        square_operand remainder = narrow_remainder<Element>(writes, lacking);
        square_operand solving = square_from_bits(factors.solving[lane_index()]);
        writes = {};
        add_product<Element>(writes, lacking, solving);
        add_product<Element>(writes, remainder, solving);
        rounded_writes = narrow_square<Element>(writes);
    }

    UNROLL
    for (int i = 0; i < 8; i++) {
        outputs[i] *= factors.decays[square_row(i)];
        writes[i] *= factors.carries[square_column(i)];
    }
    square_operand carried = narrow_square<Element>(writes);
    float decay = factors.decays[CHUNK_ROWS - 1];
    UNROLL
    for (int tile = 0; tile < STATE_TILES; tile++) {
        UNROLL
        for (int i = 0; i < 8; i++)
            state[tile][i] *= decay;
        add_product<Element>(state[tile], carried, load_square_transposed(stage.keys, tile * MMA_ROWS));
    }
    add_product<Element>(outputs, square_from_bits(factors.mixing[lane_index()]), rounded_writes);
    return outputs;
}

template <typename Element, bool IS_DELTA>
DEVICE void pass_chunks(const recurrence_arguments &call, const recurrent_run &run, value_slice slice)
{
    auto *stages = (chunk_stage *)shared_memory();
    int first_value = slice.first_value + warp_index() * MMA_ROWS;
    int64_t width = (int64_t)recurrence_heads(&call.shape) * call.shape.value_size;
    auto *out = (uint16_t *)call.rows.out + run.rows.first * width +
                ((int64_t)slice.head * call.shape.value_size + first_value);
    UNROLL_BY(1)
    for (int chunk = 0; chunk < CHUNK_STAGES - 1; chunk++)
        fetch_chunk<IS_DELTA>(call, run, slice, chunk, stages[chunk]);
    state_tiles state = {};
    move_state<false>(state, state_of(call, run.slots.source, slice.head), first_value);

    UNROLL_BY(1)
    for (int chunk = 0; chunk < recurrent_chunks(&run); chunk++) {
        copy_async_wait<CHUNK_STAGES - 2>();
        __syncthreads(); /* this chunk is there, and the one before is done with */
        int ahead = chunk + CHUNK_STAGES - 1;
        fetch_chunk<IS_DELTA>(call, run, slice, ahead, stages[ahead % CHUNK_STAGES]);
        square_operand outputs =
            narrow_square<Element>(pass_chunk<Element, IS_DELTA>(stages[chunk % CHUNK_STAGES], state));
        range rows = chunk_rows(run, chunk);
        UNROLL
        for (int i = 0; i < 8; i += 2) {
            if (square_row(i) < rows.count)
                *(uint32_t *)&out[(rows.first + square_row(i)) * width + square_column(i)] =
                    outputs.pairs[i / 2];
        }
        if (ends_at_snapshot(run, rows))
            move_state<true>(state, state_of(call, run.slots.snapshot, slice.head), first_value);
    }
    move_state<true>(state, state_of(call, run.slots.target, slice.head), first_value);
}

template <typename Element, bool IS_DELTA>
static __global__ void __launch_bounds__(CHUNKED_THREADS, 3)
    chunked_recurrence_kernel(recurrence_arguments call)
{
    await_earlier_kernels();
    int slices = call.shape.value_size / CHUNKED_VALUE_SLICE;
    int head = (int)blockIdx.x / slices;
    value_slice slice = {head, head / call.shape.group_heads, (int)blockIdx.x % slices * CHUNKED_VALUE_SLICE};
    for (int index = (int)blockIdx.y; index < call.run_count; index += call.runs_at_once) {
        recurrent_run run = call.runs[index];
        if (run.rows.count == 0)
            return;
        pass_chunks<Element, IS_DELTA>(call, run, slice);
        __syncthreads(); /* the stages are done with */
    }
}

template <typename Element>
static cudaError_t launch_chunked(const recurrence_arguments &call, launch_queue queue)
{
    int slices = recurrence_heads(&call.shape) * call.shape.value_size / CHUNKED_VALUE_SLICE;
    return launch(call.shape.rule == RECURRENCE_DELTA ? chunked_recurrence_kernel<Element, true>
                                                      : chunked_recurrence_kernel<Element, false>,
                  dim3(slices, call.runs_at_once), CHUNKED_THREADS, CHUNK_STAGES * sizeof(chunk_stage), queue,
                  call);
}

cudaError_t launch_chunked_recurrence(const recurrence_arguments *arguments, launch_queue queue)
{
    const recurrence_arguments &call = *arguments;
    CHECK(recurrence_has_chunked_form(call.shape, call.dtype) && fits_vectors(0, call.rows.out));
    return call.dtype == DTYPE_BFLOAT16 ? launch_chunked<__nv_bfloat16>(call, queue)
                                        : launch_chunked<__half>(call, queue);
}
