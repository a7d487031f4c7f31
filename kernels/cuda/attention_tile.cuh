/* One warp's share of FlashAttention on tensor cores, for the prefill, decode and encoder kernels: scores of
 * a tile of queries against a tile of keys, the running softmax, and the weighted sum of values.
 */
#pragma once

#include "kernels/cuda/kv_layout.cuh"
#include "kernels/cuda/square_tile.cuh"

constexpr int WIDE_HEAD = 512; /* whose results do not fit in one warp's registers */
/* Below any score, yet finite, so that a row whose keys are all hidden so far gets weights of zero. */
constexpr float NO_SCORE = -1e30F;

/* Indexes are this shard's. `query_count` is not positive where a short group leaves a slice empty. */
struct head_slice {
    int kv_head;
    int first_query;
    int query_count;
};

DEVICE head_slice find_slice(const head_layout &heads, int index)
{
    int per_kv_head = attention_slices_per_kv_head(heads);
    int kv_head = index / per_kv_head;
    int group_start = (heads.kv.first + kv_head) * heads.group_size - heads.queries.first;
    int first = MAX(group_start, 0) + index % per_kv_head * SLICE_HEADS;
    int end = MIN(group_start + heads.group_size, heads.queries.count);
    return {kv_head, first, MIN(end - first, (int)SLICE_HEADS)};
}

/* A part's share of the keys that its rows see, from a multiple of UNIT. Parts are planned once for all
 * layers, and a sliding layer shares out only its window. So a share may be empty, with a count that is not
 * positive. */
template <int UNIT> DEVICE range keys_of(const attention_part &part, attention_rule rule, int end_key)
{
    int first_unit = attention_first_seen(rule, part.run.first_position) / UNIT;
    int share = DIVIDE_UP(DIVIDE_UP(end_key, UNIT) - first_unit, part.count) * UNIT;
    int first = first_unit * UNIT + part.index * share;
    return {first, MIN(share, end_key - first)};
}

/* What turns a share's sums into its partial result. A share without a visible key has a total of zero. */
DEVICE float inverse_of_total(float total)
{
    return total == 0 ? 0 : 1.0F / total;
}

template <int HEAD> constexpr int ROW_LANES = HEAD % 64 == 0 ? 8 : 4;

template <int HEAD> constexpr int ROW_SPAN = ROW_LANES<HEAD> *VECTOR;

/* Calls `visit(row, first column, elements from the lane's first)` for the lane's share of each of ROWS rows,
 * which has a vector every ROW_SPAN columns. Every address is one of the lane's own plus a constant, which
 * keeps them out of the registers. */
template <int ROWS, int HEAD, typename Visit> DEVICE void for_own_rows(Visit visit)
{
    int first_row = lane_index() / ROW_LANES<HEAD>;
    int first_column = lane_index() % ROW_LANES<HEAD> * VECTOR;
    UNROLL
    for (int row = 0; row < ROWS; row += WARP / ROW_LANES<HEAD>)
        visit(first_row + row, first_column, row * HEAD);
}

/* The warp starts copying ROWS consecutive keys or values of a page. Rows from `valid` on become zeros:
 * nothing wrote them, and a NaN there would survive its weight of zero. FP8 lands in the first half of each
 * vector's place, and the page's exponents in the first row's padding. */
template <int ROWS, int HEAD>
DEVICE void copy_page_rows(padded_row<HEAD> *target, const attention_arguments &call, page_head page,
                           qkv_part part, int first_place, int valid)
{
    int own_column = lane_index() % ROW_LANES<HEAD> * VECTOR;
    int64_t offset = page.vector(part, first_place + lane_index() / ROW_LANES<HEAD>) + own_column;
    auto copy_all = [&](auto *source, auto copy) {
        for_own_rows<ROWS, HEAD>([&](int row, int first_column, int step) {
            UNROLL
            for (int column = 0; column < HEAD; column += ROW_SPAN<HEAD>)
                copy(&target[row].at[first_column + column], source + step + column, row < valid);
        });
    };
    if (!call.fp8_kv) {
        copy_all((const uint16_t *)call.kv_layer + offset,
                 [](void *place, const void *source, bool wanted) { copy_async(place, source, wanted); });
        return;
    }
    const auto *codes = (const uint8_t *)call.kv_layer;
    copy_all(codes + offset,
             [](void *place, const void *source, bool wanted) { copy_async_short(place, source, wanted); });
    static_assert(KV_PAGE_TOKENS == sizeof(uint4));
    if (lane_index() == 0)
        copy_async(&target->at[HEAD], codes + page.exponents(part), valid > 0);
}

