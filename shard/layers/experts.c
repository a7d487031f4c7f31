/* A mixture of experts, over this shard's part of each expert's width.
 *
 * The block's `object` is a `struct mixture`. */
#include <stdlib.h>

#include "shard/layers/block.h"

static struct expert_routing routing_of(const struct block_spec *block, const struct block_share *share)
{
    const struct experts_spec *spec = &block->experts;
    return (struct expert_routing){spec->count, spec->per_token, share->columns.count,
                                   .renormalize = spec->weighting == SOFTMAX_OF_CHOSEN_EXPERTS};
}

static void raise_limits(const struct block_spec *spec, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options)
{
    (void)longest_run;
    options->mixtures = mixture_limits_with(options->mixtures, routing_of(spec, share));
}

static bool create(const struct stack *stack, struct block *block)
{
    struct expert_routing routing = routing_of(block->slice->spec, block->slice->share);
    const struct device_tensor *matrices = block->tensors[EXPERTS_FIRST];
    struct expert *experts = memory_new((size_t)routing.experts, sizeof *experts);
    for (size_t i = 0; i < (size_t)routing.experts; i++)
        experts[i] = (struct expert){.gate_up = matrices[2 * i].weight, .down = matrices[2 * i + 1].weight};
    block->object = stack->backend->ops->mixture_create(stack->backend, routing,
                                                        block->tensors[EXPERTS_ROUTER]->weight, experts);
    free(experts);
    return block->object;
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    stack->backend->ops->mix_experts(stack->backend, batch->row_count, stack->normalized, block->object,
                                     stack->partial);
}

const struct block_runner block_runner_experts = {
    .raise_limits = raise_limits,
    .create = create,
    .forward = forward,
};
