/* Causal attention of absorbed queries over the cached latent vectors, which are both keys and values.
 *
 * A block reads each page once for all its queries: up to 32 heads of one row, or fewer heads of several.
 * Four warps share the columns of 16 queries, as for a wide head in attention_prefill.cu. The next 32 tokens
 * load while these are scored and summed. Tiles of tokens are fixed by position, so unless a context is split
 * over blocks, a row's bits depend on no other row. */
#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/score_parts.cuh"

constexpr int CACHED = LATENT_RANK + LATENT_ROTATED;

/* This is also the block's shared memory. */
template <int ROW_WARPS> struct absorbed_tiling {
    static constexpr int COLUMN_WARPS = 4, KEYS = 32;
    static constexpr int THREADS = ROW_WARPS * COLUMN_WARPS * WARP;
    static constexpr int DEPTH = CACHED / COLUMN_WARPS;        /* of one warp's scores */
    static constexpr int COLUMNS = LATENT_RANK / COLUMN_WARPS; /* of one warp's results */
    static constexpr int SHARE = KEYS * WARP / THREADS; /* the tokens that one warp fetches lie in one page */

    padded_row<CACHED> tokens[2][KEYS];
    float4 score_parts[ROW_WARPS][COLUMN_WARPS][KEYS / 8][WARP];
};

/* One that does not exist repeats one that does. */
DEVICE own_query find_own_query(int heads, int rows, int packed)
{
    int slice_heads = latent_slice_heads(heads);
    int row = packed / slice_heads;
    int head = (int)blockIdx.x % latent_slices(heads) * slice_heads + packed % slice_heads;
    return {MIN(row, rows - 1), MIN(head, heads - 1), row < rows && head < heads};
}

/* The lane's part of the query of head number `head`, which counts through all rows. */
template <int SQUARES>
DEVICE void load_absorbed(square_operand (&squares)[SQUARES], int half, const attention_arguments &call,
                          int64_t head, int first_column)
{
    const uint16_t *absorbed = (const uint16_t *)call.out + head * LATENT_RANK;
    const uint16_t *rotated =
        (const uint16_t *)call.qkv + head * (LATENT_UNROTATED + LATENT_ROTATED) + LATENT_UNROTATED;
    UNROLL
    for (int step = 0; step < SQUARES * 16; step += 8) {
        int column = first_column + step + square_column(0);
        squares[step / 16].pairs[step / 8 % 2 * 2 + half] =
            *(const uint32_t *)(column < LATENT_RANK ? absorbed + column : rotated + (column - LATENT_RANK));
    }
}

struct absorbed_launch {
    attention_arguments call;
    const attention_part *parts; /* one of its two lists */
};

