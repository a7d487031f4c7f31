/* Where things lie in one layer of the KV pool, and in a row of `qkv`. Offsets count elements.
 *
 * In a page, each KV head has its keys [KV_PAGE_TOKENS, head size], and then its values [KV_PAGE_TOKENS,
 * value size]. In an FP8 pool there follows a byte for each key and then for each value: the exponent bits of
 * the float32 that its codes are to be multiplied by. */
#pragma once

#include "kernels/cuda/attention_kernels.h"
#include "kernels/cuda/fp8.cuh"

enum qkv_part {
    QKV_QUERIES,
    QKV_KEYS,
    QKV_VALUES,
};

/* One head's part of one page. */
struct page_head {
    int64_t start;
    int key_size;
    int value_size;

    __device__ __forceinline__ int64_t vector(qkv_part part, int place) const
    {
        return start + (part == QKV_KEYS ? place * key_size : KV_PAGE_TOKENS * key_size + place * value_size);
    }

    __device__ __forceinline__ int64_t exponents(qkv_part part) const
    {
        return start + (KV_PAGE_TOKENS * (key_size + value_size) + (part == QKV_KEYS ? 0 : KV_PAGE_TOKENS));
    }
};

/* `call` has a `page_stride` and `fp8_kv`. */
template <typename Arguments>
DEVICE page_head find_page_head(const Arguments &call, int32_t page, int kv_head, int key_size,
                                int value_size)
{
    int before = kv_head * cuda_page_head_elements(key_size, value_size, call.fp8_kv);
    return {(int64_t)page * call.page_stride + before, key_size, value_size};
}

DEVICE float power_from_byte(uint32_t exponent_bits)
{
    return __uint_as_float(exponent_bits << 23);
}

/* `batch_first_page`, of the run that has `row`. */
DEVICE int32_t first_page_of(const attention_arguments &call, int32_t first_page, int32_t row)
{
    return first_page + (call.page_shifts ? call.page_shifts[row] : 0);
}

/* The last key that a query at `position` sees, or -1 if this member of a team has none for it. */
DEVICE int last_key_of(held_blocks held, int position)
{
    return held.step > 1 ? team_positions_held(held.step, held.first, position + 1) - 1 : position;
}

/* The keys that some rows of a run see. */
struct seen_keys {
    int32_t first_page;
    int end;

    /* Of a key before `end`, or of -1. */
    __device__ __forceinline__ int32_t page_of(const attention_arguments &call, int key) const
    {
        return call.pages[first_page + key / KV_PAGE_TOKENS * call.held.step];
    }
};

DEVICE seen_keys keys_seen_by(const attention_arguments &call, batch_run run)
{
    int end = last_key_of(call.held, run.first_position + run.row_count - 1) + 1;
    return {first_page_of(call, run.first_page, run.first_row) + (end > 0 ? call.held.first : 0), end};
}

DEVICE char *record_of(const team_results &results, int row, int head)
{
    return results.records +
           ((int64_t)head * results.rows.count + (row - results.rows.first)) * results.record_bytes;
}

/* Where a head's result of `size` elements goes once this shard has no more keys for it. */
DEVICE void *result_of(const attention_arguments &call, int row, int head, int size)
{
    if (call.team.records)
        return record_of(call.team, row, head) + TEAM_RECORD_HEADER;
    return (char *)call.out +
           ((int64_t)row * call.heads.queries.count + head) * size * (call.dtype == DTYPE_FLOAT32 ? 4 : 2);
}

/* One thread calls this with each such result. */
DEVICE void note_log_sum(const attention_arguments &call, int row, int head, float log_sum)
{
    if (call.team.records)
        *(float *)record_of(call.team, row, head) = log_sum;
}

DEVICE int64_t qkv_row_offset(const head_layout &heads, int32_t row)
{
    return (int64_t)row * ((heads.queries.count + heads.kv.count) * heads.head_size +
                           heads.kv.count * head_value_size(&heads));
}

static inline __host__ __device__ int heads_in_row(const head_layout &heads, bool with_values)
{
    return heads.queries.count + (with_values ? 2 : 1) * heads.kv.count;
}

struct qkv_head {
    qkv_part part;
    int index; /* among this shard's heads of that part */
    int size;
    int64_t start;
};

/* `number` counts through a row's queries, keys and values. */
DEVICE qkv_head head_in_row(const head_layout &heads, int32_t row, int number)
{
    int key = number - heads.queries.count;
    int value = key - heads.kv.count;
    int64_t start =
        qkv_row_offset(heads, row) + (number * heads.head_size - MAX(value, 0) * heads.value_shortfall);
    if (value >= 0)
        return {QKV_VALUES, value, head_value_size(&heads), start};
    return {key < 0 ? QKV_QUERIES : QKV_KEYS, key < 0 ? number : key, heads.head_size, start};
}

DEVICE const float *norm_scale_of(const head_norms &norms, qkv_part part)
{
    return part == QKV_QUERIES ? norms.query_scale : part == QKV_KEYS ? norms.key_scale : norms.value_scale;
}

/* The kernels on tensor cores widen FP8 to 16 bits, where a checkpoint's scale would be rounded. So that
 * scale, which may be null for 1, is split. Its power of two goes into the widened elements, which brings
 * them near their original range; it is halved, so that none that was rounded up can overflow. The rest, from
 * 2 to 4, multiplies the scores or the results. */

DEVICE float power_of_scale(const float *scale)
{
    return scale ? __uint_as_float(__float_as_uint(*scale) & 0x7F800000U) / 2 : 0.5F;
}

DEVICE float rest_of_scale(const attention_arguments &call, const float *scale)
{
    return !call.fp8_kv ? 1
           : scale      ? __uint_as_float((__float_as_uint(*scale) & 0x807FFFFFU) | 0x40000000U)
                        : 2;
}

/* What turns a query head's weighted sum of all values into its result. Each weight is 2 to the power of its
 * score minus `maximum`, and `total` is their sum. */
DEVICE float result_factor(const attention_rule &rule, int64_t head, float maximum, float total)
{
    if (rule.sinks)
        total += fast_exp2(rule.sinks[head] * LOG2_E - maximum);
    return (rule.output_scale > 0 ? rule.output_scale : 1) / total;
}

/* `result_factor`, for values that lack the rest of their scale. */
DEVICE float paged_result_factor(const attention_arguments &call, int head, float maximum, float total)
{
    return result_factor(call.rule, head, maximum, total) * rest_of_scale(call, call.rule.stored.value);
}
