/* What a back end is told of a mixture of experts. Pointers to numbers are device memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"
#include "base/types/dtype.h"
#include "base/types/experts.h"

/* How rows choose their experts, and what the experts compute. All zeros after `renormalize` is a softmax
 * router over gated MLPs.
 *
 * The router's product, plus `logit_biases`, gives a row's logits. A row goes to the `per_token` experts that
 * rank highest, the lower number on a tie. The ranks are the logits or, with `rank_biases`, the scores plus
 * those. A chosen expert's share is its score, divided by the sum of the chosen scores if `renormalize` is
 * set, and then times `factor` and `expert_factors`. */
struct expert_routing {
    int32_t experts;
    int32_t per_token;
    int32_t width; /* of the experts, or of their parts, that this shard has; may be 0 */
    bool renormalize;

    enum expert_scoring scoring;
    /* Above 1, the experts form so many equal groups of neighbours, and only those of the best
     * `chosen_groups` may be chosen. A group's rank is the sum of its two highest ranks. */
    int32_t groups;
    int32_t chosen_groups;
    float factor;      /* 0 stands for 1 */
    bool scales_input; /* the share multiplies an expert's input, and not its output */
    struct expert_function function;

    /* Each of these may be NULL. */
    const float *logit_biases;   /* [experts] */
    const float *rank_biases;    /* [experts], not with SCORING_SOFTMAX; groups need these */
    const float *expert_factors; /* [experts] */
    const float *up_biases;      /* [experts, 2 * width], only with EXPERT_CLAMPED_PAIRS */
    /* [experts, outputs], added to a chosen expert's output even if another shard has that expert. So only
     * one shard of a stage is given these. */
    const float *down_biases;
    /* [tabled_tokens, per_token] of whole numbers: a row goes to the experts that this lists for its token,
     * and no rank counts. An expert that is listed twice has two shares. A token past the table takes its
     * first row. Not with SCORING_SOFTMAX. */
    const float *token_experts;
    int32_t tabled_tokens;
};

/* One MLP of a mixture, or this shard's columns of it. Both are NULL if other shards have all of it; the
 * experts that a shard has are neighbours, and there may be none. Only in EXPERT_GATED is `gate_up` a gated
 * weight. */
struct expert {
    struct weight *gate_up;
    struct weight *down;
};

/* The matrices of one call. The experts' inputs and outputs are equally wide, and no wider than the router's
 * inputs. */
struct mixture_rows {
    const void *router_in; /* [rows, the router's inputs] */
    const void *in;        /* [rows, width]; may be `router_in` */
    void *out;             /* [rows, width] */
    int32_t width;
    enum dtype out_dtype;  /* float32 or the activation type */
    bool adds;             /* to what is in `out`, which is then float32 */
    const int32_t *tokens; /* the batch's, for `token_experts` */
};

/* The most that any mixture has of each. All zeros without one. */
struct mixture_limits {
    int32_t experts;
    int32_t per_token;
    int32_t width;
    int32_t outputs; /* of an expert; 0 stands for `max_hidden_size` */
};

static inline struct mixture_limits mixture_limits_with(struct mixture_limits limits,
                                                        struct expert_routing routing)
{
    /* Pairs are stored before they are gated. */
    int32_t width = routing.function.form == EXPERT_CLAMPED_PAIRS ? 3 * routing.width : routing.width;
    return (struct mixture_limits){MAX(limits.experts, routing.experts),
                                   MAX(limits.per_token, routing.per_token), MAX(limits.width, width),
                                   limits.outputs};
}
