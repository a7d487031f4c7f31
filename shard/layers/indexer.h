/* What the two kinds of sparse attention share. */
#pragma once

#include "shard/layers/block.h"

/* Heads of `size` that start `offset` elements into each row of matrix[rows, width], of activations. */
struct head_rows indexer_heads_in(const struct stack *stack, void *matrix, int32_t width, int32_t offset,
                                  int32_t size);

/* The block's RoPE, over `rotated` of a head of `size`. */
struct head_change indexer_rotation(const struct stack *stack, const struct block *block, int32_t size,
                                    struct range rotated, bool adjacent_pairs);

/* `change`, after an RMS norm of a head's first `count` elements. `scale` may be NULL. */
struct head_change indexer_normed(struct head_change change, int32_t count, const float *scale,
                                  float epsilon);

/* Fills `stack->selection`. The indexer's tensors are at place `first_tensor` of the block, and its keys have
 * been stored. */
void indexer_select(const struct stack *stack, const struct block *block, const struct batch *batch,
                    const struct indexer_spec *spec, int first_tensor, const void *query_in,
                    const struct head_change *rotation, const struct entry_cache *keys);
