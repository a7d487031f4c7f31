/* The kernels of a mixture of experts, in the manner of kernels.h. */
#pragma once

#include "kernels/cuda/product_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* However the rows choose. */
SHARED_INLINE int32_t expert_most_tiles(int32_t pairs, int32_t experts, int32_t tile_pairs)
{
    return MIN(pairs / tile_pairs + experts, pairs);
}

SHARED_INLINE bool expert_is_held(struct range held, int32_t expert)
{
    return expert >= held.first && expert < held.first + held.count;
}

/* expert_routing.cu */

struct routing_arguments {
    float *logits;             /* [splits, rows, experts], of which the first part receives their sum */
    int32_t *chosen;           /* [pairs] each one's expert */
    float *shares;             /* [pairs] */
    int32_t *order;            /* [pairs] those of the experts in `held`, sorted by expert */
    struct expert_tile *tiles; /* [expert_most_tiles] */
    const int32_t *tokens;     /* these two as for `launch_embed`, if the routing has `token_experts` */
    const int32_t *last_sampled;
    struct expert_routing routing;
    struct range held; /* this shard's experts */
    int32_t rows;
    int32_t tile_pairs;
    int32_t splits;
    bool fuses; /* for few rows, one block may do it all */
};
cudaError_t launch_routing(const struct routing_arguments *arguments, struct launch_queue queue);

/* expert_rows.cu */

struct pair_arguments {
    const void *in;
    void *out;
    const int32_t *chosen;
    const float *shares;
    struct expert_routing routing;
    struct range held;
    enum dtype dtype;
    int32_t rows;
    int32_t width; /* of `out` */
    /* Only for `launch_combine`. */
    enum dtype out_dtype;
    bool adds;
};
/* From [rows, width] to [pairs, width]: each pair's input times its share. */
cudaError_t launch_share_inputs(const struct pair_arguments *arguments, struct launch_queue queue);
/* From the first product of experts that are not EXPERT_GATED, to [pairs, width]. */
cudaError_t launch_activate_experts(const struct pair_arguments *arguments, struct launch_queue queue);
/* From [pairs, width] to [rows, width]. */
cudaError_t launch_combine(const struct pair_arguments *arguments, struct launch_queue queue);

/* expert_linear.cu */

/* Gives each pair its own row of inputs, in the order of its expert's columns and padded with zeros. */
struct gather_arguments {
    const struct device_weight *experts;
    const int32_t *chosen;
    const void *in; /* [pairs / pairs_per_input, in_width] */
    void *out;      /* [pairs, out_width] */
    int32_t pairs;
    int32_t pairs_per_input;
    int32_t in_width;
    int32_t out_width;
};
cudaError_t launch_gather(const struct gather_arguments *arguments, struct launch_queue queue);

/* The pipelined product without tensor cores, for any type and width. It reorders `in` by itself, and splits
 * nothing. */
cudaError_t launch_plain_experts(const struct product_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
