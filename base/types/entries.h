/* A cache of entries: plain vectors, of which sparse attention reads a few here and there.
 *
 * Entry e stands for the positions from e * period up to (e + 1) * period, and lies in the page of the last
 * of them. A page has its entries one after the other, each padded to ENTRY_ALIGNMENT elements with zeros,
 * and then a float32 for each: the power of two by which its elements are to be multiplied. */
#pragma once

#include "base/numbers.h"
#include "base/types/dtype.h"
#include "base/types/kv_page.h"

enum {
    ENTRY_ALIGNMENT = 16,
    ENTRY_MAX_WIDTH = 4096,
};

struct entry_layout {
    int32_t width;
    int32_t period;  /* a power of two */
    int32_t is_fine; /* it is kept in float16, or in float32 if the KV cache is, and never in fewer bits */
};

static inline enum dtype entry_dtype(struct entry_layout layout, enum dtype kv_dtype)
{
    return layout.is_fine && kv_dtype != DTYPE_FLOAT32 ? DTYPE_FLOAT16 : kv_dtype;
}

SHARED_INLINE int32_t entries_in_a_page(struct entry_layout layout)
{
    return MAX(KV_PAGE_TOKENS / layout.period, 1);
}

/* The index in a sequence's page table of the page that has `entry`. */
SHARED_INLINE int32_t entry_block(struct entry_layout layout, int32_t entry)
{
    return ((entry + 1) * layout.period - 1) / KV_PAGE_TOKENS;
}

/* How many entries are complete once `position` has been computed. */
SHARED_INLINE int32_t entries_seen(int32_t period, int32_t position)
{
    return (position + 1) / period;
}

SHARED_INLINE size_t entry_bytes(struct entry_layout layout, enum dtype dtype)
{
    size_t element = dtype == DTYPE_FLOAT32 ? 4 : dtype == DTYPE_FP8 ? 1 : 2;
    return ROUND_UP((size_t)layout.width, ENTRY_ALIGNMENT) * element;
}

/* Where a page's scales begin. */
SHARED_INLINE size_t entry_scales_offset(struct entry_layout layout, enum dtype dtype)
{
    return (size_t)entries_in_a_page(layout) * entry_bytes(layout, dtype);
}

SHARED_INLINE size_t entry_page_bytes(struct entry_layout layout, enum dtype dtype)
{
    return ROUND_UP(entry_scales_offset(layout, dtype) + (size_t)entries_in_a_page(layout) * sizeof(float),
                    64);
}