/* Two codes of a word, times `factors`. A code's bits, moved into an element's place, are its value times
 * 2^-8 in float16, which the factors make up for, and times 2^-120 in bfloat16, which is too much for them.
 */
template <typename Element, int PAIR> DEVICE uint32_t widen_codes(uint32_t word, uint32_t factors)
{
    constexpr int SHIFT = DTYPE_OF<Element> == DTYPE_FLOAT16 ? 7 : 4;
    constexpr uint32_t BFLOAT16_2_120 = 0x7B807B80U;
    uint32_t sign_extended = permute_bytes(word, PAIR == 0 ? 0x9180 : 0xB3A2);
    uint32_t pair = sign_extended << SHIFT & (0x80008000U | 0x007F007FU << SHIFT);
    if constexpr (DTYPE_OF<Element> == DTYPE_BFLOAT16)
        pair = multiply_pairs(Element(), pair, BFLOAT16_2_120);
    return multiply_pairs(Element(), pair, factors);
}

/* After the wait for those copies, and before the barrier, each lane widens the FP8 that it fetched.
 * `power_of(row, its number among the lane's)` gives a power of two to multiply it by. A row that nothing
 * wrote may have any, so the factors are kept finite. */
template <typename Element, int ROWS, int HEAD, typename PowerOf>
DEVICE void widen_rows(padded_row<HEAD> *rows, float common, PowerOf power_of)
{
    constexpr bool IS_HALF = DTYPE_OF<Element> == DTYPE_FLOAT16;
    common *= IS_HALF ? 0x1p8F : 1;
    for_own_rows<ROWS, HEAD>([&](int row, int first_column, int step) {
        float power = fminf(power_of(row, step / HEAD / (WARP / ROW_LANES<HEAD>)) * common,
                            IS_HALF ? 0x1p15F : 0x1p127F);
        uint32_t factors = pack_operands(Element(), power, power);
        UNROLL
        for (int column = 0; column < HEAD; column += ROW_SPAN<HEAD>) {
            auto *place = (uint4 *)&rows[row].at[first_column + column];
            uint4 bits = *place;
            *place = make_uint4(
                widen_codes<Element, 0>(bits.x, factors), widen_codes<Element, 1>(bits.x, factors),
                widen_codes<Element, 0>(bits.y, factors), widen_codes<Element, 1>(bits.y, factors));
        }
    });
}

template <typename Element, int ROWS, int HEAD>
DEVICE void widen_page_rows(padded_row<HEAD> *rows, const attention_arguments &call, qkv_part part,
                            int first_place)
{
    if (!call.fp8_kv)
        return;
    float common = power_of_scale(part == QKV_KEYS ? call.rule.stored.key : call.rule.stored.value);
    const uint8_t *exponents = (const uint8_t *)&rows->at[HEAD] + first_place;
    __syncwarp(); /* the exponents are there */
    widen_rows<Element, ROWS>(rows, common, [&](int row, int) { return power_from_byte(exponents[row]); });
}

/* Within a few units of 2^-23, absolutely. */
DEVICE float fast_tanh(float value)
{
    return 1.0F - __fdividef(2.0F, 1.0F + fast_exp2(2 * LOG2_E * value));
}

