/* Attention over this shard's heads. A causal block's `object` is a `struct attention_kind`. */
#include "shard/layers/block.h"

static void raise_limits(const struct block_spec *block, const struct block_share *share, int32_t longest_run,
                         struct backend_options *options)
{
    (void)share;
    struct whole_run_limits *most = &options->whole_runs;
    if (block->attention.reach == REACH_WHOLE_RUN)
        *most = (struct whole_run_limits){MAX(most->rows, longest_run),
                                          MAX(most->head_size, block->attention.head_size)};
}

/* Blocks that differ only in their window, scale or RoPE share one `attention_kind`, with its scratch memory
 * and work lists. */
static bool create_shared(struct stack *stack, int32_t index)
{
    const struct stack_spec *all = stack->slice->spec;
    const struct attention_spec *spec = &all->blocks[index].attention;
    if (spec->reach == REACH_WHOLE_RUN || stack->shared[index])
        return true;
    struct attention_shape shape = {.heads = stack->shares[index].heads, .unrotated = spec->unrotated};
    bool alike[STACK_MAX_BLOCK_SPECS] = {0};
    for (int32_t i = index; i < all->block_count; i++) {
        const struct block_spec *other = &all->blocks[i];
        alike[i] = other->type == BLOCK_ATTENTION && attention_same_heads(&other->attention, spec);
        shape.has_windows |= alike[i] && other->attention.window > 0;
        shape.caps_scores |= alike[i] && other->attention.score_cap > 0;
    }
    struct attention_kind *kind = stack->backend->ops->attention_kind_create(stack->backend, shape);
    for (int32_t i = index; i < all->block_count; i++)
        if (alike[i])
            stack->shared[i] = kind;
    return kind;
}

static void project_in(const struct stack *stack, const struct block *block, const struct batch *batch,
                       void *qkv)
{
    struct backend *backend = stack->backend;
    const struct attention_spec *spec = &block->slice->spec->attention;
    const struct head_layout *heads = &block->slice->share->heads;
    int32_t rows = batch->row_count;

    block_multiply(backend, rows, stack->normalized, block->tensors[ATTENTION_QKV], batch->adapters, qkv,
                   backend->activation_dtype);
    if (spec->qkv_bias)
        backend->ops->pointwise(backend, rows, qkv_width(heads), qkv, backend->activation_dtype,
                                (struct pointwise){.bias = block->tensors[ATTENTION_QKV_BIAS]->values});
}

static void forward(const struct stack *stack, const struct block *block, const struct batch *batch)
{
    struct backend *backend = stack->backend;
    const struct ops *ops = backend->ops;
    const struct attention_spec *spec = &block->slice->spec->attention;
    const struct block_cache *cache = &block->cache;
    float depth = (float)(spec->scale_falls_with_depth ? block->slice->layer + 1 : 1);
    struct attention_rule rule = {
        .scale = spec->scale / depth, .cap = spec->score_cap, .window = spec->window};
    void *qkv = stack->scratch[0];
    void *attended = stack->scratch[1];
    const struct head_layout *heads = &block->slice->share->heads;
    struct head_norms norms = {block->tensors[ATTENTION_QUERY_NORM]->values,
                               block->tensors[ATTENTION_KEY_NORM]->values, block->norm.epsilon};

    project_in(stack, block, batch, qkv);
    if (spec->reach == REACH_WHOLE_RUN) {
        if (spec->head_norms)
            ops->normalize_heads(backend, batch->row_count, qkv, heads, &norms);
        ops->whole_attention(backend, batch, qkv, heads, rule.scale, attended);
    } else {
        const float *rotations = stack->buffers[block->slice->rotary];
        struct batch own = batch_of_table(batch, cache->table);
        if (spec->head_norms)
            ops->normalize_and_store(backend, &own, block->object, heads, &norms, rotations, qkv, cache->pool,
                                     cache->layer);
        else
            ops->rope_and_store(backend, &own, block->object, rotations, qkv, cache->pool, cache->layer);
        ops->attention(backend, &own, block->object, qkv, cache->pool, cache->layer, rule, attended);
    }
    block_project_out(stack, batch, attended, block->tensors[ATTENTION_OUTPUT],
                      block->tensors[ATTENTION_OUTPUT_BIAS]);
}

const struct block_runner block_runner_attention = {
    .raise_limits = raise_limits,
    .create_shared = create_shared,
    .forward = forward,
};
