#include "model/blocks/kind.h"
#include "model/lister.h"

enum {
    /* A narrower part of an expert is less than a block of FP8 scales, and too little for a GPU's tile. */
    LEAST_SPLIT_WIDTH = 128,
    /* With fewer whole experts on a shard than this, the shards' loads differ too much from step to step. */
    LEAST_WHOLE_EXPERTS = 8,
};

static double work(const struct block_spec *block)
{
    const struct experts_spec *spec = &block->experts;
    double products = spec->function.form == EXPERT_PLAIN ? 2 : 3;
    /* Latent experts have about a quarter of the stream's width. */
    double routed = (double)spec->width * spec->per_token / (spec->latent_width ? 4 : 1);
    return products * (routed + spec->shared_width) + 2 * spec->latent_width;
}

static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    const struct experts_spec *spec = &block->experts;
    bool too_narrow =
        spec->width < LEAST_SPLIT_WIDTH * place->shards && spec->count >= LEAST_WHOLE_EXPERTS * place->shards;
    struct block_share own = {.columns = partition_blocks(spec->width, place),
                              .experts = {0, spec->count},
                              .shared_columns = partition_blocks(spec->shared_width, place),
                              .has_whole_experts =
                                  place->shards > 1 && (place->expert_parallel || too_narrow)};
    if (own.has_whole_experts) {
        own.columns = (struct range){0, spec->width};
        own.experts = partition_items(spec->count, place);
    }
    return own;
}

static bool reads_stream(const struct block_spec *block)
{
    return block->experts.shared_role == SHARED_NORMED_APART;
}

static tensor_id list_factors(struct lister *lister, const char *name, int32_t count)
{
    return list_in_layer(lister, (struct tensor_spec){.kind = TENSOR_NORM_SCALE,
                                                      .parts = {{name, axis_whole(count)}},
                                                      .has_bare_name = true});
}

static void list_norms_apart(struct lister *lister, struct block_slice *block)
{
    int32_t hidden = lister_hidden(lister).size;
    tensor_id *tensors = block->tensors;
    tensors[EXPERTS_NORM_BEFORE_SHARED] = list_norm_scale(lister, NAME_NORM_BEFORE_MLP, hidden);
    tensors[EXPERTS_NORM_AFTER_SHARED] = list_norm_scale(lister, "post_feedforward_layernorm_1", hidden);
    tensors[EXPERTS_NORM_BEFORE_ROUTER] = list_factors(lister, "router.scale", hidden);
    tensors[EXPERTS_NORM_BEFORE_ROUTED] = list_norm_scale(lister, "pre_feedforward_layernorm_2", hidden);
    tensors[EXPERTS_NORM_AFTER_ROUTED] = list_norm_scale(lister, "post_feedforward_layernorm_2", hidden);
    tensors[EXPERTS_FACTORS] = list_factors(lister, "router.per_expert_scale", block->spec->experts.count);
    list_scratch(lister, 1, hidden);
    list_scratch(lister, 2, hidden);
    list_float_scratch(lister, hidden);
}

static void list_shared(struct lister *lister, struct block_slice *block)
{
    const struct experts_spec *spec = &block->spec->experts;
    struct mlp_spec mlp = experts_shared_mlp(spec);
    list_mlp(lister, &mlp, block->share->shared_columns,
             (struct mlp_names){NAME_SHARED_GATE, NAME_SHARED_UP, NAME_SHARED_DOWN}, block);
    if (spec->shared_role == SHARED_NORMED_APART)
        list_norms_apart(lister, block);
    if (spec->shared_role == SHARED_GATED) {
        block->tensors[EXPERTS_SHARED_GATE] =
            list_in_layer(lister, (struct tensor_spec){.parts = {{"mlp.shared_expert_gate", axis_whole(1)}},
                                                       .columns = lister_hidden(lister),
                                                       .precision = PRECISION_FLOAT});
        list_scratch(lister, 1, 1);
    }
}

/* Every shard has both projections whole. The second has no bias, so it can take a shard's partial sum. */
static void list_latent_projections(struct lister *lister, struct block_slice *block,
                                    struct tensor_axis latent)
{
    struct tensor_axis hidden = lister_hidden(lister);
    block->tensors[EXPERTS_TO_LATENT] = list_in_layer(
        lister, (struct tensor_spec){.parts = {{"mlp.fc1_latent_proj", latent}}, .columns = hidden});
    block->tensors[EXPERTS_FROM_LATENT] = list_in_layer(
        lister, (struct tensor_spec){.parts = {{"mlp.fc2_latent_proj", hidden}}, .columns = latent});
    list_scratch(lister, 1, latent.size);
    list_scratch(lister, 2, latent.size);
    list_float_scratch(lister, hidden.size);
}

