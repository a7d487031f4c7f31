/* Causal attention of several rows over paged KV, in the manner of FlashAttention-2. The query heads of a
 * slice are packed with the rows, so a block reads each key once for all of them. Values load while scores
 * are computed, and the next keys while values are summed. Where the tiles are too few to fill the GPU,
 * several blocks share the keys of each, and attention_merge.cu joins their results. */
#include "kernels/cuda/attention_tile.cuh"

constexpr int PREFILL_WARPS = 4;

/* Two tiles to a warp halve the reads of shared memory; at 256 the registers hold only one. */
static constexpr __host__ __device__ int warp_rows(int head_size)
{
    return head_size <= 128 ? 2 * MMA_ROWS : MMA_ROWS;
}

template <int HEAD> struct prefill_shared {
    static constexpr int KEYS = HEAD == 64 ? 64 : 32;
    padded_row<HEAD> queries[PREFILL_WARPS][warp_rows(HEAD)]; /* and at the end, the output */
    padded_row<HEAD> keys[KEYS];
    padded_row<HEAD> values[KEYS];
};

/* Calls `move(shared address, row of the tile, element offset in that row, whether the row exists)` for each
 * 16 bytes of the warp's packed rows. */
template <int HEAD, typename Move>
DEVICE void for_each_vector(padded_row<HEAD> *rows, head_slice slice, int row_count, Move move)
{
    constexpr int VECTORS = HEAD / VECTOR;
    for (int item = lane_index(); item < warp_rows(HEAD) * VECTORS; item += WARP) {
        int packed = warp_index() * warp_rows(HEAD) + item / VECTORS;
        int row = packed / slice.query_count;
        int column = item % VECTORS * VECTOR;
        move(&rows[item / VECTORS].at[column], MIN(row, row_count - 1),
             (slice.first_query + packed % slice.query_count) * HEAD + column, row < row_count);
    }
}

template <typename Element, int HEAD, int TILES, int KEYS>
DEVICE void write_partial(const warp_attention<Element, HEAD, TILES, KEYS> &state,
                          const attention_arguments &call, const attention_part &part, head_slice slice)
{
    UNROLL
    for (int i = 0; i < TILES * 2; i++) {
        float total = warp_reduce<4>(state.total[i / 2][i % 2], add());
        int packed = warp_index() * warp_rows(HEAD) + i * 8 + lane_index() / 4;
        int row = packed / slice.query_count;
        if (row >= part.run.row_count)
            continue;
        int64_t head = (int64_t)(part.first_partial + row) * call.heads.queries.count + slice.first_query +
                       packed % slice.query_count;
        if (lane_index() % 4 == 0)
            call.partial_log_sums[head] = state.maximum[i / 2][i % 2] + log2f(total);
        float inverse = inverse_of_total(total);
        auto *pairs = (float2 *)(call.partial_outputs + head * HEAD) + lane_index() % 4;
        UNROLL
        for (int column = 0; column < HEAD / 8; column++, pairs += 4) {
            const float *sums = state.output[i / 2][column] + i % 2 * 2;
            *pairs = make_float2(sums[0] * inverse, sums[1] * inverse);
        }
    }
}

