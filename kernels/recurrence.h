/* What a back end is told of one recurrent layer; base/types/recurrence.h has the arithmetic. Pointers to
 * numbers are device memory. */
#pragma once

#include "base/types/recurrence.h"

struct recurrence_weights {
    const float *taps;        /* [taps, channels], the oldest input's first */
    const float *tap_biases;  /* NULL, or [channels] */
    const float *log_decays;  /* [heads] */
    const float *step_biases; /* [heads] */
    const float *skips;       /* [heads], in RECURRENCE_MAMBA */
    const float *norm_scale;  /* [value size], or in RECURRENCE_MAMBA [heads, value size] */
    float epsilon;
    float least_step; /* a step is held between these two */
    float most_step;
};

/* The matrices of one call. All but `rates` are of the activation type. */
struct recurrence_rows {
    const void *channels; /* [rows, channels] */
    const void *gates;    /* [rows, heads * value size] */
    const float *rates;   /* [rows, rates] */
    void *out;            /* [rows, heads * value size] */
};

/* One layer's states. That of slot s starts at first + s * stride, on a multiple of RECURRENCE_ALIGNMENT
 * floats. If `first` is NULL, as it is while warming up, every run starts from zeros and nothing is kept. */
struct state_array {
    float *first;
    size_t stride;
};
