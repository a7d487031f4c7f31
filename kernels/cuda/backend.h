/* The state of the CUDA back end, and what its files call of each other. All work goes to one stream. */
#pragma once

#include <cublasLt.h>

#include "base/memory.h"
#include "kernels/cuda/attention_kernels.h"
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/plugin.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/variants.h"

#define CUDA_REPORT_HINT "`trireme doctor --report FILE` writes what a bug report needs"

enum {
    CUDA_STEPS_IN_FLIGHT = 2,
    CUDA_TRANSFER_SLICES = 2,
    CUDA_MARKS = 256,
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
    struct expert_weights gate_up;
    struct expert_weights down;
};

struct attention_kind {
    struct attention_shape shape;
    int32_t index;    /* in `cuda_backend.kinds`, and in a step's `attention` */
    void *spare_page; /* stands in for the KV pool during warm-up */
    float *partial_outputs;
    float *partial_log_sums;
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
    size_t own_bytes;     /* of one layer in a page */
};

/* What some draw of a step needs. */
enum {
    DRAWS_NEED_WHOLE_LOGITS = 1, /* it has a cut or lists tokens, so summaries are not enough */
    DRAWS_NEED_ADJUSTING = 2,
    DRAWS_NEED_SECOND_PASS = 4,
    DRAWS_NEED_ALL = 7,
};

/* A step as the kernels see it. Its arrays are parts of one device buffer. */
struct device_step {
    struct batch batch;
    struct attention_work attention[MAX_ATTENTION_KINDS];
    unsigned draw_needs;
};

/* To the next pipeline stage, or from the one before. */
struct stage_transfer {
    void *data;
    size_t bytes;
    bool is_send;
};

struct step_buffers {
    char *input;            /* pinned */
    struct sample *samples; /* pinned */
    float *vectors;         /* pinned; NULL unless the task is forward-only */
    cudaEvent_t done;
    int32_t draw_count;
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

    /* status.c */
    cudaEvent_t marks[CUDA_MARKS]; /* a ring */
    uint64_t marks_made, marks_passed;
    double progressed_at;

    /* variants.c */
    unsigned replaced;               /* a VARIANT_BIT for each that this shard does without */
    unsigned settled;                /* those that all shards do without */
    char faults[VARIANT_COUNT][200]; /* this shard's reasons; empty where it has none */

    /* start_check.c */
    bool checking; /* the check is on, so warm-up and recording do their parts of it */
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
    struct expert_slab slabs[2]; /* by whether the weights are gated */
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
    float *inbox;                /* for sums in rank order */
    char *host_exchange;         /* pinned */

    /* attention.c */
    struct attention_kind kinds[MAX_ATTENTION_KINDS];
    int32_t kind_count;

