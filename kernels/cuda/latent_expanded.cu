/* Latent attention of long runs, over a stretch of tokens whose keys and values have been expanded for each
 * head. The loop is that of attention_prefill.cu for keys of 192, with 128 rows of one head to a block. Where
 * a tile's keys go on in the next stretch, its softmax waits in device memory as the registers held it. */
#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/latent_kernels.h"

constexpr int GATHERED_VECTORS = (LATENT_RANK + LATENT_ROTATED) / VECTOR; /* of one token */
constexpr int GATHER_THREADS = 256;

/* A thread takes one vector of one token. */
static __global__ void __launch_bounds__(GATHER_THREADS) gather_latents_kernel(stretch_arguments stretch)
{
    await_earlier_kernels();
    const attention_arguments &call = stretch.attention;
    stretch_piece piece = stretch.pieces[blockIdx.y];
    int item = (int)blockIdx.x * GATHER_THREADS + thread_index();
    if (item / GATHERED_VECTORS >= piece.keys.count)
        return;
    int key = piece.keys.first + item / GATHERED_VECTORS;
    int column = item % GATHERED_VECTORS * VECTOR;
    int32_t first_page = first_page_of(call, piece.run.first_page, piece.run.first_row);
    page_head page =
        find_page_head(call, call.pages[first_page + key / KV_PAGE_TOKENS], 0, GATHERED_VECTORS * VECTOR, 0);
    int64_t source = page.vector(QKV_KEYS, key % KV_PAGE_TOKENS) + column;
    int64_t token = piece.first_token + item / GATHERED_VECTORS;
    uint16_t *target = column < LATENT_RANK ? (uint16_t *)stretch.latents + token * LATENT_RANK + column
                                            : (uint16_t *)stretch.rotated_keys + token * LATENT_ROTATED +
                                                  (column - LATENT_RANK);
    if (!call.fp8_kv) {
        *(uint4 *)target = *(const uint4 *)((const uint16_t *)call.kv_layer + source);
        return;
    }
    const auto *codes = (const uint8_t *)call.kv_layer;
    float factor = power_from_byte(codes[page.exponents(QKV_KEYS) + key % KV_PAGE_TOKENS]);
    floats<VECTOR> values = load_fp8<VECTOR>(codes + source);
    UNROLL
    for (float &value : values.at)
        value *= factor;
    store(target, call.dtype, 0, values);
}

cudaError_t launch_gather_latents(const stretch_arguments *arguments, launch_queue queue)
{
    int most_keys = 0;
    for (int i = 0; i < arguments->piece_count; i++)
        most_keys = MAX(most_keys, arguments->pieces[i].keys.count);
    return launch(gather_latents_kernel,
                  dim3(DIVIDE_UP(most_keys * GATHERED_VECTORS, GATHER_THREADS), arguments->piece_count),
                  GATHER_THREADS, 0, queue, *arguments);
}

/* This is also the block's shared memory. */
struct expanded_tiling {
    static constexpr int THREADS = 4 * WARP, WARP_ROWS = 2 * MMA_ROWS, ROWS = 4 * WARP_ROWS, KEYS = 32;
    static constexpr int HEAD = LATENT_UNROTATED + LATENT_ROTATED;
    static constexpr int CARRIED = LATENT_RANK / 2; /* floats for one head of one row */

    padded_row<HEAD> queries[ROWS];
    padded_row<HEAD> keys[KEYS];
    padded_row<LATENT_VALUE> values[KEYS];
};

template <typename Element>
using expanded_state = warp_attention<Element, LATENT_VALUE, 2, expanded_tiling::KEYS>;

/* The block starts copying COLUMNS columns of ROWS rows that lie `stride` elements apart, to the columns of
 * `target` from `first_column` on. Rows from `valid` on become zeros. */
template <int ROWS, int COLUMNS, int SIZE>
DEVICE void fetch_columns(padded_row<SIZE> *target, int first_column, const uint16_t *source, int stride,
                          int valid)
{
    constexpr int LANES = 8; /* to a row */
    int own_column = thread_index() % LANES * VECTOR;
    UNROLL
    for (int first = 0; first < ROWS; first += expanded_tiling::THREADS / LANES) {
        int row = first + thread_index() / LANES;
        const uint16_t *own = source + (MIN(row, valid - 1) * stride + own_column);
        UNROLL
        for (int column = 0; column < COLUMNS; column += LANES * VECTOR)
            copy_async(&target[row].at[first_column + own_column + column], own + column, row < valid);
    }
}

/* Number `i` of the lane's four rows. */
DEVICE int expanded_row(int i)
{
    return warp_index() * expanded_tiling::WARP_ROWS + i * 8 + lane_index() / 4;
}

/* A row's place has the sums, and then each of its four lanes' maximum and total. */
template <bool SAVES, typename Element>
DEVICE void carry_softmax(expanded_state<Element> &state, float *carried, int64_t heads, int rows)
{
    auto move = [](float *place, float &first, float &second) {
        if constexpr (SAVES) {
            *(float2 *)place = make_float2(first, second);
        } else {
            float2 pair = *(const float2 *)place;
            first = pair.x, second = pair.y;
        }
    };
    UNROLL
    for (int i = 0; i < 4; i++) {
        if (expanded_row(i) >= rows)
            continue;
        float *own = carried + expanded_row(i) * heads * expanded_tiling::CARRIED + square_column(0);
        UNROLL
        for (int column = 0; column < LATENT_VALUE; column += 8) {
            float(&sums)[4] = state.output[i / 2][column / 8];
            move(own + column, sums[i % 2 ? 2 : 0], sums[i % 2 ? 3 : 1]);
        }
        move(own + LATENT_VALUE, state.maximum[i / 2][i % 2], state.total[i / 2][i % 2]);
    }
}