/* TILES tiles of 16 query rows, against KEYS keys at a time, with HEAD columns of the values. */
template <typename Element, int HEAD, int TILES, int KEYS> struct warp_attention {
    float output[TILES][HEAD / 8][4]; /* not yet divided by the total */
    float scores[TILES][KEYS / 8][4];
    float maximum[TILES][2]; /* of the scaled scores, which are powers of two */
    float total[TILES][2];   /* this lane's columns only */

    __device__ __forceinline__ warp_attention() : output(), scores(), maximum(), total()
    {
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            maximum[tile][0] = maximum[tile][1] = NO_SCORE;
    }

    /* Over DEPTH columns of the keys. `query_at(tile, column)` counts them from `first_column`. */
    template <int DEPTH, int KEY, typename QueryAt>
    __device__ __forceinline__ void score(QueryAt query_at, const padded_row<KEY> *keys, int first_column = 0)
    {
        int lane = lane_index();
        UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            UNROLL
            for (int i = 0; i < KEYS / 2; i++)
                scores[tile][i / 4][i % 4] = 0;
        }
        UNROLL
        for (int column = 0; column < DEPTH; column += 16) {
            square_operand query[TILES];
            UNROLL
            for (int tile = 0; tile < TILES; tile++)
                query[tile] = query_at(tile, column);
            UNROLL
            for (int group = 0; group < KEYS / 8; group += 2) {
                uint32_t key[4];
                load_matrices(
                    key,
                    &keys[group * 8 + lane / 16 * 8 + lane % 8].at[first_column + column + lane / 8 % 2 * 8]);
                UNROLL
                for (int tile = 0; tile < TILES; tile++) {
                    mma(Element(), scores[tile][group], query[tile].pairs, key[0], key[1]);
                    mma(Element(), scores[tile][group + 1], query[tile].pairs, key[2], key[3]);
                }
            }
        }
    }

    template <int KEY>
    __device__ __forceinline__ void score_shared(const padded_row<KEY> *queries, const padded_row<KEY> *keys)
    {
        score<KEY>([&](ptrdiff_t tile, int column) { return load_square(queries + tile * MMA_ROWS, column); },
                   keys);
    }

    /* Leaves scores in the units that `weigh` expects, before scaling. */
    __device__ __forceinline__ void cap(float largest, float scale_log2)
    {
        if (largest == 0)
            return;
        float limit = largest * LOG2_E / scale_log2;
        float inverse = 1.0F / limit;
        UNROLL
        for (int i = 0; i < TILES * KEYS / 2; i++) {
            float &score = scores[i / (KEYS / 2)][i % (KEYS / 2) / 4][i % 4];
            score = limit * fast_tanh(score * inverse);
        }
    }

    /* `is_hidden(row, key)` counts both from the start of the warp's tiles. */
    template <typename IsHidden> __device__ __forceinline__ void mask(IsHidden is_hidden)
    {
        UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            UNROLL
            for (int i = 0; i < KEYS / 2; i++) {
                int row = tile * MMA_ROWS + i % 4 / 2 * 8 + lane_index() / 4;
                if (is_hidden(row, i / 4 * 8 + lane_index() % 4 * 2 + i % 2))
                    scores[tile][i / 4][i % 4] = -INFINITY;
            }
        }
    }

    /* Turns scores into weights, and rescales what was summed under the old maximum. */
    __device__ __forceinline__ void weigh(float scale_log2)
    {
        UNROLL
        for (int row = 0; row < TILES * 2; row++) {
            int tile = row / 2;
            int half = row % 2;
            float top = -INFINITY;
            UNROLL
            for (int i = 0; i < KEYS / 4; i++)
                top = fmaxf(top, scores[tile][i / 2][half * 2 + i % 2]);
            top = fmaxf(warp_reduce<4>(top, larger()) * scale_log2, maximum[tile][half]);
            float decay = fast_exp2(maximum[tile][half] - top);
            maximum[tile][half] = top;

            float sum = 0;
            UNROLL
            for (int i = 0; i < KEYS / 4; i++) {
                float &weight = scores[tile][i / 2][half * 2 + i % 2];
                weight = fast_exp2(fmaf(weight, scale_log2, -top));
                sum += weight;
            }
            total[tile][half] = total[tile][half] * decay + sum;
            UNROLL
            for (int i = 0; i < HEAD / 4; i++)
                output[tile][i / 2][half * 2 + i % 2] *= decay;
        }
    }

    template <int VALUE>
    __device__ __forceinline__ void accumulate(const padded_row<VALUE> *values, int first_column = 0)
    {
        int lane = lane_index();
        UNROLL
        for (int group = 0; group < KEYS / 8; group += 2) {
            uint32_t weights[TILES][4];
            UNROLL
            for (int i = 0; i < TILES * 4; i++) {
                const float(&source)[4] = scores[i / 4][group + i % 4 / 2];
                int first = i % 2 * 2;
                weights[i / 4][i % 4] = pack_operands(Element(), source[first], source[first + 1]);
            }
            UNROLL
            for (int part = 0; part < HEAD / 8; part += 2) {
                uint32_t value[4];
                load_matrices_transposed(
                    value, &values[group * 8 + lane % 16].at[first_column + part * 8 + lane / 16 * 8]);
                UNROLL
                for (int tile = 0; tile < TILES; tile++) {
                    mma(Element(), output[tile][part], weights[tile], value[0], value[1]);
                    mma(Element(), output[tile][part + 1], weights[tile], value[2], value[3]);
                }
            }
        }
    }
};

