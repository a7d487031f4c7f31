/* The kernels of sparse attention and of hyper-connections, in the manner of kernels.h.
 *
 * Only an FP8 cache and a fine one have scales other than 1. */
#pragma once

#include "kernels/cuda/attention_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/sparse_scratch.h"

/* A row that is in no run is padding. */
struct step_rows {
    const struct batch_run *runs;
    const int32_t *positions;
    int32_t run_count;
};

/* A cache, with the step's tables for it. */
struct entry_table {
    struct entry_cache cache;
    const int32_t *kv_rows;
    const int32_t *pages;
    const int32_t *page_shifts;
    struct held_blocks held; /* the entries of other blocks count as missing */
    bool has_one_run;        /* `pages` is that run's own table */
};

/* entry_rows.cu */

struct change_heads_arguments {
    struct head_change change;
    const int32_t *positions;
    struct head_rows in;
    struct head_rows out;      /* all zeros if the head is stored */
    struct entry_table stored; /* all zeros unless it is */
    int32_t rows;
    int32_t heads;
};
cudaError_t launch_change_heads(const struct change_heads_arguments *arguments, struct launch_queue queue);

struct compress_arguments {
    struct step_rows step;
    struct entry_table inputs;
    struct entry_table entries;
    const float *biases;
    struct head_change change;
    bool overlaps;
    int32_t rows;
};
cudaError_t launch_compress(const struct compress_arguments *arguments, struct launch_queue queue);

/* indexer_scores.cu and indexer_select.cu. A rank orders scores as an unsigned integer, and is 0 for a
 * missing entry. A row that sees no more entries than are wanted gets no ranks. */

struct indexer_arguments {
    struct step_rows step;
    struct range rows;
    struct entry_table keys;
    const void *queries; /* these two and `selection` have all the step's rows */
    const float *weights;
    int32_t *selection;
    uint32_t *ranks; /* [rows.count, rank_stride] */
    /* NULL, or [members, rows.count, candidate_count]: a rank, and below it the complement of its entry. */
    unsigned long long *candidates;
    enum dtype dtype;
    int32_t heads;
    int32_t wanted;
    int32_t rank_stride;
    int32_t candidate_count;
    int32_t multiprocessors;
    bool plain; /* leave the tensor cores out */
};
cudaError_t launch_indexer_scores(const struct indexer_arguments *arguments, struct launch_queue queue);
/* From the ranks to this member's candidates, or without those to the selection. */
cudaError_t launch_select_ranks(const struct indexer_arguments *arguments, struct launch_queue queue);
/* From all members' candidates to the selection. Spoils the ranks. */
cudaError_t launch_select_candidates(const struct indexer_arguments *arguments, struct launch_queue queue);

/* sparse_attention.cu */

struct sparse_arguments {
    /* Its `qkv` is the queries, [rows, heads, size]. It has no work lists and no pages. */
    struct attention_arguments attention;
    struct step_rows step;
    struct entry_table latest;
    struct entry_table entries;
    const int32_t *selection;
    struct range rows; /* of the queries and the results */
    int32_t first_row; /* the step's row that is their row 0 */
    int32_t window;
    int32_t period;
    int32_t most_selected;
    int32_t shares; /* into which a row's entries are split; above 1, `launch_attention_merge` follows */
};
cudaError_t launch_sparse_attention(const struct sparse_arguments *arguments, struct launch_queue queue);
/* Any dtype and shape, in one share. */
cudaError_t launch_plain_sparse_attention(const struct sparse_arguments *arguments,
                                          struct launch_queue queue);

/* streams.cu. A row's results have the same bits whatever the other rows. */

struct streams_arguments {
    const void *sum; /* [rows, hidden], already summed over the shards; may be `read` */
    float *streams;
    float *weights;
    float *chunk_sums; /* of `cuda_stream_sum_bytes` */
    float *read;       /* [rows, hidden] of scratch */
    struct stream_mixing mixing;
    struct norm norm;
    void *out;
    struct rounded_rows rounded; /* as for a norm */
    enum dtype sum_dtype;
    enum dtype out_dtype;
    int32_t rows;
};
cudaError_t launch_mix_streams(const struct streams_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
