/* How one replica's shards are arranged. Shard r is place r % tensor_shards of stage r / tensor_shards. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "model/model_config.h"

enum {
    LAYOUT_MAX_SHARES = 128
};

/* --tensor-split: one share for each shard, or for each place in a stage. With none, all are equal. */
struct shares {
    int32_t count;
    float items[LAYOUT_MAX_SHARES];
};

/* Plain data, which crosses the link as it is. */
struct layout {
    int32_t tensor_shards; /* in each stage; 0 until decided */
    int32_t stages;
    struct shares shares;
    /* -dcp: the size of the teams that divide the KV cache by position; see base/types/team.h. 0 until
     * decided. */
    int32_t team_shards;
};

static inline struct layout layout_even(int32_t tensor_shards, int32_t stages)
{
    struct layout layout = {tensor_shards, stages, {0, {0}}, 0};
    return layout;
}

static inline int32_t layout_shards(const struct layout *layout)
{
    return layout->tensor_shards * layout->stages;
}

float layout_share(const struct layout *layout, int32_t shard);

/* `team_shards`, or while that is undecided the least that the model gets: as many as can be for a latent
 * cache, and otherwise 1. */
int32_t layout_team_shards(const struct layout *layout, const struct model_config *model);

/* Decides `tensor_shards` where the shares imply it. */
void layout_follow_shares(struct layout *layout);
/* Decides `tensor_shards` from a number of running shards, or checks it against them. */
bool layout_fit_shards(struct layout *layout, int32_t shards, struct error *error);
/* Whether the model can be split this way. An undecided layout passes if some shard count could. */
bool layout_check(const struct layout *layout, const struct model_config *model, struct error *error);

/* The last pipeline stage as a layout of its own, which is where a drafter runs. */
struct layout layout_of_last_stage(const struct layout *layout, const struct model_config *model);
