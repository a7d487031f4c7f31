/* Latent attention over this shard's heads. The block's `object` is a `struct latent`. */
#include "shard/layers/block.h"

static void raise_limits(const struct block_spec *block, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options)
{
    (void)share, (void)longest_run;
    options->max_linear_inputs =
        MAX(options->max_linear_inputs, MAX(block->latent.query_rank, block->latent.rank));
}

static bool create_shared(struct stack *stack, int32_t index)
{
    stack->shared[index] = stack->backend->ops->latent_create(
        stack->backend, latent_shape_of(&stack->slice->spec->blocks[index].latent, &stack->shares[index]));
    return stack->shared[index];
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct latent_spec *spec = &block->slice->spec->latent;
    const struct device_tensor *const *tensors = block->tensors;
    enum dtype dtype = backend->activation_dtype;
    int32_t rows = batch->row_count;
    struct batch own = batch_of_table(batch, block->cache.table);
    struct latent_layer layer = {.query_scale = tensors[LATENT_QUERY_NORM]->values,
                                 .latent_scale = tensors[LATENT_NORM]->values,
                                 .epsilon = spec->epsilon,
                                 .score_scale = spec->scale,
                                 .expansion = tensors[LATENT_EXPANSION]->weight,
                                 .rotations = stack->buffers[block->slice->rotary],
                                 .pool = block->cache.pool,
                                 .layer = block->cache.layer};
    void *compressed = stack->scratch[0];
    void *query_in = stack->scratch[1];
    void *queries = compressed;
    void *attended = query_in;

    block_multiply(backend, rows, stack->normalized, tensors[LATENT_COMPRESSION], batch->adapters, compressed,
                   dtype);
    backend->ops->latent_store(backend, &own, block->object, &layer, compressed, query_in);
    block_multiply(backend, rows, spec->query_rank ? query_in : stack->normalized, tensors[LATENT_QUERIES],
                   batch->adapters, queries, dtype);
    backend->ops->latent_attention(backend, &own, block->object, &layer, queries, attended);
    block_multiply(backend, rows, attended, tensors[LATENT_OUTPUT], batch->adapters, stack->partial,
                   DTYPE_FLOAT32);
}

const struct block_runner block_runner_latent = {
    .raise_limits = raise_limits,
    .create_shared = create_shared,
    .forward = forward,
};
