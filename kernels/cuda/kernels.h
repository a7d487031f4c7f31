/* The project's own kernels, as the C side of the back end sees them: one argument struct and one launcher
 * each. Pointers are device memory. A launcher returns at once, and launches nothing for an empty shape. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/adjustments.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/weight_layout.h"

/* With `overlaps`, a kernel may start while the one before it still runs: programmatic dependent launch. So
 * every kernel calls `await_earlier_kernels` in every thread, before it reads or writes device memory. */
struct launch_queue {
    cudaStream_t stream;
    bool overlaps;
};

enum rounding {
    ROUNDING_NONE,
    ROUNDING_FP8_ROWS,
    ROUNDING_FP8_SPANS, /* with a scale for each ROUNDING_SPAN inputs */
    ROUNDING_INT8_ROWS,
};

/* The inputs of an 8-bit product. */
struct rounded_rows {
    enum rounding rounding;
    int32_t rows;
    uint8_t *codes;     /* [rows, quantize_row_bytes] */
    float *scales;      /* [spans, rows] */
    int32_t *code_sums; /* [rows], only of int8 */
};

/* quantize.cu */

struct quantize_arguments {
    struct device_weight weight;
    struct range rows;
    void *floats; /* [rows.count, inputs]: what is quantized, or what dequantizing writes */
    enum dtype dtype;
};
cudaError_t launch_quantize(const struct quantize_arguments *arguments, struct launch_queue queue);
cudaError_t launch_dequantize(const struct quantize_arguments *arguments, struct launch_queue queue);
/* Raises the weight's `scale_shift` as far as these rows' scales need. It reads no floats. */
cudaError_t launch_fit_scale_shift(const struct quantize_arguments *arguments, struct launch_queue queue);

/* Moves rows of a coded weight from the host's order to the device's. */
struct repack_arguments {
    struct device_weight weight;
    struct range rows;
    struct weight_codes source; /* a copy on the device */
};
cudaError_t launch_repack(const struct repack_arguments *arguments, struct launch_queue queue);

/* out[row, i] = in[row, sources[i]], or 0 where that index is -1. */
struct reorder_arguments {
    const void *in;
    const int32_t *sources;
    void *out;
    enum dtype dtype;
    int32_t rows;
    int32_t in_width;
    int32_t out_width;
};
cudaError_t launch_reorder(const struct reorder_arguments *arguments, struct launch_queue queue);

/* rows.cu */

struct convert_arguments {
    void *target;
    const void *source;
    enum dtype target_dtype;
    enum dtype source_dtype;
    int64_t count;
};
cudaError_t launch_convert(const struct convert_arguments *arguments, struct launch_queue queue);

struct embed_arguments {
    const int32_t *tokens;
    const int32_t *last_sampled; /* [slots] */
    struct device_weight table;  /* [vocabulary.count, hidden] */
    float *partial;
    float *residual;
    struct range vocabulary;
    int32_t rows;
    int32_t hidden;
};
cudaError_t launch_embed(const struct embed_arguments *arguments, struct launch_queue queue);

struct normalize_arguments {
    const void *sum; /* [rows, hidden], already summed over the shards */
    float *residual;
    struct norm norm;
    void *out;
    struct rounded_rows rounded; /* all zeros, or where `out` is to be rounded to as well */
    enum dtype sum_dtype;
    enum dtype out_dtype;
    int32_t rows;
    int32_t hidden;
};
cudaError_t launch_normalize(const struct normalize_arguments *arguments, struct launch_queue queue);

struct pointwise_arguments {
    void *values;
    struct pointwise change;
    enum dtype dtype;
    int32_t rows;
    int32_t width;
};
cudaError_t launch_pointwise(const struct pointwise_arguments *arguments, struct launch_queue queue);

struct gate_arguments {
    const void *in;              /* [rows, 2 * width]: the gate, then the up projection */
    void *out;                   /* [rows, width] */
    struct rounded_rows rounded; /* as for a norm */
    enum dtype dtype;
    enum activation activation;
    int32_t rows;
    int32_t width;
    float limit; /* see `weight_shape.gate_limit` */
};
cudaError_t launch_gate(const struct gate_arguments *arguments, struct launch_queue queue);

struct select_arguments {
    const int32_t *indexes; /* [rows] */
    const void *in;
    void *out;
    enum dtype dtype;
    int32_t rows;
    int32_t width;
    int32_t first_index; /* that of the first row of `in`; a row with a lower one is left alone */
    bool adds;           /* to what is in `out` */
};
cudaError_t launch_select(const struct select_arguments *arguments, struct launch_queue queue);

