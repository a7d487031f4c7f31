/* One warp's share of FlashAttention on tensor cores, for the prefill, decode and encoder kernels: scores of
 * a tile of queries against a tile of keys, the running softmax, and the weighted sum of values.
 *
 * In a 16 x 8 accumulator, lane l holds columns 2 * (l % 4) and the next, of row l / 4 (elements 0 and 1) and
 * of row l / 4 + 8 (elements 2 and 3). */
#pragma once

#include "kernels/cuda/kv_layout.cuh"

constexpr int MMA_ROWS = 16;
/* Below any score, yet finite, so that a row whose keys are all hidden so far gets weights of zero. */
constexpr float NO_SCORE = -1e30F;

/* A head's row in shared memory. The padding puts the eight rows that `ldmatrix` reads in different banks. */
template <int HEAD> struct alignas(16) padded_row {
    uint16_t at[HEAD + VECTOR];
};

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
template <int UNIT> DEVICE range keys_of(const attention_part &part, attention_rule rule)
{
    int end_key = part.run.first_position + part.run.row_count;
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

/* Calls `visit(shared address, row, elements from the lane's first)` for the lane's vectors in ROWS rows.
 * Every address is one of the lane's own plus a constant, which keeps them out of the registers. */
template <int ROWS, int HEAD, typename Visit> DEVICE void for_own_vectors(padded_row<HEAD> *rows, Visit visit)
{
    int first_row = lane_index() / ROW_LANES<HEAD>;
    int first_column = lane_index() % ROW_LANES<HEAD> * VECTOR;
    UNROLL
    for (int row = 0; row < ROWS; row += WARP / ROW_LANES<HEAD>) {
        UNROLL
        for (int column = 0; column < HEAD; column += ROW_LANES<HEAD> * VECTOR)
            visit(&rows[first_row + row].at[first_column + column], first_row + row, row * HEAD + column);
    }
}

/* The warp starts copying ROWS consecutive rows of a page, from this element of the layer. Rows from `valid`
 * on become zeros: nothing wrote them, and a NaN there would survive its weight of zero. FP8 lands in the
 * first half of each vector's place. */
template <int ROWS, int HEAD>
DEVICE void copy_page_rows(padded_row<HEAD> *target, const attention_arguments &call, int64_t offset,
                           int valid)
{
    offset += lane_index() / ROW_LANES<HEAD> * HEAD + lane_index() % ROW_LANES<HEAD> * VECTOR;
    if (call.fp8_kv) {
        const uint8_t *source = (const uint8_t *)call.kv_layer + offset;
        for_own_vectors<ROWS>(target, [&](uint16_t *place, int row, int step) {
            copy_async_short(place, source + step, row < valid);
        });
        return;
    }
    const uint16_t *source = (const uint16_t *)call.kv_layer + offset;
    for_own_vectors<ROWS>(
        target, [&](uint16_t *place, int row, int step) { copy_async(place, source + step, row < valid); });
}

/* After the wait for those copies, and before the barrier, each lane widens the FP8 that it fetched. */
template <typename Element, int ROWS, int HEAD>
DEVICE void widen_page_rows(padded_row<HEAD> *rows, const attention_arguments &call)
{
    if (!call.fp8_kv)
        return;
    for_own_vectors<ROWS>(rows, [](uint16_t *place, int, int) {
        uint4 bits = *(const uint4 *)place;
        *(uint4 *)place =
            make_uint4(widen_fp8_pair(Element(), bits.x), widen_fp8_pair(Element(), bits.x >> 16),
                       widen_fp8_pair(Element(), bits.y), widen_fp8_pair(Element(), bits.y >> 16));
    });
}

/* Within a few units of 2^-23, absolutely. */
DEVICE float fast_tanh(float value)
{
    return 1.0F - __fdividef(2.0F, 1.0F + fast_exp2(2 * LOG2_E * value));
}

/* TILES tiles of 16 query rows, against KEYS keys at a time. */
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

    __device__ __forceinline__ void score(const padded_row<HEAD> *queries, const padded_row<HEAD> *keys)
    {
        int lane = lane_index();
        UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            UNROLL
            for (int i = 0; i < KEYS / 2; i++)
                scores[tile][i / 4][i % 4] = 0;
        }
        UNROLL
        for (int column = 0; column < HEAD; column += 16) {
            uint32_t query[TILES][4];
            UNROLL
            for (int tile = 0; tile < TILES; tile++)
                load_matrices(query[tile], &queries[tile * MMA_ROWS + lane % 16].at[column + lane / 16 * 8]);
            UNROLL
            for (int group = 0; group < KEYS / 8; group += 2) {
                uint32_t key[4];
                load_matrices(key, &keys[group * 8 + lane / 16 * 8 + lane % 8].at[column + lane / 8 % 2 * 8]);
                UNROLL
                for (int tile = 0; tile < TILES; tile++) {
                    mma(Element(), scores[tile][group], query[tile], key[0], key[1]);
                    mma(Element(), scores[tile][group + 1], query[tile], key[2], key[3]);
                }
            }
        }
    }

    /* Leaves scores in the units that `weigh` expects, before scaling. */
    __device__ __forceinline__ void cap(attention_rule rule)
    {
        if (rule.cap == 0)
            return;
        float limit = rule.cap / rule.scale;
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

    __device__ __forceinline__ void accumulate(const padded_row<HEAD> *values)
    {
        int lane = lane_index();
        UNROLL
        for (int group = 0; group < KEYS / 8; group += 2) {
            /* Two accumulators side by side are laid out as one left operand. */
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
                load_matrices_transposed(value, &values[group * 8 + lane % 16].at[part * 8 + lane / 16 * 8]);
                UNROLL
                for (int tile = 0; tile < TILES; tile++) {
                    mma(Element(), output[tile][part], weights[tile], value[0], value[1]);
                    mma(Element(), output[tile][part + 1], weights[tile], value[2], value[3]);
                }
            }
        }
    }
};

template <typename Element, int HEAD, int TILES, int KEYS>
DEVICE void write_normalized(const warp_attention<Element, HEAD, TILES, KEYS> &state, padded_row<HEAD> *rows)
{
    UNROLL
    for (int i = 0; i < TILES * 2; i++) {
        int first = i % 2 * 2;
        float inverse = 1.0F / warp_reduce<4>(state.total[i / 2][i % 2], add());
        uint32_t *pairs = (uint32_t *)rows[i * 8 + lane_index() / 4].at;
        UNROLL
        for (int part = 0; part < HEAD / 8; part++) {
            const float(&sums)[4] = state.output[i / 2][part];
            pairs[part * 4 + lane_index() % 4] =
                pack_pair(Element(), sums[first] * inverse, sums[first + 1] * inverse);
        }
    }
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
    CHECK(attention_uses_tensor_cores(call.dtype, call.heads.head_size));
    CHECK(call.rule.scale > 0 && fits_vectors(call.heads.head_size, call.qkv, call.kv_layer, call.out));
    switch (call.heads.head_size) {
    case 64:
        return launch_for_dtype<Launcher, 64>(call, queue);
    case 96:
        return launch_for_dtype<Launcher, 96>(call, queue);
    case 128:
        return launch_for_dtype<Launcher, 128>(call, queue);
    default:
        return launch_for_dtype<Launcher, 256>(call, queue);
    }
}
