/* Which part of a model each shard holds. */
#pragma once

#include "base/types/heads.h"
#include "model/layout.h"

/* The MLP's width and the vocabulary are shared out in blocks of this many, whatever the shard count. */
enum {
    PARTITION_BLOCK = 64
};

struct partition {
    struct range layers;
    bool embeds;  /* it is in the first stage */
    bool samples; /* it is in the last */
    struct head_layout heads;
    struct range mlp;        /* may be empty */
    struct range vocabulary; /* may be empty */
};

/* `layout` has passed `layout_check`. Stages are balanced by the work of a token, the output head's included.
 */
struct partition partition_model(const struct model_config *model, const struct layout *layout,
                                 int32_t shard);
/* The share of a shard that is alone. */
struct partition partition_whole(const struct model_config *model);
