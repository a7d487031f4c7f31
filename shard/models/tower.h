/* A model's vision tower, on the shards of the first stage: a tile's pixels go in, and input rows of the text
 * model come out. Its layers are an encoder's, split as the text model's are, in the same back end. It runs
 * between steps, a tile at a time, so a tile's rows depend on nothing but the tile. */
#pragma once

#include "comm/link/link.h"
#include "shard/models/decoder.h"

struct tower {
    struct decoder encoder; /* its embedding takes patches, and its head is the connector */
    bool is_here;           /* there is one, and this shard is in the first stage */
    struct batch batch;     /* one run of all the patches */
    void *patches;          /* [patches, this shard's values of one] */
    float *floats;          /* host memory, as that */
    void *converted;        /* host memory, as that */
    float *zeros;           /* host memory, [patches, hidden] */
};

/* Has a config and a partition, and nothing else yet. All zeros if the model has none. */
struct tower tower_create(const struct model_config *model, const struct layout *layout, int32_t shard);
/* Raises `options`, which describe the text model, to what the tower needs too. Later stages do the same,
 * since all must warm up with steps of one size. */
void tower_describe(const struct tower *tower, struct backend_options *options);
/* False if the device is full. */
bool tower_allocate_scratch(struct tower *tower, struct backend *backend);
/* Frees its host memory. All zeros is fine. */
void tower_free(struct tower *tower);

/* Runs it once on a GPU, whose products get their plans at first use. Collective. */
void tower_warm_up(const struct tower *tower, float *out);

/* The bytes that follow a `struct link_tile`. */
size_t tower_tile_bytes(const struct tower *tower);
/* Collective. `out`, [output rows, the text model's hidden], is device memory on the first shard, and NULL on
 * the others. */
void tower_encode(const struct tower *tower, const struct link_tile *tile, const uint8_t *pixels, float *out);
