/* The pipelined product, which multiplies one quantized weight or all experts of a mixture, and the kernels
 * around cuBLASLt's 8-bit products. In the manner of kernels.h. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* pipelined_linear.cu */

enum {
    SMALL_TILE_ROWS = 32,
    SMALL_TILE_OUTPUTS = 128,
    LARGE_TILE_ROWS = 64,
    LARGE_FLOAT_TILE_ROWS = 128, /* 16-bit weights need more rows to be worth their bytes */
    LARGE_TILE_OUTPUTS = 256,
};

/* Some rows of one expert. A tile of all zeros is padding. */
struct expert_tile {
    int32_t expert;
    struct range places; /* in `order` */
};

struct product_arguments {
    struct device_weight weight;         /* of experts, only its shape and dtype count */
    const struct device_weight *experts; /* NULL for one weight, which takes the rows as they stand */
    const struct expert_tile *tiles;     /* [tile_count] */
    const int32_t *order;                /* [rows] */
    const void *in;                      /* [rows / rows_per_input, in_stride] */
    void *out;                           /* [rows, outputs], or half as wide if it `activates` */
    float *split_sums;                   /* [splits, rows, outputs] */
    enum dtype out_dtype;
    unsigned formats;   /* 1 << format, for that of each weight */
    bool activates;     /* the weight is gated, and the gate is wanted */
    bool leaves_splits; /* with several splits, the next kernel adds their sums, and `out` is not written */
    int32_t rows;
    int32_t rows_per_input;
    int32_t in_stride;
    int32_t tile_rows; /* one of those above */
    int32_t tile_count;
    int32_t splits; /* blocks that share the inputs. With 1, a row's bits depend on nothing else here */
};

static inline int32_t product_tile_outputs(int32_t tile_rows)
{
    return tile_rows == SMALL_TILE_ROWS ? SMALL_TILE_OUTPUTS : LARGE_TILE_OUTPUTS;
}

bool pipelined_linear_takes(const struct product_arguments *arguments);
/* `in` has the order of each weight's columns. */
cudaError_t launch_pipelined_linear(const struct product_arguments *arguments, struct launch_queue queue);

/* eight_bit.cu */

struct rounding_arguments {
    const void *source; /* [rows, width] */
    struct rounded_rows target;
    enum dtype dtype;
    int32_t width;
};
cudaError_t launch_rounding(const struct rounding_arguments *arguments, struct launch_queue queue);

/* out[row, column] = factor * the row's scale * the column's scale * sums[row, column], in whole vectors. */
struct rescale_arguments {
    const void
        *sums; /* [rows, width]: of `dtype`, which may be `out` itself, or int32 if there are `zeros` */
    void *out; /* [rows, out_stride] */
    struct rounded_rows inputs;
    const float *column_scales;
    const uint8_t *zeros; /* NULL, or those of an int8 weight, which was multiplied as if all were 128 */
    float factor;
    enum dtype dtype;
    int32_t width;
    int32_t out_stride;
};
cudaError_t launch_rescale(const struct rescale_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
