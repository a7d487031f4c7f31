/* What a model needs from a device: one table of operations, filled in by each back end.
 *
 * Memory from `allocate`, weights and KV pools are device memory, which only the back end may read. All of it
 * lives until `destroy`. Matrices of activations are dense and row-major. The residual stream, partial sums
 * and logits are float32; other activations are of the back end's `activation_dtype`. A value past float16's
 * range stays at its largest: a store saturates, or else the operation that reads the infinity does.
 *
 * Operations return nothing and may finish later. A back end remembers its first failure, and reports it from
 * `prepare` or `collect`. One thread makes all calls. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/types/activation.h"
#include "base/types/collectives.h"
#include "base/types/compute_settings.h"
#include "base/types/dtype.h"
#include "base/types/heads.h"
#include "base/types/kv_page.h"
#include "base/types/pooling.h"
#include "base/types/quantize.h"
#include "base/types/replacement.h"
#include "base/types/sampling.h"
#include "kernels/attention.h"
#include "kernels/batch.h"
#include "kernels/entries.h"
#include "kernels/latent.h"
#include "kernels/lora.h"
#include "kernels/mixture.h"
#include "kernels/recurrence.h"
#include "kernels/streams.h"
#include "kernels/weight_shape.h"

/* The most that an encoder asks of a back end, which may hold a decoder too. */
struct whole_run_limits {
    int32_t rows; /* of one run; 0 without an encoder or an image tower */
    int32_t head_size;
};

/* A back end's settings, and the limits by which it sizes its scratch memory once. It is told no model:
 * heads, routing, activations and widths come with each operation, or with the object that the operation
 * takes. */
struct backend_options {
    struct collectives *collectives;
    struct compute_settings compute;
    enum dtype checkpoint_dtype; /* never DTYPE_AUTO */
    bool quantized;              /* some weights will not be floats */
    int32_t threads;
    double start_timeout; /* like `compute.step_timeout`, before the first step and for a call of NCCL */

    int32_t max_rows;  /* per step */
    int32_t max_slots; /* also bounds a step's runs */
    int32_t max_draws; /* per step; 0 stands for `max_slots` */
    int32_t max_context;
    /* These two may be 0 if each run has one page table. */
    int32_t page_tables;
    int32_t max_run_pages; /* in all the tables of a run of one row */
    int32_t max_hidden_size;
    int32_t max_linear_inputs;
    int32_t max_linear_outputs; /* the output head aside; a gated weight counts both halves */
    struct mixture_limits mixtures;
    const struct range *vocabulary; /* [shards] each shard's token ids; a count may be 0 */
    int32_t max_lora_rank;          /* 0 without adapters */
    struct whole_run_limits whole_runs;
    int32_t max_vectors; /* per step; 0 unless the task is forward-only. Also bounds its pools */
    int32_t vector_width;
    bool has_states;      /* some layer of some stage is recurrent */
    bool has_coordinates; /* see `batch.coordinates` */
    int32_t team_shards;  /* above 1, the size of `collectives->team` */
};

static inline int32_t backend_most_draws(const struct backend_options *options)
{
    return MAX(options->max_draws, options->max_slots);
}

/* The longest list of logprobs in a sample. */
static inline int32_t backend_longest_list(const struct backend_options *options)
{
    return MAX(options->compute.max_logprobs, SAMPLING_MAX_LISTED);
}

/* The most values that one call of `sum_and_normalize` takes. */
static inline size_t backend_largest_sum(const struct backend_options *options)
{
    return (size_t)options->max_rows * (size_t)options->max_hidden_size;
}

static inline int32_t backend_expert_outputs(const struct backend_options *options)
{
    return options->mixtures.outputs ? options->mixtures.outputs : options->max_hidden_size;
}

