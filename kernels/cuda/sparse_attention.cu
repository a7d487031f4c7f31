/* Attention of each row over its own list of vectors: those of its window, and then its entries.
 *
 * A block takes up to 32 heads of one row, and reads each vector once for them, as latent_absorbed.cu does.
 * It first lists the vectors that this shard holds in shared memory, so its loop waits for no page table and
 * has no gaps. Unless the list is split over blocks, a row's bits depend on no other row. */
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/score_parts.cuh"

/* A slot in the cache of entries, or the complement of one in the window's. */
using listed_slot = int32_t;
constexpr listed_slot NOT_HELD = INT32_MAX;

/* The vectors that one row attends to. */
struct row_list {
    const int32_t *latest_pages;
    const int32_t *entry_pages;
    const int32_t *selected; /* null if all entries are */
    int first_position;      /* of the window */
    int window_count;
    int count;

    __device__ __forceinline__ row_list(const sparse_arguments &call, batch_run run, int row)
    {
        int position = run.first_position + row - run.first_row;
        int seen = call.period > 0 ? entries_seen(call.period, position) : 0;
        latest_pages = pages_of_run(call.latest, run);
        entry_pages = pages_of_run(call.entries, run);
        selected = call.most_selected > 0 ? call.selection + (int64_t)row * call.most_selected : nullptr;
        window_count = MIN(call.window, position + 1);
        first_position = position + 1 - window_count;
        count = window_count + (selected ? MIN(seen, call.most_selected) : seen);
    }

    /* A position in the window, or else an entry. */
    __device__ __forceinline__ int item_at(int place) const
    {
        return place < window_count ? first_position + place
               : selected           ? selected[place - window_count]
                                    : place - window_count;
    }

    __device__ __forceinline__ listed_slot find(const sparse_arguments &call, int place, int item) const
    {
        bool in_window = place < window_count;
        int32_t slot =
            in_window ? slot_of(call.latest, latest_pages, item) : slot_of(call.entries, entry_pages, item);
        return slot == NO_SLOT ? NOT_HELD : in_window ? ~slot : slot;
    }
};

DEVICE stored_entry listed_entry(const sparse_arguments &call, listed_slot slot)
{
    return slot < 0 ? entry_at(call.latest.cache, ~slot) : entry_at(call.entries.cache, slot);
}

/* This is also the block's shared memory. */
template <int SIZE, int ROW_WARPS> struct sparse_tiling {
    static constexpr int COLUMN_WARPS = 4, KEYS = 32, LISTED = 2048;
    static constexpr int THREADS = ROW_WARPS * COLUMN_WARPS * WARP;
    static constexpr int DEPTH = SIZE / COLUMN_WARPS;           /* of one warp's scores */
    static constexpr int COLUMNS = SPARSE_VALUE / COLUMN_WARPS; /* of one warp's results */
    static constexpr int SHARE = KEYS * WARP / THREADS;         /* the vectors that one warp fetches */

    reduce_scratch reduce;
    padded_row<SIZE> vectors[2][KEYS];
    float4 score_parts[ROW_WARPS][COLUMN_WARPS][KEYS / 8][WARP];
    listed_slot slots[LISTED];
};

/* Lists what this shard holds of up to LISTED places, in their order, and returns how many that is. */
template <typename Tiling>
DEVICE int list_slots(Tiling &shared, const sparse_arguments &call, const row_list &list, int first, int end)
{
    constexpr int OWN = Tiling::LISTED / Tiling::THREADS;
    int own_first = first + thread_index() * OWN;
    int32_t found[OWN];
    int held = 0;
    UNROLL
    for (int i = 0; i < OWN; i++)
        found[i] = own_first + i < end ? list.item_at(own_first + i) : 0;
    UNROLL
    for (int i = 0; i < OWN; i++) {
        found[i] = own_first + i < end ? list.find(call, own_first + i, found[i]) : NOT_HELD;
        held += found[i] != NOT_HELD;
    }
    prefix_sum<int> places = block_prefix(held);
    UNROLL
    for (listed_slot slot : found)
        if (slot != NOT_HELD)
            shared.slots[places.before++] = slot;
    __syncthreads();
    return places.total;
}

