/* Which part of a model each shard holds. */
#pragma once

#include "base/types/heads.h"
#include "model/layout.h"

/* Widths and the vocabulary are shared out in blocks of this many, whatever the shard count. */
enum {
    PARTITION_BLOCK = 64
};

/* A shard's part of one block. Each kind of block uses the fields that it needs. */
struct block_share {
    struct head_layout heads;
    struct range columns; /* of a width. This range and the later ones may be empty */
    struct range experts;
    struct range shared_columns; /* of a shared expert's width */
    bool has_whole_experts;      /* the stage's shards divide the experts, and not their width */
    struct range groups; /* of a recurrent layer's heads, or of those that share an output projection */
    struct team team;    /* that divides the block's cache */
};

struct partition {
    struct range layers;
    bool embeds;             /* the shard is in the first pipeline stage */
    bool samples;            /* it is in the last */
    bool leads_stage;        /* it is its stage's first shard, which does what must be done once */
    struct range vocabulary; /* may be empty */
    /* For each of `stack_spec.blocks`, whether or not this stage's layers have it. */
    struct block_share blocks[STACK_MAX_BLOCK_SPECS];

    /* The shards of the first stage divide all of a vision tower. */
    struct block_share tower_blocks[STACK_MAX_BLOCK_SPECS];
    struct range patch_values; /* the inputs of its patch embedding */
    struct range merger_columns;

    /* Of a drafter that reads features: the columns of a feature that this shard's team keeps, and this
     * shard's inputs of a product with an embedding and a feature side by side. */
    struct range feature_columns;
    struct range joined_columns;
};

/* `layout` must have passed `layout_check`. Stages are balanced by their work for one token, including that
 * of the output head. */
struct partition partition_model(const struct model_config *model, const struct layout *layout,
                                 int32_t shard);
/* The share of a shard that is alone. */
struct partition partition_whole(const struct model_config *model);

/* The token ids of each shard of a stage, [layout->tensor_shards]. The caller frees them. */
struct range *partition_vocabularies(const struct model_config *model, const struct layout *layout,
                                     int32_t stage);

/* For reports to people: the heads that a shard has in the model's first attention layer. */
struct head_layout partition_first_heads(const struct model_config *model, const struct partition *partition);

/* A shard among those of its stage, which get parts in proportion to their strengths. */
struct stage_place {
    const double *strengths; /* [shards] */
    int32_t shards;
    int32_t index;
    bool expert_parallel; /* see `model_config` */
    int32_t team_shards;  /* 0 or 1 without teams */
};

/* The shard's share of `heads` heads. Every shard gets at least one. */
struct range partition_heads(int32_t heads, const struct stage_place *place);
/* Its share of `count` things that cannot be cut. It may get none. */
struct range partition_items(int32_t count, const struct stage_place *place);
/* The shard's team. `deal` is one of the two functions above, and divides `count` things of `heads_each`
 * heads. */
struct team partition_team(struct range (*deal)(int32_t count, const struct stage_place *place),
                           int32_t count, int32_t heads_each, const struct stage_place *place);
/* The shard's share of a width, in blocks of PARTITION_BLOCK. */
struct range partition_blocks(int32_t width, const struct stage_place *place);
