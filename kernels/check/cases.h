/* The cases of a start-up check. Products are not among them: which kernel multiplies depends on a weight's
 * real size, so a back end checks those on the model's own weights, as `trial_weight_format` shows it to read
 * them. */
#pragma once

#include "kernels/check/trial.h"

/* attention.c. The detail of the first three is a `struct attention_shape`, in the first without a team. */
extern const struct trial_case trial_rope;              /* and all else that changes heads before attention */
extern const struct trial_case trial_prefill_attention; /* runs of several rows, and the copying of pages */
extern const struct trial_case trial_decode_attention;  /* runs of one row */
extern const struct trial_case trial_whole_attention;

/* latent.c. The detail is a `struct latent_shape`, for long runs without a team. */
extern const struct trial_case trial_latent_short_runs;
extern const struct trial_case trial_latent_long_runs; /* for which a back end may expand keys and values */

/* mixture.c */

struct mixture_example {
    struct expert_routing routing; /* its vectors are not read; they only show which the model has */
    int32_t width;                 /* of the experts' inputs */
    float gate_limit;
    bool lacks_experts; /* other shards have some */
};
extern const struct trial_case trial_routing;

/* recurrence.c. The detail is a `struct recurrence_shape`. */
extern const struct trial_case trial_recurrent_prefill;
extern const struct trial_case trial_recurrent_decoding;

/* rows.c */
extern const struct trial_case trial_rows; /* embeddings, norms, gates, activations and copies */
extern const struct trial_case trial_sampling;
extern const struct trial_case trial_pooling;

/* sparse.c. The detail of the first three is a `struct sparse_shape`. */
extern const struct trial_case trial_entries; /* changes of heads, and the making of entries */
extern const struct trial_case trial_selection;
extern const struct trial_case trial_sparse_attention;
extern const struct trial_case
    trial_head_product; /* the detail is a `struct head_product` without its weight */

/* streams.c. The detail is a `struct stream_mixing`, of which only the numbers are read. */
extern const struct trial_case trial_streams;

/* weights.c */

/* The detail of the next two: one of the model's weights, or of its experts. */
struct weight_example {
    struct weight_shape shape;
    bool is_reordered;
    /* Zeros, or the sizes of the mixture that it is part of, as a softmax router over gated experts. */
    struct expert_routing routing;
    int32_t hidden;
};
extern const struct trial_case trial_weight_format;
extern const struct trial_case trial_experts;
extern const struct trial_case trial_adapters;
