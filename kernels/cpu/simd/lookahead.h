/* Fetches, while a tile computes, the weights that a later tile will want. */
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

/* A lone tile streams its panels from memory. Several tiles find theirs in cache, and share out the fetching
 * of the next product's, so that memory is read at an even pace. */
INLINE struct lookahead lookahead_plan(const struct product *product, int panel, size_t turn_bytes,
                                       int32_t tiles, int32_t index)
{
    size_t offset = tiles == 1 ? STREAM_AHEAD : product->panel_bytes + product->panel_bytes * index / tiles;
    return (struct lookahead){product->panels[panel] + offset, product->panels[1] - product->panels[0],
                              DIVIDE_UP(turn_bytes, (size_t)tiles)};
}

INLINE void lookahead_turn(struct lookahead *ahead, size_t turn_bytes, bool both_panels)
{
    UNROLLED
    for (size_t line = 0; line < turn_bytes; line += 64) {
        __builtin_prefetch(ahead->next + line, 0, 2);
        if (both_panels)
            __builtin_prefetch(ahead->next + ahead->between_panels + line, 0, 2);
    }
    ahead->next += ahead->step;
}
