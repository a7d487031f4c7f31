/* Scores the entries that some rows see, for the indexer.
 *
 * A warp keeps all heads of one row's query in its registers. The keys are the rows of its tensor-core tiles,
 * so a lane adds up most of the heads by itself. Where eight neighbouring rows are of one run, a block's
 * warps take one each and share the keys. Elsewhere they take the same row, and different keys. A score has
 * the same bits either way. */
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/ranking.cuh"

constexpr int SCORE_WARPS = 8;
constexpr int SCORED_KEYS = SCORE_WARPS * MMA_ROWS; /* at a time */

DEVICE uint32_t rank_of_score(float score)
{
    return MAX(ordered_bits(score), 1U);
}

/* A lane takes 16 bytes of a query or a key at a time. That changes the order of their elements alike. */
template <typename Element, int HEADS> struct indexer_query {
    static constexpr int SPAN = 4 * VECTOR;
    uint4 elements[HEADS / 8][INDEXER_KEY / SPAN];
    float weights[HEADS / 8][2];

    __device__ __forceinline__ indexer_query(const indexer_arguments &call, int64_t row)
    {
        UNROLL
        for (int tile = 0; tile < HEADS / 8; tile++) {
            int64_t head = row * call.heads + MIN(tile * 8 + lane_index() / 4, call.heads - 1);
            const auto *source = (const uint4 *)((const uint16_t *)call.queries + head * INDEXER_KEY);
            UNROLL
            for (int span = 0; span < INDEXER_KEY / SPAN; span++)
                elements[tile][span] = source[span * 4 + lane_index() % 4];
            UNROLL
            for (int i = 0; i < 2; i++) {
                int weighted = tile * 8 + square_column(i);
                weights[tile][i] = weighted < call.heads ? call.weights[row * call.heads + weighted] : 0;
            }
        }
    }

    /* Of key `lane / 4` in an even lane, and of the eighth after it in an odd one. */
    __device__ __forceinline__ float score(const padded_row<INDEXER_KEY> *keys) const
    {
        float sums[HEADS / 8][4] = {};
        UNROLL
        for (int span = 0; span < INDEXER_KEY / SPAN; span++) {
            int column = span * SPAN + lane_index() % 4 * VECTOR;
            uint4 upper = *(const uint4 *)&keys[lane_index() / 4].at[column];
            uint4 lower = *(const uint4 *)&keys[lane_index() / 4 + 8].at[column];
            UNROLL
            for (int tile = 0; tile < HEADS / 8; tile++)
                mma(Element(), sums[tile], {upper.x, lower.x, upper.y, lower.y}, elements[tile][span].x,
                    elements[tile][span].y);
            UNROLL
            for (int tile = 0; tile < HEADS / 8; tile++)
                mma(Element(), sums[tile], {upper.z, lower.z, upper.w, lower.w}, elements[tile][span].z,
                    elements[tile][span].w);
        }
        float scores[2] = {};
        UNROLL
        for (int i = 0; i < HEADS / 2; i++)
            scores[i / 2 % 2] = fmaf(fmaxf(sums[i / 4][i % 4], 0), weights[i / 4][i % 2], scores[i / 2 % 2]);
        bool is_odd = lane_index() % 2;
        float own =
            (is_odd ? scores[1] : scores[0]) + __shfl_xor_sync(ALL_LANES, is_odd ? scores[0] : scores[1], 1);
        return own + __shfl_xor_sync(ALL_LANES, own, 2);
    }
};

struct scoring_launch {
    indexer_arguments call;
    int least_keys; /* of a block; loading the queries costs as much as scoring several hundred */
};

