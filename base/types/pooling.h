/* The ways to reduce a sequence's rows to one vector. */
#pragma once

enum pooling {
    POOLING_FIRST,
    POOLING_MAX,
    POOLING_MEAN,
    POOLING_MEAN_ROOT,     /* the sum, divided by the square root of the token count */
    POOLING_WEIGHTED_MEAN, /* position p weighs p + 1 */
    POOLING_LAST,
};
