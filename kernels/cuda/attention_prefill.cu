/* Causal attention of several rows over paged KV, in the manner of FlashAttention-2. The query heads of a
 * slice are packed with the rows, so a block reads each key once for all of them. Values load while scores
 * are computed, and the next keys while values are summed. Where the tiles are too few to fill the GPU,
 * several blocks share the keys of each, and attention_merge.cu joins their results.
 *
 * A wide head's columns are shared among several warps. Each keeps its columns of the queries in registers,
 * and they add their parts of the scores in shared memory. Such heads decode here too. */
#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/score_parts.cuh"

constexpr int PREFILL_WARPS = 4; /* with different rows */

/* Two tiles to a warp halve the reads of shared memory; with 256 values the registers hold only one. */
static constexpr __host__ __device__ int warp_rows(int head_size)
{
    return ATTENTION_TILED_VALUE_SIZE(head_size) <= 128 ? 2 * MMA_ROWS : MMA_ROWS;
}

/* This is also the block's shared memory. */
template <int HEAD_, bool DECODES_ = false> struct prefill_tiling {
    static constexpr int HEAD = HEAD_, VALUE = ATTENTION_TILED_VALUE_SIZE(HEAD);
    static constexpr bool DECODES = DECODES_, IS_WIDE = HEAD == WIDE_HEAD;
    static constexpr int ROW_WARPS = DECODES ? 1 : PREFILL_WARPS;
    static constexpr int COLUMN_WARPS = !IS_WIDE ? 1 : DECODES ? 4 : 2;
    static constexpr int THREADS = ROW_WARPS * COLUMN_WARPS * WARP;
    static constexpr int COLUMNS = VALUE / COLUMN_WARPS; /* of one warp */
    static constexpr int ROWS = warp_rows(HEAD);
    static constexpr int KEYS = HEAD == 64 ? 64 : 32;
    static constexpr int SHARE = KEYS * WARP / THREADS; /* the keys that one warp fetches lie in one page */

    union {
        padded_row<HEAD> queries[IS_WIDE ? 1 : ROW_WARPS * ROWS]; /* and at the end, the output */
        float4 score_parts[ROW_WARPS][IS_WIDE ? COLUMN_WARPS : 1][KEYS / 8][IS_WIDE ? WARP : 1];
    };
    padded_row<HEAD> keys[KEYS];
    padded_row<VALUE> values[KEYS];
    /* The loop has no registers to spare for the rest. */
    int first_seen[ROW_WARPS * ROWS]; /* by each packed row */
    int last_seen[ROW_WARPS * ROWS];
    float scale_log2;
    attention_part part;
    head_slice slice;

    static __device__ __forceinline__ int first_packed()
    {
        return warp_index() / COLUMN_WARPS * ROWS;
    }

    static __device__ __forceinline__ int first_column()
    {
        return warp_index() % COLUMN_WARPS * COLUMNS;
    }
};

/* Calls `move(shared address, row of the tile, element offset in that row, whether the row exists)` for each
 * 16 bytes of the warp's packed rows, whose heads have SIZE elements. */
template <typename Tiling, int SIZE, typename Move>
DEVICE void for_each_vector(Tiling &shared, head_slice slice, int row_count, Move move)
{
    constexpr int VECTORS = SIZE / VECTOR;
    for (int item = lane_index(); item < Tiling::ROWS * VECTORS; item += WARP) {
        int packed = Tiling::first_packed() + item / VECTORS;
        int row = packed / slice.query_count;
        int column = item % VECTORS * VECTOR;
        move(&shared.queries[packed].at[column], MIN(row, row_count - 1),
             (slice.first_query + packed % slice.query_count) * SIZE + column, row < row_count);
    }
}

/* A warp's columns of the queries of a wide head. Rows past the tile's last repeat it. */
template <typename Tiling> struct wide_queries {
    square_operand at[Tiling::COLUMNS / 16];

    __device__ __forceinline__ void load(const attention_arguments &call, batch_run tile, head_slice slice)
    {
        UNROLL
        for (int half = 0; half < 2; half++) {
            int packed = Tiling::first_packed() + square_row(2 * half);
            int row = MIN(packed / slice.query_count, tile.row_count - 1);
            int column = (slice.first_query + packed % slice.query_count) * Tiling::HEAD +
                         Tiling::first_column() + square_column(0);
            const uint16_t *query =
                (const uint16_t *)call.qkv + qkv_row_offset(call.heads, tile.first_row + row) + column;
            UNROLL
            for (int step = 0; step < Tiling::COLUMNS; step += 8)
                at[step / 16].pairs[step / 8 % 2 * 2 + half] = *(const uint32_t *)(query + step);
        }
    }
};

