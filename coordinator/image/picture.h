/* A picture is a decoded image: its pixels in memory. Each operation here gives the same bytes as Pillow,
 * since models are trained on those. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PICTURE_CHANNELS = 3
};

struct picture_size {
    int32_t width;
    int32_t height;
};

struct picture {
    struct picture_size size;
    uint8_t *pixels; /* [height, width, red green blue]; the owner frees them */
};

static inline size_t picture_area(struct picture_size size)
{
    return (size_t)size.width * (size_t)size.height;
}

static inline uint8_t *picture_at(const struct picture *picture, int32_t x, int32_t y)
{
    return picture->pixels + ((size_t)y * picture->size.width + x) * PICTURE_CHANNELS;
}

struct picture picture_create(struct picture_size size);

/* Composites `count` pixels with alpha onto white. `rgb` may be the same memory as `rgba`. */
void picture_flatten(uint8_t *rgb, const uint8_t *rgba, size_t count);

/* `orientation` is EXIF's, from 1 to 8. */
struct picture_size picture_upright_size(struct picture_size stored, int orientation);
void picture_turn_upright(struct picture *picture, int orientation);

/* The values are Pillow's. */
enum picture_filter {
    FILTER_LANCZOS = 1,
    FILTER_BICUBIC = 3,
};

void picture_resize(struct picture *picture, struct picture_size size, enum picture_filter kind);
