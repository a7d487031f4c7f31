#include "shard/models/tile_input.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model/rope_frequencies.h"

struct place {
    int32_t x; /* in patches */
    int32_t y;
};

struct tile_input tile_input_of(const struct tower_config *config, const struct link_tile *tile,
                                const uint8_t *pixels)
{
    int32_t columns = tower_groups_along(config, tile->width);
    int32_t rows = tower_groups_along(config, tile->height);
    return (struct tile_input){
        config, tile, pixels, columns * config->group_side, rows * config->group_side, columns * rows};
}

static struct place place_of(const struct tile_input *input, int32_t patch)
{
    int32_t side = input->config->group_side;
    int32_t group = patch / (side * side);
    int32_t columns = input->width / side;
    return (struct place){group % columns * side + patch % side,
                          group / columns * side + patch / side % side};
}

/* A patch's values stand as a convolution's weights do: by channel, frame, row and column. */
void tile_input_values(const struct tile_input *input, struct range patches, struct range values, float *out)
{
    const struct link_tile *tile = input->tile;
    int32_t side = input->config->patch_side;
    int32_t channel_values = tower_patch_values(input->config) / TOWER_CHANNELS;
    int32_t end = values.first + values.count;
    for (int32_t patch = patches.first; patch < patches.first + patches.count; patch++) {
        struct place place = place_of(input, patch);
        for (int32_t value = values.first, count; value < end; value += count) {
            int32_t channel = value / channel_values;
            size_t y = (size_t)place.y * side + value / side % side;
            size_t x = (size_t)place.x * side + value % side;
            const uint8_t *line = input->pixels + (y * tile->width + x) * TOWER_CHANNELS + channel;
            count = MIN(side - value % side, end - value);
            for (size_t i = 0; i < (size_t)count; i++)
                *out++ = (float)line[i * TOWER_CHANNELS] * tile->scale[channel] + tile->offset[channel];
        }
    }
}

/* The two rows or columns of the table between which one of a tile's lies. */
struct neighbours {
    size_t low;
    size_t high;
    float share; /* of `high` */
};

static struct neighbours neighbours_of(int32_t index, int32_t along, int32_t table_side)
{
    float exact = (float)(index * (table_side - 1)) / (float)MAX(along - 1, 1);
    int32_t low = (int32_t)exact;
    return (struct neighbours){(size_t)low, (size_t)MIN(low + 1, table_side - 1), exact - (float)low};
}

void tile_input_positions(const struct tile_input *input, struct range patches, const float *restrict table,
                          float *restrict out)
{
    int32_t side = input->config->table_side;
    size_t hidden = (size_t)input->config->stack.hidden_size;
    for (int32_t patch = patches.first; patch < patches.first + patches.count; patch++, out += hidden) {
        struct place place = place_of(input, patch);
        struct neighbours x = neighbours_of(place.x, input->width, side);
        struct neighbours y = neighbours_of(place.y, input->height, side);
        const float *above = table + y.low * side * hidden;
        const float *below = table + y.high * side * hidden;
        size_t left = x.low * hidden;
        size_t right = x.high * hidden;
        for (size_t i = 0; i < hidden; i++)
            out[i] = (1 - y.share) * ((1 - x.share) * above[left + i] + x.share * above[right + i]) +
                     y.share * ((1 - x.share) * below[left + i] + x.share * below[right + i]);
    }
}

/* The frequencies that each of the two axes has. */
static size_t axis_frequencies(const struct tower_config *config)
{
    return (size_t)config->stack.blocks[0].attention.head_size / 4;
}

void tile_input_angles(const struct tower_config *config, int32_t along, float *angles)
{
    size_t count = axis_frequencies(config);
    float *frequencies = memory_new(count, sizeof *frequencies);
    rope_frequencies(&config->stack.ropes[0], (int32_t)(2 * count), frequencies);
    for (int32_t index = 0; index < along; index++, angles += 2 * count) {
        for (size_t i = 0; i < count; i++) {
            angles[i] = cosf((float)index * frequencies[i]);
            angles[count + i] = sinf((float)index * frequencies[i]);
        }
    }
    free(frequencies);
}

void tile_input_rotations(const struct tile_input *input, struct range patches, const float *angles,
                          float *out)
{
    size_t count = axis_frequencies(input->config);
    for (int32_t patch = patches.first; patch < patches.first + patches.count; patch++) {
        struct place place = place_of(input, patch);
        for (size_t sines = 0; sines <= count; sines += count, out += 2 * count) {
            memcpy(out, angles + 2 * count * place.y + sines, count * sizeof *out);
            memcpy(out + count, angles + 2 * count * place.x + sines, count * sizeof *out);
        }
    }
}
