/* A recurrent layer, over this shard's groups of heads. The block's `object` is a `struct recurrence`. */
#include "shard/layers/block.h"

static void raise_limits(const struct block_spec *block, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options)
{
    (void)block, (void)share, (void)longest_run;
    options->has_states = true;
}

static bool create_shared(struct stack *stack, int32_t index)
{
    stack->shared[index] = stack->backend->ops->recurrence_create(
        stack->backend,
        recurrent_shape_of(&stack->slice->spec->blocks[index].recurrent, stack->shares[index].groups.count));
    return stack->shared[index];
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct recurrent_spec *spec = &block->slice->spec->recurrent;
    const struct device_tensor *const *tensors = block->tensors;
    int32_t rows = batch->row_count;
    void *channels = stack->scratch[0];
    void *gates = stack->scratch[1];
    void *out = stack->scratch[2];
    struct recurrence_weights weights = {.taps = tensors[RECURRENT_TAPS]->values,
                                         .tap_biases = tensors[RECURRENT_TAP_BIASES]->values,
                                         .log_decays = tensors[RECURRENT_LOG_DECAYS]->values,
                                         .step_biases = tensors[RECURRENT_STEP_BIASES]->values,
                                         .skips = tensors[RECURRENT_SKIPS]->values,
                                         .norm_scale = tensors[RECURRENT_NORM]->values,
                                         .epsilon = block->norm.epsilon,
                                         .least_step = spec->least_step,
                                         .most_step = spec->most_step};

    block_multiply(backend, rows, stack->normalized, tensors[RECURRENT_CHANNELS], batch->adapters, channels,
                   backend->activation_dtype);
    block_multiply(backend, rows, stack->normalized, tensors[RECURRENT_GATES], batch->adapters, gates,
                   backend->activation_dtype);
    block_multiply(backend, rows, stack->normalized, tensors[RECURRENT_RATES], batch->adapters,
                   stack->float_scratch, DTYPE_FLOAT32);
    backend->ops->recur(backend, batch, block->object, &weights, block->cache.states,
                        (struct recurrence_rows){channels, gates, stack->float_scratch, out});
    block_multiply(backend, rows, out, tensors[RECURRENT_OUTPUT], batch->adapters, stack->partial,
                   DTYPE_FLOAT32);
}

const struct block_runner block_runner_recurrent = {
    .raise_limits = raise_limits,
    .create_shared = create_shared,
    .forward = forward,
};
