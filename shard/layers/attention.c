/* Attention over this shard's heads. A causal block's `object` is a `struct attention_kind`. */
#include "shard/layers/block.h"

static void raise_limits(const struct block_spec *block, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options)
{
    (void)share;
    struct whole_run_limits *most = &options->whole_runs;
    if (block->attention.norm_form == NORM_ACROSS_HEADS)
        options->max_hidden_size =
            MAX(options->max_hidden_size, block->attention.query_heads + block->attention.kv_heads);
    if (block->attention.reach == REACH_WHOLE_RUN)
        *most = (struct whole_run_limits){MAX(most->rows, longest_run),
                                          MAX(most->head_size, block->attention.head_size)};
}

/* Blocks that differ only in their window, scale or RoPE share one `attention_kind`, with its scratch memory
 * and work lists, unless a team divides the cache of only some. */
static bool create_shared(struct stack *stack, int32_t index)
{
    const struct stack_spec *all = stack->slice->spec;
    const struct attention_spec *spec = &all->blocks[index].attention;
    if (spec->reach == REACH_WHOLE_RUN || stack->shared[index])
        return true;
    struct attention_shape shape = {.heads = stack->shares[index].heads,
                                    .unrotated = spec->unrotated,
                                    .adjacent_pairs = spec->pairs == PAIRS_ADJACENT,
                                    .team = stack->shares[index].team};
    bool alike[STACK_MAX_BLOCK_SPECS] = {0};
    for (int32_t i = index; i < all->block_count; i++) {
        const struct block_spec *other = &all->blocks[i];
        alike[i] = other->type == BLOCK_ATTENTION && attention_same_heads(&other->attention, spec) &&
                   stack->shares[i].team.size == shape.team.size;
        shape.has_windows |= alike[i] && other->attention.window > 0;
        shape.caps_scores |= alike[i] && other->attention.score_cap > 0;
        shape.has_sinks |= alike[i] && other->attention.sinks;
        shape.has_chunks |= alike[i] && other->attention.window_form == WINDOW_IN_CHUNKS;
    }
    struct attention_kind *kind = stack->backend->ops->attention_kind_create(stack->backend, shape);
    for (int32_t i = index; i < all->block_count; i++)
        if (alike[i])
            stack->shared[i] = kind;
    return kind;
}

/* The product of the block's input with the matrix at `place`, plus the bias at the next place, if any. */
static void project_in(const struct stack *stack, const struct block *block, const struct batch *batch,
                       enum attention_tensor place, int32_t width, void *out)
{
    struct backend *backend = stack->backend;
    const float *bias = block->tensors[place + 1]->values;
    block_multiply(backend, batch->row_count, stack->normalized, block->tensors[place], batch->adapters, out,
                   backend->activation_dtype);
    if (bias)
        backend->ops->pointwise(backend, batch->row_count, width, out, backend->activation_dtype,
                                (struct pointwise){.bias = bias});
}

static struct head_norms norms_of(const struct backend *backend, const struct block *block)
{
    const struct device_tensor *const *tensors = block->tensors;
    struct head_norms norms = {tensors[ATTENTION_QUERY_NORM]->values, tensors[ATTENTION_KEY_NORM]->values,
                               block->norm.epsilon, .value_scale = tensors[ATTENTION_VALUE_NORM]->values};
    if (backend->kv_dtype == DTYPE_FP8)
        norms.stored =
            (struct kv_scales){tensors[ATTENTION_KEY_SCALE]->values, tensors[ATTENTION_VALUE_SCALE]->values};
    return norms;
}

static struct attention_rule rule_of(const struct block *block, struct kv_scales stored)
{
    const struct attention_spec *spec = &block->slice->spec->attention;
    float depth = (float)(spec->scale_falls_with_depth ? block->slice->layer + 1 : 1);
    return (struct attention_rule){.scale = spec->scale / depth,
                                   .cap = spec->score_cap,
                                   .window = spec->window,
                                   .chunked = spec->window_form == WINDOW_IN_CHUNKS,
                                   .sinks = block->tensors[ATTENTION_SINKS]->values,
                                   .output_scale = spec->output_scale,
                                   .stored = stored};
}

static void attend_through_cache(const struct stack *stack, const struct block *block,
                                 const struct batch *batch, void *qkv, void *attended)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    const struct attention_spec *spec = &block->slice->spec->attention;
    const struct head_layout *heads = &block->slice->share->heads;
    const struct block_cache *cache = &block->cache;
    const float *rotations = stack->buffers[block->slice->rotary];
    struct batch own = batch_of_table(batch, cache->table);
    struct head_norms norms = norms_of(backend, block);

    if (spec->norm_form == NORM_ACROSS_HEADS) {
        ops->normalize_across_heads(backend, batch->row_count, qkv, heads, spec->query_heads, &norms,
                                    stack->float_scratch);
        norms = (struct head_norms){.stored = norms.stored};
    }
    if (spec->temperature.slope > 0)
        ops->scale_queries(backend, batch, qkv, heads, spec->temperature);
    ops->normalize_and_store(backend, &own, block->object, heads, &norms, rotations, qkv, cache->pool,
                             cache->layer);
    ops->attention(backend, &own, block->object, qkv, cache->pool, cache->layer, rule_of(block, norms.stored),
                   attended);
}

static void attend_to_whole_runs(const struct stack *stack, const struct block *block,
                                 const struct batch *batch, void *qkv, void *attended)
{
    struct backend *backend = stack->backend;
    const struct head_layout *heads = &block->slice->share->heads;
    if (block->slice->rotary)
        backend->ops->rotate_heads(backend, batch->row_count, qkv, heads,
                                   stack->buffers[block->slice->rotary]);
    backend->ops->whole_attention(backend, batch, qkv, heads, rule_of(block, (struct kv_scales){0}).scale,
                                  attended);
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    const struct attention_spec *spec = &block->slice->spec->attention;
    const struct head_layout *heads = &block->slice->share->heads;
    void *qkv = stack->scratch[0];
    void *attended = stack->scratch[1];

    project_in(stack, block, batch, ATTENTION_QKV, qkv_width(heads), qkv);
    (spec->reach == REACH_WHOLE_RUN ? attend_to_whole_runs : attend_through_cache)(stack, block, batch, qkv,
                                                                                   attended);
    if (spec->gated_output) {
        int32_t width = heads->queries.count * heads->head_size;
        project_in(stack, block, batch, ATTENTION_GATE, width, stack->scratch[2]);
        stack->backend->ops->gate_rows(stack->backend, batch->row_count, width, attended, stack->scratch[2],
                                       width);
    }
    block_project_out(stack, batch, attended, block->tensors[ATTENTION_OUTPUT],
                      block->tensors[ATTENTION_OUTPUT_BIAS]);
}

const struct block_runner block_runner_attention = {
    .raise_limits = raise_limits,
    .create_shared = create_shared,
    .forward = forward,
};