/* Each vector is [width]. */
struct norm {
    const float *scale;     /* NULL if there is no norm, and the output is the residual stream as it is */
    const float *bias;      /* NULL for an RMS norm; with it, the mean is subtracted first */
    const float *sum_scale; /* NULL, or that of an RMS norm which a block's output passes first */
    float epsilon;
    int32_t width;
    bool replaces_residual; /* with its own output; needs a bias */
    /* NULL, or one number that multiplies the residual stream once the block's output has joined it. */
    const float *residual_factor;
};

/* out = factor * the RMS norm of `in`. Each type is float32 or the activation type. */
struct row_norm {
    const float *scale; /* [width] */
    float epsilon;
    int32_t width;
    float factor;
    enum dtype in_dtype;
    enum dtype out_dtype;
    bool adds; /* to what is in `out` */
};

enum pointwise_function {
    POINTWISE_KEEP,
    POINTWISE_SCALE, /* amount * x */
    POINTWISE_CAP,   /* amount * tanh(x / amount) */
    POINTWISE_ACTIVATE,
};

struct pointwise {
    const float *bias; /* NULL, or [width] to be added first */
    enum pointwise_function function;
    float amount;
    enum activation activation;
};

/* A pooling's own columns of a matrix of vectors. */
struct pooled_columns {
    void *values;
    enum dtype dtype; /* float32 or the activation type */
    int32_t width;    /* of the matrix */
    int32_t first;
};

/* One side of a `struct row_move`: a matrix, from column `first` on. */
struct moved_rows {
    void *values;
    enum dtype dtype; /* float32 or the activation type */
    int32_t width;
    int32_t first;
    const int32_t *rows; /* NULL for the first rows in order; or [rows], where -1 leaves a row out */
};

struct row_move {
    struct moved_rows in; /* without `values`, every value is `fill` */
    struct moved_rows out;
    int32_t columns;
    float fill;
    /* NULL, or [columns] whole numbers: how much further right each column goes. What then lies outside `out`
     * is left out, and `out.first` may be negative. */
    const float *shifts;
};

struct weight;
struct mixture;
struct attention_kind;
struct latent;
struct recurrence;
struct sparse;
struct kv_pool;
struct backend;

/* Makes the operation calls of one step. For equal counts in `batch`, and equal arrays being NULL, it makes
 * equal calls, so a back end may record them once and replay them. */
typedef void (*forward_function)(void *model, const struct batch *batch);

enum step_state {
    STEP_DONE,
    STEP_RUNNING,
    STEP_FAILED,
};

struct ops {
    void (*destroy)(struct backend *backend);

    /* Memory. What returns a pointer returns NULL when the device is full. */

    /* Bytes that this shard may still take. Collective, so that shards on one device divide it fairly. */
    uint64_t (*memory_available)(struct backend *backend);
    void *(*allocate)(struct backend *backend, size_t bytes); /* contents undefined */
    /* These two return once the copy is done; a download waits for the operations before it. */
    void (*upload)(struct backend *backend, void *device, const void *host, size_t bytes);
    void (*download)(struct backend *backend, void *host, const void *device, size_t bytes);

    /* Within the device, between steps: after the steps before it, and before those after it. */
    void (*copy)(struct backend *backend, void *target, const void *source, size_t bytes);

    struct weight *(*weight_create)(struct backend *backend, struct weight_shape shape);
    /* Fills `rows` from a dense host matrix [rows.count, inputs], which the caller may then reuse. Of coded
     * weights it makes only FP8 with one span. */
    void (*weight_write)(struct backend *backend, struct weight *weight, struct range rows,
                         const void *source, enum dtype source_dtype);
    void (*weight_write_codes)(struct backend *backend, struct weight *weight, struct range rows,
                               const struct weight_codes *codes);
    /* Makes a quantized weight take rows of `width` inputs: its column i multiplies input sources[i], or zero
     * if that is -1. `sources` is host memory. Called before any write; false when the device is full. */
    bool (*weight_reorder)(struct backend *backend, struct weight *weight, const int32_t *sources,
                           int32_t width);