template <typename Element, int HEADS>
static __global__ void __launch_bounds__(SCORE_WARPS *WARP, 1) indexer_scores_kernel(scoring_launch launched)
{
    await_earlier_kernels();
    using copy = entry_copy<Element, MMA_ROWS, INDEXER_KEY>;
    const indexer_arguments &call = launched.call;
    auto *keys = (padded_row<INDEXER_KEY>(*)[SCORED_KEYS])shared_memory();
    int row = call.rows.first + (int)blockIdx.x;
    int lead = row - (int)blockIdx.x % SCORE_WARPS;
    batch_run run = run_of_row(call.step, row);
    if (run.row_count == 0)
        return;
    bool together = run.first_row <= lead && lead + SCORE_WARPS <= MIN(run.first_row + run.row_count,
                                                                       call.rows.first + call.rows.count);
    int count =
        ranks_wanted(call, run.first_position + (together ? lead + SCORE_WARPS - 1 : row) - run.first_row);
    int shares = (int)gridDim.y * (together ? SCORE_WARPS : 1);
    int share = ROUND_UP(MAX(DIVIDE_UP(count, shares), launched.least_keys), SCORED_KEYS);
    int first = ((together ? (row - lead) * (int)gridDim.y : 0) + (int)blockIdx.y) * share;
    int end = MIN(first + share, count);
    if (first >= end)
        return;

    const int32_t *pages = pages_of_run(call.keys, run);
    int own_keys = warp_index() * MMA_ROWS;
    int32_t slots[copy::OWN_ROWS];
    copy copied = {};
    auto look_up = [&](int first_key) {
        UNROLL
        for (int i = 0; i < copy::OWN_ROWS; i++) {
            int entry = ranked_entry(call.keys, MIN(first_key + own_keys + copy::own_row(i), end - 1));
            slots[i] = slot_in_page(call.keys.cache.layout, pages[entry_block(call.keys.cache.layout, entry)],
                                    entry);
        }
    };
    auto fetch = [&](int stage) {
        copied.start(keys[stage] + own_keys, call.keys.cache,
                     [&](int i) { return entry_at(call.keys.cache, slots[i]); });
    };
    look_up(first);
    fetch(0);
    look_up(first + SCORED_KEYS);
    row = together ? lead + warp_index() : row;
    indexer_query<Element, HEADS> query(call, row);
    uint32_t *ranks = call.ranks + (int64_t)(row - call.rows.first) * call.rank_stride;

    for (int first_key = first, stage = 0; first_key < end; first_key += SCORED_KEYS, stage ^= 1) {
        copied.finish(keys[stage] + own_keys, call.keys.cache);
        __syncthreads(); /* these keys are there, and those before are done with */
        if (first_key + SCORED_KEYS < end)
            fetch(stage ^ 1);
        look_up(first_key + 2 * SCORED_KEYS);
        int stop = MIN(together ? SCORED_KEYS : own_keys + MMA_ROWS, end - first_key);
        for (int tile = together ? 0 : own_keys; tile < stop; tile += MMA_ROWS) {
            float score = query.score(keys[stage] + tile);
            int key = first_key + tile + lane_index() / 4 + lane_index() % 2 * 8;
            if (lane_index() % 4 < 2 && key < end)
                ranks[key] = rank_of_score(score);
        }
    }
}

/* For float32 and for any other shape. A thread takes one entry at a time. */
static __global__ void __launch_bounds__(2 * WARP, 1) plain_indexer_scores_kernel(scoring_launch launched)
{
    await_earlier_kernels();
    const indexer_arguments &call = launched.call;
    const entry_cache &cache = call.keys.cache;
    int64_t row = call.rows.first + (int)blockIdx.x;
    batch_run run = run_of_row(call.step, (int)row);
    int count = run.row_count > 0 ? ranks_wanted(call, call.step.positions[row]) : 0;
    uint32_t *ranks = call.ranks + (int64_t)blockIdx.x * call.rank_stride;
    for (int index = (int)blockIdx.y * thread_count() + thread_index(); index < count;
         index += (int)gridDim.y * thread_count()) {
        int32_t slot = slot_of(call.keys, pages_of_run(call.keys, run), ranked_entry(call.keys, index));
        stored_entry key = entry_at(cache, MAX(slot, 0));
        float score = 0;
        for (int64_t head = row * call.heads; slot != NO_SLOT && head < (row + 1) * call.heads; head++) {
            float sum = 0;
            for (int i = 0; i < cache.layout.width; i++)
                sum += load<1>(call.queries, call.dtype, head * cache.layout.width + i).at[0] *
                       load_element(key.elements, cache.dtype, i);
            score += call.weights[head] * fmaxf(sum * *key.scale, 0);
        }
        ranks[index] = slot == NO_SLOT ? 0 : rank_of_score(score);
    }
}

template <int HEADS> static auto scores_kernel_for(enum dtype dtype)
{
    return dtype == DTYPE_BFLOAT16 ? indexer_scores_kernel<__nv_bfloat16, HEADS>
                                   : indexer_scores_kernel<__half, HEADS>;
}

/* Decoding rows have contexts of any length, so however many they are, several blocks share each. */
cudaError_t launch_indexer_scores(const indexer_arguments *arguments, launch_queue queue)
{
    const indexer_arguments &call = *arguments;
    entry_layout layout = call.keys.cache.layout;
    bool decodes = call.step.run_count * SCORE_WARPS > call.rows.count;
    scoring_launch launched = {call, SCORED_KEYS * MIN(MAX(call.rows.count / 8, 2), 16)};
    int shares = MAX(DIVIDE_UP(4 * call.multiprocessors, call.rows.count), decodes ? 4 : 1);
    dim3 grid(call.rows.count, MIN(shares, DIVIDE_UP(call.rank_stride, launched.least_keys)));
    if (call.plain || call.dtype == DTYPE_FLOAT32 || layout.width != INDEXER_KEY ||
        call.heads > INDEXER_MOST_HEADS || layout.period > KV_PAGE_TOKENS)
        return launch(plain_indexer_scores_kernel, grid, 2 * WARP, 0, queue, launched);
    CHECK(fits_vectors(INDEXER_KEY, call.queries) && !layout.is_fine);
    return launch(call.heads > INDEXER_MOST_HEADS / 2 ? scores_kernel_for<INDEXER_MOST_HEADS>(call.dtype)
                                                      : scores_kernel_for<INDEXER_MOST_HEADS / 2>(call.dtype),
                  grid, SCORE_WARPS * WARP, sizeof(padded_row<INDEXER_KEY>) * 2 * SCORED_KEYS, queue,
                  launched);
}
