#include "coordinator/image/picture.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* How the upright picture is read from the stored one. */
static const struct turn {
    bool transposes;
    bool mirrors_x; /* these two along the stored picture's axes */
    bool mirrors_y;
} turns[] = {
    [2] = {false, true, false}, [3] = {false, true, true}, [4] = {false, false, true},
    [5] = {true, false, false}, [6] = {true, false, true}, [7] = {true, true, true},
    [8] = {true, true, false},
};

struct picture picture_create(struct picture_size size)
{
    return (struct picture){size, memory_new(picture_area(size), PICTURE_CHANNELS)};
}

void picture_flatten(uint8_t *rgb, const uint8_t *rgba, size_t count)
{
    for (size_t i = 0; i < count; i++, rgb += PICTURE_CHANNELS, rgba += PICTURE_CHANNELS + 1) {
        int alpha = rgba[PICTURE_CHANNELS];
        for (int channel = 0; channel < PICTURE_CHANNELS; channel++)
            rgb[channel] = (uint8_t)((rgba[channel] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

struct picture_size picture_upright_size(struct picture_size stored, int orientation)
{
    return turns[orientation].transposes ? (struct picture_size){stored.height, stored.width} : stored;
}

void picture_turn_upright(struct picture *picture, int orientation)
{
    if (orientation == 1)
        return;
    struct turn turn = turns[orientation];
    struct picture_size stored = picture->size;
    struct picture upright = picture_create(picture_upright_size(stored, orientation));
    for (int32_t y = 0; y < stored.height; y++) {
        for (int32_t x = 0; x < stored.width; x++) {
            int32_t along = turn.mirrors_x ? stored.width - 1 - x : x;
            int32_t across = turn.mirrors_y ? stored.height - 1 - y : y;
            memcpy(turn.transposes ? picture_at(&upright, across, along)
                                   : picture_at(&upright, along, across),
                   picture_at(picture, x, y), PICTURE_CHANNELS);
        }
    }
    free(picture->pixels);
    *picture = upright;
}
