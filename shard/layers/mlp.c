/* A dense MLP, over this shard's part of its width. */
#include "shard/layers/block.h"

void block_run_mlp(const struct stack *stack, const struct block *block, const struct batch *batch,
                   struct mlp_spec spec, int32_t width, const void *in, const void *gates)
{
    struct backend *backend = stack->backend;
    const struct device_tensor *up = block->tensors[MLP_UP];
    int32_t rows = batch->row_count;
    void *activated = stack->scratch[0];

    /* `adapted_linear` applies a gated weight's activation by itself. */
    if (spec.form == MLP_GATED && !batch->adapters)
        backend->ops->gated_linear(backend, rows, in, up->weight, activated);
    else
        block_multiply(backend, rows, in, up, batch->adapters, activated, backend->activation_dtype);
    if (spec.form != MLP_GATED)
        backend->ops->pointwise(backend, rows, width, activated, backend->activation_dtype,
                                (struct pointwise){.bias = block->tensors[MLP_UP_BIAS]->values,
                                                   .function = POINTWISE_ACTIVATE,
                                                   .activation = spec.activation});
    if (gates)
        backend->ops->gate_rows(backend, rows, width, activated, gates, 1);
    block_project_out(stack, batch, activated, block->tensors[MLP_DOWN], block->tensors[MLP_DOWN_BIAS]);
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    block_run_mlp(stack, block, batch, block->slice->spec->mlp, block->slice->share->columns.count,
                  stack->normalized, NULL);
}

const struct block_runner block_runner_mlp = {.forward = forward};
