/* The state of the CUDA back end. All work but that of moves.c goes to one stream. */
#pragma once

#include <cublasLt.h>

#include "base/memory.h"
#include "kernels/cuda/attention_kernels.h"
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/plugin.h"
#include "kernels/cuda/recurrence_kernels.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/sparse_kernels.h"
#include "kernels/cuda/team.h"
#include "kernels/cuda/variants.h"

enum {
    CUDA_STEPS_IN_FLIGHT = 2,
    CUDA_TRANSFER_SLICES = 2,
    CUDA_MARKS = 256,
    CUDA_MAX_KINDS = 2 * MAX_ATTENTION_KINDS, /* see `attention_kind.of_team` */
    CUDA_AXES = 3,                            /* of `batch.coordinates` */
};

struct weight {
    struct device_weight matrix;
    struct linear_shape *plans;
    int32_t source_width;          /* of its inputs, if it has `sources` */
    const struct mixture *mixture; /* NULL unless it is an expert's */
};

/* The gate and up projections of a mixture's experts, or their down projections. */
struct expert_weights {
    const struct device_weight *table; /* on the device: [experts] */
    struct weight_shape shape;         /* with the width of the inputs, before any reordering */
    unsigned formats;                  /* 1 << format, for each expert's */
    int32_t reordered_width;           /* 0, or if any of them reorders its inputs, room for the widest */
};

struct mixture {
    struct expert_routing routing;
    struct device_weight router;
    struct range held; /* this shard's experts; without any, the next two are zeros */
    struct expert_weights gate_up;
    struct expert_weights down;
};

struct attention_kind {
    struct attention_shape shape;
    int32_t index;    /* in `cuda_backend.kinds`, and in a step's `attention` */
    void *spare_page; /* stands in for the KV pool during warm-up */
    float *partial_outputs;
    float *partial_log_sums;
    const struct latent *latent; /* NULL, or the latent attention whose absorbed queries this is for */

    /* In a team, a kind serves only the gathered runs. The kind `of_team` serves the others, with all the
     * team's heads over this shard's positions. Both have the same exchange. */
    struct team_exchange exchange;
    const struct attention_kind *of_team;
    bool is_of_team;
};

struct sparse {
    struct sparse_shape shape;
    struct team_exchange exchange;
    void *buffers[SPARSE_BUFFER_COUNT];
};

struct latent {
    struct latent_shape shape;
    int32_t stretch_tokens; /* 0 if no run is expanded */
    struct attention_kind *kind;
    void *absorbed;    /* [rows, heads, rank] */
    uint16_t *stretch; /* the three arrays of `struct stretch_arguments` */
};

struct recurrence {
    struct recurrence_shape shape;
    /* The scratch of the chunked form, or NULL. */
    void *convolved;
    struct chunk_factors *factors;
};

static inline int32_t weight_input_width(const struct weight *weight)
{
    return weight->matrix.sources ? weight->source_width : weight->matrix.shape.inputs;
}

/* Scratch whose size only the weights tell. */
struct growing_scratch {
    void *data;
    size_t bytes;
};

struct kv_pool {
    char *data;        /* [planes, pages, plane_layers] */
    size_t page_bytes; /* from one page to the next */
    size_t plane_bytes;
    int32_t planes;
    int32_t pages;
    int32_t plane_layers; /* whose pages lie side by side; above 1 only in a view */
    bool is_view;
    size_t own_bytes; /* of one layer in a page */
};

/* What some draw of a step needs. */
enum {
    DRAWS_NEED_WHOLE_LOGITS = 1, /* it has a cut or lists tokens, so summaries are not enough */
    DRAWS_NEED_ADJUSTING = 2,
    DRAWS_NEED_SECOND_PASS = 4,
    DRAWS_NEED_ACCEPTING = 8, /* it follows a proposal */
    DRAWS_NEED_ALL = 15,
};