    /* Joins weights, which may be written later: a router [experts, hidden] of floats, and the experts. */
    struct mixture *(*mixture_create)(struct backend *backend, struct expert_routing routing,
                                      const struct weight *router, const struct expert *experts);

    /* What the layers of one shape share: the back end's scratch and work lists for them. Call it before
     * `check`. */
    struct attention_kind *(*attention_kind_create)(struct backend *backend, struct attention_shape shape);

    /* The same for the layers of latent attention, of sparse attention, and the recurrent ones, of one shape.
     */
    struct sparse *(*sparse_create)(struct backend *backend, struct sparse_shape shape);
    struct latent *(*latent_create)(struct backend *backend, struct latent_shape shape);
    struct recurrence *(*recurrence_create)(struct backend *backend, struct recurrence_shape shape);

    /* The bytes of one page in one layer. A pool serves the kinds of attention that have its `heads`. */
    size_t (*kv_page_bytes)(struct backend *backend, const struct head_layout *heads);
    struct kv_pool *(*kv_pool_create)(struct backend *backend, const struct head_layout *heads,
                                      int32_t layers, int32_t pages);
    /* A pool over the memory of `pool`, for `heads` whose pages are no larger. If n of them fit in one of its
     * pages, the view has n times its layers, and page p of layer l lies in its page p of layer l / n. A page
     * that is written through one of the two is spoiled for the other. */
    struct kv_pool *(*kv_pool_view)(struct backend *backend, const struct kv_pool *pool,
                                    const struct head_layout *heads);
    /* In every layer, between steps. `copies` is host memory, and no target is also a source. */
    void (*kv_pool_copy)(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                         int32_t count);

    /* Moves between the device and memory from `allocate_host`. Call these between steps. A move comes after
     * the steps and moves before it, and may run beside later steps. */

    void *(*allocate_host)(struct backend *backend, size_t bytes); /* contents undefined */
    /* The bytes of one page in all layers, a multiple of 16. A view's are only what it does not share. */
    size_t (*kv_pool_packed_bytes)(struct backend *backend, const struct kv_pool *pool);
    /* Each `packed` is aligned to 16. */
    void (*kv_pool_move)(struct backend *backend, struct kv_pool *pool, const struct page_move *moves,
                         int32_t count, enum move_direction direction);
    void (*move)(struct backend *backend, void *device, void *host, size_t bytes,
                 enum move_direction direction);
    /* Makes later steps and copies wait for the moves so far. The caller does not wait. */
    void (*await_moves)(struct backend *backend);
    /* The second says whether the moves before the last mark have ended, and is false after any failure. */
    void (*mark_moves)(struct backend *backend);
    bool (*moves_have_ended)(struct backend *backend, bool wait);

    /* Steps. */

    /* The start-up check: compares the kernels that the weights, mixtures and kinds of attention so far can
     * reach, and the sums over the shards, with plain ones. `prepare` and `record` then check their own
     * parts. What is wrong gives way to a plainer variant and is listed in `backend.replaced`; where there is
     * none, this fails. Called before any operation. Collective. NULL in a back end that the conformance
     * suite has run on in full. */
    bool (*check)(struct backend *backend, struct error *error);
    /* Called once, with everything but the KV pool allocated, so that `memory_available` afterwards is what
     * the pool may take. It may run `forward`, in which the pool is NULL. Collective. */
    bool (*prepare)(struct backend *backend, forward_function forward, void *model, struct error *error);
    /* Called once the KV pool exists, to record `forward` for the steps that will be replayed. It may run
     * steps, which spoil the pool's first pages. Collective. NULL in a back end that records nothing. */
    bool (*record)(struct backend *backend, forward_function forward, void *model, struct error *error);
    /* Starts a step; `batch` may be reused on return. At most `max_steps` may be started and not collected.
     */
    void (*submit)(struct backend *backend, const struct batch *batch, forward_function forward, void *model);
    /* Gives the oldest step's samples, one per draw. Their lists last until the next `submit`. With `wait`,
     * never returns STEP_RUNNING. */
    enum step_state (*collect)(struct backend *backend, bool wait, struct sample *samples,
                               struct error *error);