template <typename Element, int SIZE, int ROW_WARPS>
static __global__ void __launch_bounds__((sparse_tiling<SIZE, ROW_WARPS>::THREADS), 1)
    sparse_attention_kernel(sparse_arguments call)
{
    await_earlier_kernels();
    using tiling = sparse_tiling<SIZE, ROW_WARPS>;
    using copy = entry_copy<Element, tiling::SHARE, SIZE>;
    constexpr int KEYS = tiling::KEYS;
    auto &shared = *(tiling *)shared_memory();
    const entry_cache &cache = call.period > 0 ? call.entries.cache : call.latest.cache;
    int heads = call.attention.heads.queries.count;
    int slices = DIVIDE_UP(heads, ROW_WARPS * MMA_ROWS);
    int index = (int)blockIdx.x / slices; /* among the launch's rows */
    int row = call.rows.first + index;
    batch_run run = run_of_row(call.step, call.first_row + row);
    if (run.row_count == 0)
        return;

    int column_warp = warp_index() % tiling::COLUMN_WARPS;
    int first_head = ((int)blockIdx.x % slices * ROW_WARPS + warp_index() / tiling::COLUMN_WARPS) * MMA_ROWS;
    square_operand queries[tiling::DEPTH / 16];
    UNROLL
    for (int half = 0; half < 2; half++) {
        int64_t head = (int64_t)row * heads + MIN(first_head + square_row(2 * half), heads - 1);
        const uint16_t *query = (const uint16_t *)call.attention.qkv + head * SIZE +
                                (column_warp * tiling::DEPTH + square_column(0));
        UNROLL
        for (int step = 0; step < tiling::DEPTH; step += 8)
            queries[step / 16].pairs[step / 8 % 2 * 2 + half] = *(const uint32_t *)(query + step);
    }

    row_list list(call, run, call.first_row + row);
    int share = ROUND_UP(DIVIDE_UP(list.count, call.shares), KEYS);
    int end = MIN(((int)blockIdx.y + 1) * share, list.count);
    int own_keys = warp_index() * tiling::SHARE;
    float scale_log2 = score_scale_log2(call.attention);
    warp_attention<Element, tiling::COLUMNS, 1, KEYS> state;
    copy copied = {};
    for (int first = (int)blockIdx.y * share; first < end; first += tiling::LISTED) {
        int count = list_slots(shared, call, list, first, end);
        auto fetch = [&](int stage, int first_key) {
            copied.start(shared.vectors[stage] + own_keys, cache, [&](int i) {
                int key = first_key + own_keys + copy::own_row(i);
                return key < count ? listed_entry(call, shared.slots[key]) : stored_entry{};
            });
        };
        if (count > 0)
            fetch(0, 0);
        for (int first_key = 0, stage = 0; first_key < count; first_key += KEYS, stage ^= 1) {
            copied.finish(shared.vectors[stage] + own_keys, cache);
            __syncthreads(); /* these vectors are there, and those before are done with */
            if (first_key + KEYS < count)
                fetch(stage ^ 1, first_key + KEYS);
            state.template score<tiling::DEPTH>([&](int, int column) { return queries[column / 16]; },
                                                shared.vectors[stage], column_warp * tiling::DEPTH);
            offer_scores(shared, state.scores[0]);
            __syncthreads();
            join_scores(shared, state.scores[0]);
            if (first_key + KEYS > count)
                state.mask([&](int, int key) { return first_key + key >= count; });
            state.weigh(scale_log2);
            state.accumulate(shared.vectors[stage], column_warp * tiling::COLUMNS);
        }
    }
    attention_part part = {
        {row, 1, 0, 0}, (int)blockIdx.y, call.shares, (int)blockIdx.y * call.rows.count + index};
    UNROLL
    for (int half = 0; half < 2; half++) {
        int head = first_head + square_row(2 * half);
        write_query<SPARSE_VALUE>(state, half, call.attention, part, {0, head, head < heads},
                                  column_warp * tiling::COLUMNS);
    }
}

template <int SIZE, int ROW_WARPS>
static cudaError_t launch_sparse_tiles(const sparse_arguments &call, launch_queue queue)
{
    using tiling = sparse_tiling<SIZE, ROW_WARPS>;
    int slices = DIVIDE_UP(call.attention.heads.queries.count, ROW_WARPS * MMA_ROWS);
    return launch(call.attention.dtype == DTYPE_BFLOAT16
                      ? sparse_attention_kernel<__nv_bfloat16, SIZE, ROW_WARPS>
                      : sparse_attention_kernel<__half, SIZE, ROW_WARPS>,
                  dim3(call.rows.count * slices, call.shares), tiling::THREADS, sizeof(tiling), queue, call);
}