    /* sampling.c */
    struct range *vocabulary;        /* [shards] */
    int32_t widest_vocabulary;       /* of any shard, in whole vectors */
    struct chunk_summary *summaries; /* [shards, draws, chunks] */
    float *gathered_logits;          /* [shards, draws, widest_vocabulary] */
    struct sample *samples;
    int32_t *last_sampled;
    tally_t *tallies;      /* [slots, this shard's vocabulary] */
    tally_t *host_tallies; /* one slot's, on their way */
    char *adjustments;     /* a step's masks and biases */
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

static inline struct range cuda_own_vocabulary(const struct cuda_backend *cuda)
{
    return cuda->options.vocabulary[cuda->options.collectives->rank];
}

/* backend.c and plugin.c */

int32_t cuda_count_devices(struct error *error);
struct backend *cuda_create(const struct backend_options *options, struct error *error);
/* It does without the variants in `replaced`. */
struct backend *cuda_create_for_check(const struct backend_options *options, unsigned replaced,
                                      struct error *error);

/* start_check.c, rounding_check.c and exchange_check.c */

bool cuda_start_check_is_wanted(void);
bool cuda_run_start_check(struct backend *backend, struct error *error);
/* Adds the time since `started` to a part of the check. */
void cuda_note_check(struct cuda_backend *cuda, const char *name, double started);
void cuda_check_fused_rounding(struct cuda_backend *cuda);
/* Replaces variants until the exchange is right. Collective. */
void cuda_check_exchange(struct cuda_backend *cuda);
bool cuda_stress_exchange(struct backend *backend, int32_t sums, uint32_t most_nanoseconds,
                          struct error *error);

/* status.c. After the first failure nothing more is enqueued. */

void cuda_fail(struct cuda_backend *cuda, const char *format, ...) PRINTF_LIKE(2);
/* Takes back a failure that was only a refused call, gives its reason, and returns whether there was one.
 * Only for a caller that began without a failure, and has since skipped no collective that other shards will
 * run. */
bool cuda_forgive(struct cuda_backend *cuda, struct error *reason);
bool cuda_check(struct cuda_backend *cuda, cudaError_t status, const char *call);
#define CUDA_TRY(cuda, call) ((void)(!(cuda)->failed && cuda_check(cuda, call, #call)))

/* How long the GPU may go without progress. */
double cuda_deadline_seconds(const struct cuda_backend *cuda);
/* The GPU's reaching this point of the stream will count as progress. */
void cuda_mark_progress(struct cuda_backend *cuda);
/* Looks once at an event that has been awaited since `started`, and at NCCL and the deadline. */
enum step_state cuda_poll(struct cuda_backend *cuda, cudaEvent_t event, double started);
bool cuda_wait(struct cuda_backend *cuda, cudaEvent_t event);
bool cuda_wait_for_stream(struct cuda_backend *cuda);
void cuda_timer_start(struct cuda_backend *cuda);
double cuda_timer_stop(struct cuda_backend *cuda); /* waits, and gives seconds of the GPU's time */
/* Collective over all stages. If any shard has failed, all have on return. */
bool cuda_shards_agree(struct cuda_backend *cuda);
/* The same, and it gives the failure to the caller. */
bool cuda_report(struct cuda_backend *cuda, struct error *error);

/* memory.c */

/* For the back end's own needs: zeroed, and a shortage is a failure. */
void *cuda_scratch(struct cuda_backend *cuda, size_t count, size_t size);
/* The size that scratch.h states for a buffer on this shard, and `cuda_scratch` of that size. */
size_t cuda_buffer_bytes(const struct cuda_backend *cuda, enum cuda_buffer buffer);
void *cuda_buffer(struct cuda_backend *cuda, enum cuda_buffer buffer);
/* Loses the contents, and so only before a graph has recorded the address. False when the device is full. */
bool cuda_grow(struct cuda_backend *cuda, struct growing_scratch *scratch, size_t bytes);
void cuda_release(struct cuda_backend *cuda, struct growing_scratch *scratch);
void *cuda_pinned(struct cuda_backend *cuda, size_t bytes);
void cuda_memory_start(struct cuda_backend *cuda);
void cuda_memory_stop(struct cuda_backend *cuda);
uint64_t cuda_memory_available(struct backend *backend);
void *cuda_allocate(struct backend *backend, size_t bytes);
void cuda_upload(struct backend *backend, void *device, const void *host, size_t bytes);
void cuda_download(struct backend *backend, void *host, const void *device, size_t bytes);
struct weight *cuda_weight_create(struct backend *backend, struct weight_shape shape);
void cuda_weight_write(struct backend *backend, struct weight *weight, struct range rows, const void *source,
                       enum dtype source_dtype);
void cuda_weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                             const struct weight_codes *codes);
bool cuda_weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                         int32_t width);

/* linear.c */

void cuda_linear_start(struct cuda_backend *cuda);
void cuda_linear_stop(struct cuda_backend *cuda);
/* The plans that all weights of one shape share. */
struct linear_shape *cuda_linear_plans(struct cuda_backend *cuda, struct weight_shape shape);
void cuda_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                 void *out, enum dtype out_dtype);
void cuda_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                       void *out);
/* out[rows, outputs], also of a gated weight. */
void cuda_multiply_ungated(struct cuda_backend *cuda, int32_t rows, const void *in,
                           const struct weight *weight, void *out, enum dtype out_dtype);
/* For a kernel that writes activations[rows, width]: how a product will want them rounded, or zeros. If it
 * does so, `cuda_note_rounding` after its launch saves that product a launch, provided that nothing else
 * comes between. */
struct rounded_rows cuda_rounding_wanted(const struct cuda_backend *cuda, const void *activations,
                                         int32_t rows, int32_t width);
void cuda_note_rounding(struct cuda_backend *cuda, const void *activations, int32_t width,
                        struct rounded_rows rounded);
/* Sets the tiles of a product of one weight. */
struct product_arguments cuda_product_of(const struct cuda_backend *cuda, const struct device_weight *weight,
                                         int32_t rows, int32_t tile_rows);
/* How many blocks should share the inputs of each tile of a product, of which `busy_tiles` are no padding. */
int32_t cuda_product_splits(const struct cuda_backend *cuda, const struct product_arguments *product,
                            int32_t busy_tiles);
/* From `gate_and_up` to out[rows, outputs / 2]. */
void cuda_gate(struct cuda_backend *cuda, int32_t rows, struct weight_shape shape, void *out);