template <typename Element, int ROW_WARPS>
static __global__ void __launch_bounds__(absorbed_tiling<ROW_WARPS>::THREADS, 1)
    absorbed_attention_kernel(absorbed_launch launched)
{
    await_earlier_kernels();
    using tiling = absorbed_tiling<ROW_WARPS>;
    constexpr int KEYS = tiling::KEYS, SHARE = tiling::SHARE;
    const attention_arguments &call = launched.call;
    auto &shared = *(tiling *)shared_memory();
    int heads = call.heads.queries.count;
    attention_part part = launched.parts[blockIdx.x / latent_slices(heads)];
    batch_run tile = part.run;
    if (tile.row_count == 0)
        return;

    seen_keys seen = keys_seen_by(call, tile);
    int end_key = seen.end;
    int seen_by_all = last_key_of(call.held, tile.first_position) + 1;
    int share_start = warp_index() * SHARE;
    int first_place = share_start % KV_PAGE_TOKENS;
    auto page_at = [&](int first_key) {
        return seen.page_of(call, MIN(first_key + share_start, end_key - 1));
    };
    auto fetch = [&](int stage, int32_t page, int first_key) {
        copy_page_rows<SHARE>(shared.tokens[stage] + share_start, call,
                              find_page_head(call, page, 0, CACHED, 0), QKV_KEYS, first_place,
                              end_key - first_key - share_start);
        copy_async_commit();
    };
    range keys = keys_of<KEYS>(part, attention_rule{}, end_key);
    int stop_key = keys.first + keys.count;
    if (keys.count > 0)
        fetch(0, page_at(keys.first), keys.first);
    int32_t next_page = page_at(keys.first + KEYS);

    int column_warp = warp_index() % tiling::COLUMN_WARPS;
    own_query own[2];
    int last_seen[2];
    square_operand queries[tiling::DEPTH / 16];
    UNROLL
    for (int half = 0; half < 2; half++) {
        own[half] = find_own_query(heads, tile.row_count,
                                   warp_index() / tiling::COLUMN_WARPS * MMA_ROWS + square_row(2 * half));
        last_seen[half] = last_key_of(call.held, tile.first_position + own[half].row);
        load_absorbed(queries, half, call, (int64_t)(tile.first_row + own[half].row) * heads + own[half].head,
                      column_warp * tiling::DEPTH);
    }

    float scale_log2 = score_scale_log2(call);
    warp_attention<Element, tiling::COLUMNS, 1, KEYS> state;
    for (int first_key = keys.first, stage = 0; first_key < stop_key; first_key += KEYS, stage ^= 1) {
        copy_async_wait<0>();
        widen_page_rows<Element, SHARE>(shared.tokens[stage] + share_start, call, QKV_KEYS, first_place);
        __syncthreads(); /* these tokens are there, and those before are done with */
        if (first_key + KEYS < stop_key)
            fetch(stage ^ 1, next_page, first_key + KEYS);
        next_page = page_at(first_key + 2 * KEYS);
        state.template score<tiling::DEPTH>([&](int, int column) { return queries[column / 16]; },
                                            shared.tokens[stage], column_warp * tiling::DEPTH);
        offer_scores(shared, state.scores[0]);
        __syncthreads();
        join_scores(shared, state.scores[0]);
        if (first_key + KEYS > seen_by_all)
            state.mask(
                [&](int row, int key) { return first_key + key > (row < 8 ? last_seen[0] : last_seen[1]); });
        state.weigh(scale_log2);
        state.accumulate(shared.tokens[stage], column_warp * tiling::COLUMNS);
    }
    UNROLL
    for (int half = 0; half < 2; half++)
        write_query<LATENT_RANK>(state, half, call, part, own[half], column_warp * tiling::COLUMNS);
}

template <int ROW_WARPS>
static cudaError_t launch_absorbed_parts(const attention_arguments &call, const attention_part *parts,
                                         int count, launch_queue queue)
{
    using tiling = absorbed_tiling<ROW_WARPS>;
    return launch(call.dtype == DTYPE_BFLOAT16 ? absorbed_attention_kernel<__nv_bfloat16, ROW_WARPS>
                                               : absorbed_attention_kernel<__half, ROW_WARPS>,
                  count * latent_slices(call.heads.queries.count), tiling::THREADS, sizeof(tiling), queue,
                  absorbed_launch{call, parts});
}

cudaError_t launch_absorbed_attention(const absorbed_arguments *arguments, launch_queue queue)
{
    static_assert(LATENT_FEW_HEADS == MMA_ROWS && LATENT_TILE_QUERIES == 2 * MMA_ROWS);
    const attention_arguments &call = arguments->attention;
    const attention_work &work = call.work;
    CHECK(cuda_latent_is_tiled(call.dtype, &arguments->shape) && call.rule.scale > 0 &&
          fits_vectors(CACHED, call.qkv, call.kv_layer, call.out));
    cudaError_t status = launch_absorbed_parts<2>(call, work.tiles, work.counts.tiles, queue);
    if (status != cudaSuccess)
        return status;
    return call.heads.queries.count <= LATENT_FEW_HEADS
               ? launch_absorbed_parts<1>(call, work.decodes, work.counts.decodes, queue)
               : launch_absorbed_parts<2>(call, work.decodes, work.counts.decodes, queue);
}