static tensor_id list_bias_table(struct lister *lister, const struct block_slice *block, const char *name,
                                 struct tensor_axis columns)
{
    if (block->share->has_whole_experts)
        columns = axis_whole(columns.size);
    return list_in_layer(lister,
                         (struct tensor_spec){.kind = TENSOR_TABLE,
                                              .parts = {{name, axis_whole(block->spec->experts.count)}},
                                              .columns = columns,
                                              .has_bare_name = true});
}

/* The first of an expert's two products. */
static struct tensor_spec first_product(const struct experts_spec *spec, struct tensor_axis width)
{
    struct tensor_axis pairs =
        axis_in_blocks(2 * width.size, (struct range){2 * width.own.first, 2 * width.own.count});
    switch (spec->function.form) {
    case EXPERT_PLAIN:
        return (struct tensor_spec){.parts = {{NAME_EXPERT_UP, width}}, .stacked = NAME_STACKED_UP};
    case EXPERT_CLAMPED_PAIRS:
        return (struct tensor_spec){.parts = {{"gate_up_proj", pairs}}, .stacked = NAME_STACKED_GATE_UP};
    default:
        return (struct tensor_spec){.parts = {{NAME_EXPERT_GATE, width}, {NAME_EXPERT_UP, width}},
                                    .stacked = NAME_STACKED_GATE_UP,
                                    .activation = spec->function.activation,
                                    .gate_limit = spec->function.limit,
                                    .gated = true};
    }
}

/* The back end allocates the routed experts' scratch memory itself, in its own layout. */
static void list_routed(struct lister *lister, struct block_slice *block, struct tensor_axis inputs)
{
    const struct experts_spec *spec = &block->spec->experts;
    struct tensor_axis width = axis_in_blocks(spec->width, block->share->columns);
    struct tensor_spec up = first_product(spec, width);
    struct tensor_spec down = {
        .parts = {{NAME_EXPERT_DOWN, inputs}}, .columns = width, .stacked = NAME_STACKED_DOWN};
    up.columns = inputs;
    up.experts = down.experts = spec->count;
    up.on_one_shard = down.on_one_shard = block->share->has_whole_experts;
    if (spec->biases) {
        block->tensors[EXPERTS_UP_BIASES] =
            list_bias_table(lister, block, NAME_STACKED_GATE_UP "_bias", up.parts[0].rows);
        block->tensors[EXPERTS_DOWN_BIASES] =
            list_bias_table(lister, block, NAME_STACKED_DOWN "_bias", inputs);
    }
    for (int32_t i = 0; i < block->share->experts.count; i++) {
        up.expert = down.expert = block->share->experts.first + i;
        tensor_id id = list_in_layer(lister, up);
        list_in_layer(lister, down);
        if (i == 0)
            block->tensors[EXPERTS_FIRST] = id;
    }
}

static void list(struct lister *lister, struct block_slice *block)
{
    const struct experts_spec *spec = &block->spec->experts;
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis inputs = spec->latent_width ? axis_whole(spec->latent_width) : hidden;
    struct tensor_spec router = {
        .parts = {{NAME_ROUTER, axis_whole(spec->count)}}, .columns = hidden, .precision = PRECISION_FLOAT};
    block->tensors[EXPERTS_ROUTER] = list_in_layer(lister, router);
    if (spec->biases)
        block->tensors[EXPERTS_LOGIT_BIASES] = list_bias(lister, router);
    if (spec->rank_biases)
        block->tensors[EXPERTS_RANK_BIASES] = list_offsets(lister, NAME_RANK_BIASES, axis_whole(spec->count));
    if (spec->tabled_tokens)
        block->tensors[EXPERTS_OF_TOKENS] = list_in_layer(
            lister, (struct tensor_spec){.kind = TENSOR_TABLE,
                                         .parts = {{"mlp.gate.tid2eid", axis_whole(spec->tabled_tokens)}},
                                         .columns = axis_whole(spec->per_token),
                                         .has_bare_name = true,
                                         .index_limit = spec->count});
    if (spec->shared_width)
        list_shared(lister, block);
    if (spec->latent_width)
        list_latent_projections(lister, block, inputs);
    list_routed(lister, block, inputs);
}

const struct block_kind block_kind_experts = {
    .norm_before = NAME_NORM_BEFORE_MLP,
    .norm_after = NAME_NORM_AFTER_MLP,
    .work = work,
    .share = share,
    .list = list,
    .reads_stream = reads_stream,
};
