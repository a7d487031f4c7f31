/* The indexer of sparse attention, which selects the entries that a query attends to. Its queries come from
 * the same low-rank vector as the attention's. Every shard has all of it, so that all select alike. */
#pragma once

#include <stdint.h>

struct indexer_spec {
    int32_t heads;
    int32_t head_size;
    int32_t most_selected; /* 0 without an indexer */
};

/* Places in `block_slice.tensors`, counted from one that the block chooses. */
enum indexer_tensor {
    INDEXER_QUERIES, /* [heads * head size, query rank] */
    INDEXER_WEIGHTS, /* [heads, hidden] */
    INDEXER_TENSOR_COUNT,
};

struct lister;

/* It uses scratch buffer 2 and the float32 one. */
void list_indexer(struct lister *lister, const struct indexer_spec *spec, int32_t query_rank,
                  int32_t *tensors);
