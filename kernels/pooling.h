/* The arithmetic of `ops.pool`, for every back end. A column's rows are taken one by one in the order of
 * their positions, so its bits do not depend on how the sequence was chunked. */
#pragma once

#include <math.h>

#include "kernels/ops.h"

/* `total` stands for the rows before this one, of which there is at least one. */
SHARED_INLINE float pooling_add(enum pooling pooling, float total, float value, int32_t position)
{
    switch (pooling) {
    case POOLING_FIRST:
        return total;
    case POOLING_LAST:
        return value;
    case POOLING_MAX:
        return value > total || isnan(value) ? value : total;
    case POOLING_WEIGHTED_MEAN:
        return total + value * (float)(position + 1);
    default:
        return total + value;
    }
}

SHARED_INLINE float pooling_start(enum pooling pooling, float value, int32_t position)
{
    return pooling == POOLING_WEIGHTED_MEAN ? value * (float)(position + 1) : value;
}

/* What turns a total into the vector that `pool` completes. */
SHARED_INLINE float pooling_divisor(enum pooling pooling, struct batch_pool pool)
{
    float count = (float)(pool.earlier + pool.row_count);
    float first_weight = (float)(pool.first_position - pool.earlier + 1);
    float last_weight = (float)(pool.first_position + pool.row_count);
    return pooling == POOLING_MEAN            ? count
           : pooling == POOLING_MEAN_ROOT     ? sqrtf(count)
           : pooling == POOLING_WEIGHTED_MEAN ? count * (first_weight + last_weight) / 2
                                              : 1;
}