struct move_arguments {
    struct row_move move;
    int32_t rows;
};
cudaError_t launch_move(const struct move_arguments *arguments, struct launch_queue queue);

/* row_scaling.cu */

struct gate_rows_arguments {
    void *values;
    const void *gates;
    enum dtype dtype;
    int32_t rows;
    int32_t width;
    int32_t gate_width;
};
cudaError_t launch_gate_rows(const struct gate_rows_arguments *arguments, struct launch_queue queue);

struct normalize_rows_arguments {
    const void *in;
    void *out;
    struct row_norm norm;
    int32_t rows;
};
cudaError_t launch_normalize_rows(const struct normalize_rows_arguments *arguments,
                                  struct launch_queue queue);

/* heads.cu */

struct normalize_heads_arguments {
    void *qkv;
    struct head_norms norms;
    struct head_layout heads;
    enum dtype dtype;
    int32_t rows;
};
cudaError_t launch_normalize_heads(const struct normalize_heads_arguments *arguments,
                                   struct launch_queue queue);

/* The first launch writes `squares`, and the second reads `sums`. */
struct across_heads_arguments {
    void *qkv;
    float *squares;   /* [rows, across_heads_width], with zeros for the heads that other shards count */
    const void *sums; /* of `squares`, over all shards */
    struct head_norms norms;
    struct head_layout heads;
    enum dtype dtype;
    enum dtype sum_dtype;
    int32_t query_heads; /* of the model */
    int32_t rows;
};
cudaError_t launch_head_squares(const struct across_heads_arguments *arguments, struct launch_queue queue);
cudaError_t launch_normalize_across_heads(const struct across_heads_arguments *arguments,
                                          struct launch_queue queue);

SHARED_INLINE int32_t across_heads_width(const struct across_heads_arguments *arguments)
{
    return arguments->query_heads + arguments->query_heads / arguments->heads.group_size;
}

struct scale_queries_arguments {
    void *qkv;
    const int32_t *positions;
    struct query_temperature temperature;
    struct head_layout heads;
    enum dtype dtype;
    int32_t rows;
};
cudaError_t launch_scale_queries(const struct scale_queries_arguments *arguments, struct launch_queue queue);

/* page_copy.cu */

enum {
    COPIES_PER_LAUNCH = 64
};

struct copy_pages_arguments {
    char *pool;
    int64_t page_bytes; /* a multiple of 16 */
    int64_t layer_bytes;
    int32_t layers;
    int32_t count;
    struct page_copy copies[COPIES_PER_LAUNCH];
};
cudaError_t launch_copy_pages(const struct copy_pages_arguments *arguments, struct launch_queue queue);

/* A packed page is its planes, one after the other, in pinned host memory. */
struct move_pages_arguments {
    char *pool;
    int64_t page_bytes; /* a multiple of 16 */
    int64_t plane_bytes;
    int32_t planes;
    int32_t count;
    bool to_host;
    struct page_move moves[COPIES_PER_LAUNCH];
};
cudaError_t launch_move_pages(const struct move_pages_arguments *arguments, struct launch_queue queue);

/* rope.cu. kv_layout.cuh says how the KV pool is laid out. */

struct rotations_arguments {
    const int32_t *positions; /* [rows, axes] */
    int32_t axes;
    struct rope_sections sections; /* all zeros with one axis */
    const float *frequencies;
    float *rotations;
    float amplitude;
    int32_t rows;
    int32_t rotated; /* elements of a head */
};
cudaError_t launch_rotations(const struct rotations_arguments *arguments, struct launch_queue queue);

struct rope_arguments {
    const int32_t *kv_rows; /* a negative one stores nothing; NULL leaves the keys in `qkv` */
    const float *rotations;
    struct head_norms norms; /* applied first, if it has a `query_scale`; see `rope_takes_norms` */
    void *qkv;
    void *kv_layer;
    int32_t page_stride; /* elements from one page to the next */
    bool fp8_kv;         /* otherwise the pool is of `dtype` */
    struct head_layout heads;
    int32_t rotated;
    bool adjacent_pairs;
    enum dtype dtype;
    int32_t rows;
};
bool rope_takes_norms(const struct rope_arguments *arguments);
cudaError_t launch_rope(const struct rope_arguments *arguments, struct launch_queue queue);

/* pooling.cu */

