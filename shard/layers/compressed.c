/* DeepSeek-V4's attention over this shard's groups of heads. The block's `object` is a `struct sparse`. */
#include <math.h>

#include "shard/layers/indexer.h"

static struct sparse_shape sparse_shape(const struct block_spec *block, const struct block_share *share)
{
    const struct compressed_spec *spec = &block->compressed;
    return (struct sparse_shape){.heads = share->heads.queries.count,
                                 .size = spec->head_size,
                                 .value_size = spec->head_size,
                                 .window = spec->window,
                                 .period = spec->period,
                                 .most_selected = spec->indexer.most_selected,
                                 .index_heads = spec->indexer.heads,
                                 .index_size = spec->indexer.head_size,
                                 .team = share->team};
}

static bool create_shared(struct stack *stack, int32_t index)
{
    stack->shared[index] = stack->backend->ops->sparse_create(
        stack->backend, sparse_shape(&stack->slice->spec->blocks[index], &stack->shares[index]));
    return stack->shared[index];
}

static struct head_change rotation_of(const struct stack *stack, const struct block *block, int32_t size)
{
    int32_t rotated = block->slice->spec->compressed.rotated;
    return indexer_rotation(stack, block, size, (struct range){size - rotated, rotated}, true);
}

/* An RMS norm of a whole head, and then RoPE. `scale` may be NULL. */
static struct head_change norm_and_rotation(const struct stack *stack, const struct block *block,
                                            int32_t size, const float *scale)
{
    return indexer_normed(rotation_of(stack, block, size), size, scale, block->norm.epsilon);
}

/* Stores each token's vector, and leaves the normed one that queries are made from in `query_in`. */
static void project_in(const struct stack *stack, const struct block *block, const struct batch *batch,
                       void *query_in)
{
    struct backend *backend = stack->backend;
    const struct compressed_spec *spec = &block->slice->spec->compressed;
    const struct device_tensor *const *tensors = block->tensors;
    int32_t width = spec->query_rank + spec->head_size;
    void *both = stack->scratch[0];
    struct head_change query_norm =
        indexer_normed((struct head_change){.size = spec->query_rank}, spec->query_rank,
                       tensors[COMPRESSED_QUERY_NORM]->values, block->norm.epsilon);
    struct head_change key =
        norm_and_rotation(stack, block, spec->head_size, tensors[COMPRESSED_KEY_NORM]->values);

    backend->ops->linear(backend, batch->row_count, stack->normalized, tensors[COMPRESSED_INPUTS]->weight,
                         both, backend->activation_dtype);
    backend->ops->change_heads(backend, batch, 1, &query_norm, indexer_heads_in(stack, both, width, 0, 0),
                               indexer_heads_in(stack, query_in, spec->query_rank, 0, 0));
    backend->ops->store_entries(backend, batch, &key,
                                indexer_heads_in(stack, both, width, spec->query_rank, 0),
                                &block->cache.entries[COMPRESSED_LATEST]);
}

static void compress(const struct stack *stack, const struct block *block, const struct batch *batch,
                     enum compressed_tensor first_tensor, enum compressed_cache first_cache)
{
    struct backend *backend = stack->backend;
    const struct device_tensor *const *tensors = block->tensors + first_tensor;
    const struct entry_cache *caches = block->cache.entries + first_cache;
    struct compressor compressor = {
        .inputs = caches[1],
        .entries = caches[0],
        .biases = tensors[COMPRESSOR_BIASES]->values,
        .change = norm_and_rotation(stack, block, caches[0].layout.width, tensors[COMPRESSOR_NORM]->values),
        .overlaps = block->slice->spec->compressed.indexer.most_selected > 0};
    int32_t width = compressor.inputs.layout.width;

