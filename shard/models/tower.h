/* A model's vision tower, on the shards of the first stage: a tile's pixels go in, and input rows of the text
 * model come out. Its stack is split as the text model's is, in the same back end. It runs between steps, a
 * tile at a time, so a tile's rows depend on nothing but the tile. */
#pragma once

#include "comm/link/link.h"
#include "shard/layers/block.h"

struct tower {
    const struct tower_config *config;
    const struct tower_slice *slice;
    struct range own_values; /* of a patch: the inputs of this shard's part of the patch embedding */
    struct stack stack;

    struct batch batch; /* one run of all the patches */
    float *floats;      /* host memory, [patches, own values] */
    void *converted;    /* host memory, the same in the type of activations */
    float *zeros;       /* host memory, [patches, hidden] */
};

/* Once the model's buffers exist. False if the device is full. */
bool tower_bind_buffers(struct tower *tower);
/* Frees its host memory. All zeros is fine. */
void tower_free(struct tower *tower);

/* On a GPU, runs the tower once, because matrix products are planned at their first use. Collective. Accepts
 * an all-zeros tower. */
void tower_warm_up(const struct tower *tower, float *out);

/* The bytes that follow a `struct link_tile`. */
size_t tower_tile_bytes(const struct tower *tower);
/* Collective. `out`, [output rows, the text model's hidden], is device memory on the first shard, and NULL on
 * the others. */
void tower_encode(const struct tower *tower, const struct link_tile *tile, const uint8_t *pixels, float *out);
