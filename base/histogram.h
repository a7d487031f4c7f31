/* Counts of values by size, as Prometheus has them. */
#pragma once

#include <stdint.h>

enum {
    HISTOGRAM_MAX_BOUNDS = 24
};

struct histogram {
    const double *bounds;                      /* static and rising; a 0 ends them */
    uint64_t counts[HISTOGRAM_MAX_BOUNDS + 1]; /* up to and including each bound, and above the one before */
    uint64_t count;
    double sum;
};

static inline void histogram_add(struct histogram *histogram, double value)
{
    int32_t bucket = 0;
    while (histogram->bounds[bucket] != 0 && value > histogram->bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->count++;
    histogram->sum += value;
}
