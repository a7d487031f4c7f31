#include "model/partition.h"

#include <stdlib.h>

#include "model/blocks/kind.h"

/* Indivisible things, such as heads or layers, to be divided among parts of unequal strength. */
struct deal {
    int32_t things;
    int32_t least;        /* for each part */
    double last_handicap; /* extra load that the last part already has, counted in things */
    bool ties_go_last;
};

/* Gives each thing to the part that would then have the least load for its strength, and returns the range of
 * part `index`. */
static struct range deal_out(struct deal deal, const double *strengths, int32_t parts, int32_t index)
{
    int32_t *counts = memory_new((size_t)parts, sizeof *counts);
    double total = 0;
    for (int32_t i = 0; i < parts; i++)
        total += strengths[i];
    /* Each part first gets its proportional share, rounded down, so only the remainder needs the search. */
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

struct range partition_heads(int32_t heads, const struct stage_place *place)
{
    CHECK(place->shards <= heads);
    return deal_out((struct deal){.things = heads, .least = 1}, place->strengths, place->shards,
                    place->index);
}

struct range partition_items(int32_t count, const struct stage_place *place)
{
    return deal_out((struct deal){.things = count}, place->strengths, place->shards, place->index);
}

struct team partition_team(struct range (*deal)(int32_t count, const struct stage_place *place),
                           int32_t count, int32_t heads_each, const struct stage_place *place)
{
    if (place->team_shards <= 1)
        return (struct team){0};
    struct team team = {place->team_shards, .place = place->index % place->team_shards};
    struct stage_place member = *place;
    for (int32_t i = 0; i < team.size; i++) {
        member.index = place->index - team.place + i;
        struct range things = deal(count, &member);
        team.first_heads[i] = things.first * heads_each;
        team.first_heads[i + 1] = (things.first + things.count) * heads_each;
    }
    return team;
}

/* The last shards get the leftover blocks, because the first shards get the leftover heads. */
struct range partition_blocks(int32_t width, const struct stage_place *place)
{
    struct deal deal = {.things = DIVIDE_UP(width, PARTITION_BLOCK), .ties_go_last = true};
    struct range blocks = deal_out(deal, place->strengths, place->shards, place->index);
    int32_t first = MIN(blocks.first * PARTITION_BLOCK, width);
    return (struct range){first, MIN(blocks.count * PARTITION_BLOCK, width - first)};
}

/* The output head's work for a token, in average layers. */
static double head_cost(const struct model_config *model)
{
    const struct stack_spec *stack = &model->stack;
    double work = 0;
    for (const struct layer_spec *layer = stack->layers; layer < stack->layers + stack->layer_count;
         layer++) {
        for (int32_t i = 0; i < layer->block_count; i++) {
            const struct block_spec *block = &stack->blocks[layer->blocks[i]];
            work += block_kind_of(block)->work(block);
        }
    }
    return ending_of(model).logit_count / (work / stack->layer_count);
}

static struct range split_layers(const struct model_config *model, const struct layout *layout, int32_t stage)
{
    if (layout->stages == 1)
        return (struct range){0, model->stack.layer_count};
    double *strengths = memory_new((size_t)layout->stages, sizeof *strengths);
    for (int32_t shard = 0; shard < layout_shards(layout); shard++)
        strengths[shard / layout->tensor_shards] += layout_share(layout, shard);
    struct deal deal = {.things = model->stack.layer_count, .least = 1, .last_handicap = head_cost(model)};
    struct range layers = deal_out(deal, strengths, layout->stages, stage);
    free(strengths);
    /* The layers that deepstack adds to stay on the first stage, which has the tower's output. */
    int32_t taps = model->tower.tap_count;
    int32_t first = stage > 0 ? MAX(layers.first, taps + stage - 1) : 0;
    return (struct range){first, MAX(layers.first + layers.count, taps + stage) - first};
}

static void share_blocks(const struct stack_spec *stack, const struct stage_place *place,
                         struct block_share *shares)
{
    for (int32_t i = 0; i < stack->block_count; i++)
        shares[i] = block_kind_of(&stack->blocks[i])->share(&stack->blocks[i], place);
}

static struct range share_among_teams(int32_t width, const struct stage_place *place)
{
    int32_t size = place->team_shards;
    double *strengths = memory_new((size_t)(place->shards / size), sizeof *strengths);
    for (int32_t shard = 0; shard < place->shards; shard++)
        strengths[shard / size] += place->strengths[shard];
    struct range own = partition_blocks(
        width, &(struct stage_place){strengths, place->shards / size, .index = place->index / size});
    free(strengths);
    return own;
}

/* [layout->tensor_shards], for the caller to free. */
static double *strengths_in(const struct layout *layout, int32_t stage)
{
    int32_t shards = layout->tensor_shards;
    double *strengths = memory_new((size_t)shards, sizeof *strengths);
    for (int32_t i = 0; i < shards; i++)
        strengths[i] = layout_share(layout, stage * shards + i);
    return strengths;
}

struct partition partition_model(const struct model_config *model, const struct layout *layout, int32_t shard)
{
    int32_t shards = layout->tensor_shards;
    int32_t stage = shard / shards;
    CHECK(layout->stages == 1 || layout->stages <= model->stack.layer_count);
    double *strengths = strengths_in(layout, stage);
    struct stage_place place = {strengths, shards, shard % shards, model->expert_parallel,
                                layout_team_shards(layout, model)};
    struct partition partition = {
        .layers = split_layers(model, layout, stage),
        .embeds = stage == 0,
        .samples = stage == layout->stages - 1,
        .leads_stage = place.index == 0,
        .vocabulary = partition_blocks(model->vocabulary_size, &place),
    };
    share_blocks(&model->stack, &place, partition.blocks);
    if (partition.embeds && model->tower.kind) {
        share_blocks(&model->tower.stack, &place, partition.tower_blocks);
        partition.patch_values = partition_blocks(tower_patch_values(&model->tower), &place);
        partition.merger_columns = partition_blocks(tower_group_size(&model->tower), &place);
    }
    if (drafter_reads_features(&model->drafter)) {
        int32_t hidden = model->stack.hidden_size;
        partition.joined_columns = partition_blocks(2 * hidden, &place);
        /* Every member of a team has all pages of a window. */
        partition.feature_columns =
            model->drafter.window ? partition_blocks(hidden, &place) : share_among_teams(hidden, &place);
    }
    free(strengths);
    return partition;
}

struct range *partition_vocabularies(const struct model_config *model, const struct layout *layout,
                                     int32_t stage)
{
    int32_t shards = layout->tensor_shards;
    double *strengths = strengths_in(layout, stage);
    struct range *all = memory_new((size_t)shards, sizeof *all);
    for (int32_t index = 0; index < shards; index++)
        all[index] = partition_blocks(model->vocabulary_size,
                                      &(struct stage_place){strengths, shards, .index = index});
    free(strengths);
    return all;
}

struct head_layout partition_first_heads(const struct model_config *model, const struct partition *partition)
{
    int32_t index = stack_find_attention(&model->stack);
    return index < 0 ? (struct head_layout){0} : partition->blocks[index].heads;
}

struct partition partition_whole(const struct model_config *model)
{
    struct layout alone = layout_even(1, 1);
    return partition_model(model, &alone, 0);
}