    /* Operations, called from a forward function. */

    /* Device memory, to the same rank of the next pipeline stage, and from that of the one before. */
    void (*send)(struct backend *backend, const void *data, size_t bytes);
    void (*receive)(struct backend *backend, void *data, size_t bytes);

    /* partial[rows, hidden] = each row's token in `table`, this shard's slice of the vocabulary, or zeros if
     * another shard has it. Also zeroes `residual`. */
    void (*embed)(struct backend *backend, const struct batch *batch, const struct weight *table,
                  float *partial, float *residual);

    /* Where a row's token is `first_id` or more: partial[row, width] = table[token - first_id]. No shard's
     * vocabulary has such a token, so `embed` has left zeros there. */
    void (*embed_supplied)(struct backend *backend, const struct batch *batch, int32_t width,
                           const float *table, int32_t first_id, float *partial);

    /* `embed_supplied`, but it adds to those rows of `partial`. */
    void (*add_supplied)(struct backend *backend, const struct batch *batch, int32_t width,
                         const float *table, int32_t first_id, float *partial);

    /* residual[rows, width] = the row of `table` for each row's position. */
    void (*embed_positions)(struct backend *backend, const struct batch *batch, int32_t width,
                            const float *table, float *residual);

    /* residual += the sum of `partial` over all shards; out = norm(residual). Spoils `partial`. A shard may
     * keep only some rows of `residual` up to date, the same ones in all calls with as many rows and on every
     * stage. */
    void (*sum_and_normalize)(struct backend *backend, int32_t rows, float *partial, float *residual,
                              const struct norm *norm, void *out);

    /* `sum_and_normalize` for streams[rows, S, hidden], where `norm` has only a scale. The sum of `partial`
     * joins the streams by weights[rows, `stream_weights`], which then become those of the next block. out =
     * the norm of what that block reads. Every shard keeps all rows up to date. */
    void (*sum_and_mix)(struct backend *backend, int32_t rows, float *partial, float *streams, float *weights,
                        const struct stream_mixing *mixing, const struct norm *norm, void *out);

    /* Every shard's values[rows, width] = their sum over all shards. `width` is at most the hidden size. */
    void (*sum_over_shards)(struct backend *backend, int32_t rows, int32_t width, float *values);

    /* `in` and `out` are [rows, width], and may be the same if their types are. */
    void (*normalize_rows)(struct backend *backend, int32_t rows, const void *in, const struct row_norm *norm,
                           void *out);

    /* out[rows, outputs] = in[rows, inputs] x weight^T. `out_dtype` is float32 or the activation type. */
    void (*linear)(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                   void *out, enum dtype out_dtype);

    /* out[rows, outputs / 2] = activation(in x gate^T) * (in x up^T) */
    void (*gated_linear)(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                         void *out);

    /* `linear`, or `gated_linear` of a gated weight, where each row's product is changed by the adapter in
     * slots[row], as kernels/lora.h says. A row with slot 0 has the arithmetic of those two. */
    void (*adapted_linear)(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                           const struct lora_site *site, const int32_t *slots, void *out,
                           enum dtype out_dtype);

    /* The same change to what `embed` has put in `partial`, by `batch->adapters`. */
    void (*adapt_embedding)(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                            float *partial);

    /* Each row of `out` = the sum, over the experts that the row goes to, of share * expert(in). */
    void (*run_mixture)(struct backend *backend, int32_t rows, const struct mixture *mixture,
                        struct mixture_rows matrices);

    /* values[rows, width] *= sigmoid(gates[rows, gate_width]). `gate_width` is `width` or 1. */
    void (*gate_rows)(struct backend *backend, int32_t rows, int32_t width, void *values, const void *gates,
                      int32_t gate_width);

