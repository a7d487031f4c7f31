/* Sparse latent attention over this shard's heads, which is always absorbed. The block's `object` is a
 * `struct sparse`. */
#include "shard/layers/indexer.h"

/* transformers' for the norm of the indexer's keys. */
#define KEY_EPSILON 1e-6F

static struct sparse_shape sparse_shape(const struct block_spec *block, const struct block_share *share)
{
    const struct sparse_spec *spec = &block->sparse;
    return (struct sparse_shape){.heads = share->heads.queries.count,
                                 .size = spec->latent.rank + spec->latent.rotated,
                                 .value_size = spec->latent.rank,
                                 .period = 1,
                                 .most_selected = spec->indexer.most_selected,
                                 .index_heads = spec->indexer.heads,
                                 .index_size = spec->indexer.head_size,
                                 .team = share->team};
}

/* Layers with and without an indexer have one shape. */
static bool create_shared(struct stack *stack, int32_t index)
{
    int32_t first = stack_find_block(stack->slice->spec, BLOCK_SPARSE);
    stack->shared[index] =
        first < index
            ? stack->shared[first]
            : stack->backend->ops->sparse_create(
                  stack->backend, sparse_shape(&stack->slice->spec->blocks[index], &stack->shares[index]));
    return stack->shared[index];
}

/* Stores each token's entry, and leaves the normed vector that queries are made from in `query_in`. */
static void compress(const struct stack *stack, const struct block *block, const struct batch *batch,
                     void *query_in)
{
    struct backend *backend = stack->backend;
    const struct latent_spec *spec = &block->slice->spec->sparse.latent;
    int32_t size = spec->rank + spec->rotated;
    int32_t width = spec->query_rank + size;
    void *compressed = stack->scratch[0];
    struct head_change query_norm =
        indexer_normed((struct head_change){.size = spec->query_rank}, spec->query_rank,
                       block->tensors[LATENT_QUERY_NORM]->values, spec->epsilon);
    struct head_change entry =
        indexer_normed(indexer_rotation(stack, block, size, (struct range){spec->rank, spec->rotated}, true),
                       spec->rank, block->tensors[LATENT_NORM]->values, spec->epsilon);

    block_multiply(backend, batch->row_count, stack->normalized, block->tensors[LATENT_COMPRESSION],
                   batch->adapters, compressed, backend->activation_dtype);
    backend->ops->change_heads(backend, batch, 1, &query_norm,
                               indexer_heads_in(stack, compressed, width, 0, 0),
                               indexer_heads_in(stack, query_in, spec->query_rank, 0, 0));
    backend->ops->store_entries(backend, batch, &entry,
                                indexer_heads_in(stack, compressed, width, spec->query_rank, 0),
                                &block->cache.entries[SPARSE_LATENTS]);
}

static void select_tokens(const struct stack *stack, const struct block *block, const struct batch *batch,
                          const void *query_in)
{
    struct backend *backend = stack->backend;
    const struct sparse_spec *spec = &block->slice->spec->sparse;
    const struct entry_cache *cache = &block->cache.entries[SPARSE_INDEX_KEYS];
    int32_t size = spec->indexer.head_size;
    struct head_change rotation = indexer_rotation(
        stack, block, size, (struct range){0, spec->latent.rotated}, spec->index_pairs == PAIRS_ADJACENT);
    struct head_change key =
        indexer_normed(rotation, size, block->tensors[SPARSE_KEY_SCALE]->values, KEY_EPSILON);
    key.bias = block->tensors[SPARSE_KEY_BIAS]->values;
    struct head_rows keys = indexer_heads_in(stack, stack->scratch[2], size, 0, size);

    backend->ops->linear(backend, batch->row_count, stack->normalized, block->tensors[SPARSE_KEYS]->weight,
                         keys.values, keys.dtype);
    backend->ops->store_entries(backend, batch, &key, keys, cache);
    indexer_select(stack, block, batch, &spec->indexer, SPARSE_INDEXER, query_in, &rotation, cache);
}

/* From queries[rows, heads, unrotated + rotated] to out[rows, heads, value size]. */
static void attend(const struct stack *stack, const struct block *block, const struct batch *batch,
                   void *queries, void *out)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    const struct latent_spec *spec = &block->slice->spec->sparse.latent;
    struct latent_shape shape = latent_shape_of(spec, block->slice->share);
    struct head_product keys = latent_key_product(&shape, block->tensors[LATENT_EXPANSION]->weight);
    struct head_product values = latent_value_product(&shape, keys.weight);
    struct head_change rotation =
        indexer_rotation(stack, block, spec->rotated, (struct range){0, spec->rotated}, true);
    struct sparse_layer layer = {
        .entries = block->cache.entries[SPARSE_LATENTS], .selection = stack->selection, .scale = spec->scale};
    int32_t heads = shape.heads;
    int32_t query_size = spec->unrotated + spec->rotated;
    int32_t size = spec->rank + spec->rotated;
    void *absorbed = stack->scratch[2];
    void *results = stack->scratch[3];

    ops->multiply_by_heads(backend, batch->row_count, &keys,
                           indexer_heads_in(stack, queries, heads * query_size, 0, query_size),
                           indexer_heads_in(stack, absorbed, heads * size, 0, size));
    ops->change_heads(backend, batch, heads, &rotation,
                      indexer_heads_in(stack, queries, heads * query_size, spec->unrotated, query_size),
                      indexer_heads_in(stack, absorbed, heads * size, spec->rank, size));
    ops->sparse_attention(backend, batch, block->object, &layer, absorbed, results);
    ops->multiply_by_heads(backend, batch->row_count, &values,
                           indexer_heads_in(stack, results, heads * spec->rank, 0, spec->rank),
                           indexer_heads_in(stack, out, heads * spec->value_size, 0, spec->value_size));
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    void *queries = stack->scratch[0];
    void *query_in = stack->scratch[1];
    void *attended = query_in;

    compress(stack, block, batch, query_in);
    if (block->slice->spec->sparse.selection == SELECTION_OWN)
        select_tokens(stack, block, batch, query_in);
    block_multiply(backend, batch->row_count, query_in, block->tensors[LATENT_QUERIES], batch->adapters,
                   queries, backend->activation_dtype);
    attend(stack, block, batch, queries, attended);
    block_multiply(backend, batch->row_count, attended, block->tensors[LATENT_OUTPUT], batch->adapters,
                   stack->partial, DTYPE_FLOAT32);
}

const struct block_runner block_runner_sparse = {
    .sparse_shape = sparse_shape,
    .create_shared = create_shared,
    .forward = forward,
};
