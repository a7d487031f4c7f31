#include "shard/layers/block.h"

#define RUNNER_ADDRESS(type, name) [type] = &block_runner_##name,

const struct block_runner *block_runner_of(const struct block_spec *spec)
{
    static const struct block_runner *const runners[] = {FOR_EACH_BLOCK(RUNNER_ADDRESS)};
    CHECK((size_t)spec->type < COUNT_OF(runners));
    return runners[spec->type];
}

void block_multiply(struct backend *backend, int32_t rows, const void *in, const struct device_tensor *matrix,
                    const int32_t *slots, void *out, enum dtype out_dtype)
{
    if (slots)
        backend->ops->adapted_linear(backend, rows, in, matrix->weight, &matrix->site, slots, out, out_dtype);
    else
        backend->ops->linear(backend, rows, in, matrix->weight, out, out_dtype);
}

void block_project_out(const struct stack *stack, const struct batch *batch, const void *in,
                       const struct device_tensor *matrix, const struct device_tensor *bias)
{
    struct backend *backend = stack->backend;
    int32_t rows = batch->row_count;
    block_multiply(backend, rows, in, matrix, batch->adapters, stack->partial, DTYPE_FLOAT32);
    if (bias->values && stack->leads_stage)
        backend->ops->pointwise(backend, rows, stack->slice->spec->hidden_size, stack->partial, DTYPE_FLOAT32,
                                (struct pointwise){.bias = bias->values});
}