    backend->ops->linear(backend, batch->row_count, stack->normalized, tensors[COMPRESSOR_INPUTS]->weight,
                         stack->float_scratch, DTYPE_FLOAT32);
    backend->ops->store_entries(backend, batch, &(struct head_change){.size = width},
                                (struct head_rows){stack->float_scratch, width, 0, DTYPE_FLOAT32},
                                &compressor.inputs);
    backend->ops->compress_entries(backend, batch, &compressor);
}

/* From attended[rows, heads, head size] to joined[rows, groups, output rank]. The values were rotated like
 * keys, so each result is first turned back by its query's position. */
static void project_groups(const struct stack *stack, const struct block *block, const struct batch *batch,
                           void *attended, void *joined)
{
    struct backend *backend = stack->backend;
    const struct compressed_spec *spec = &block->slice->spec->compressed;
    int32_t groups = block->slice->share->groups.count;
    int32_t heads = spec->heads / spec->groups;
    int32_t width = heads * spec->head_size;
    int32_t rank = spec->output_rank;
    void *turned = stack->scratch[2];
    void *low = groups == 1 ? joined : stack->scratch[3];
    struct head_change back = rotation_of(stack, block, spec->head_size);
    back.turns_back = true;

    for (int32_t group = 0; group < groups; group++) {
        backend->ops->change_heads(
            backend, batch, heads, &back,
            indexer_heads_in(stack, attended, groups * width, group * width, spec->head_size),
            indexer_heads_in(stack, turned, width, 0, spec->head_size));
        backend->ops->linear(backend, batch->row_count, turned,
                             block->tensors[COMPRESSED_FIRST_GROUP][group].weight, low,
                             backend->activation_dtype);
        if (low != joined)
            backend->ops->change_heads(backend, batch, 1, &(struct head_change){.size = rank},
                                       indexer_heads_in(stack, low, rank, 0, 0),
                                       indexer_heads_in(stack, joined, groups * rank, group * rank, 0));
    }
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    const struct compressed_spec *spec = &block->slice->spec->compressed;
    const struct entry_cache *caches = block->cache.entries;
    int32_t heads = block->slice->share->heads.queries.count;
    struct head_rows queries =
        indexer_heads_in(stack, stack->scratch[0], heads * spec->head_size, 0, spec->head_size);
    struct head_change query_change = norm_and_rotation(stack, block, spec->head_size, NULL);
    struct sparse_layer layer = {caches[COMPRESSED_LATEST], caches[COMPRESSED_ENTRIES],
                                 .scale = 1 / sqrtf((float)spec->head_size),
                                 .sinks = block->tensors[COMPRESSED_SINKS]->values};
    void *query_in = stack->scratch[1];
    void *attended = query_in;
    void *joined = queries.values;

    project_in(stack, block, batch, query_in);
    if (spec->period)
        compress(stack, block, batch, COMPRESSED_COMPRESSOR, COMPRESSED_ENTRIES);
    if (spec->indexer.most_selected) {
        struct head_change rotation = rotation_of(stack, block, spec->indexer.head_size);
        compress(stack, block, batch, COMPRESSED_INDEX_COMPRESSOR, COMPRESSED_INDEX_KEYS);
        indexer_select(stack, block, batch, &spec->indexer, COMPRESSED_INDEXER, query_in, &rotation,
                       &caches[COMPRESSED_INDEX_KEYS]);
        layer.selection = stack->selection;
    }
    ops->linear(backend, batch->row_count, query_in, block->tensors[COMPRESSED_QUERIES]->weight,
                queries.values, queries.dtype);
    ops->change_heads(backend, batch, heads, &query_change, queries, queries);
    ops->sparse_attention(backend, batch, block->object, &layer, queries.values, attended);
    project_groups(stack, block, batch, attended, joined);
    ops->linear(backend, batch->row_count, joined, block->tensors[COMPRESSED_OUTPUT]->weight, stack->partial,
                DTYPE_FLOAT32);
}

const struct block_runner block_runner_compressed = {
    .sparse_shape = sparse_shape,
    .create_shared = create_shared,
    .forward = forward,
};
