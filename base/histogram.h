/* A histogram with fixed buckets, for Prometheus. */
#pragma once

#include <stdint.h>

enum {
    HISTOGRAM_MAX_BOUNDS = 24
};

struct histogram {
    const double *bounds; /* the buckets' upper bounds: a static, ascending array that ends with 0 */
    /* counts[i] is the number of values above bounds[i - 1] and up to bounds[i]. */
    uint64_t counts[HISTOGRAM_MAX_BOUNDS + 1];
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
