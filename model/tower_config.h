/* The vision tower of a model that takes images: an encoder over the patches of a tile, and a connector that
 * makes each group, a square of neighbouring patches, one input row of the text model. A tile is a square of
 * one fixed size, or in some families a whole image of any size. */
#pragma once

#include "model/stack_spec.h"

#define NAME_CONNECTOR "connector"

enum {
    TOWER_CHANNELS = 3,
    TOWER_MAX_TAPS = 4,
    TOWER_MAX_PATCH_SIDE = 256,
    TOWER_MAX_PATCHES_ALONG = 128, /* of a table of positions */
    TOWER_MAX_PATCHES = 1 << 17,   /* of a tile */
    TOWER_USUAL_PATCHES = 1 << 14, /* the most in a tile of any size, unless the operator asks for more */
};

enum tower_kind {
    TOWER_NONE,
    TOWER_IDEFICS3,
    TOWER_QWEN,
};

struct tower_config {
    enum tower_kind kind;
    struct stack_spec stack;
    int32_t tile_side;  /* in pixels; 0 if a tile may have any whole number of groups along each side */
    int32_t patch_side; /* in pixels */
    int32_t frames;     /* above 0, the patch embedding is made for video, and takes a patch so many times */
    int32_t group_side; /* in patches */
    int32_t table_side; /* in patches: the learned positions, which are stretched over a tile */
    int32_t most_rows;  /* of one tile's output */
    int32_t output_size;
    int32_t image_token; /* stands in a prompt for each row of the output */
    bool has_mergers;    /* the connector is a merger, which is an MLP, and not one matrix */
    /* Deepstack: the output of layer taps[i] passes a merger of its own, and is added to the image's rows
     * after layer i of the text model. They ascend. */
    int32_t tap_count;
    int32_t taps[TOWER_MAX_TAPS];
};

static inline int32_t tower_group_patches(const struct tower_config *tower)
{
    return tower->group_side * tower->group_side;
}

static inline int32_t tower_most_patches(const struct tower_config *tower)
{
    return tower->most_rows * tower_group_patches(tower);
}

static inline int32_t tower_patch_values(const struct tower_config *tower)
{
    return TOWER_CHANNELS * (tower->frames ? tower->frames : 1) * tower->patch_side * tower->patch_side;
}

/* The groups along so many pixels of a tile. */
static inline int32_t tower_groups_along(const struct tower_config *tower, int32_t pixels)
{
    return pixels / (tower->patch_side * tower->group_side);
}

/* The connector's inputs. */
static inline int32_t tower_group_size(const struct tower_config *tower)
{
    return tower_group_patches(tower) * tower->stack.hidden_size;
}
