/* DeepSeek-V4's attention. A token has one vector, which is the key and the value of all heads. A query
 * attends to those of its latest tokens, and to entries that each compress a period of tokens. The heads form
 * groups, each with a low-rank output projection of its own, and shards divide those groups. */
#pragma once

#include "model/blocks/indexer.h"

struct compressed_spec {
    int32_t heads; /* 0 in a family without this block */
    int32_t head_size;
    int32_t rotated; /* the elements at the end of a head that RoPE turns, in adjacent pairs */
    int32_t rope;    /* an index into `stack_spec.ropes` */
    int32_t query_rank;
    int32_t groups;
    int32_t output_rank; /* of a group */
    int32_t window;
    int32_t period; /* of the entries; 0 without any */
    /* With an indexer, which has a compressor of its own, an entry also takes from the period before. */
    struct indexer_spec indexer;
};

/* The values, and as many gates, that a compressor takes from each token for entries of `width`. */
static inline int32_t compressor_values(const struct compressed_spec *spec, int32_t width)
{
    return spec->indexer.most_selected > 0 ? 2 * width : width;
}

/* Places in `block_slice.tensors`, counted from a compressor's first. V is its `compressor_values`. */
enum compressor_tensor {
    COMPRESSOR_INPUTS, /* [2 * V, hidden] */
    COMPRESSOR_BIASES, /* [period, V] */
    COMPRESSOR_NORM,   /* [the width of an entry] */
    COMPRESSOR_TENSOR_COUNT,
};

/* Places in `block_slice.tensors`. H and G are this shard's heads and groups. */
enum compressed_tensor {
    COMPRESSED_INPUTS,     /* [query rank + head size, hidden] */
    COMPRESSED_QUERY_NORM, /* [query rank] */
    COMPRESSED_KEY_NORM,   /* [head size] */
    COMPRESSED_QUERIES,    /* [H * head size, query rank] */
    COMPRESSED_SINKS,      /* [H] */
    /* [output rank, a group's heads * head size], of this shard's first group. The others' follow it in the
     * tensor list. */
    COMPRESSED_FIRST_GROUP,
    COMPRESSED_OUTPUT, /* [hidden, G * output rank] */
    COMPRESSED_COMPRESSOR,
    COMPRESSED_INDEX_COMPRESSOR = COMPRESSED_COMPRESSOR + COMPRESSOR_TENSOR_COUNT,
    COMPRESSED_INDEXER = COMPRESSED_INDEX_COMPRESSOR + COMPRESSOR_TENSOR_COUNT,
};

/* Places in `entry_specs`. A compressor's inputs come straight after its entries. */
enum compressed_cache {
    COMPRESSED_LATEST,
    COMPRESSED_ENTRIES,
    COMPRESSED_INDEX_KEYS = COMPRESSED_ENTRIES + 2,
};
