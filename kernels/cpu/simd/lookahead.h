/* Cuts a product's rows into tiles, and fetches, while a tile computes, the weights that a later tile will
 * want. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/inline.h"

/* How far ahead of a lone tile its weights are fetched, in bytes. */
#define STREAM_AHEAD 1024

struct lookahead {
    const char *next;
    ptrdiff_t between_panels;
    size_t step; /* per turn of the tile's loop */
};

/* Rows are shared out evenly. All dividing is done here, once: a tile of few inputs takes only as long as
 * some dozens of divisions. */
struct tiling {
    int32_t count;
    int32_t rows;           /* of the shorter tiles */
    int32_t taller;         /* how many of the first have one more */
    uint32_t fetched_bytes; /* each tile's share of a panel */
    uint32_t step;
};

INLINE struct tiling tiling_of_rows(int32_t rows, int32_t most_rows)
{
    int32_t count = DIVIDE_UP(rows, most_rows);
    return count == 1 ? (struct tiling){1, .rows = rows}
                      : (struct tiling){count, rows / count, .taller = rows % count};
}

INLINE struct tiling tiling_plan(const struct product *product, int32_t most_rows, size_t turn_bytes)
{
    struct tiling tiling = tiling_of_rows(product->rows, most_rows);
    tiling.step = (uint32_t)turn_bytes;
    if (tiling.count > 1) {
        tiling.fetched_bytes = (uint32_t)product->panel_bytes / (uint32_t)tiling.count;
        tiling.step = DIVIDE_UP(tiling.step, (uint32_t)tiling.count);
    }
    return tiling;
}

INLINE struct range tiling_rows(struct tiling tiling, int32_t index)
{
    return (struct range){index * tiling.rows + MIN(index, tiling.taller),
                          tiling.rows + (index < tiling.taller)};
}

/* A lone tile streams its panels from memory. Several tiles find theirs in cache, and share out the fetching
 * of the next product's, so that memory is read at an even pace. */
INLINE struct lookahead lookahead_plan(const struct product *product, int panel, struct tiling tiling,
                                       int32_t index)
{
    size_t offset =
        tiling.count == 1 ? STREAM_AHEAD : product->panel_bytes + (size_t)tiling.fetched_bytes * index;
    return (struct lookahead){product->panels[panel] + offset, product->panels[1] - product->panels[0],
                              tiling.step};
}

/* A prefetch takes a load's turn, so a tile that shares the fetching asks only for its own lines. */
INLINE void lookahead_turn(struct lookahead *ahead, size_t turn_bytes, bool both_panels)
{
    UNROLLED
    for (size_t line = 0; line < turn_bytes; line += 64) {
        if (line > 0 && line >= ahead->step)
            break;
        __builtin_prefetch(ahead->next + line, 0, 2);
        if (both_panels)
            __builtin_prefetch(ahead->next + ahead->between_panels + line, 0, 2);
    }
    ahead->next += ahead->step;
}
