/* A mixture of experts: this shard's part of each expert's width, or its whole experts. Either way its output
 * is a partial sum, to which the shard's part of the shared expert is added.
 *
 * The block's `object` is a `struct mixture`. */
#include <math.h>
#include <stdlib.h>

#include "shard/layers/block.h"

static struct expert_routing routing_of(const struct block_spec *block, const struct block_share *share)
{
    const struct experts_spec *spec = &block->experts;
    return (struct expert_routing){.experts = spec->count,
                                   .per_token = spec->per_token,
                                   .width = share->columns.count,
                                   .renormalize = spec->renormalize,
                                   .scoring = spec->scoring,
                                   .groups = spec->groups,
                                   .chosen_groups = spec->chosen_groups,
                                   .factor = spec->factor,
                                   .scales_input = spec->scales_input,
                                   .function = spec->function,
                                   .tabled_tokens = spec->tabled_tokens};
}

static void raise_limits(const struct block_spec *spec, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options)
{
    (void)longest_run;
    options->mixtures = mixture_limits_with(options->mixtures, routing_of(spec, share));
    int32_t outputs = spec->experts.latent_width ? spec->experts.latent_width : options->max_hidden_size;
    options->mixtures.outputs = MAX(options->mixtures.outputs, outputs);
}

static bool create(const struct stack *stack, struct block *block)
{
    const struct device_tensor *const *tensors = block->tensors;
    struct expert_routing routing = routing_of(block->slice->spec, block->slice->share);
    routing.logit_biases = tensors[EXPERTS_LOGIT_BIASES]->values;
    routing.rank_biases = tensors[EXPERTS_RANK_BIASES]->values;
    routing.expert_factors = tensors[EXPERTS_FACTORS]->values;
    routing.token_experts = tensors[EXPERTS_OF_TOKENS]->values;
    routing.up_biases = tensors[EXPERTS_UP_BIASES]->values;
    routing.down_biases = stack->leads_stage ? tensors[EXPERTS_DOWN_BIASES]->values : NULL;

    struct range held = block->slice->share->experts;
    const struct device_tensor *matrices = tensors[EXPERTS_FIRST];
    struct expert *experts = memory_new((size_t)routing.experts, sizeof *experts);
    for (size_t i = 0; i < (size_t)held.count; i++)
        experts[held.first + i] =
            (struct expert){.gate_up = matrices[2 * i].weight, .down = matrices[2 * i + 1].weight};
    block->object = stack->backend->ops->mixture_create(stack->backend, routing,
                                                        tensors[EXPERTS_ROUTER]->weight, experts);
    free(experts);
    return block->object;
}

static void run_shared(const struct stack *stack, const struct block *block, const struct batch *batch,
                       const void *in)
{
    struct backend *backend = stack->backend;
    const struct experts_spec *spec = &block->slice->spec->experts;
    void *gates = spec->shared_role == SHARED_GATED ? stack->scratch[1] : NULL;
    if (gates)
        backend->ops->linear(backend, batch->row_count, in, block->tensors[EXPERTS_SHARED_GATE]->weight,
                             gates, backend->activation_dtype);
    block_run_mlp(stack, block, batch, experts_shared_mlp(spec), block->slice->share->shared_columns.count,
                  in, gates);
}

/* Adds the routed experts to what the shared one has left in `stack->partial`. */
static void add_latent(const struct stack *stack, const struct block *block, int32_t rows)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    struct mixture_rows latent = {.router_in = stack->normalized,
                                  .in = stack->scratch[1],
                                  .out = stack->scratch[2],
                                  .width = block->slice->spec->experts.latent_width,
                                  .out_dtype = backend->activation_dtype};
    ops->linear(backend, rows, stack->normalized, block->tensors[EXPERTS_TO_LATENT]->weight,
                stack->scratch[1], backend->activation_dtype);
    ops->run_mixture(backend, rows, block->object, latent);
    ops->linear(backend, rows, latent.out, block->tensors[EXPERTS_FROM_LATENT]->weight, stack->float_scratch,
                DTYPE_FLOAT32);
    ops->add_rows(backend, rows, stack->slice->spec->hidden_size, stack->partial, stack->float_scratch,
                  DTYPE_FLOAT32, NULL);
}

static struct row_norm norm_at(const struct block *block, enum experts_tensor place, enum dtype dtype,
                               float factor)
{
    return (struct row_norm){
        block->tensors[place]->values, block->norm.epsilon, block->norm.width, factor, dtype, dtype, false};
}

static const void *normalize_stream(const struct stack *stack, int32_t rows, struct row_norm norm, void *out)
{
    stack->backend->ops->normalize_rows(stack->backend, rows, stack->normalized, &norm, out);
    return out;
}

/* A norm needs the sum over the shards, so every shard gets both whole outputs. The first passes them on. */
static void forward_normed_apart(const struct stack *stack, const struct block *block,
                                 const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    enum dtype dtype = backend->activation_dtype;
    int32_t rows = batch->row_count;
    int32_t hidden = block->norm.width;
    struct row_norm after_shared =
        norm_at(block, EXPERTS_NORM_AFTER_SHARED, DTYPE_FLOAT32, stack->leads_stage ? 1 : 0);
    struct row_norm after_routed =
        norm_at(block, EXPERTS_NORM_AFTER_ROUTED, DTYPE_FLOAT32, after_shared.factor);
    after_routed.adds = true;

    run_shared(stack, block, batch,
               normalize_stream(stack, rows, norm_at(block, EXPERTS_NORM_BEFORE_SHARED, dtype, 1),
                                stack->scratch[1]));
    ops->sum_over_shards(backend, rows, hidden, stack->partial);
    ops->normalize_rows(backend, rows, stack->partial, &after_shared, stack->partial);

    struct mixture_rows routed = {.out = stack->float_scratch, .width = hidden, .out_dtype = DTYPE_FLOAT32};
    routed.router_in = normalize_stream(
        stack, rows, norm_at(block, EXPERTS_NORM_BEFORE_ROUTER, dtype, 1 / sqrtf((float)hidden)),
        stack->scratch[1]);
    routed.in = normalize_stream(stack, rows, norm_at(block, EXPERTS_NORM_BEFORE_ROUTED, dtype, 1),
                                 stack->scratch[2]);
    ops->run_mixture(backend, rows, block->object, routed);
    ops->sum_over_shards(backend, rows, hidden, stack->float_scratch);
    ops->normalize_rows(backend, rows, stack->float_scratch, &after_routed, stack->partial);
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct experts_spec *spec = &block->slice->spec->experts;
    if (spec->shared_role == SHARED_NORMED_APART) {
        forward_normed_apart(stack, block, batch);
        return;
    }
    if (spec->shared_width)
        run_shared(stack, block, batch, stack->normalized);
    if (spec->latent_width)
        add_latent(stack, block, batch->row_count);
    else
        backend->ops->run_mixture(
            backend, batch->row_count, block->object,
            (struct mixture_rows){stack->normalized, stack->normalized, stack->partial, block->norm.width,
                                  DTYPE_FLOAT32, .adds = spec->shared_width > 0, .tokens = batch->tokens});
}

const struct block_runner block_runner_experts = {
    .raise_limits = raise_limits,
    .create = create,
    .forward = forward,
};