/* Straight from the registers: a share's partial result, or the whole result of a wide head or in a team. */
template <typename Tiling, typename State>
DEVICE void write_directly(const State &state, const attention_arguments &call, const attention_part &part,
                           head_slice slice)
{
    UNROLL
    for (int i = 0; i < Tiling::ROWS / 8; i++) {
        int packed = Tiling::first_packed() + i * 8 + lane_index() / 4;
        int row = packed / slice.query_count;
        write_query<Tiling::VALUE>(
            state, i, call, part,
            {row, slice.first_query + packed % slice.query_count, row < part.run.row_count},
            Tiling::first_column());
    }
}

/* Through the warp's rows of shared memory, so that each lane stores 16 bytes. */
template <typename Tiling, typename State>
DEVICE void write_results(const State &state, const attention_arguments &call, batch_run tile,
                          head_slice slice, Tiling &shared)
{
    write_normalized(
        state, shared.queries + Tiling::first_packed(), [&](int row, float maximum, float total) {
            return paged_result_factor(
                call, slice.first_query + (Tiling::first_packed() + row) % slice.query_count, maximum, total);
        });
    __syncwarp();
    for_each_vector<Tiling, Tiling::VALUE>(
        shared, slice, tile.row_count, [&](uint16_t *source, int row, int offset, bool exists) {
            int64_t start = (int64_t)(tile.first_row + row) * call.heads.queries.count * Tiling::VALUE;
            if (exists)
                *(uint4 *)((uint16_t *)call.out + start + offset) = *(const uint4 *)source;
        });
}

template <typename Element, typename Tiling> DEVICE void attend_tile(const attention_arguments &call)
{
    constexpr int KEYS = Tiling::KEYS, SHARE = Tiling::SHARE;
    auto &shared = *(Tiling *)shared_memory();

    int slices = attention_slices(call.heads);
    const attention_part &part = (Tiling::DECODES ? call.work.decodes : call.work.tiles)[blockIdx.x / slices];
    batch_run tile = part.run;
    head_slice slice = find_slice(call.heads, (int)blockIdx.x % slices);
    if (tile.row_count == 0 || slice.query_count <= 0)
        return;

    seen_keys seen = keys_seen_by(call, tile);
    int end_key = seen.end;
    int seen_by_all = last_key_of(call.held, tile.first_position) + 1;
    int share_start = warp_index() * SHARE;
    int first_place = share_start % KV_PAGE_TOKENS;
    /* The table may lack the pages before this key's. No row sees them, so their keys and values are zeros.
     */
    int first_kept = attention_first_seen(call.rule, tile.first_position) / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
    auto page_at = [&](int first_key) {
        int key = MIN(MAX(first_key + share_start, first_kept), end_key - 1);
        return seen.page_of(call, key);
    };
    auto fetch = [&](auto *target, qkv_part wanted, int32_t page, int first_key) {
        int key = first_key + share_start;
        copy_page_rows<SHARE>(target + share_start, call,
                              find_page_head(call, page, slice.kv_head, Tiling::HEAD, Tiling::VALUE), wanted,
                              first_place, key < first_kept ? 0 : end_key - key);
        copy_async_commit();
    };

    [[maybe_unused]] wide_queries<Tiling> queries;
    if constexpr (Tiling::IS_WIDE) {
        queries.load(call, tile, slice);
    } else {
        for_each_vector<Tiling, Tiling::HEAD>(
            shared, slice, tile.row_count, [&](uint16_t *target, int row, int offset, bool exists) {
                copy_async(target,
                           (const uint16_t *)call.qkv + qkv_row_offset(call.heads, tile.first_row + row) +
                               offset,
                           exists);
            });
    }
    range keys = keys_of<KEYS>(part, call.rule, end_key);
    int stop_key = keys.first + keys.count;
    int32_t page = page_at(keys.first);
    fetch(shared.keys, QKV_KEYS, page, keys.first);
    if (thread_index() < Tiling::ROW_WARPS * Tiling::ROWS) {
        int position = tile.first_position + MIN(thread_index() / slice.query_count, tile.row_count - 1);
        shared.first_seen[thread_index()] = attention_first_seen(call.rule, position);
        shared.last_seen[thread_index()] = last_key_of(call.held, position);
    }
    if (thread_index() == 0) {
        shared.scale_log2 = score_scale_log2(call);
        shared.part = part;
        shared.slice = slice;
    }

    int first_packed = Tiling::first_packed();
    warp_attention<Element, Tiling::COLUMNS, Tiling::ROWS / MMA_ROWS, KEYS> state;
    for (int first_key = keys.first; first_key < stop_key; first_key += KEYS) {
        copy_async_wait<0>();
        widen_page_rows<Element, SHARE>(shared.keys + share_start, call, QKV_KEYS, first_place);
        __syncthreads(); /* the keys are there, and the last values are done with */
        fetch(shared.values, QKV_VALUES, page, first_key);
        page = page_at(first_key + KEYS);
        if constexpr (Tiling::IS_WIDE) {
            state.template score<Tiling::COLUMNS>([&](int, int column) { return queries.at[column / 16]; },
                                                  shared.keys, Tiling::first_column());
            offer_scores(shared, state.scores[0]);
        } else {
            state.score_shared(shared.queries + first_packed, shared.keys);
        }

        copy_async_wait<0>();
        widen_page_rows<Element, SHARE>(shared.values + share_start, call, QKV_VALUES, first_place);
        __syncthreads(); /* the values are there, and the keys are done with */
        float scale_log2 = shared.scale_log2;
        if (first_key + KEYS < stop_key)
            fetch(shared.keys, QKV_KEYS, page, first_key + KEYS);
        if constexpr (Tiling::IS_WIDE)
            join_scores(shared, state.scores[0]);
        state.cap(call.rule.cap, scale_log2);
        if (call.rule.window > 0 && first_key < shared.first_seen[first_packed + Tiling::ROWS - 1])
            state.mask(
                [&](int row, int key) { return key < shared.first_seen[first_packed + row] - first_key; });
        if (first_key + KEYS > seen_by_all)
            state.mask(
                [&](int row, int key) { return key > shared.last_seen[first_packed + row] - first_key; });
        state.weigh(scale_log2);
        state.accumulate(shared.values, Tiling::first_column());
    }

    copy_async_wait<0>(); /* of an empty share */
    __syncthreads();      /* which has passed no barrier */
    if (Tiling::IS_WIDE || shared.part.count > 1 || call.team.records)
        write_directly<Tiling>(state, call, shared.part, shared.slice);
    else if constexpr (!Tiling::IS_WIDE)
        write_results(state, call, shared.part.run, shared.slice, shared);
}