/* Through the warp's rows of shared memory, so that each lane stores 16 bytes. */
template <typename Element>
DEVICE void write_expanded(const expanded_state<Element> &state, expanded_tiling &shared, uint16_t *out,
                           int64_t heads, int rows)
{
    constexpr int VECTORS = LATENT_VALUE / VECTOR;
    int first_row = warp_index() * expanded_tiling::WARP_ROWS;
    write_normalized(state, shared.queries + first_row, [](int, float, float total) { return 1.0F / total; });
    __syncwarp();
    for (int item = lane_index(); item < expanded_tiling::WARP_ROWS * VECTORS; item += WARP) {
        int row = first_row + item / VECTORS;
        int column = item % VECTORS * VECTOR;
        if (row < rows)
            *(uint4 *)(out + row * heads * LATENT_VALUE + column) =
                *(const uint4 *)&shared.queries[row].at[column];
    }
}

template <typename Element>
static __global__ void __launch_bounds__(expanded_tiling::THREADS)
    expanded_attention_kernel(stretch_arguments stretch)
{
    await_earlier_kernels();
    using tiling = expanded_tiling;
    constexpr int KEYS = tiling::KEYS, EXPANDED = LATENT_UNROTATED + LATENT_VALUE;
    const attention_arguments &call = stretch.attention;
    auto &shared = *(tiling *)shared_memory();
    stretch_piece piece = stretch.pieces[blockIdx.z];
    int heads = call.heads.queries.count;
    /* A run's last tile has the most keys, and goes first. */
    int start = (int)(gridDim.y - 1 - blockIdx.y) * tiling::ROWS;
    int rows = MIN(piece.run.row_count - start, tiling::ROWS);
    /* From here on, positions count from the piece's first key. */
    int first_position = piece.run.first_position + start - piece.keys.first;
    int end_key = MIN(first_position + rows, piece.keys.count);
    if (rows <= 0 || end_key <= 0)
        return;

    int64_t first_head = (int64_t)(piece.run.first_row + start) * heads + blockIdx.x;
    auto expanded_at = [&](int key) {
        return (const uint16_t *)stretch.expanded +
               ((int64_t)(piece.first_token + key) * heads + blockIdx.x) * EXPANDED;
    };
    auto fetch_keys = [&](int key) {
        fetch_columns<KEYS, LATENT_UNROTATED>(shared.keys, 0, expanded_at(key), heads * EXPANDED,
                                              end_key - key);
        fetch_columns<KEYS, LATENT_ROTATED>(shared.keys, LATENT_UNROTATED,
                                            (const uint16_t *)stretch.rotated_keys +
                                                (int64_t)(piece.first_token + key) * LATENT_ROTATED,
                                            LATENT_ROTATED, end_key - key);
        copy_async_commit();
    };
    fetch_columns<tiling::ROWS, tiling::HEAD>(shared.queries, 0,
                                              (const uint16_t *)call.qkv + first_head * tiling::HEAD,
                                              heads * tiling::HEAD, rows);
    fetch_keys(0);

    expanded_state<Element> state;
    if (piece.keys.first > 0)
        carry_softmax<false>(state, stretch.carried + first_head * tiling::CARRIED, heads, rows);
    int warp_row = warp_index() * tiling::WARP_ROWS;
    for (int first_key = 0; first_key < end_key; first_key += KEYS) {
        copy_async_wait<0>();
        __syncthreads(); /* the keys are there, and the last values are done with */
        fetch_columns<KEYS, LATENT_VALUE>(shared.values, 0, expanded_at(first_key) + LATENT_UNROTATED,
                                          heads * EXPANDED, end_key - first_key);
        copy_async_commit();
        state.score_shared(shared.queries + warp_row, shared.keys);

        copy_async_wait<0>();
        __syncthreads(); /* the values are there, and the keys are done with */
        if (first_key + KEYS < end_key)
            fetch_keys(first_key + KEYS);
        if (first_key + KEYS > MIN(first_position + warp_row + 1, end_key))
            state.mask([&](int row, int key) {
                return first_key + key > MIN(first_position + warp_row + row, end_key - 1);
            });
        state.weigh(call.rule.scale * LOG2_E);
        state.accumulate(shared.values);
    }
    if (first_position + rows > end_key)
        carry_softmax<true>(state, stretch.carried + first_head * tiling::CARRIED, heads, rows);
    else
        write_expanded(state, shared, (uint16_t *)call.out + first_head * LATENT_VALUE, heads, rows);
}

cudaError_t launch_expanded_attention(const stretch_arguments *arguments, launch_queue queue)
{
    const attention_arguments &call = arguments->attention;
    CHECK(call.rule.scale > 0 && fits_vectors(LATENT_VALUE, call.qkv, call.out));
    int most_rows = 0;
    for (int i = 0; i < arguments->piece_count; i++)
        most_rows = MAX(most_rows, arguments->pieces[i].run.row_count);
    return launch(
        call.dtype == DTYPE_BFLOAT16 ? expanded_attention_kernel<__nv_bfloat16>
                                     : expanded_attention_kernel<__half>,
        dim3(call.heads.queries.count, DIVIDE_UP(most_rows, expanded_tiling::ROWS), arguments->piece_count),
        expanded_tiling::THREADS, sizeof(expanded_tiling), queue, *arguments);
}
