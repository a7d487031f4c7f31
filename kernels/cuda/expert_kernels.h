/* The kernels of a mixture of experts, in the manner of kernels.h. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    EXPERT_SMALL_TILE = 16,
    EXPERT_LARGE_TILE = 64,
};

/* Some pairs of one expert. A tile of all zeros is padding. */
struct expert_tile {
    int32_t expert;
    struct range places; /* in `order` */
};

SHARED_INLINE int32_t expert_tile_pairs(int32_t rows, struct expert_routing routing)
{
    return rows * routing.per_token > routing.experts * EXPERT_SMALL_TILE ? EXPERT_LARGE_TILE
                                                                          : EXPERT_SMALL_TILE;
}

/* However the rows choose. */
SHARED_INLINE int32_t expert_most_tiles(int32_t rows, struct expert_routing routing)
{
    int32_t pairs = rows * routing.per_token;
    return MIN(pairs / expert_tile_pairs(rows, routing) + routing.experts, pairs);
}

/* expert_routing.cu */

struct routing_arguments {
    const float *logits;       /* [rows, experts] */
    int32_t *chosen;           /* [pairs] each one's expert */
    float *shares;             /* [pairs] */
    int32_t *order;            /* [pairs] the pairs, sorted by expert */
    struct expert_tile *tiles; /* [expert_most_tiles] */
    struct expert_routing routing;
    int32_t rows;
};
cudaError_t launch_routing(const struct routing_arguments *arguments, cudaStream_t stream);

struct combine_arguments {
    const void *outputs; /* [pairs, hidden] */
    const float *shares;
    float *out; /* [rows, hidden] */
    enum dtype dtype;
    int32_t rows;
    int32_t per_token;
    int32_t hidden;
};
cudaError_t launch_combine(const struct combine_arguments *arguments, cudaStream_t stream);

/* expert_linear.cu */

struct expert_linear_arguments {
    const struct device_weight *weights; /* [experts] */
    const struct expert_tile *tiles;     /* NULL for a single weight, which takes the pairs as they stand */
    const int32_t *order;
    const void *in; /* [pairs / pairs_per_input, inputs] */
    void *out;      /* [pairs, outputs], or half as wide and activated if the weights are gated */
    struct weight_shape shape;
    enum dtype dtype;
    enum dtype out_dtype;
    enum activation activation;
    int32_t pairs;
    int32_t pairs_per_input;
    int32_t tile_pairs;
    int32_t tile_count;
    bool plain; /* leave the tensor cores out */
};
cudaError_t launch_expert_linear(const struct expert_linear_arguments *arguments, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
