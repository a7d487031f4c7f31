/* A long run's keys and values are taken a span at a time, so that they stay in a core's own cache while its
 * queries pass over them. */
#pragma once

#include "kernels/cpu/kernels.h"

enum {
    WHOLE_SPAN = 512,
};

/* The floats of `whole_head.scratch`: what one span needs, and then two sets of `struct span_results`. */
static inline size_t whole_span_scratch(int32_t queries, int32_t head_size)
{
    return whole_head_scratch(WHOLE_SPAN, head_size) +
           2 * (size_t)queries * (ROUND_UP((size_t)head_size, MAX_PANEL_WIDTH) + 2);
}
