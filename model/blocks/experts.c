#include "model/blocks/kind.h"
#include "model/lister.h"

static double work(const struct block_spec *block)
{
    return 3.0 * block->experts.width * block->experts.per_token;
}

static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    return (struct block_share){.columns = partition_blocks(block->experts.width, place)};
}

/* Lists no scratch memory: the back end allocates that itself, in its own layout. */
static void list(struct lister *lister, struct block_slice *block)
{
    const struct experts_spec *spec = &block->spec->experts;
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis width = axis_in_blocks(spec->width, block->share->columns);
    struct tensor_spec router = {
        .parts = {{NAME_ROUTER, axis_whole(spec->count)}}, .columns = hidden, .precision = PRECISION_FLOAT};
    struct tensor_spec gate_and_up = {.parts = {{NAME_EXPERT_GATE, width}, {NAME_EXPERT_UP, width}},
                                      .columns = hidden,
                                      .stacked = NAME_STACKED_GATE_UP,
                                      .activation = spec->activation,
                                      .experts = spec->count,
                                      .gated = true};
    struct tensor_spec down = {.parts = {{NAME_EXPERT_DOWN, hidden}},
                               .columns = width,
                               .stacked = NAME_STACKED_DOWN,
                               .experts = spec->count};

    block->tensors[EXPERTS_ROUTER] = list_in_layer(lister, router);
    block->tensors[EXPERTS_FIRST] = block->tensors[EXPERTS_ROUTER] + 1;
    for (int32_t expert = 0; expert < spec->count; expert++) {
        gate_and_up.expert = down.expert = expert;
        list_in_layer(lister, gate_and_up);
        list_in_layer(lister, down);
    }
}

const struct block_kind block_kind_experts = {
    .norm_before = NAME_NORM_BEFORE_MLP,
    .norm_after = NAME_NORM_AFTER_MLP,
    .work = work,
    .share = share,
    .list = list,
};
