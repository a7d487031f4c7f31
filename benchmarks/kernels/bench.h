/* What the files of kernel_bench share. */
#pragma once

#include "benchmarks/kernels/limits.h"
#include "kernels/ops.h"

enum {
    BENCH_MAX_ROWS = 512,
    BENCH_MAX_RUNS = 32,
    BENCH_HIDDEN = 960,
    BENCH_CONTEXT = 8192,
    BENCH_LAYERS = 24,         /* taken in turn, so that none stays in cache */
    BENCH_VALUES = 5120 * 960, /* in each of `in` and `out` */
};

struct bench {
    struct backend *backend;
    struct limits limits;
    const char *filter;
    float *in; /* random, from -1 to 1 */
    float *out;
    int32_t counting[BENCH_CONTEXT]; /* 0, 1, 2... */
    struct batch batch;
    int32_t layer;
    void *detail; /* of the case at hand */
};

/* Prints the best time of `forward`, which is given the bench, and the share of each machine limit that it
 * reaches. The limits are best times too. */
void bench_report(struct bench *bench, const char *name, forward_function forward, double bytes,
                  double operations, double peak);

/* A weight with random values, or with random codes if its shape is coded. Spoils `out`. */
struct weight *bench_weight(const struct bench *bench, struct weight_shape shape);
/* The machine's limit for products with weights of this format. */
double bench_product_peak(const struct bench *bench, enum weight_format format);

/* `runs` sequences, each with `rows` new tokens that end at `length`. */
struct attention_size {
    int32_t runs, rows, length;
};

/* Fills `runs`, to which the result points. Each run has pages of its own. */
struct batch bench_attention_batch(const struct bench *bench, struct attention_size size,
                                   struct batch_run *runs);

extern const struct mixture_limits bench_mixture_limits;

void bench_attention(struct bench *bench);
void bench_latent(struct bench *bench);
void bench_mixtures(struct bench *bench);
void bench_sparse(struct bench *bench);
void bench_rows(struct bench *bench);
void bench_recurrence(struct bench *bench);