    /* Changes values[rows, width] in place. `dtype` is float32 or the activation type. */
    void (*pointwise)(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                      struct pointwise change);

    /* Normalizes each query and key head in place, and each value if `norms` has a scale for them. */
    void (*normalize_heads)(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                            const struct head_norms *norms);

    /* One norm over a row's queries in all shards, and one over its keys, in which a KV head counts once. The
     * model has `query_heads`, and each of the two scales has this shard's heads. `squares` is scratch memory
     * of [rows, the model's query heads + KV heads], which is no wider than the hidden size. Collective. */
    void (*normalize_across_heads)(struct backend *backend, int32_t rows, void *qkv,
                                   const struct head_layout *heads, int32_t query_heads,
                                   const struct head_norms *norms, float *squares);

    /* Multiplies the queries in place, by each row's position. */
    void (*scale_queries)(struct backend *backend, const struct batch *batch, void *qkv,
                          const struct head_layout *heads, struct query_temperature temperature);

    /* With R = `rotated` elements of a head: rotations[rows, R] = amplitude times the cosines, then the
     * sines, of position * frequencies[R / 2]. That product is rounded to float32, as in transformers. */
    void (*rope_rotations)(struct backend *backend, const struct batch *batch, int32_t rotated,
                           const float *frequencies, float amplitude, float *rotations);

    /* The same, where each frequency takes one of `batch->coordinates` for the position. */
    void (*rope_rotations_by_axis)(struct backend *backend, const struct batch *batch, int32_t rotated,
                                   const float *frequencies, float amplitude, struct rope_sections sections,
                                   float *rotations);

    /* Rotates element i of each query and key head with element i + head size / 2, in place, by
     * rotations[rows, head size]. It may also be called between steps. */
    void (*rotate_heads)(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                         const float *rotations);

    /* Rotates the pairs of each query and key head that `kind` says. Queries stay in `qkv`; keys and values
     * go to the pool. */
    void (*rope_and_store)(struct backend *backend, const struct batch *batch,
                           const struct attention_kind *kind, const float *rotations, void *qkv,
                           struct kv_pool *pool, int32_t layer);

    /* `normalize_heads` and then `rope_and_store`, which a back end may do in one pass. `heads` are those of
     * `kind`. Without a `query_scale` nothing is normalized, and only `norms->stored` counts. */
    void (*normalize_and_store)(struct backend *backend, const struct batch *batch,
                                const struct attention_kind *kind, const struct head_layout *heads,
                                const struct head_norms *norms, const float *rotations, void *qkv,
                                struct kv_pool *pool, int32_t layer);

    /* out[rows, query heads * value size] = causal softmax(q k^T) v over each run's pages. */
    void (*attention)(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                      const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                      void *out);

    /* Normalizes the two vectors in each row of compressed[rows, `latent_compressed_width`], and rotates the
     * key. The query's vector goes to query_in[rows, query rank], and the rest to the pool. Spoils
     * `compressed`. */
    void (*latent_store)(struct backend *backend, const struct batch *batch, const struct latent *latent,
                         const struct latent_layer *layer, void *compressed, void *query_in);

    /* out[rows, heads * value size] = causal attention of queries[rows, heads, unrotated + rotated], which it
     * rotates and may spoil, over each run's pages. */
    void (*latent_attention)(struct backend *backend, const struct batch *batch, const struct latent *latent,
                             const struct latent_layer *layer, void *queries, void *out);

    /* out = each of `heads` heads of `in`, changed at its row's position. The two are the same or lie apart.
     */
    void (*change_heads)(struct backend *backend, const struct batch *batch, int32_t heads,
                         const struct head_change *change, struct head_rows in, struct head_rows out);

