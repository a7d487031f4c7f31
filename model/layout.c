#include "model/layout.h"

float layout_share(const struct layout *layout, int32_t shard)
{
    return layout->shares.count ? layout->shares.items[shard % layout->shares.count] : 1;
}

int32_t layout_team_shards(const struct layout *layout, const struct model_config *model)
{
    if (layout->team_shards)
        return layout->team_shards;
    bool is_latent = stack_find_block(&model->stack, BLOCK_LATENT) >= 0 ||
                     stack_find_block(&model->stack, BLOCK_SPARSE) >= 0;
    int32_t size = is_latent ? MAX(MIN(layout->tensor_shards, (int32_t)MAX_TEAM_SHARDS), 1) : 1;
    while (layout->tensor_shards % size != 0)
        size--;
    return size;
}

void layout_follow_shares(struct layout *layout)
{
    int32_t count = layout->shares.count;
    if (!layout->tensor_shards)
        layout->tensor_shards = count % layout->stages == 0 ? count / layout->stages : count;
}

bool layout_fit_shards(struct layout *layout, int32_t shards, struct error *error)
{
    if (layout->tensor_shards && layout_shards(layout) != shards)
        return FAIL(
            error,
            "--tensor-parallel-size %d and --pipeline-parallel-size %d need %d ranks for a replica, but "
            "mpirun started %d and each is a shard; change -np, or leave -tp out",
            layout->tensor_shards, layout->stages, layout_shards(layout), shards);
    if (shards % layout->stages != 0)
        return FAIL(error, "%d ranks do not divide into the %d stages of --pipeline-parallel-size", shards,
                    layout->stages);
    layout->tensor_shards = shards / layout->stages;
    return true;
}

bool layout_check(const struct layout *layout, const struct model_config *model, struct error *error)
{
    if (layout->tensor_shards > stack_most_shards(&model->stack))
        return FAIL(error,
                    "%d shards are too many: each needs a query head and the model has %d; use at most that "
                    "many, or add stages with --pipeline-parallel-size",
                    layout->tensor_shards, stack_most_shards(&model->stack));
    if (layout->stages > model->stack.layer_count)
        return FAIL(error,
                    "%d stages are too many: each needs a layer and the model has %d; lower "
                    "--pipeline-parallel-size",
                    layout->stages, model->stack.layer_count);
    if (layout->team_shards > 1 && model->encoder)
        return FAIL(error, "--decode-context-parallel-size divides the KV cache, and an encoder has none");
    if (layout->team_shards > 1 && layout->tensor_shards % layout->team_shards != 0)
        return FAIL(error,
                    "--decode-context-parallel-size is %d; it must divide the %d shard%s of "
                    "--tensor-parallel-size",
                    layout->team_shards, layout->tensor_shards, layout->tensor_shards == 1 ? "" : "s");
    int32_t taps = model->tower.tap_count;
    if (taps + layout->stages - 1 > model->stack.layer_count)
        return FAIL(error,
                    "%d stages are too many: images need %d layers on the first, and the model has %d; lower "
                    "--pipeline-parallel-size",
                    layout->stages, taps, model->stack.layer_count);
    int32_t shares = layout->shares.count;
    if (shares && layout->tensor_shards && shares != layout->tensor_shards && shares != layout_shards(layout))
        return FAIL(error, "--tensor-split has %d shares, and there are %d shards; give one for each%s",
                    shares, layout_shards(layout),
                    layout->stages > 1 ? ", or one for each shard of a stage" : "");
    return true;
}

struct layout layout_of_last_stage(const struct layout *layout, const struct model_config *model)
{
    int32_t first = (layout->stages - 1) * layout->tensor_shards;
    struct layout stage = layout_even(layout->tensor_shards, 1);
    stage.team_shards = layout_team_shards(layout, model);
    for (; layout->shares.count > 0 && stage.shares.count < stage.tensor_shards; stage.shares.count++)
        stage.shares.items[stage.shares.count] = layout_share(layout, first + stage.shares.count);
    return stage;
}
