/* Attention of one row over paged KV. The query heads of a slice are the rows of one tensor-core tile. Each
 * warp streams its own pages through its own double buffer, so the loop has no block barrier. A long context
 * is split over blocks, whose results attention_merge.cu joins. */
#include "kernels/cuda/attention_tile.cuh"

constexpr int STAGES = 2;

template <int HEAD> struct decode_shared {
    static constexpr int WARPS = HEAD <= 128 ? 4 : 2; /* within the 99 KiB of the smallest GPUs */
    static constexpr int VALUE = ATTENTION_TILED_VALUE_SIZE(HEAD);
    struct page {
        padded_row<HEAD> keys[KV_PAGE_TOKENS];
        padded_row<VALUE> values[KV_PAGE_TOKENS];
    };
    union {
        page pages[STAGES];
        float output[MMA_ROWS][VALUE + VECTOR];
    } warps[WARPS];
    padded_row<HEAD> queries[MMA_ROWS];
    float maximum[WARPS][MMA_ROWS];
    float total[WARPS][MMA_ROWS];
};

/* Leaves each warp's maximum, total and undivided output in shared memory. */
template <typename Element, int HEAD>
DEVICE void attend_pages(const attention_arguments &call, const attention_part &part, head_slice slice,
                         decode_shared<HEAD> &shared)
{
    constexpr int STRIDE = decode_shared<HEAD>::WARPS * KV_PAGE_TOKENS;
    constexpr int VALUE = decode_shared<HEAD>::VALUE;
    auto &mine = shared.warps[warp_index()];
    seen_keys seen = keys_seen_by(call, part.run);
    range share = keys_of<KV_PAGE_TOKENS>(part, call.rule, seen.end);
    int first_seen = attention_first_seen(call.rule, part.run.first_position);
    int end_key = share.first + share.count;
    auto page_at = [&](int key) { return seen.page_of(call, MIN(key, end_key - 1)); };
    auto fetch = [&](int stage, int32_t page, int key) {
        if (key < end_key) {
            page_head own = find_page_head(call, page, slice.kv_head, HEAD, VALUE);
            copy_page_rows<KV_PAGE_TOKENS>(mine.pages[stage].keys, call, own, QKV_KEYS, 0, end_key - key);
            copy_page_rows<KV_PAGE_TOKENS>(mine.pages[stage].values, call, own, QKV_VALUES, 0, end_key - key);
        }
        copy_async_commit();
    };

    int first_key = share.first + warp_index() * KV_PAGE_TOKENS;
    int32_t first_pages[STAGES] = {page_at(first_key), page_at(first_key + STRIDE)};
    const uint16_t *row = (const uint16_t *)call.qkv + qkv_row_offset(call.heads, part.run.first_row);
    for (int item = thread_index() * VECTOR; item < MMA_ROWS * HEAD; item += thread_count() * VECTOR) {
        bool exists = item / HEAD < slice.query_count;
        copy_async(&shared.queries[item / HEAD].at[item % HEAD],
                   row + (exists ? slice.first_query * HEAD + item : 0), exists);
    }
    copy_async_commit();
    UNROLL
    for (int stage = 0; stage < STAGES; stage++)
        fetch(stage, first_pages[stage], first_key + stage * STRIDE);
    float scale_log2 = score_scale_log2(call);
    copy_async_wait<STAGES>();
    __syncthreads(); /* the queries are there */

    warp_attention<Element, VALUE, 1, KV_PAGE_TOKENS> state;
    for (int key = first_key, stage = 0; key < end_key; key += STRIDE, stage = (stage + 1) % STAGES) {
        int32_t later_page = page_at(key + STAGES * STRIDE);
        copy_async_wait<STAGES - 1>();
        widen_page_rows<Element, KV_PAGE_TOKENS>(mine.pages[stage].keys, call, QKV_KEYS, 0);
        widen_page_rows<Element, KV_PAGE_TOKENS>(mine.pages[stage].values, call, QKV_VALUES, 0);
        __syncwarp();
        state.score_shared(shared.queries, mine.pages[stage].keys);
        state.cap(call.rule.cap, scale_log2);
        state.mask([&](int, int place) { return key + place < first_seen || key + place >= end_key; });
        state.weigh(scale_log2);
        state.accumulate(mine.pages[stage].values);
        __syncwarp();
        fetch(stage, later_page, key + STAGES * STRIDE);
    }

    UNROLL
    for (int half = 0; half < 2; half++) {
        int query = half * 8 + lane_index() / 4;
        int first = half * 2;
        float total = warp_reduce<4>(state.total[0][half], add());
        if (lane_index() % 4 == 0) {
            shared.maximum[warp_index()][query] = state.maximum[0][half];
            shared.total[warp_index()][query] = total;
        }
        UNROLL
        for (int i = 0; i < VALUE / 8; i++)
            *(float2 *)&mine.output[query][i * 8 + lane_index() % 4 * 2] =
                make_float2(state.output[0][i][first], state.output[0][i][first + 1]);
    }
}

