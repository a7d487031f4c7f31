/* Attention of one row over paged KV. The query heads of a slice are the rows of one tensor-core tile. Each
 * warp streams its own pages through its own double buffer, so the loop has no block barrier. A long context
 * is split over blocks, and whichever of them finishes last merges their results; none waits for another. */
#include "kernels/cuda/attention_tile.cuh"

constexpr int STAGES = 2;

template <int HEAD> struct decode_shared {
    static constexpr int WARPS = HEAD <= 128 ? 4 : 2; /* within the 99 KiB of the smallest GPUs */
    union {
        padded_row<HEAD> pages[STAGES][2 * KV_PAGE_TOKENS]; /* keys, then values */
        float output[MMA_ROWS][HEAD + VECTOR];
    } warps[WARPS];
    padded_row<HEAD> queries[MMA_ROWS];
    float maximum[WARPS][MMA_ROWS];
    float total[WARPS][MMA_ROWS];
    bool is_last;
};

/* Parts are planned once for all layers, over the whole context. A sliding layer deals them its window anew,
 * and leaves those that it does not need with no keys. Its first key may lie inside a page. */
DEVICE decode_part within_window(const attention_arguments &call, decode_part part)
{
    if (call.rule.window == 0 || part.part_count == 0)
        return part;
    int position = call.positions[part.row];
    int first_seen = attention_first_seen(call.rule, position);
    int first_page = first_seen / KV_PAGE_TOKENS;
    int pages = position / KV_PAGE_TOKENS + 1 - first_page;
    int part_pages = MAX(DIVIDE_UP(pages, part.part_count), (int)MINIMUM_PART_PAGES);
    int start = (first_page + part.part * part_pages) * KV_PAGE_TOKENS;
    part.first_key = MAX(start, first_seen);
    part.end_key = MIN(start + part_pages * KV_PAGE_TOKENS, position + 1);
    part.part_count = DIVIDE_UP(pages, part_pages);
    return part;
}

/* Leaves each warp's maximum, total and undivided output in shared memory. */
template <typename Element, int HEAD>
DEVICE void attend_pages(const attention_arguments &call, const decode_part &part, head_slice slice,
                         decode_shared<HEAD> &shared)
{
    constexpr int STRIDE = decode_shared<HEAD>::WARPS * KV_PAGE_TOKENS;
    auto &mine = shared.warps[warp_index()];
    int32_t first_page = first_page_of(call, part.first_page, part.row);
    auto page_at = [&](int key) {
        return call.pages[first_page + MIN(key, part.end_key - 1) / KV_PAGE_TOKENS];
    };
    auto fetch = [&](int stage, int32_t page, int key) {
        if (key < part.end_key) {
            int64_t keys = kv_page_offset(page, call.page_stride, slice.kv_head, HEAD);
            copy_page_rows<KV_PAGE_TOKENS>(mine.pages[stage], call, keys, part.end_key - key);
            copy_page_rows<KV_PAGE_TOKENS>(mine.pages[stage] + KV_PAGE_TOKENS, call,
                                           keys + (int64_t)KV_PAGE_TOKENS * HEAD, part.end_key - key);
        }
        copy_async_commit();
    };

    int first_key = (part.first_key / KV_PAGE_TOKENS + warp_index()) * KV_PAGE_TOKENS;
    int32_t first_pages[STAGES] = {page_at(first_key), page_at(first_key + STRIDE)};
    const uint16_t *row = (const uint16_t *)call.qkv + qkv_row_offset(call.heads, part.row);
    for (int item = thread_index() * VECTOR; item < MMA_ROWS * HEAD; item += thread_count() * VECTOR) {
        bool exists = item / HEAD < slice.query_count;
        copy_async(&shared.queries[item / HEAD].at[item % HEAD],
                   row + (exists ? slice.first_query * HEAD + item : 0), exists);
    }
    copy_async_commit();
    UNROLL
    for (int stage = 0; stage < STAGES; stage++)
        fetch(stage, first_pages[stage], first_key + stage * STRIDE);
    copy_async_wait<STAGES>();
    __syncthreads(); /* the queries are there */

    warp_attention<Element, HEAD, 1, KV_PAGE_TOKENS> state;
    for (int key = first_key, stage = 0; key < part.end_key; key += STRIDE, stage = (stage + 1) % STAGES) {
        int32_t later_page = page_at(key + STAGES * STRIDE);
        copy_async_wait<STAGES - 1>();
        widen_page_rows<Element, 2 * KV_PAGE_TOKENS>(mine.pages[stage], call);
        __syncwarp();
        state.score(shared.queries, mine.pages[stage]);
        state.cap(call.rule);
        state.mask(
            [&](int, int place) { return key + place < part.first_key || key + place >= part.end_key; });
        state.weigh(call.rule.scale * LOG2_E);
        state.accumulate(mine.pages[stage] + KV_PAGE_TOKENS);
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
        for (int i = 0; i < HEAD / 8; i++)
            *(float2 *)&mine.output[query][i * 8 + lane_index() % 4 * 2] =
                make_float2(state.output[0][i][first], state.output[0][i][first + 1]);
    }
}

