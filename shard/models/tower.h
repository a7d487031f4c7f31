/* A model's vision tower, on the shards of the first stage: a tile's pixels go in, and input rows of the text
 * model come out. Its stack is split as the text model's is, in the same back end. It runs between steps, a
 * tile at a time, so a tile's rows depend on nothing but the tile. */
#pragma once

#include "shard/layers/block.h"
#include "shard/models/tile_input.h"

struct tower {
    const struct tower_config *config;
    const struct tower_slice *slice;
    struct range own_values; /* of a patch: the inputs of this shard's part of the patch embedding */
    int32_t merger_width;    /* this shard's part */
    struct stack stack;
    int32_t band;          /* the most patches in any operation but attention; whole groups */
    struct batch_run *run; /* device memory: one run of all a tile's patches */

    /* Host memory. */
    float *positions; /* a copy of the learned table */
    float *angles;    /* see `tile_input_angles`; NULL without RoPE */
    float *floats;    /* what is uploaded for a band */
    void *converted;  /* [band, own values] in the type of activations */
};

/* The fewest rows that the back end must take in one operation. */
int32_t tower_least_band(const struct tower_config *config);

/* Once the model's buffers exist. False if the device is full. */
bool tower_bind_buffers(struct tower *tower, int32_t band);
/* Frees its host memory. All zeros is fine. */
void tower_free(struct tower *tower);

/* Call it whenever the weights have been filled. On a GPU it also runs the tower once, because matrix
 * products are planned at their first use. Collective. Accepts an all-zeros tower. */
void tower_prepare(const struct tower *tower, float *store);

/* What deepstack adds to the supplied rows after a layer of the text model: [supplied rows, its hidden]. NULL
 * on all shards but the first. */
float *tower_tap_rows(const struct tower *tower, int32_t tap);

/* Collective. Writes the rows of `store` and of the taps from `first_row` on. `store` is the model's supplied
 * rows, which only the first shard has. */
void tower_encode(const struct tower *tower, const struct tile_input *input, float *store, int32_t first_row);