/* What `weigh` multiplies the scores of a paged cache by. */
DEVICE float score_scale_log2(const attention_arguments &call)
{
    return call.rule.scale * LOG2_E * rest_of_scale(call, call.rule.stored.key);
}

/* `factor_of(row, maximum, total)` gives what a row's sums are multiplied by. */
template <typename Element, int HEAD, int TILES, int KEYS, int SIZE, typename FactorOf>
DEVICE void write_normalized(const warp_attention<Element, HEAD, TILES, KEYS> &state, padded_row<SIZE> *rows,
                             FactorOf factor_of)
{
    UNROLL
    for (int i = 0; i < TILES * 2; i++) {
        int first = i % 2 * 2;
        float inverse = factor_of(i * 8 + lane_index() / 4, state.maximum[i / 2][i % 2],
                                  warp_reduce<4>(state.total[i / 2][i % 2], add()));
        uint32_t *pairs = (uint32_t *)rows[i * 8 + lane_index() / 4].at;
        UNROLL
        for (int part = 0; part < HEAD / 8; part++) {
            const float(&sums)[4] = state.output[i / 2][part];
            pairs[part * 4 + lane_index() % 4] =
                pack_pair(Element(), sums[first] * inverse, sums[first + 1] * inverse);
        }
    }
}

/* One of the queries that a lane has a part of. */
struct own_query {
    int row; /* in the tile */
    int head;
    bool exists;
};

/* The warp's columns of the lane's query number `i`, for heads with VALUE values: the result if the part is
 * its rows' only one, and otherwise a partial result. */
template <int VALUE, typename Element, int COLUMNS, int TILES, int KEYS>
DEVICE void write_query(const warp_attention<Element, COLUMNS, TILES, KEYS> &state, int i,
                        const attention_arguments &call, const attention_part &part, own_query query,
                        int first_column)
{
    float total = warp_reduce<4>(state.total[i / 2][i % 2], add());
    float maximum = state.maximum[i / 2][i % 2];
    if (!query.exists)
        return;
    int start = first_column + square_column(0);
    auto write = [&](float factor, auto put) {
        UNROLL
        for (int column = 0; column < COLUMNS; column += 8)
            put(column, state.output[i / 2][column / 8][i % 2 ? 2 : 0] * factor,
                state.output[i / 2][column / 8][i % 2 ? 3 : 1] * factor);
    };
    if (part.count == 1) {
        int row = part.run.first_row + query.row;
        uint16_t *result = (uint16_t *)result_of(call, row, query.head, VALUE) + start;
        if (start == 0)
            note_log_sum(call, row, query.head, maximum + log2f(total));
        write(paged_result_factor(call, query.head, maximum, total),
              [&](int column, float first, float second) {
                  *(uint32_t *)(result + column) = pack_pair(Element(), first, second);
              });
        return;
    }
    int64_t head = (int64_t)(part.first_partial + query.row) * call.heads.queries.count + query.head;
    float *partial = call.partial_outputs + head * VALUE + start;
    if (start == 0)
        call.partial_log_sums[head] = maximum + log2f(total);
    write(inverse_of_total(total), [&](int column, float first, float second) {
        *(float2 *)(partial + column) = make_float2(first, second);
    });
}

/* Calls Launcher<Element, HEAD>::run for the arguments' dtype and head size. */
template <template <typename, int> class Launcher, int HEAD, typename Arguments>
static cudaError_t launch_for_dtype(const Arguments &call, launch_queue queue)
{
    return call.dtype == DTYPE_BFLOAT16 ? Launcher<__nv_bfloat16, HEAD>::run(call, queue)
                                        : Launcher<__half, HEAD>::run(call, queue);
}

template <template <typename, int> class Launcher>
static cudaError_t launch_for_shape(const attention_arguments &call, launch_queue queue)
{
    CHECK(attention_uses_tensor_cores(call.dtype, &call.heads));
    CHECK(call.rule.scale > 0 && fits_vectors(call.heads.head_size, call.qkv, call.kv_layer, call.out));
    switch (call.heads.head_size) {
    case 64:
        return launch_for_dtype<Launcher, 64>(call, queue);
    case 96:
        return launch_for_dtype<Launcher, 96>(call, queue);
    case 128:
        return launch_for_dtype<Launcher, 128>(call, queue);
    case 192:
        return launch_for_dtype<Launcher, 192>(call, queue);
    case 256:
        return launch_for_dtype<Launcher, 256>(call, queue);
    default:
        return launch_for_dtype<Launcher, WIDE_HEAD>(call, queue);
    }
}
