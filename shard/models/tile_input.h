/* The host's part of a vision tower: from a tile's pixels to its patches, their learned positions and their
 * RoPE angles.
 *
 * Attention does not depend on the order of its rows. So the patches are numbered group by group, and joining
 * a group only means reading its rows as one row. */
#pragma once

#include "comm/link/link.h"

struct tile_input {
    const struct tower_config *config;
    const struct link_tile *tile;
    const uint8_t *pixels;
    int32_t width; /* in patches */
    int32_t height;
    int32_t groups;
};

struct tile_input tile_input_of(const struct tower_config *config, const struct link_tile *tile,
                                const uint8_t *pixels);

/* out[patches, values], scaled as the tile says. */
void tile_input_values(const struct tile_input *input, struct range patches, struct range values, float *out);
/* out[patches, hidden], interpolated from `table`, whose corners lie on those of the tile. */
void tile_input_positions(const struct tile_input *input, struct range patches, const float *table,
                          float *out);

/* Fills angles[along, head size / 2] with the cosines and then the sines for each row or column number. */
void tile_input_angles(const struct tower_config *config, int32_t along, float *angles);
/* out[patches, head size], for `rotate_heads`. Half of a head's pairs turn by the patch's row, and half by
 * its column. */
void tile_input_rotations(const struct tile_input *input, struct range patches, const float *angles,
                          float *out);