    /* `in` and `out` are of the activation type. */
    void (*multiply_by_heads)(struct backend *backend, int32_t rows, const struct head_product *product,
                              struct head_rows in, struct head_rows out);

    /* `change_heads` of one head, into a cache of period 1. */
    void (*store_entries)(struct backend *backend, const struct batch *batch,
                          const struct head_change *change, struct head_rows in,
                          const struct entry_cache *cache);

    /* Stores the entry of each period that a row ends. The rows' inputs have been stored. */
    void (*compress_entries)(struct backend *backend, const struct batch *batch,
                             const struct compressor *compressor);

    /* selection[rows, most selected] = the numbers of each row's best-scoring complete entries, the lower one
     * on a tie, in ascending order; and then -1 if it has fewer. Every shard gets the same. Collective in a
     * team. */
    void (*select_entries)(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                           const struct indexer_rows *indexer, int32_t *selection);

    /* out[rows, heads, value size] = attention of queries[rows, heads, size], as `struct sparse_shape` says.
     * Collective in a team. */
    void (*sparse_attention)(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                             const struct sparse_layer *layer, const void *queries, void *out);

    /* out[rows, query heads * head_size] = softmax(scale * q k^T) v, where each row sees all of its run.
     * Every query head has a KV head of its own. Of `batch` it reads only `runs` and the counts of rows and
     * runs, so it may also be called between steps. */
    void (*whole_attention)(struct backend *backend, const struct batch *batch, const void *qkv,
                            const struct head_layout *heads, float scale, void *out);

    /* Passes each run through a recurrent layer, from and to the slots that `batch->states` names. On a CPU,
     * and under --deterministic, no bit depends on how a sequence is cut into runs. */
    void (*recur)(struct backend *backend, const struct batch *batch, const struct recurrence *recurrence,
                  const struct recurrence_weights *weights, struct state_array states,
                  struct recurrence_rows rows);

    /* values[rows, width] += the rows of `table` that `indexes` names, or its first ones if that is NULL.
     * `dtype` is that of both: float32 or the activation type. */
    void (*add_rows)(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                     enum dtype dtype, const int32_t *indexes);

    /* Copies some columns of some rows to another matrix, whose other values stay. */
    void (*move_rows)(struct backend *backend, int32_t rows, const struct row_move *move);

    /* Reduces each pool's rows of in[rows, width], in order and in float32, to its vector in `out` or else
     * to its slot's row of totals[slots, width]. */
    void (*pool)(struct backend *backend, const struct batch *batch, enum pooling pooling, int32_t width,
                 const void *in, float *totals, struct pooled_columns out);

    /* Makes vectors[batch's vectors, vector_width] the step's result: see `backend.vectors`. */
    void (*return_vectors)(struct backend *backend, const struct batch *batch, const float *vectors);

    /* out[draws, width] = the rows of `in` that `batch->draw_rows` names. */
    void (*select_draw_rows)(struct backend *backend, const struct batch *batch, int32_t width,
                             const void *in, void *out);

    /* Draws from logits[draws, this shard's vocabulary] with kernels/adjustments.h and kernels/noise.h. Every
     * shard gets the same samples, and keeps each token for BATCH_LAST_SAMPLED (token 0 for
     * SAMPLE_NOT_A_NUMBER). It is the last operation of its step. */
    void (*sample)(struct backend *backend, const struct batch *batch, const float *logits);
};

/* The first member of each back end's own state. */
struct backend {
    const struct ops *ops;
    char device[64];      /* "cpu", "cuda:0" */
    char description[96]; /* the instruction set, or the GPU's name */
    bool host_memory;     /* its memory is the host's, shared with every other program */
    bool takes_integer_weights;
    int32_t max_steps;
    enum dtype weight_dtype;
    enum dtype activation_dtype;
    enum dtype kv_dtype;
    struct replacements replaced; /* complete after `record`, and the same on all shards of a replica */
    const float *vectors;         /* host memory: those of the step collected last, until the next `submit` */
};