/* lora.c */

void cuda_lora_start(struct cuda_backend *cuda);
void cuda_adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                         const struct lora_site *site, const int32_t *slots, void *out, enum dtype out_dtype);
void cuda_adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                          float *partial);

/* mixture.c */

void cuda_mixture_start(struct cuda_backend *cuda);
void cuda_mixture_stop(struct cuda_backend *cuda);
void *cuda_allocate_expert(struct cuda_backend *cuda, struct weight_shape shape, size_t bytes);
struct mixture *cuda_mixture_create(struct backend *backend, struct expert_routing routing,
                                    const struct weight *router, const struct expert *experts);
void cuda_mix_experts(struct backend *backend, int32_t rows, const void *in, const struct mixture *mixture,
                      float *out);

/* exchange.c. All are collective. */

void cuda_find_sharers(struct cuda_backend *cuda);
void cuda_exchange_start(struct cuda_backend *cuda);
/* With new communicators, and without the variants that have been replaced. No graph may exist. */
void cuda_exchange_restart(struct cuda_backend *cuda);
void cuda_exchange_stop(struct cuda_backend *cuda);
/* Returns where the sum over all shards will be, and sets its type. */
const void *cuda_sum_shards(struct cuda_backend *cuda, float *values, size_t count, enum dtype *sum_dtype);
/* Whether a sum of so many rows is dealt out among the shards, by the next two. Not collective. */
bool cuda_scatters_sums(const struct cuda_backend *cuda, int32_t rows);
/* Leaves the sum of piece `rank` of all shards' values at the start of `values`, and returns its type. What
 * lies past `count` in the last pieces is undefined. */
enum dtype cuda_scatter_sum(struct cuda_backend *cuda, float *values, size_t count, size_t piece);
/* Only by NCCL. `all` is [shards, bytes], and `mine` may be this shard's part of it. */
void cuda_gather_pieces(struct cuda_backend *cuda, const void *mine, void *all, size_t bytes);
/* In place: `all` is [shards, bytes], with this shard's part filled in. */
void cuda_gather_shards(struct cuda_backend *cuda, void *all, size_t bytes);
void cuda_transfer(struct cuda_backend *cuda, struct stage_transfer transfer);

/* operations.c */

void cuda_embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                float *partial, float *residual);
void cuda_embed_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                         const float *table, int32_t first_id, float *partial);
void cuda_embed_positions(struct backend *backend, const struct batch *batch, int32_t width,
                          const float *table, float *residual);
void cuda_sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                            const struct norm *norm, void *out);
void cuda_pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                    struct pointwise change);
void cuda_add_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                   enum dtype dtype, const int32_t *indexes);
void cuda_pool(struct backend *backend, const struct batch *batch, enum pooling pooling, int32_t width,
               const void *in, float *totals, struct pooled_columns out);
void cuda_select_draw_rows(struct backend *backend, const struct batch *batch, int32_t width, const void *in,
                           void *out);

/* attention.c */

struct attention_kind *cuda_attention_kind_create(struct backend *backend, struct attention_shape shape);
/* Which attention kernels take runs of several rows, and of one. The general kernel takes the rest. */
bool cuda_uses_prefill_kernel(const struct cuda_backend *cuda, const struct attention_kind *kind);
bool cuda_uses_decode_kernel(const struct cuda_backend *cuda, const struct attention_kind *kind);
struct kv_pool *cuda_kv_pool_create(struct backend *backend, const struct head_layout *heads, int32_t layers,
                                    int32_t pages);
struct kv_pool *cuda_kv_pool_view(struct backend *backend, const struct kv_pool *pool,
                                  const struct head_layout *heads);
size_t cuda_kv_page_bytes(struct backend *backend, const struct head_layout *heads);
void cuda_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                          const struct head_norms *norms);
void cuda_rope_rotations(struct backend *backend, const struct batch *batch, int32_t rotated,
                         const float *frequencies, float amplitude, float *rotations);
void cuda_rope_and_store(struct backend *backend, const struct batch *batch,
                         const struct attention_kind *kind, const float *rotations, void *qkv,
                         struct kv_pool *pool, int32_t layer);
void cuda_normalize_and_store(struct backend *backend, const struct batch *batch,
                              const struct attention_kind *kind, const struct head_layout *heads,
                              const struct head_norms *norms, const float *rotations, void *qkv,
                              struct kv_pool *pool, int32_t layer);
void cuda_attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                    const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                    void *out);
void cuda_whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                          const struct head_layout *heads, float scale, void *out);
void cuda_kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                       int32_t count);

