/* A dense MLP, over this shard's part of its width. */
#include "shard/layers/block.h"

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct mlp_spec *spec = &block->slice->spec->mlp;
    const struct device_tensor *up = block->tensors[MLP_UP];
    int32_t rows = batch->row_count;
    void *activated = stack->scratch[0];

    /* `adapted_linear` applies a gated weight's activation by itself. */
    if (spec->form == MLP_GATED && !batch->adapters)
        backend->ops->gated_linear(backend, rows, stack->normalized, up->weight, activated);
    else
        block_multiply(backend, rows, stack->normalized, up, batch->adapters, activated,
                       backend->activation_dtype);
    if (spec->form == MLP_PLAIN)
        backend->ops->pointwise(backend, rows, block->slice->share->columns.count, activated,
                                backend->activation_dtype,
                                (struct pointwise){.bias = block->tensors[MLP_UP_BIAS]->values,
                                                   .function = POINTWISE_ACTIVATE,
                                                   .activation = spec->activation});
    block_project_out(stack, batch, activated, block->tensors[MLP_DOWN], block->tensors[MLP_DOWN_BIAS]);
}

const struct block_runner block_runner_mlp = {.forward = forward};