/* A step as the kernels see it. Its arrays are parts of one device buffer. */
struct device_step {
    struct batch batch;
    const struct batch_run
        *host_runs; /* `batch.runs` in host memory; what a graph records may not use them */
    struct attention_work attention[CUDA_MAX_KINDS];
    struct recurrent_work recurrent; /* which also has what `batch.states` says; that is NULL here */
    unsigned draw_needs;
    int32_t longest_list; /* of its samples */
};

/* To the next pipeline stage, or from the one before. */
struct stage_transfer {
    void *data;
    size_t bytes;
    bool is_send;
};

struct step_buffers {
    char *input;                 /* pinned */
    struct sample *samples;      /* pinned */
    struct token_logprob *lists; /* pinned */
    float *vectors;              /* pinned; NULL unless the task is forward-only */
    cudaEvent_t done;
    int32_t draw_count;
    int32_t longest_list;
};

/* The steps that one graph serves, once they are padded. */
struct step_bucket {
    int32_t rows;  /* 0 for a step that is not padded */
    bool is_mixed; /* runs may have several rows */
};

/* All zeros while steps are launched eagerly. */
struct step_graphs {
    forward_function forward;
    void *model;
    cudaGraphExec_t (*recorded)[2][2];      /* [rows][is_mixed][whether rows have adapters] */
    ARRAY(struct stage_transfer) transfers; /* around a graph, with the bytes of one row */
    const float *logits; /* to sample from after it; NULL in a stage that is not the last */
};

/* What is left of one allocation. */
struct expert_slab {
    char *next;
    size_t room;
};

/* What the start-up check learns of only from a call, and so checks while warming up. */
enum late_check {
    LATE_KEY_PRODUCT,
    LATE_VALUE_PRODUCT,
    LATE_STREAMS,
    LATE_CHECK_COUNT,
};

struct cuda_backend {
    struct backend base;
    struct backend_options options;
    struct cudaDeviceProp properties;
    cudaStream_t stream;
    bool can_overlap;  /* see `struct launch_queue` */
    bool recording;    /* while a graph is captured */
    bool marks_wanted; /* while a step that is no graph is enqueued */
    bool failed;
    bool is_beyond_repair; /* the failure is the GPU's or another shard's, and not just a call that was
                              refused */
    struct error failure;
    cudaEvent_t idle, timer_start, timer_stop;
    struct cuda_moves {
        cudaStream_t stream; /* NULL until there is host memory to move to */
        cudaEvent_t order, mark;
    } moves;

    /* status.c */
    cudaEvent_t marks[CUDA_MARKS]; /* a ring */
    uint64_t marks_made, marks_passed;
    double progressed_at;

    /* variants.c */
    unsigned replaced;               /* a VARIANT_BIT for each that this shard does without */
    unsigned settled;                /* those that all shards do without */
    char faults[VARIANT_COUNT][200]; /* this shard's reasons; empty where it has none */

    /* start_check.c */
    bool is_for_check; /* it runs one small case */
    bool checking;     /* the check is on, so warm-up and recording do their parts of it */
    bool checked_late[LATE_CHECK_COUNT];
    struct cuda_checks checks;

    /* memory.c */
    ARRAY(void *) device_blocks;
    ARRAY(void *) pinned_blocks;
    ARRAY(struct weight *) weights;
    ARRAY(struct kv_pool *) pools;
    uint64_t free_at_start;
    char *slices[CUDA_TRANSFER_SLICES]; /* pinned */
    cudaEvent_t slice_sent[CUDA_TRANSFER_SLICES];
    void *unconverted_slice;
    int32_t next_slice;