/* attention_plan.c */

/* Rows of partial results, in any step. */
size_t cuda_most_partials(const struct cuda_backend *cuda, const struct attention_kind *kind);
/* Of any step and any kind. */
struct attention_counts cuda_most_attention_work(const struct cuda_backend *cuda);
/* Enough for any step of the bucket. */
struct attention_counts cuda_attention_work_of_bucket(const struct cuda_backend *cuda,
                                                      const struct attention_kind *kind,
                                                      struct step_bucket bucket);
/* Writes the lists, which are host memory, or only counts them if they are NULL. */
struct attention_counts cuda_plan_attention(const struct cuda_backend *cuda,
                                            const struct attention_kind *kind, const struct batch *batch,
                                            struct attention_work lists);

/* sampling.c */

/* Returns the most bytes that one shard gives to `cuda_gather_shards`. */
size_t cuda_sampling_start(struct cuda_backend *cuda);
void cuda_sampling_stop(struct cuda_backend *cuda);
/* Enqueues the upload of the draws' masks, biases and tallies, and points the draws at the device's copies.
 * Returns what the draws need. */
unsigned cuda_upload_adjustments(struct cuda_backend *cuda, struct batch_draw *draws, int32_t count);
void cuda_sample(struct backend *backend, const struct batch *batch, const float *logits);

/* step_input.c */

int32_t cuda_page_tables(const struct cuda_backend *cuda); /* of each run; at least 1 */
size_t cuda_step_input_capacity(const struct cuda_backend *cuda);
/* Writes a step's input to `host`, sets `cuda->step` to where it will be on the device, and returns its size.
 * With a `bucket`, all that a graph freezes depends on the bucket alone. */
size_t cuda_pack_step(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket,
                      char *host);
/* The same for a step of nothing but padding. */
size_t cuda_pack_warm_up(struct cuda_backend *cuda, int32_t rows, bool adapted, char *host);

/* steps.c */

void cuda_steps_start(struct cuda_backend *cuda);
void cuda_steps_stop(struct cuda_backend *cuda);
/* Runs each bucket once, on nothing but padding. Collective. */
void cuda_warm_up(struct cuda_backend *cuda, forward_function forward, void *model);
bool cuda_prepare(struct backend *backend, forward_function forward, void *model, struct error *error);
void cuda_submit(struct backend *backend, const struct batch *batch, forward_function forward, void *model);
/* Before the first `cuda_submit`: runs a step that has a graph, by that or eagerly with the same padding. */
void cuda_run_now(struct cuda_backend *cuda, const struct batch *batch, bool replays, struct sample *samples);
void cuda_send(struct backend *backend, const void *data, size_t bytes);
void cuda_receive(struct backend *backend, void *data, size_t bytes);
void cuda_return_vectors(struct backend *backend, const struct batch *batch, const float *vectors);
enum step_state cuda_collect(struct backend *backend, bool wait, struct sample *samples, struct error *error);

/* graphs.c */

typedef void (*enqueue_function)(struct cuda_backend *cuda, void *context);

/* The same on every shard: a replacement counts only once they have settled. */
bool cuda_uses_graphs(const struct cuda_backend *cuda);
/* What to do without first, if a graph is refused or wrong: overlapping launches, or else `otherwise`. */
enum variant cuda_graph_suspect(const struct cuda_backend *cuda, enum variant otherwise);
/* The rows of the smallest bucket that holds so many, or 0 if none does. */
int32_t cuda_bucket_rows(const struct cuda_backend *cuda, int32_t rows, bool is_mixed);
/* The same among buckets of both kinds. */
int32_t cuda_any_bucket_rows(const struct cuda_backend *cuda, int32_t rows);
/* A graph of what `enqueue` does. NULL if the back end has failed, and with the `refusal` if only the capture
 * has. */
cudaGraphExec_t cuda_capture(struct cuda_backend *cuda, enqueue_function enqueue, void *context,
                             struct error *refusal);
bool cuda_record(struct backend *backend, forward_function forward, void *model, struct error *error);
void cuda_graphs_stop(struct cuda_backend *cuda);
/* Without rows for a step that has no graph. */
struct step_bucket cuda_bucket_of_step(const struct cuda_backend *cuda, const struct batch *batch,
                                       forward_function forward, const void *model);
/* While a step is recorded. */
void cuda_note_transfer(struct cuda_backend *cuda, struct stage_transfer transfer);
/* Enqueues the graph of `cuda->step`, and what goes around it. `batch` is that step before its padding. */
void cuda_replay(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket);
