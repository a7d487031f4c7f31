/* Which part of a model each shard holds. */
#pragma once

#include "common/model_config.h"
#include "kernels/ops.h"

/* The MLP's width and the vocabulary are shared out in blocks of this many, whatever the shard count. */
enum {
    PARTITION_BLOCK = 64
};

struct partition {
    struct head_layout heads;
    struct range mlp;        /* may be empty */
    struct range vocabulary; /* may be empty */
};

/* `shards` is at most the number of query heads. */
struct partition partition_model(const struct model_config *model, int32_t shards, int32_t rank);
