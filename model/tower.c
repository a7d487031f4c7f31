/* A vision tower's part of a slice. */
#include "model/lister.h"

void list_tower(struct model_slice *slice)
{
    const struct tower_config *config = &slice->config->tower;
    const struct partition *partition = &slice->partition;
    struct tower_slice *tower = &slice->tower;
    struct lister lister = {slice, OWNER_TOWER, &tower->stack, .rows = ROW_PER_PATCH};
    list_stack(&lister, &config->stack, (struct range){0, config->stack.layer_count}, partition->tower_blocks,
               true);

    /* A convolution whose stride is its size is a product with each patch. */
    struct tensor_axis hidden = lister_hidden(&lister);
    struct tensor_spec patches = {.parts = {{NAME_EMBEDDING, hidden}},
                                  .columns =
                                      axis_in_blocks(tower_patch_values(config), partition->patch_values),
                                  .flattened = {TOWER_CHANNELS, config->patch_side, config->patch_side}};
    tower->patch_embedding = list_tensor(&lister, patches);
    tower->patch_bias = list_bias(&lister, (struct tensor_spec){.parts = {{NAME_EMBEDDING, hidden}}});
    tower->positions = list_tensor(
        &lister, (struct tensor_spec){.kind = TENSOR_TABLE,
                                      .parts = {{NAME_POSITIONS, axis_whole(tower_patches(config))}},
                                      .columns = hidden});
    tower->patches = list_buffer(&lister, ROW_PER_PATCH, partition->patch_values.count, DTYPE_AUTO);

    /* The connector is small, and only the shard that keeps the supplied rows needs its output. */
    struct tensor_spec connector = {.parts = {{NAME_CONNECTOR, axis_whole(config->output_size)}},
                                    .columns = axis_whole(tower_group_size(config)),
                                    .scope = SCOPE_OUTPUT_HEAD,
                                    .on_one_shard = true};
    if (partition->leads_stage)
        tower->connector = list_tensor(&lister, connector);
}
