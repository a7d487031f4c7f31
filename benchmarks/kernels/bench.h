/* What the files of kernel_bench share. */
#pragma once

#include "benchmarks/kernels/limits.h"
#include "kernels/ops.h"

enum {
    BENCH_MAX_ROWS = 512,
    BENCH_MAX_RUNS = 32,
    BENCH_LAYERS = 24,         /* taken in turn, so that none stays in cache */
    BENCH_VALUES = 5120 * 960, /* in each of `in` and `out` */
};

struct bench {
    struct backend *backend;
    struct limits limits;
    const char *filter;
    float *in; /* random, from -1 to 1 */
    float *out;
    struct batch batch;
    int32_t layer;
    void *detail; /* of the case at hand */
};

/* Prints the best time of `forward`, which is given the bench, and the share of each machine limit that it
 * reaches. The limits are best times too. */
void bench_report(struct bench *bench, const char *name, forward_function forward, double bytes,
                  double operations, double peak);

void bench_attention(struct bench *bench);
void bench_recurrence(struct bench *bench);
