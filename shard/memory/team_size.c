#include "shard/memory/team_size.h"

#include "model/partition.h"
#include "shard/memory/limits.h"

/* A larger team costs more traffic, so if the context still does not fit, it must gain this factor. */
#define LEAST_GAIN 1.1

/* Whether several shards hold one KV head of a layer without a window. Only then can a team gain anything. */
static bool has_copies(const struct model_config *model, const struct layout *layout)
{
    struct partition whole = partition_whole(model);
    int32_t held[STACK_MAX_BLOCK_SPECS] = {0};
    for (int32_t shard = 0; shard < layout->tensor_shards; shard++) {
        struct partition partition = partition_model(model, layout, shard);
        for (int32_t i = 0; i < model->stack.block_count; i++) {
            const struct block_spec *block = &model->stack.blocks[i];
            held[i] += partition.blocks[i].heads.kv.count;
            if (held[i] > whole.blocks[i].heads.kv.count &&
                !(block->type == BLOCK_ATTENTION && block->attention.window))
                return true;
        }
    }
    return false;
}

int32_t team_size_choose(const struct link_setup *setup, struct context_estimator estimator)
{
    const struct layout *layout = &setup->options.layout;
    int32_t best = layout_team_shards(layout, &setup->model);
    if (layout->team_shards || best > 1 || setup->model.encoder || !has_copies(&setup->model, layout))
        return best;
    int32_t wanted = limits_context(setup);
    int32_t longest = estimator.longest(estimator.context, best);
    for (int32_t size = 2; longest < wanted && size <= MIN(layout->tensor_shards, (int32_t)MAX_TEAM_SHARDS);
         size++) {
        int32_t context = layout->tensor_shards % size == 0 ? estimator.longest(estimator.context, size) : 0;
        if (context == wanted || context > longest * LEAST_GAIN) {
            best = size;
            longest = context;
        }
    }
    return best;
}
