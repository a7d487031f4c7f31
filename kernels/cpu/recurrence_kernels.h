/* What the inner loops of recurrent layers take. Vectors run
 * across channels and across a value's elements, and tokens go one by one, so no bit depends on where a run
 * starts or ends. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/types/recurrence.h"

static inline void fetch_floats(const float *values, size_t count)
{
    for (size_t i = 0; i < count; i += 64 / sizeof(float))
        __builtin_prefetch(values + i, 0, 2);
}

/* Some neighbouring channels of one token. */
struct convolution {
    const float *inputs[RECURRENCE_MAX_TAPS]; /* the oldest first */
    const float *taps;
    size_t tap_stride;
    int32_t tap_count;
    const float *biases; /* may be NULL */
    float *out;
    size_t count;
};

/* What one token does to a head. */
struct head_rates {
    float decay;
    float strength; /* of what it writes */
};

/* One head over some consecutive tokens. Strides are in floats, from one token to the next. */
struct head_scan {
    const float *queries;
    const float *keys;
    const float *values;
    size_t stride; /* of those three */
    const struct head_rates *rates;
    size_t rate_stride;
    float *out;
    size_t out_stride;
    int32_t tokens;
    size_t key_size;
    size_t value_size;
    bool corrects; /* the delta rule: what the state already gives for the key is taken off the value */
    float skip;
    const float *source; /* the head's state before them, in the kernel's own order */
    float *target;       /* may be `source` */
};