/* Writes the block's result: to the output if it is the run's only part, otherwise beside the other parts. */
template <int HEAD>
DEVICE void merge_warps(const attention_arguments &call, const attention_part &part, head_slice slice,
                        const decode_shared<HEAD> &shared)
{
    constexpr int WARPS = decode_shared<HEAD>::WARPS, VALUE = decode_shared<HEAD>::VALUE;
    for (int item = thread_index() * VECTOR; item < slice.query_count * VALUE;
         item += thread_count() * VECTOR) {
        int query = item / VALUE;
        float top = -INFINITY;
        UNROLL
        for (int warp = 0; warp < WARPS; warp++)
            top = fmaxf(top, shared.maximum[warp][query]);

        float total = 0;
        floats<VECTOR> sum = {};
        UNROLL
        for (int warp = 0; warp < WARPS; warp++) {
            float weight = fast_exp2(shared.maximum[warp][query] - top);
            floats<VECTOR> output =
                load<VECTOR>(shared.warps[warp].output[query], DTYPE_FLOAT32, item % VALUE);
            total += weight * shared.total[warp][query];
            UNROLL
            for (int i = 0; i < VECTOR; i++)
                sum.at[i] += weight * output.at[i];
        }
        float inverse = part.count == 1 ? paged_result_factor(call, slice.first_query + query, top, total)
                                        : inverse_of_total(total);
        UNROLL
        for (int i = 0; i < VECTOR; i++)
            sum.at[i] *= inverse;

        int64_t head = (int64_t)part.first_partial * call.heads.queries.count + slice.first_query + query;
        if (part.count == 1) {
            store(result_of(call, part.run.first_row, slice.first_query + query, VALUE), call.dtype,
                  item % VALUE, sum);
            if (item % VALUE == 0)
                note_log_sum(call, part.run.first_row, slice.first_query + query, top + log2f(total));
        } else {
            store(call.partial_outputs, DTYPE_FLOAT32, head * VALUE + item % VALUE, sum);
            if (item % VALUE == 0)
                call.partial_log_sums[head] = top + log2f(total);
        }
    }
}

template <typename Element, int HEAD>
static __global__ void __launch_bounds__(decode_shared<HEAD>::WARPS *WARP)
    decode_attention_kernel(attention_arguments call)
{
    await_earlier_kernels();
    auto &shared = *(decode_shared<HEAD> *)shared_memory();
    int slices = attention_slices(call.heads);
    attention_part part = call.work.decodes[blockIdx.x / slices];
    head_slice slice = find_slice(call.heads, (int)blockIdx.x % slices);
    if (part.count == 0 || slice.query_count <= 0)
        return;

    attend_pages<Element>(call, part, slice, shared);
    __syncthreads();
    merge_warps(call, part, slice, shared);
}

template <typename Element, int HEAD> struct decode_launcher {
    static cudaError_t run(const attention_arguments &call, launch_queue queue)
    {
        return launch(decode_attention_kernel<Element, HEAD>,
                      call.work.counts.decodes * attention_slices(call.heads),
                      decode_shared<HEAD>::WARPS * WARP, sizeof(decode_shared<HEAD>), queue, call);
    }
};

template <typename Element> struct decode_launcher<Element, WIDE_HEAD> {
    static cudaError_t run(const attention_arguments &call, launch_queue queue)
    {
        return launch_wide_decode_attention(&call, queue);
    }
};

cudaError_t launch_decode_attention(const attention_arguments *arguments, launch_queue queue)
{
    return launch_for_shape<decode_launcher>(*arguments, queue);
}
