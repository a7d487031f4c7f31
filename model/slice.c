#include "model/slice.h"

#include <stdlib.h>

#include "model/lister.h"

static tensor_id list_table(struct lister *lister, const char *module, int32_t rows)
{
    return list_tensor(lister,
                       (struct tensor_spec){.kind = TENSOR_TABLE,
                                            .parts = {{module, axis_whole(rows)}},
                                            .columns = axis_whole(lister->slice->config->stack.hidden_size)});
}

/* The last stage has the token embedding too, if that is its output head or a drafter reads it. */
static void list_embedding(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    const struct model_config *config = slice->config;
    const struct partition *partition = &slice->partition;
    bool is_output_head =
        partition->samples && config->embedding.tied && slice->ending.spec.kind == ENDING_SAMPLE;
    struct tensor_spec tokens = vocabulary_matrix(slice, NAME_EMBEDDING);
    tokens.parts[0].alias = "embed"; /* DeepSeek-V4's */
    tokens.is_embedding = true;
    tokens.takes_adapters = partition->embeds;
    if (partition->embeds || is_output_head || (partition->samples && config->lends_embedding))
        slice->embedding.tokens = list_tensor(lister, tokens);
    if (!partition->embeds)
        return;
    if (config->embedding.learned_positions)
        slice->embedding.positions =
            list_table(lister, NAME_POSITIONS, config->embedding.first_position + config->max_context);
    if (config->embedding.token_types)
        slice->embedding.token_types = list_table(lister, NAME_TOKEN_TYPES, config->embedding.token_types);
    if (partition->leads_stage)
        slice->embedding.supplied =
            list_buffer(lister, ROW_PER_SUPPLIED, config->stack.hidden_size, DTYPE_FLOAT32);
}

struct model_slice *model_slice_create(const struct model_config *config, const struct layout *layout,
                                       int32_t shard)
{
    struct model_slice *slice = memory_new(1, sizeof *slice);
    slice->config = config;
    slice->partition = partition_model(config, layout, shard);
    slice->ending.spec = ending_of(config);
    ARRAY_PUSH(&slice->tensors, (struct tensor_spec){0});
    ARRAY_PUSH(&slice->buffers, (struct buffer_spec){0});

    const struct partition *partition = &slice->partition;
    struct lister lister = {slice, OWNER_TEXT_MODEL, &slice->stack, .rows = ROW_PER_TOKEN};
    if (drafter_reads_features(&config->drafter)) {
        list_drafter(&lister);
        return slice;
    }
    list_embedding(&lister);
    list_stack(&lister, &config->stack, partition->layers, partition->blocks, partition->samples);
    if (partition->samples)
        list_ending(&lister);
    if (partition->embeds && config->tower.kind)
        list_tower(slice);
    return slice;
}

struct model_slice *model_slice_whole(const struct model_config *config)
{
    struct layout alone = layout_even(1, 1);
    return model_slice_create(config, &alone, 0);
}

static void free_stack(struct stack_slice *stack)
{
    free(stack->blocks.items);
    free(stack->rotaries.items);
}

void model_slice_free(struct model_slice *slice)
{
    if (!slice)
        return;
    free_stack(&slice->stack);
    free_stack(&slice->tower.stack);
    free(slice->tensors.items);
    free(slice->buffers.items);
    free(slice);
}
