/* The kernels that only the start-up check launches, in the manner of kernels.h. Each is as plain as it can
 * be. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Whether this GPU runs code that was compiled to wait for the kernel before. Code for an older GPU was not.
 */
bool kernels_can_overlap(void);

/* Fills an array with seeded eighths from -1 to 1, which FP8 holds exactly. */
struct seed_arguments {
    void *values;
    enum dtype dtype;
    int64_t count;
};
cudaError_t launch_seed(const struct seed_arguments *arguments, struct launch_queue queue);

/* One element of a product, as a kernel wrote it and as a plain sum gives it. */
struct product_spot {
    int32_t row;
    int32_t output;
    float found;
    float expected;
    float size; /* which rounding errors are in proportion to */
};

struct spot_arguments {
    struct device_weight weight;
    const void *in; /* [rows, in_width] */
    const void *out;
    struct product_spot *spots; /* [spot_count]: all elements if there are so few, otherwise seeded ones */
    enum dtype out_dtype;
    bool gated; /* the gate was applied */
    int32_t rows;
    int32_t in_width;
    int32_t spot_count;
};
cudaError_t launch_spots(const struct spot_arguments *arguments, struct launch_queue queue);

/* In device memory, so that each replay of a graph can have other terms. */
struct exchange_state {
    uint32_t round;
    uint32_t wrong; /* values so far */
};

/* A shard's terms are -1, 0 or 1, so that their sums are exact in bfloat16 in any order. They depend on the
 * round, the call and the shard. */
struct terms_arguments {
    struct exchange_state *state;
    void *values;
    enum dtype dtype;
    int64_t count;
    uint32_t call;
    struct range shards;       /* `values` is the sum of their terms */
    uint32_t most_nanoseconds; /* of a seeded delay before the terms are written */
    int64_t first;             /* the place of `values` among all terms */
};
cudaError_t launch_write_terms(const struct terms_arguments *arguments, struct launch_queue queue);
cudaError_t launch_count_wrong(const struct terms_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