struct add_rows_arguments {
    void *values;
    const void *table;
    const int32_t *indexes;
    enum dtype dtype;
    int32_t rows;
    int32_t width;
};
cudaError_t launch_add_rows(const struct add_rows_arguments *arguments, struct launch_queue queue);

struct pool_arguments {
    const struct batch_pool *pools; /* one without rows is padding */
    const void *in;
    float *totals;
    struct pooled_columns out;
    enum pooling pooling;
    enum dtype dtype;
    int32_t pool_count;
    int32_t hidden;
};
cudaError_t launch_pool(const struct pool_arguments *arguments, struct launch_queue queue);

/* thin_linear.cu */

struct thin_linear_arguments {
    const void *in;
    struct device_weight weight; /* of floats */
    void *out;                   /* [rows, outputs], or half as wide and activated if the weight is gated */
    enum dtype out_dtype;
    int32_t rows;
};
bool thin_linear_takes(const struct thin_linear_arguments *arguments);
cudaError_t launch_thin_linear(const struct thin_linear_arguments *arguments, struct launch_queue queue);

/* ordered.cu */

struct ordered_linear_arguments {
    const void *in;     /* [rows, inputs] */
    const void *weight; /* [outputs, inputs] */
    void *out;          /* [rows, out_stride] */
    enum dtype dtype;
    enum dtype out_dtype;
    int32_t rows;
    int32_t inputs;
    int32_t outputs;
    int32_t out_stride;
    int32_t multiprocessors;
    bool plain; /* leave the tensor cores out */
};
/* A row's result has the same bits whatever the other rows. */
cudaError_t launch_ordered_linear(const struct ordered_linear_arguments *arguments,
                                  struct launch_queue queue);

struct ordered_sum_arguments {
    const float *terms; /* [shards, count], added first to last */
    float *sum;
    int64_t count; /* a multiple of 8 */
    int32_t shards;
};
cudaError_t launch_ordered_sum(const struct ordered_sum_arguments *arguments, struct launch_queue queue);

/* sampling_*.cu. A draw whose slot is negative is padding. A draw's mask starts at the word that holds this
 * shard's first token.
 *
 * An adjusted draw that wants the logprobs of the raw logits takes two passes of both kernels:
 * one draws its token, and the other takes that token as given. */

enum {
    SAMPLING_CHUNK = 2048
};

/* What one chunk of one draw's logits contributes. */
struct chunk_summary {
    uint64_t winner; /* its score and token, packed so that the better one is the larger */
    float winner_logit;
    float maximum;
    float total; /* of exp((logit - maximum) * the draw's scale), if logprobs are wanted */
    float unused;
};

/* What both kernels of a pass share. */
struct sampling_pass {
    const struct batch_draw *draws;
    struct sample *samples;      /* whose `top` is not set */
    struct token_logprob *lists; /* [draws, longest_list] */
    tally_t *tallies;            /* [slots, vocabulary.count] */
    struct range vocabulary;     /* this shard's */
    int32_t draw_count;
    int32_t chunks;
    int32_t longest_list;
    bool is_second;
};

struct summarize_arguments {
    struct sampling_pass pass;
    const float *logits;             /* [draws, vocabulary.count] */
    struct chunk_summary *summaries; /* [draws, chunks] */
    float *copy;                     /* NULL, or [draws, copy_width] to receive the adjusted logits */
    int32_t copy_width;
    bool adjusts;
};
cudaError_t launch_summarize(const struct summarize_arguments *arguments, struct launch_queue queue);

struct choose_arguments {
    struct sampling_pass pass;
    const struct chunk_summary *summaries; /* [shards, draws, chunks] */
    const float *logits;                   /* [shards, draws, width]; NULL if no draw needs them */
    const struct range *vocabulary;        /* [shards] */
    int32_t *last_sampled;
    int32_t shards;
    int32_t width;
};
cudaError_t launch_choose(const struct choose_arguments *arguments, struct launch_queue queue);

/* `launch_choose` leaves no trace of a proposal's draw in its slot. This adds those that were accepted. */
struct keep_accepted_arguments {
    struct sampling_pass pass;
    int32_t *last_sampled;
};
cudaError_t launch_keep_accepted(const struct keep_accepted_arguments *arguments, struct launch_queue queue);

SHARED_INLINE bool draw_takes_two_passes(const struct batch_draw *draw)
{
    return draw_is_adjusted(draw) && draw->sampling.logprobs != SAMPLING_NO_LOGPROBS &&
           !draw_reports_processed(draw);
}

#ifdef __cplusplus
}
#endif