    /* linear.h */
    bool tuning;
    struct product_spot *spots; /* NULL until a product is checked */
    cublasLtHandle_t blas;      /* NULL where it is not used */
    void *workspace;
    size_t workspace_bytes;
    void *gate_and_up;                /* [max_rows, max_linear_outputs] */
    struct growing_scratch stretch;   /* SCRATCH_STRETCH */
    struct growing_scratch reordered; /* a product's inputs */
    struct rounded_rows rounded;      /* only its arrays; NULL unless the model has quantized weights */
    float *split_sums;
    struct rounding_arguments
        rounded_early; /* what the last launch has rounded besides its own work, or zeros */
    ARRAY(struct linear_shape *) linear_shapes;

    /* lora.c */
    float *lora_lows;

    /* mixture.c */
    ARRAY(struct mixture *) mixtures;
    struct expert_slab slabs[3]; /* for gated weights, other tall ones, and the rest */
    float *router_logits;
    struct routing_arguments routed;
    void *expert_gated;   /* [pairs, width] */
    void *expert_outputs; /* [pairs, hidden] */

    /* exchange.c */
    int32_t sharers;             /* shards on this GPU */
    bool through_host;           /* some shards share a GPU, or NCCL was replaced */
    bool has_window;             /* sums are in a symmetric window */
    size_t largest_gather;       /* the most bytes that one shard gives to `cuda_gather_shards` */
    struct nccl_group *nccl;     /* this stage's shards; NULL for one, and when exchanging through the host */
    struct nccl_group *pipeline; /* this place in each stage; likewise */
    struct nccl_group *team;     /* likewise; `nccl` itself if the team is the whole stage */
    float *inbox;                /* for sums in rank order */
    char *host_exchange;         /* pinned */
    size_t host_exchange_bytes;

    /* attention.c */
    struct attention_kind kinds[CUDA_MAX_KINDS];
    int32_t kind_count;

    /* latent.c */
    struct latent latents[CUDA_MAX_KINDS]; /* at the indexes of their kinds */

    /* sparse.c */
    ARRAY(struct sparse *) sparses;

    /* operations.c */
    struct growing_scratch stream_sums; /* see `struct streams_arguments` */

    /* recurrence.c */
    ARRAY(struct recurrence *) recurrences;

    /* sampling.c */
    struct range *vocabulary;        /* [shards] */
    int32_t widest_vocabulary;       /* of any shard, in whole vectors */
    struct chunk_summary *summaries; /* [shards, draws, chunks] */
    float *gathered_logits;          /* [shards, draws, widest_vocabulary] */
    struct sample *samples;
    struct token_logprob *lists; /* [draws, the step's longest list] */
    int32_t *last_sampled;
    tally_t *tallies;      /* [slots, this shard's vocabulary] */
    tally_t *host_tallies; /* one slot's, on their way */
    char *adjustments;     /* a step's masks, biases and listed tokens */
    char *host_adjustments;

    /* steps.c */
    char *step_input;
    struct device_step step; /* the one being enqueued */
    struct step_buffers buffers[CUDA_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
    double oldest_started;

    /* graphs.c */
    struct step_graphs graphs;
};

static inline struct cuda_backend *cuda_of(struct backend *backend)
{
    return (struct cuda_backend *)backend;
}

/* Kernels overlap only in graphs. So eager launches are what the start-up check compares that with. */
static inline struct launch_queue cuda_queue(const struct cuda_backend *cuda)
{
    return (struct launch_queue){cuda->stream,
                                 cuda->recording && cuda->can_overlap && cuda_may_use(cuda, VARIANT_OVERLAP)};
}

/* Whatever enqueues work calls this, since that work may change the activations. */
static inline void cuda_forget_rounding(struct cuda_backend *cuda)
{
    cuda->rounded_early.source = NULL;
}

/* Whether the step is nothing but padding, and is no graph's. */
static inline bool cuda_is_warming_up(const struct cuda_backend *cuda)
{
    return cuda->step.batch.run_count == 0;
}

static inline struct range cuda_own_vocabulary(const struct cuda_backend *cuda)
{
    return cuda->options.vocabulary[cuda->options.collectives->rank];
}
