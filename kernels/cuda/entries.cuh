/* Finds and reads the entries of a cache; base/types/entries.h has their layout. */
#pragma once

#include "kernels/cuda/attention_tile.cuh"
#include "kernels/cuda/sparse_kernels.h"

/* An entry's slot is its page times KV_PAGE_TOKENS, plus its place in that page. */
constexpr int32_t NO_SLOT = -1;

/* One without rows for padding. In a decoding step, the first guess is right. */
DEVICE batch_run run_of_row(const step_rows &step, int row)
{
    int end = MIN(row + 1, step.run_count);
    for (int first = 0, middle = end - 1; first < end; middle = (first + end) / 2) {
        batch_run run = step.runs[middle];
        if (run.row_count == 0 || run.first_row > row)
            end = middle;
        else if (run.first_row + run.row_count <= row)
            first = middle + 1;
        else
            return run;
    }
    return {};
}

DEVICE const int32_t *pages_of_run(const entry_table &table, batch_run run)
{
    if (table.has_one_run)
        return table.pages;
    return table.pages + run.first_page + (table.page_shifts ? table.page_shifts[run.first_row] : 0);
}

DEVICE int32_t slot_in_page(entry_layout layout, int32_t page, int entry)
{
    return page * KV_PAGE_TOKENS + (entry & (entries_in_a_page(layout) - 1));
}

/* `pages` is from `pages_of_run`. */
DEVICE int32_t slot_of(const entry_table &table, const int32_t *pages, int entry)
{
    int block = entry_block(table.cache.layout, entry);
    if (table.held.step > 1 && block % table.held.step != table.held.first)
        return NO_SLOT;
    return slot_in_page(table.cache.layout, pages[block], entry);
}

/* The entry that has a member's rank number `index`; see `sparse_ranked_entries`. */
DEVICE int ranked_entry(const entry_table &table, int index)
{
    int period = table.cache.layout.period;
    if (table.held.step == 1 || period > KV_PAGE_TOKENS)
        return index;
    return team_held_position(table.held.step, table.held.first, index * period) / period;
}

/* How many ranks a row at `position` needs. */
DEVICE int ranks_wanted(const indexer_arguments &call, int position)
{
    int period = call.keys.cache.layout.period;
    int seen = entries_seen(period, position);
    return seen > call.wanted ? sparse_ranked_entries(period, call.keys.held.step, call.keys.held.first, seen)
                              : 0;
}

struct stored_entry {
    char *elements; /* null for none */
    float *scale;
};

DEVICE stored_entry entry_at(const entry_cache &cache, int32_t slot)
{
    char *page = cache.pages + (uint32_t)slot / KV_PAGE_TOKENS * cache.stride;
    uint32_t place = (uint32_t)slot % KV_PAGE_TOKENS;
    return {page + place * entry_bytes(cache.layout, cache.dtype),
            (float *)(page + entry_scales_offset(cache.layout, cache.dtype)) + place};
}

/* Before its scale. */
DEVICE float load_element(const char *elements, enum dtype dtype, int index)
{
    return dtype == DTYPE_FP8 ? load_fp8<1>((const uint8_t *)elements + index).at[0]
                              : load<1>(elements, dtype, index).at[0];
}

/* A warp's copy of ROWS entries into shared memory, as `copy_page_rows` and `widen_page_rows` make it of a
 * page. So FP8 arrives as half its value. */
template <typename Element, int ROWS, int SIZE> struct entry_copy {
    static constexpr int AT_ONCE = WARP / ROW_LANES<SIZE>, OWN_ROWS = ROWS / AT_ONCE;
    float scales[OWN_ROWS];

    static __device__ __forceinline__ int own_row(int i)
    {
        return i * AT_ONCE + lane_index() / ROW_LANES<SIZE>;
    }

    /* `find(i)` gives the entry for `own_row(i)`. A row without one becomes zeros. */
    template <typename Find>
    __device__ __forceinline__ void start(padded_row<SIZE> *rows, const entry_cache &cache, Find find)
    {
        int first = lane_index() % ROW_LANES<SIZE> * VECTOR;
        UNROLL
        for (int i = 0; i < OWN_ROWS; i++) {
            stored_entry entry = find(i);
            const char *source = entry.elements ? entry.elements : cache.pages;
            uint16_t *target = rows[own_row(i)].at;
            if (cache.dtype == DTYPE_FP8) {
                scales[i] = entry.elements ? *entry.scale : 0;
                UNROLL
                for (int column = 0; column < SIZE; column += ROW_SPAN<SIZE>)
                    copy_async_short(target + first + column, source + first + column, entry.elements);
            } else {
                UNROLL
                for (int column = 0; column < SIZE; column += ROW_SPAN<SIZE>)
                    copy_async(target + first + column, (const uint16_t *)source + first + column,
                               entry.elements);
            }
        }
        copy_async_commit();
    }

    /* A barrier follows. */
    __device__ __forceinline__ void finish(padded_row<SIZE> *rows, const entry_cache &cache) const
    {
        copy_async_wait<0>();
        if (cache.dtype == DTYPE_FP8)
            widen_rows<Element, ROWS>(rows, power_of_scale(nullptr), [&](int, int i) { return scales[i]; });
    }
};