template <typename Element, int HEAD>
static __global__ void __launch_bounds__(PREFILL_WARPS *WARP)
    prefill_attention_kernel(attention_arguments call)
{
    await_earlier_kernels();
    attend_tile<Element, prefill_tiling<HEAD>>(call);
}

/* An H100's shared memory holds three decoding blocks, and an A100's two. */
#if __CUDA_ARCH__ == 900
constexpr int WIDE_DECODE_BLOCKS = 3;
#else
constexpr int WIDE_DECODE_BLOCKS = 2;
#endif

template <typename Element, bool DECODES>
static __global__ void __launch_bounds__((prefill_tiling<WIDE_HEAD, DECODES>::THREADS),
                                         DECODES ? WIDE_DECODE_BLOCKS : 1)
    wide_attention_kernel(attention_arguments call)
{
    await_earlier_kernels();
    attend_tile<Element, prefill_tiling<WIDE_HEAD, DECODES>>(call);
}

template <typename Tiling>
static cudaError_t launch_tiles(void (*kernel)(attention_arguments), const attention_arguments &call,
                                launch_queue queue)
{
    int parts = Tiling::DECODES ? call.work.counts.decodes : call.work.counts.tiles;
    return launch(kernel, parts * attention_slices(call.heads), Tiling::THREADS, sizeof(Tiling), queue, call);
}

template <typename Element, int HEAD> struct prefill_launcher {
    static cudaError_t run(const attention_arguments &call, launch_queue queue)
    {
        if constexpr (HEAD == WIDE_HEAD)
            return launch_tiles<prefill_tiling<HEAD>>(wide_attention_kernel<Element, false>, call, queue);
        else
            return launch_tiles<prefill_tiling<HEAD>>(prefill_attention_kernel<Element, HEAD>, call, queue);
    }
};

int32_t attention_tile_rows(head_layout heads)
{
    int slice_heads = MIN(MIN(heads.group_size, heads.queries.count), (int)SLICE_HEADS);
    return PREFILL_WARPS * warp_rows(heads.head_size) / MAX(slice_heads, 1);
}

cudaError_t launch_prefill_attention(const attention_arguments *arguments, launch_queue queue)
{
    return launch_for_shape<prefill_launcher>(*arguments, queue);
}

cudaError_t launch_wide_decode_attention(const attention_arguments *arguments, launch_queue queue)
{
    return launch_tiles<prefill_tiling<WIDE_HEAD, true>>(arguments->dtype == DTYPE_BFLOAT16
                                                             ? wide_attention_kernel<__nv_bfloat16, true>
                                                             : wide_attention_kernel<__half, true>,
                                                         *arguments, queue);
}
