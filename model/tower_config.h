/* The vision tower of a model that takes images: an encoder over the patches of a square tile, and a
 * connector that makes each square of neighbouring patches one input row of the text model. */
#pragma once

#include "model/stack_spec.h"

#define NAME_CONNECTOR "connector"

enum {
    TOWER_CHANNELS = 3
};

enum tower_kind {
    TOWER_NONE,
    TOWER_IDEFICS3,
};

struct tower_config {
    enum tower_kind kind;
    struct stack_spec stack;
    int32_t tile_side;  /* in pixels */
    int32_t patch_side; /* likewise */
    int32_t group_side; /* in patches */
    int32_t output_size;
    int32_t image_token; /* stands in a prompt for each row of the output */
};

static inline int32_t tower_patches_along(const struct tower_config *tower)
{
    return tower->tile_side / tower->patch_side;
}

static inline int32_t tower_patches(const struct tower_config *tower)
{
    return tower_patches_along(tower) * tower_patches_along(tower);
}

static inline int32_t tower_patch_values(const struct tower_config *tower)
{
    return TOWER_CHANNELS * tower->patch_side * tower->patch_side;
}

static inline int32_t tower_output_rows(const struct tower_config *tower)
{
    int32_t along = tower_patches_along(tower) / tower->group_side;
    return along * along;
}

/* The connector's inputs. */
static inline int32_t tower_group_size(const struct tower_config *tower)
{
    return tower->group_side * tower->group_side * tower->stack.hidden_size;
}
