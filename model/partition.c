#include "model/partition.h"

#include <stdlib.h>

#include "base/memory.h"

/* Things to be shared out whole among parts of unequal strength. */
struct deal {
    int32_t things;
    int32_t least;        /* for each part */
    double last_handicap; /* what the last part carries already, in things */
    bool ties_go_last;
};

/* Part `index`, where each thing has gone to the part that would then be the least loaded. */
static struct range deal_out(struct deal deal, const double *strengths, int32_t parts, int32_t index)
{
    int32_t *counts = memory_new((size_t)parts, sizeof *counts);
    double total = 0;
    for (int32_t i = 0; i < parts; i++)
        total += strengths[i];
    /* Most things need no search, since every part is sure of them. */
    int32_t sure = deal.last_handicap > 0 ? 0 : MAX(deal.things - deal.least * parts, 0);
    int32_t left = deal.things;
    for (int32_t i = 0; i < parts; i++) {
        counts[i] = MAX((int32_t)(sure * strengths[i] / total), deal.least);
        left -= counts[i];
    }
    for (; left > 0; left--) {
        int32_t best = 0;
        double lightest = 0;
        for (int32_t i = 0; i < parts; i++) {
            double load = (counts[i] + 1 + (i == parts - 1 ? deal.last_handicap : 0)) / strengths[i];
            if (i == 0 || load < lightest || (load == lightest && deal.ties_go_last)) {
                best = i;
                lightest = load;
            }
        }
        counts[best]++;
    }
    struct range part = {0, counts[index]};
    for (int32_t i = 0; i < index; i++)
        part.first += counts[i];
    free(counts);
    return part;
}

/* The last shards get the spare blocks, because the first ones get the spare heads. */
static struct range split_blocks(int32_t total, const double *strengths, int32_t shards, int32_t place)
{
    struct deal deal = {.things = DIVIDE_UP(total, PARTITION_BLOCK), .ties_go_last = true};
    struct range blocks = deal_out(deal, strengths, shards, place);
    int32_t first = MIN(blocks.first * PARTITION_BLOCK, total);
    return (struct range){first, MIN(blocks.count * PARTITION_BLOCK, total - first)};
}

/* The output head's work for a token, in layers. */
static double head_cost(const struct model_config *model)
{
    double mlp = (model->plain_mlp ? 2.0 : 3.0) * model->mlp_size * MAX(model->experts_per_token, 1);
    double layer = 2.0 * (model->query_heads + model->kv_heads) * model->head_size + mlp;
    return model->task.kind == TASK_GENERATE ? model->vocabulary_size / layer : 0;
}

static struct range split_layers(const struct model_config *model, const struct layout *layout, int32_t stage)
{
    if (layout->stages == 1)
        return (struct range){0, model->layers};
    double *strengths = memory_new((size_t)layout->stages, sizeof *strengths);
    for (int32_t shard = 0; shard < layout_shards(layout); shard++)
        strengths[shard / layout->tensor_shards] += layout_share(layout, shard);
    struct deal deal = {.things = model->layers, .least = 1, .last_handicap = head_cost(model)};
    struct range layers = deal_out(deal, strengths, layout->stages, stage);
    free(strengths);
    return layers;
}

struct partition partition_model(const struct model_config *model, const struct layout *layout, int32_t shard)
{
    int32_t shards = layout->tensor_shards;
    int32_t stage = shard / shards;
    int32_t place = shard % shards;
    CHECK(shards <= model->query_heads && (layout->stages == 1 || layout->stages <= model->layers));
    double *strengths = memory_new((size_t)shards, sizeof *strengths);
    for (int32_t i = 0; i < shards; i++)
        strengths[i] = layout_share(layout, stage * shards + i);

    int32_t group_size = model->query_heads / model->kv_heads;
    struct range queries =
        deal_out((struct deal){.things = model->query_heads, .least = 1}, strengths, shards, place);
    int32_t first_kv = queries.first / group_size;
    struct range kv = {first_kv, (queries.first + queries.count - 1) / group_size - first_kv + 1};
    struct partition partition = {
        .layers = split_layers(model, layout, stage),
        .embeds = stage == 0,
        .samples = stage == layout->stages - 1,
        .heads = {queries, kv, group_size, model->head_size},
        .mlp = split_blocks(model->mlp_size, strengths, shards, place),
        .vocabulary = split_blocks(model->vocabulary_size, strengths, shards, place),
    };
    free(strengths);
    return partition;
}

struct partition partition_whole(const struct model_config *model)
{
    struct layout alone = layout_even(1, 1);
    return partition_model(model, &alone, 0);
}