template <typename Element, int HEAD>
static __global__ void __launch_bounds__(PREFILL_WARPS *WARP)
    prefill_attention_kernel(attention_arguments call)
{
    await_earlier_kernels();
    constexpr int KEYS = prefill_shared<HEAD>::KEYS;
    constexpr int TILES = warp_rows(HEAD) / MMA_ROWS;
    constexpr int SHARE = KEYS / PREFILL_WARPS; /* the keys that one warp fetches lie in one page */
    auto &shared = *(prefill_shared<HEAD> *)shared_memory();

    int slices = attention_slices(call.heads);
    const attention_part &part = call.work.tiles[blockIdx.x / slices];
    batch_run tile = part.run;
    head_slice slice = find_slice(call.heads, (int)blockIdx.x % slices);
    if (tile.row_count == 0 || slice.query_count <= 0)
        return;

    int end_key = tile.first_position + tile.row_count;
    int share_start = warp_index() * SHARE;
    int32_t first_page = first_page_of(call, tile.first_page, tile.first_row);
    /* The table may lack the pages before this key's. No row sees them, so their keys and values are zeros.
     */
    int first_kept = attention_first_seen(call.rule, tile.first_position) / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
    auto page_at = [&](int first_key) {
        int key = MIN(MAX(first_key + share_start, first_kept), end_key - 1);
        return call.pages[first_page + key / KV_PAGE_TOKENS];
    };
    auto fetch = [&](padded_row<HEAD> *target, int32_t page, int first_place, int first_key) {
        int64_t offset = kv_page_offset(page, call.page_stride, slice.kv_head, HEAD) +
                         (int64_t)(first_place + share_start % KV_PAGE_TOKENS) * HEAD;
        int key = first_key + share_start;
        copy_page_rows<SHARE>(target + share_start, call, offset, key < first_kept ? 0 : end_key - key);
        copy_async_commit();
    };

    padded_row<HEAD> *queries = shared.queries[warp_index()];
    for_each_vector(queries, slice, tile.row_count, [&](uint16_t *target, int row, int offset, bool exists) {
        copy_async(target,
                   (const uint16_t *)call.qkv + qkv_row_offset(call.heads, tile.first_row + row) + offset,
                   exists);
    });
    range keys = keys_of<KEYS>(part, call.rule);
    int stop_key = keys.first + keys.count;
    int32_t page = page_at(keys.first);
    fetch(shared.keys, page, 0, keys.first);

    int first_packed = warp_index() * warp_rows(HEAD);
    warp_attention<Element, HEAD, TILES, KEYS> state;
    for (int first_key = keys.first; first_key < stop_key; first_key += KEYS) {
        copy_async_wait<0>();
        widen_page_rows<Element, SHARE>(shared.keys + share_start, call);
        __syncthreads(); /* the keys are there, and the last values are done with */
        fetch(shared.values, page, KV_PAGE_TOKENS, first_key);
        page = page_at(first_key + KEYS);
        state.score(queries, shared.keys);

        copy_async_wait<0>();
        widen_page_rows<Element, SHARE>(shared.values + share_start, call);
        __syncthreads(); /* the values are there, and the keys are done with */
        if (first_key + KEYS < stop_key)
            fetch(shared.keys, page, 0, first_key + KEYS);
        state.cap(call.rule);
        if (call.rule.window > 0 && first_key + call.rule.window < end_key) {
            int expired =
                first_key + call.rule.window - tile.first_position; /* the first row to lose key 0 */
            state.mask(
                [&](int row, int key) { return (expired + key) * slice.query_count <= first_packed + row; });
        }
        if (first_key + KEYS > tile.first_position + 1) {
            state.mask([&](int row, int key) {
                return (first_key + key - tile.first_position) * slice.query_count > first_packed + row;
            });
        }
        state.weigh(call.rule.scale * LOG2_E);
        state.accumulate(shared.values);
    }

    if (part.count > 1) {
        copy_async_wait<0>(); /* of an empty share */
        write_partial(state, call, part, slice);
        return;
    }
    write_normalized(state, queries);
    __syncwarp();
    for_each_vector(queries, slice, tile.row_count, [&](uint16_t *source, int row, int offset, bool exists) {
        int64_t start = (int64_t)(tile.first_row + row) * call.heads.queries.count * HEAD;
        if (exists)
            *(uint4 *)((uint16_t *)call.out + start + offset) = *(const uint4 *)source;
    });
}

template <typename Element, int HEAD> struct prefill_launcher {
    static cudaError_t run(const attention_arguments &call, launch_queue queue)
    {
        return launch(prefill_attention_kernel<Element, HEAD>,
                      call.work.counts.tiles * attention_slices(call.heads), PREFILL_WARPS * WARP,
                      sizeof(prefill_shared<HEAD>), queue, call);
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
