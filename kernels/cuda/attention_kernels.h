/* The attention kernels, in the manner of kernels.h. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/team_scratch.h"

/* A block takes one entry of a work list and one slice: up to SLICE_HEADS query heads that
 * share a KV head. An entry of all zeros is padding. */

enum {
    SLICE_HEADS = 16,
};

/* Consecutive rows of a run, against one of `count` even shares of the keys that they see. */
struct attention_part {
    struct batch_run run;
    int32_t index;
    int32_t count;
    int32_t first_partial; /* with several shares, where this one's rows go among the partial results */
};

/* A row whose keys were split. */
struct attention_merge {
    int32_t row;
    int32_t count;
    int32_t first_partial;
    int32_t partial_stride;
};

struct attention_counts {
    int32_t tiles, decodes, merges;
    int32_t bands; /* above 0, each of so many bands of rows has lists of those lengths, one after another */
};

/* How a step's runs are cut up for one kind of attention. */
struct attention_work {
    struct attention_part *tiles;   /* of at most `attention_tile_rows` */
    struct attention_part *decodes; /* of runs that have one row */
    struct attention_merge *merges;
    struct attention_counts counts;
    int32_t even_shares; /* above 0 there is no list: each merge joins so many results of the next row */
};

/* The blocks of a sequence that a launch attends to: every `step`th, from `first` on. Keys are numbered
 * within those. */
struct held_blocks {
    int32_t step;
    int32_t first;
};

/* A team member's results over its own positions, [the team's heads, rows.count]. A record has the base-2
 * logarithm of its softmax's total, and from TEAM_RECORD_HEADER bytes on the result. That is undefined if the
 * logarithm is -infinity. */
struct team_results {
    char *records; /* NULL outside a team */
    int32_t record_bytes;
    struct range rows;
};

struct attention_arguments {
    struct attention_work work;
    const int32_t *pages;
    const int32_t *page_shifts; /* NULL, or [rows] to add to a run's `first_page` */
    struct held_blocks held;
    const void *qkv;
    const void *kv_layer;
    int32_t page_stride; /* elements from one page to the next */
    bool fp8_kv;         /* otherwise the pool is of `dtype` */
    void *out;
    struct team_results team; /* takes the place of `out` */
    float *partial_outputs;   /* [partials, query heads, value size], before `result_factor` */
    float *partial_log_sums;  /* [partials, query heads], in base 2; -infinity where a share hid all keys */
    struct head_layout heads;
    enum dtype dtype;
    struct attention_rule rule;
    int32_t multiprocessors;
};

/* The kernels on tensor cores take one size of values for each size of keys. */
#define ATTENTION_TILED_VALUE_SIZE(head_size) ((head_size) == 192 ? 128 : (head_size))

static inline bool attention_uses_tensor_cores(enum dtype dtype, const struct head_layout *heads)
{
    int32_t size = heads->head_size;
    return dtype != DTYPE_FLOAT32 && head_value_size(heads) == ATTENTION_TILED_VALUE_SIZE(size) &&
           (size == 64 || size == 96 || size == 128 || size == 192 || size == 256 || size == 512);
}

SHARED_INLINE int32_t attention_slices_per_kv_head(struct head_layout heads)
{
    return DIVIDE_UP(MIN(heads.group_size, heads.queries.count), SLICE_HEADS);
}

SHARED_INLINE int32_t attention_slices(struct head_layout heads)
{
    return heads.kv.count * attention_slices_per_kv_head(heads);
}

/* How many rows of a run one block of `launch_prefill_attention` takes. */
int32_t attention_tile_rows(struct head_layout heads);
cudaError_t launch_prefill_attention(const struct attention_arguments *arguments, struct launch_queue queue);
cudaError_t launch_decode_attention(const struct attention_arguments *arguments, struct launch_queue queue);
/* How `launch_decode_attention` takes heads above 256: in the manner of the prefill kernel. */
cudaError_t launch_wide_decode_attention(const struct attention_arguments *arguments,
                                         struct launch_queue queue);
/* After prefill and decoding. */
cudaError_t launch_attention_merge(const struct attention_arguments *arguments, struct launch_queue queue);
/* Any dtype and head size. Its tiles have one row each, and all of its keys. */
cudaError_t launch_general_attention(const struct attention_arguments *arguments, struct launch_queue queue);

struct whole_attention_arguments {
    const struct batch_run *runs;
    const void *qkv; /* [rows, 3, heads, head_size] */
    void *out;
    enum dtype dtype;
    float scale;
    int32_t rows;
    int32_t run_count;
    int32_t heads;
    int32_t head_size;
    bool has_long_runs; /* so larger tiles pay; they give the same bits */
    bool plain;         /* leave the tensor cores out */
};
cudaError_t launch_whole_attention(const struct whole_attention_arguments *arguments,
                                   struct launch_queue queue);

#ifdef __cplusplus
}
#endif
