#include "model/blocks/kind.h"
#include "model/lister.h"

static double work(const struct block_spec *block)
{
    return (block->mlp.form == MLP_GATED ? 3.0 : 2.0) * block->mlp.width;
}

static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    return (struct block_share){.columns = partition_blocks(block->mlp.width, place)};
}

void list_mlp(struct lister *lister, const struct mlp_spec *spec, struct range columns,
              struct mlp_names names, struct block_slice *block)
{
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis width = axis_in_blocks(spec->width, columns);
    struct tensor_spec up = {.parts = {{names.up, width}}, .columns = hidden};
    struct tensor_spec gate_and_up = {.parts = {{names.gate, width}, {names.up, width}},
                                      .columns = hidden,
                                      .gated = true,
                                      .activation = spec->activation,
                                      .gate_limit = spec->gate_limit};
    struct tensor_spec down = {.parts = {{names.down, hidden}}, .columns = width};

    block->tensors[MLP_UP] = list_projection(lister, spec->form == MLP_GATED ? gate_and_up : up);
    if (spec->form == MLP_PLAIN) {
        block->tensors[MLP_UP_BIAS] = list_bias(lister, up);
        block->tensors[MLP_DOWN_BIAS] = list_bias(lister, down);
    }
    block->tensors[MLP_DOWN] = list_projection(lister, down);
    list_scratch(lister, 0, width.own.count);
}

static void list(struct lister *lister, struct block_slice *block)
{
    list_mlp(lister, &block->spec->mlp, block->share->columns,
             (struct mlp_names){NAME_GATE, NAME_UP, NAME_DOWN}, block);
}

const struct block_kind block_kind_mlp = {
    .norm_before = NAME_NORM_BEFORE_MLP,
    .norm_after = NAME_NORM_AFTER_MLP,
    .work = work,
    .share = share,
    .list = list,
};
