/* A vision tower's part of a slice. */
#include "model/lister.h"

struct merger_names {
    const char *norm;
    const char *up;
    const char *down;
};

#define MERGER_NAMES(module)                                       \
    {                                                              \
        module ".norm", module ".linear_fc1", module ".linear_fc2" \
    }
#define TAP_NAMES(index) MERGER_NAMES("deepstack_merger_list." #index)

/* Shards divide a merger's width, as they do an MLP's. */
static void list_merger(struct lister *lister, struct merger_names names, struct merger_slice *merger)
{
    const struct tower_config *config = &lister->slice->config->tower;
    struct tensor_axis width =
        axis_in_blocks(tower_group_size(config), lister->slice->partition.merger_columns);
    struct tensor_spec up = {.parts = {{names.up, width}}, .columns = axis_whole(width.size)};
    struct tensor_spec down = {.parts = {{names.down, axis_whole(config->output_size)}}, .columns = width};
    merger->up = list_tensor(lister, up);
    merger->up_bias = list_bias(lister, up);
    merger->down = list_tensor(lister, down);
    merger->down_bias = list_bias(lister, down);
    /* A group has several rows of these buffers. */
    list_scratch(lister, 0, DIVIDE_UP(width.own.count, tower_group_patches(config)));
    list_float_scratch(lister, DIVIDE_UP(config->output_size, tower_group_patches(config)));
}

static void list_taps(struct lister *lister, struct tower_slice *tower)
{
    static const struct merger_names names[TOWER_MAX_TAPS] = {TAP_NAMES(0), TAP_NAMES(1), TAP_NAMES(2),
                                                              TAP_NAMES(3)};
    const struct tower_config *config = &lister->slice->config->tower;
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis group = axis_whole(tower_group_size(config));
    for (int32_t i = 0; i < config->tap_count; i++) {
        struct tap_slice *tap = &tower->taps[i];
        tap->norm_scale = list_norm_scale(lister, names[i].norm, group.size);
        tap->norm_bias = list_bias(lister, (struct tensor_spec){.parts = {{names[i].norm, group}}});
        list_merger(lister, names[i], &tap->merger);
        if (lister->slice->partition.leads_stage)
            tap->supplied = list_buffer(lister, ROW_PER_SUPPLIED, config->output_size, DTYPE_FLOAT32);
    }
    tower->identity = list_tensor(lister, (struct tensor_spec){.parts = {{NAME_CONNECTOR, hidden}},
                                                               .columns = hidden,
                                                               .source = SOURCE_IDENTITY});
    tower->zeros = list_buffer(lister, ROW_PER_BAND_PATCH, hidden.size, DTYPE_FLOAT32);
    list_float_scratch(lister, hidden.size);
}

/* A convolution whose stride is its size is a product with each patch. */
static void list_embedding(struct lister *lister, struct tower_slice *tower)
{
    const struct tower_config *config = &lister->slice->config->tower;
    struct range own = lister->slice->partition.patch_values;
    struct tensor_axis hidden = lister_hidden(lister);
    int32_t side = config->patch_side;
    struct tensor_spec patches = {.parts = {{NAME_EMBEDDING, hidden}},
                                  .columns = axis_in_blocks(tower_patch_values(config), own),
                                  .flattened = {TOWER_CHANNELS, config->frames ? config->frames : side, side,
                                                config->frames ? side : 0}};
    struct tensor_axis places = axis_whole(config->table_side * config->table_side);
    tower->patch_embedding = list_tensor(lister, patches);
    tower->patch_bias = list_bias(lister, (struct tensor_spec){.parts = {{NAME_EMBEDDING, hidden}}});
    tower->positions = list_tensor(
        lister,
        (struct tensor_spec){.kind = TENSOR_TABLE, .parts = {{NAME_POSITIONS, places}}, .columns = hidden});
    tower->patches = list_buffer(lister, ROW_PER_BAND_PATCH, own.count, DTYPE_AUTO);
}

/* Most buffers serve one band at a time. These must last until attention has seen the whole tile. */
static void list_whole_tile(struct lister *lister, struct tower_slice *tower)
{
    const struct block_slice *attention = tower->stack.blocks.items;
    tower->qkv = list_buffer(lister, ROW_PER_PATCH, qkv_width(&attention->share->heads), DTYPE_AUTO);
    tower->attended = tower->stack.scratch[1];
    tower->rotations = attention->rotary;
    struct buffer_spec *buffers = lister->slice->buffers.items;
    buffers[tower->stack.residual].rows = buffers[tower->attended].rows = ROW_PER_PATCH;
    if (tower->rotations)
        buffers[tower->rotations].rows = ROW_PER_PATCH;
}

void list_tower(struct model_slice *slice)
{
    const struct tower_config *config = &slice->config->tower;
    const struct partition *partition = &slice->partition;
    struct tower_slice *tower = &slice->tower;
    struct lister lister = {slice, OWNER_TOWER, &tower->stack, .rows = ROW_PER_BAND_PATCH};
    list_stack(&lister, &config->stack, (struct range){0, config->stack.layer_count}, partition->tower_blocks,
               true);
    list_whole_tile(&lister, tower);
    list_embedding(&lister, tower);
    if (config->tap_count > 0)
        list_taps(&lister, tower);

    /* One matrix is small, and only the shard that keeps the supplied rows needs its output. */
    struct tensor_spec connector = {.parts = {{NAME_CONNECTOR, axis_whole(config->output_size)}},
                                    .columns = axis_whole(tower_group_size(config)),
                                    .scope = SCOPE_OUTPUT_HEAD,
                                    .on_one_shard = true};
    if (config->has_mergers)
        list_merger(&lister, (struct merger_names)MERGER_NAMES("merger"), &tower->merger);
    else if (partition->leads_stage)
        tower->connector = list_tensor(&lister, connector);
}