/* Writes the block's result: to the output if it is the run's only part, otherwise beside the other parts. */
template <int HEAD>
DEVICE void merge_warps(const attention_arguments &call, const decode_part &part, head_slice slice,
                        const decode_shared<HEAD> &shared)
{
    constexpr int WARPS = decode_shared<HEAD>::WARPS;
    for (int item = thread_index() * VECTOR; item < slice.query_count * HEAD;
         item += thread_count() * VECTOR) {
        int query = item / HEAD;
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
                load<VECTOR>(shared.warps[warp].output[query], DTYPE_FLOAT32, item % HEAD);
            total += weight * shared.total[warp][query];
            UNROLL
            for (int i = 0; i < VECTOR; i++)
                sum.at[i] += weight * output.at[i];
        }
        float inverse = 1.0F / total;
        UNROLL
        for (int i = 0; i < VECTOR; i++)
            sum.at[i] *= inverse;

        int64_t row = part.part_count == 1 ? part.row : part.first_partial + part.part;
        int64_t head = row * call.heads.queries.count + slice.first_query + query;
        if (part.part_count == 1) {
            store(call.out, call.dtype, head * HEAD + item % HEAD, sum);
        } else {
            store(call.partial_outputs, DTYPE_FLOAT32, head * HEAD + item % HEAD, sum);
            if (item % HEAD == 0)
                call.partial_log_sums[head] = top + log2f(total);
        }
    }
}

/* Other blocks wrote what this reads, so it loads past L1. */
template <typename Element, int HEAD>
DEVICE void merge_parts(const attention_arguments &call, const decode_part &part, head_slice slice)
{
    int64_t heads = call.heads.queries.count;
    for (int item = thread_index() * 4; item < slice.query_count * HEAD; item += thread_count() * 4) {
        int query = slice.first_query + item / HEAD;
        float top = -INFINITY;
        float total = 0;
        float4 sum = make_float4(0, 0, 0, 0);
        for (int i = 0; i < part.part_count; i++) {
            int64_t head = (part.first_partial + i) * heads + query;
            float log_sum = __ldcg(&call.partial_log_sums[head]);
            float4 output = __ldcg((const float4 *)&call.partial_outputs[head * HEAD + item % HEAD]);
            float decay = fast_exp2(fminf(top - log_sum, 0));
            float weight = fast_exp2(fminf(log_sum - top, 0));
            top = fmaxf(top, log_sum);
            total = total * decay + weight;
            sum = make_float4(sum.x * decay + weight * output.x, sum.y * decay + weight * output.y,
                              sum.z * decay + weight * output.z, sum.w * decay + weight * output.w);
        }
        float inverse = 1.0F / total;
        *(uint2 *)((uint16_t *)call.out + (part.row * heads + query) * HEAD + item % HEAD) =
            make_uint2(pack_pair(Element(), sum.x * inverse, sum.y * inverse),
                       pack_pair(Element(), sum.z * inverse, sum.w * inverse));
    }
}

template <typename Element, int HEAD>
static __global__ void __launch_bounds__(decode_shared<HEAD>::WARPS *WARP)
    decode_attention_kernel(attention_arguments call)
{
    auto &shared = *(decode_shared<HEAD> *)shared_memory();
    int slices = attention_slices(call.heads);
    int slice_index = (int)blockIdx.x % slices;
    decode_part part = within_window(call, call.parts[blockIdx.x / slices]);
    head_slice slice = find_slice(call.heads, slice_index);
    if (part.part >= part.part_count || slice.query_count <= 0)
        return;

    attend_pages<Element>(call, part, slice, shared);
    __syncthreads();
    merge_warps(call, part, slice, shared);
    if (part.part_count == 1)
        return;

    __threadfence(); /* this part is visible before it is counted */
    __syncthreads();
    if (thread_index() == 0) {
        /* The count wraps to zero at the last arrival, ready for the next launch. */
        uint32_t last = part.part_count - 1;
        shared.is_last = atomicInc(&call.arrivals[part.first_partial * slices + slice_index], last) == last;
        __threadfence();
    }
    __syncthreads();
    if (shared.is_last)
        merge_parts<Element, HEAD>(call, part, slice);
}

template <typename Element, int HEAD> struct decode_launcher {
    static cudaError_t run(const attention_arguments &call, cudaStream_t stream)
    {
        return launch(decode_attention_kernel<Element, HEAD>, call.part_count * attention_slices(call.heads),
                      decode_shared<HEAD>::WARPS * WARP, sizeof(decode_shared<HEAD>), stream, call);
    }
};

cudaError_t launch_decode_attention(const attention_arguments *arguments, cudaStream_t stream)
{
    return launch_for_shape<decode_launcher>(*arguments, stream);
}
