/* Where things lie in one layer of the KV pool, and in a row of `qkv`. Offsets count elements. */
#pragma once

#include "kernels/cuda/attention_kernels.h"
#include "kernels/cuda/fp8.cuh"

/* The keys of one head in one page, [KV_PAGE_TOKENS, head_size]. Its values follow at once. */
DEVICE int64_t kv_page_offset(int32_t page, int32_t page_stride, int kv_head, int head_size)
{
    return (int64_t)page * page_stride + (int64_t)kv_head * 2 * KV_PAGE_TOKENS * head_size;
}

/* `batch_first_page`, of the run that has `row`. */
DEVICE int32_t first_page_of(const attention_arguments &call, int32_t first_page, int32_t row)
{
    return first_page + (call.page_shifts ? call.page_shifts[row] : 0);
}

DEVICE int64_t qkv_row_offset(const head_layout &heads, int32_t row)
{
    return (int64_t)row * (heads.queries.count + 2 * heads.kv.count) * heads.head_size;
}

template <int WIDTH> DEVICE floats<WIDTH> load_kv(const attention_arguments &call, int64_t offset)
{
    return call.fp8_kv ? load_fp8<WIDTH>((const uint8_t *)call.kv_layer + offset)
                       : load<WIDTH>(call.kv_layer, call.dtype, offset);
}