cudaError_t launch_sparse_attention(const sparse_arguments *arguments, launch_queue queue)
{
    static_assert(SPARSE_TILE_HEADS == 2 * MMA_ROWS);
    constexpr int WIDER = SPARSE_VALUE + SPARSE_ROTATED;
    const sparse_arguments &call = *arguments;
    const head_layout &heads = call.attention.heads;
    CHECK(call.attention.rule.scale > 0 &&
          fits_vectors(heads.head_size, call.attention.qkv, call.attention.out));
    if (heads.queries.count <= MMA_ROWS)
        return heads.head_size == WIDER ? launch_sparse_tiles<WIDER, 1>(call, queue)
                                        : launch_sparse_tiles<SPARSE_VALUE, 1>(call, queue);
    return heads.head_size == WIDER ? launch_sparse_tiles<WIDER, 2>(call, queue)
                                    : launch_sparse_tiles<SPARSE_VALUE, 2>(call, queue);
}

/* For float32 and for any other shape. A warp takes one head of one row, and walks the list with one vector
 * to a lane. The query and the result follow this in shared memory. */
struct plain_sparse_shared {
    const char *elements[WARP];
    float weights[WARP];
};

static __global__ void __launch_bounds__(WARP) plain_sparse_attention_kernel(sparse_arguments call)
{
    await_earlier_kernels();
    const attention_arguments &attention = call.attention;
    enum dtype stored = attention.fp8_kv ? DTYPE_FP8 : attention.dtype;
    int size = attention.heads.head_size;
    int value_size = head_value_size(&attention.heads);
    auto &shared = *(plain_sparse_shared *)shared_memory();
    float *query = (float *)(&shared + 1);
    float *result = query + size;
    int row = call.rows.first + (int)blockIdx.x;
    int head = (int)blockIdx.y;
    batch_run run = run_of_row(call.step, call.first_row + row);
    if (run.row_count == 0)
        return;
    for (int column = lane_index(); column < size; column += WARP) {
        query[column] = load<1>(attention.qkv, attention.dtype,
                                ((int64_t)row * attention.heads.queries.count + head) * size + column)
                            .at[0];
        result[column] = 0;
    }

    row_list list(call, run, call.first_row + row);
    float maximum = NO_SCORE;
    float total = 0;
    for (int place = lane_index(); place - lane_index() < list.count; place += WARP) {
        listed_slot slot = place < list.count ? list.find(call, place, list.item_at(place)) : NOT_HELD;
        stored_entry entry = slot == NOT_HELD ? stored_entry{} : listed_entry(call, slot);
        float factor = entry.elements ? *entry.scale : 0;
        __syncwarp(); /* the query is there, and the last weights are done with */
        float sum = 0;
        for (int column = 0; entry.elements && column < size; column++)
            sum += query[column] * load_element(entry.elements, stored, column);
        float score = entry.elements ? sum * factor * attention.rule.scale : -INFINITY;
        float top = fmaxf(maximum, warp_reduce<WARP>(score, larger()));
        float decay = expf(maximum - top);
        float weight = expf(score - top);
        maximum = top;
        total = total * decay + warp_reduce<WARP>(weight, add());
        shared.weights[lane_index()] = weight * factor;
        shared.elements[lane_index()] = entry.elements;
        __syncwarp();
        for (int column = lane_index(); column < value_size; column += WARP) {
            sum = result[column] * decay;
            for (int i = 0; i < WARP; i++)
                sum += shared.elements[i]
                           ? shared.weights[i] * load_element(shared.elements[i], stored, column)
                           : 0;
            result[column] = sum;
        }
    }
    void *out = result_of(attention, row, head, value_size);
    float factor = result_factor(attention.rule, head, maximum * LOG2_E, total);
    for (int column = lane_index(); column < value_size; column += WARP)
        store<1>(out, attention.dtype, column, {{result[column] * factor}});
    if (lane_index() == 0)
        note_log_sum(attention, row, head, maximum * LOG2_E + log2f(total));
}

cudaError_t launch_plain_sparse_attention(const sparse_arguments *arguments, launch_queue queue)
{
    const head_layout &heads = arguments->attention.heads;
    return launch(plain_sparse_attention_kernel, dim3(arguments->rows.count, heads.queries.count), WARP,
                  sizeof(plain_sparse_shared) + 2 * sizeof(float) * heads.head_size, queue, *arguments);
}
