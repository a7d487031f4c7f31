/* The memory that the CUDA back end takes for each shape of sparse attention, and for hyper-connections. The
 * back end allocates by these sizes, and memory estimates add `cuda_sparse_bytes` and
 * `cuda_stream_sum_bytes`. This header needs no CUDA toolkit. */
#pragma once

#include "kernels/cuda/team_scratch.h"

/* The shapes that have kernels on the tensor cores. */
enum {
    SPARSE_VALUE = 512,
    SPARSE_ROTATED = 64, /* the elements that an entry may have besides */
    INDEXER_KEY = 128,
    INDEXER_MOST_HEADS = 64,
};

enum {
    SPARSE_TILE_HEADS = 32, /* the most that a block takes */
    SPARSE_MOST_SPLIT_BLOCKS = 288,
    SPARSE_MOST_RANKED_ROWS = 1024, /* at once */
    SPARSE_MOST_RANK_BYTES = 128 << 20,
    SPARSE_MOST_CANDIDATE_BYTES = 32 << 20,
    SPARSE_RANK_MULTIPLE = 4, /* of a row of ranks or candidates */
};

enum sparse_buffer {
    SPARSE_RANKS,           /* [some rows, `sparse_rank_stride`] */
    SPARSE_CANDIDATES,      /* [members, some rows, the entries that each has selected from its own] */
    SPARSE_PARTIAL_OUTPUTS, /* these two as in `struct attention_arguments` */
    SPARSE_PARTIAL_LOG_SUMS,
    SPARSE_BUFFER_COUNT,
};

static inline bool cuda_sparse_is_tiled(enum dtype dtype, const struct sparse_shape *shape)
{
    return dtype != DTYPE_FLOAT32 && shape->value_size == SPARSE_VALUE &&
           (shape->size == SPARSE_VALUE || shape->size == SPARSE_VALUE + SPARSE_ROTATED);
}

/* How many ranks the member at `place` of `members` has for `seen` entries. It ranks only those that it
 * holds, unless an entry is longer than a page; it then gives the others a rank of 0. */
SHARED_INLINE int32_t sparse_ranked_entries(int32_t period, int32_t members, int32_t place, int32_t seen)
{
    return members > 1 && period <= KV_PAGE_TOKENS
               ? team_positions_held(members, place, seen * period) / period
               : seen;
}

/* Enough for any member, and for the selected entries. */
static inline int32_t sparse_rank_stride(const struct sparse_shape *shape, int32_t context)
{
    int32_t ranked = sparse_ranked_entries(shape->period, shape->team.size, 0, context / shape->period);
    return ROUND_UP(MAX(ranked, shape->most_selected), SPARSE_RANK_MULTIPLE);
}

/* For one row at least. */
static inline size_t cuda_bytes_of_rows(const struct backend_options *options, size_t row_bytes, size_t limit)
{
    return MIN(MAX(limit, row_bytes),
               row_bytes * (size_t)MIN(options->max_rows, (int32_t)SPARSE_MOST_RANKED_ROWS));
}

static inline size_t cuda_sparse_buffer_bytes(const struct backend_options *options,
                                              const struct sparse_shape *shape, enum sparse_buffer buffer)
{
    bool splits = cuda_sparse_is_tiled(cuda_dtype(options), shape) && !options->compute.deterministic;
    int32_t heads = team_divides(&shape->team) ? team_all_heads(&shape->team).count : shape->heads;
    size_t partials =
        splits ? (size_t)SPARSE_MOST_SPLIT_BLOCKS * (size_t)MIN(heads, (int32_t)SPARSE_TILE_HEADS) : 0;
    size_t selected = (size_t)ROUND_UP(shape->most_selected, SPARSE_RANK_MULTIPLE);
    switch (buffer) {
    case SPARSE_RANKS:
        return selected > 0
                   ? cuda_bytes_of_rows(
                         options, sizeof(uint32_t) * (size_t)sparse_rank_stride(shape, options->max_context),
                         SPARSE_MOST_RANK_BYTES)
                   : 0;
    case SPARSE_CANDIDATES:
        return cuda_bytes_of_rows(options, sizeof(uint64_t) * (size_t)shape->team.size * selected,
                                  SPARSE_MOST_CANDIDATE_BYTES);
    case SPARSE_PARTIAL_OUTPUTS:
        return partials * SPARSE_VALUE * sizeof(float);
    case SPARSE_PARTIAL_LOG_SUMS:
        return partials * sizeof(float);
    case SPARSE_BUFFER_COUNT:
        break;
    }
    return 0;
}

static inline struct team_shape cuda_sparse_team(const struct backend_options *options,
                                                 const struct sparse_shape *shape)
{
    struct entry_layout layout = {shape->size, shape->period, 0};
    size_t page_bytes = entry_page_bytes(layout, cuda_kv_dtype(options));
    struct team_shape team = {
        shape->team,       shape->size,
        shape->value_size, team_all_heads(&shape->team).count * shape->size,
        page_bytes,        cuda_team_gathered_pages(options, shape->team.size, page_bytes)};
    return team;
}

/* What one call of `sparse_create` takes. */
static inline uint64_t cuda_sparse_bytes(const struct backend_options *options,
                                         const struct sparse_shape *shape)
{
    uint64_t bytes =
        team_divides(&shape->team) ? cuda_team_bytes(options, cuda_sparse_team(options, shape)) : 0;
    for (int buffer = 0; buffer < SPARSE_BUFFER_COUNT; buffer++)
        bytes += cuda_sparse_buffer_bytes(options, shape, (enum sparse_buffer)buffer);
    return bytes;
}

/* Hyper-connections. A block takes the same few columns of each of a row's streams. */

enum {
    STREAM_CHUNK = 512 /* elements, of all the streams together */
};

SHARED_INLINE int32_t stream_chunk_columns(int32_t streams)
{
    return STREAM_CHUNK / streams / 8 * 8;
}

/* Each chunk's sums for the logits, and its sum of squares. */
static inline size_t cuda_stream_sum_bytes(const struct backend_options *options, int32_t streams,
                                           int32_t hidden)
{
    return sizeof(float) * (size_t)options->max_rows *
           (size_t)DIVIDE_UP(hidden, stream_chunk_columns(streams)) * (size_t)(streams * (2 + streams) + 1);
}
