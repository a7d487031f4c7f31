/* Shared by kernel_times.c, which times the kernels, and kernel_values.c, which checks their results. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "kernels/ops.h"

enum {
    LAYERS = 8,
    RANDOM_VALUES = 1 << 20,
};

enum matrix {
    QKV,
    OUTPUT,
    GATE_UP,
    DOWN,
    HEAD,
    SQUARE,
    MATRIX_COUNT
};

struct sizes {
    int32_t hidden, mlp, vocabulary, queries, kv, head, rows, slots, context, layers, repeats;
};

struct bench {
    struct sizes size;
    struct backend_options options;
    struct backend *backend;
    struct weight_shape shapes[MATRIX_COUNT];
    struct weight *weights[MATRIX_COUNT][LAYERS];
    struct attention_shape shape;
    struct attention_kind *attention;
    /* Each stretch of `size.context` rows in the pool holds the keys and values of the first rows of `in`. */
    struct kv_pool *pool;
    void *in, *out;
    float *partial, *residual, *logits, *rotations;
    float *random;          /* [RANDOM_VALUES] on the host. Every weight and array repeats them */
    double bandwidth, rate; /* the measured copy bandwidth and matrix rate */

    struct backend *reference; /* the scalar one, with a pool of one such context */
    struct attention_kind *reference_attention;
    struct kv_pool *reference_pool;
};

/* `runs` sequences, each with `rows` new tokens that end at `context`. */
struct trial {
    struct bench *bench;
    void (*operation)(const struct trial *trial, const struct batch *batch, int32_t layer);
    int32_t runs, rows, context;
    enum matrix matrix;
    struct sampling sampling;
};

static inline enum dtype product_dtype(enum matrix matrix)
{
    return matrix == QKV || matrix == GATE_UP || matrix == SQUARE ? DTYPE_BFLOAT16 : DTYPE_FLOAT32;
}

static inline void require(bool condition, const char *what)
{
    if (condition)
        return;
    fflush(stdout);
    fprintf(stderr, "the benchmark stopped: %s\n", what);
    _Exit(EXIT_FAILURE);
}

/* Call it once the GPU's pool is full. */
void values_start(struct bench *bench);

/* Each of these functions compares the first and the last row of a trial's result on the GPU with the host's
 * own result, and ends the program if they differ. `batch` is the trial's batch, in host memory. */
void values_check_product(const struct trial *trial, const struct batch *batch);
void values_check_norm(const struct trial *trial, const struct batch *batch);
void values_check_attention(const struct trial *trial, const struct batch *batch);
void values_check_draws(const struct trial *trial, const struct batch *batch, const struct sample *samples);