/* For float32 and for any other shape. A warp takes one head of one row, and walks the context with one token
 * to a lane. The query and the result follow this in shared memory. */
struct plain_absorbed_shared {
    int64_t offsets[WARP];
    float weights[WARP];
};

DEVICE float load_cached(const attention_arguments &call, int64_t offset)
{
    return call.fp8_kv ? load_fp8<1>((const uint8_t *)call.kv_layer + offset).at[0]
                       : load<1>(call.kv_layer, call.dtype, offset).at[0];
}

static __global__ void __launch_bounds__(WARP) plain_absorbed_kernel(absorbed_arguments arguments)
{
    await_earlier_kernels();
    const attention_arguments &call = arguments.attention;
    const latent_shape &shape = arguments.shape;
    int size = shape.rank + shape.rotated;
    auto &shared = *(plain_absorbed_shared *)shared_memory();
    float *query = (float *)(&shared + 1);
    float *result = query + size;
    batch_run tile = call.work.tiles[blockIdx.x].run;
    if (tile.row_count == 0)
        return;
    int64_t head = (int64_t)tile.first_row * shape.heads + blockIdx.y;
    int64_t rotated = head * (shape.unrotated + shape.rotated) + shape.unrotated;
    for (int column = lane_index(); column < shape.rank; column += WARP) {
        query[column] = load<1>(call.out, call.dtype, head * shape.rank + column).at[0];
        result[column] = 0;
    }
    for (int column = lane_index(); column < shape.rotated; column += WARP)
        query[shape.rank + column] = load<1>(call.qkv, call.dtype, rotated + column).at[0];

    seen_keys seen = keys_seen_by(call, tile);
    float maximum = -INFINITY;
    float total = 0;
    for (int first_key = 0; first_key < seen.end; first_key += WARP) {
        int keys = MIN(seen.end - first_key, WARP);
        int key = first_key + MIN(lane_index(), keys - 1);
        page_head page = find_page_head(call, seen.page_of(call, key), 0, size, 0);
        int64_t offset = page.vector(QKV_KEYS, key % KV_PAGE_TOKENS);
        const auto *codes = (const uint8_t *)call.kv_layer;
        float factor =
            call.fp8_kv ? power_from_byte(codes[page.exponents(QKV_KEYS) + key % KV_PAGE_TOKENS]) : 1;
        __syncwarp(); /* the query is there, and the last weights are done with */
        float sum = 0;
        for (int column = 0; lane_index() < keys && column < size; column++)
            sum += query[column] * load_cached(call, offset + column);
        float score = lane_index() < keys ? sum * factor * call.rule.scale : -INFINITY;
        float top = fmaxf(maximum, warp_reduce<WARP>(score, larger()));
        float decay = expf(maximum - top);
        float weight = expf(score - top);
        maximum = top;
        total = total * decay + warp_reduce<WARP>(weight, add());
        shared.weights[lane_index()] = weight * factor;
        shared.offsets[lane_index()] = offset;
        __syncwarp();
        for (int column = lane_index(); column < shape.rank; column += WARP) {
            sum = result[column] * decay;
            for (int i = 0; i < keys; i++)
                sum += shared.weights[i] * load_cached(call, shared.offsets[i] + column);
            result[column] = sum;
        }
    }
    void *out = result_of(call, tile.first_row, (int)blockIdx.y, shape.rank);
    for (int column = lane_index(); column < shape.rank; column += WARP)
        store<1>(out, call.dtype, column, {{result[column] / total}});
    if (lane_index() == 0)
        note_log_sum(call, tile.first_row, (int)blockIdx.y, maximum * LOG2_E + log2f(total));
}

cudaError_t launch_plain_absorbed_attention(const absorbed_arguments *arguments, launch_queue queue)
{
    const latent_shape &shape = arguments->shape;
    return launch(plain_absorbed_kernel, dim3(arguments->attention.work.counts.tiles, shape.heads), WARP,
                  sizeof(plain_absorbed_shared) + sizeof(float) * (2 * shape.rank + shape.rotated), queue,
                  *arguments);
}
