#include "shard/layers/indexer.h"

struct head_rows indexer_heads_in(const struct stack *stack, void *matrix, int32_t width, int32_t offset,
                                  int32_t size)
{
    enum dtype dtype = stack->backend->activation_dtype;
    return (struct head_rows){(char *)matrix + offset * dtype_size(dtype), width, size, dtype};
}

struct head_change indexer_rotation(const struct stack *stack, const struct block *block, int32_t size,
                                    struct range rotated, bool adjacent_pairs)
{
    const struct rotary_slice *rotary = stack->slice->rotaries.items;
    while (rotary->rotations != block->slice->rotary)
        rotary++;
    return (struct head_change){.size = size,
                                .rotated = rotated,
                                .frequencies = stack->buffers[rotary->frequencies],
                                .amplitude = (float)rotary->rope->amplitude,
                                .adjacent_pairs = adjacent_pairs};
}

struct head_change indexer_normed(struct head_change change, int32_t count, const float *scale, float epsilon)
{
    change.normed = (struct range){0, count};
    change.scale = scale;
    change.epsilon = epsilon;
    return change;
}

/* The models also scale the scores by positive constants, which change no rank. */
void indexer_select(const struct stack *stack, const struct block *block, const struct batch *batch,
                    const struct indexer_spec *spec, int first_tensor, const void *query_in,
                    const struct head_change *rotation, const struct entry_cache *keys)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    const struct device_tensor *const *tensors = block->tensors + first_tensor;
    struct head_rows queries =
        indexer_heads_in(stack, stack->scratch[2], spec->heads * spec->head_size, 0, spec->head_size);
    ops->linear(backend, batch->row_count, query_in, tensors[INDEXER_QUERIES]->weight, queries.values,
                queries.dtype);
    ops->change_heads(backend, batch, spec->heads, rotation, queries, queries);
    ops->linear(backend, batch->row_count, stack->normalized, tensors[INDEXER_WEIGHTS]->weight,
                stack->float_scratch, DTYPE_FLOAT32);
    ops->select_entries(backend, batch, block->object,
                        &(struct indexer_rows){*keys, queries.values, stack->float_scratch},
                        stack->selection);
}
