/* The inner loops of the tuned back end: one table per instruction set, all made from the sources in simd/.
 *
 * Every output is one chain of operations in an order fixed by its own indexes. Vectors run across outputs,
 * never along a sum whose length the batch could change, so a row's bits do not depend on the rows beside it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/dtype.h"

/* Weights are packed in panels of `panel_width` outputs: [words, panel_width]. A word is one float32, one
 * float16, or a pair of bfloat16 for inputs 2i and 2i + 1. A product takes two panels, each followed in
 * memory by the panel that the next product takes. */
struct product {
    const char *in;   /* [rows, inputs] float32, or what the table's `round_input` made of it */
    size_t in_stride; /* bytes */
    int32_t rows;
    int32_t inputs;
    const char *panels[2];
    size_t panel_bytes;
    float *out;        /* [rows, 2 * panel_width] */
    size_t out_stride; /* floats */
};

enum {
    MAX_PANEL_WIDTH = 32,
    TILE_ROWS = 6,
    /* Attention takes a sequence in spans of this many positions, each with a softmax of its own. */
    SPAN_TOKENS = 256,
    /* Heads are padded to a multiple of this in the KV pool. */
    HEAD_ALIGNMENT = 16,
};

/* Queries of one KV head against one span. In a page, a head has its keys as [padded size, KV_PAGE_TOKENS]
 * and then its values as [KV_PAGE_TOKENS, padded size]. */
struct span {
    const float *queries;   /* [count, padded size] */
    const int32_t *lengths; /* [count] ascending, from 1: how many positions of the span each query sees */
    int32_t count;
    int32_t head_size;
    int32_t padded_size;
    float scale;
    const char *head;     /* in page 0 */
    size_t page_bytes;    /* from one page to the next */
    const int32_t *pages; /* from the span's first */
    float *sums;          /* [count, padded size] of weight * value */
    float *peaks;         /* [count] the largest score, before scaling */
    float *totals;        /* [count] of weight = exp((score - peak) * scale) */
};

struct cpu_kernels {
    const char *name;
    int32_t panel_width;

    /* Indexed by the weights' dtype. */
    void (*multiply[DTYPE_BFLOAT16 + 1])(const struct product *product);
    /* NULL without bfloat16 dot products. The input is rounded first, and padded with zero to an even length.
     */
    void (*multiply_rounded)(const struct product *product);
    void (*round_input)(uint16_t *out, const float *in, size_t count);

    /* Indexed by the pool's dtype. */
    void (*attend[DTYPE_FLOAT16 + 1])(const struct span *span);

    /* residual += addend; out = residual / rms(residual) * scale */
    void (*add_and_normalize)(float *out, float *residual, const float *addend, const float *scale,
                              float epsilon, size_t count);
    /* out = silu(gate) * up */
    void (*gate)(float *out, const float *gate, const float *up, size_t count);
    void (*to_float16)(uint16_t *out, const float *in, size_t count);

    /* These three skip NaNs. The largest of nothing is minus infinity. */
    float (*largest)(const float *values, size_t count);
    /* The sum of exp((value - peak) * scale). */
    double (*sum_exponentials)(const float *values, size_t count, float peak, float scale);
    /* Writes the indexes of the values that are at least `floor`, in order, and returns how many. */
    size_t (*find_at_least)(int32_t *indexes, const float *values, size_t count, float floor);
};

extern const struct cpu_kernels cpu_kernels_avx2;
extern const struct cpu_kernels cpu_kernels_avx512;
extern const struct cpu_kernels cpu_kernels_avx512_bf16;
