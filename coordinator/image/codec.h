/* The interface of one image format, behind image_file.h. Its errors are the library's own short messages. */
#pragma once

#include "coordinator/image/image_file.h"

struct image_codec {
    const char *name;
    bool (*recognizes)(const uint8_t *bytes, size_t length);
    /* Sets `stored_size`, and calls `image_file_take_exif` if the file has EXIF data. */
    bool (*read_header)(struct image_file *file, struct error *error);
    /* Fills [height, width, 3] at the start of `pixels`, which has room for four bytes a pixel. */
    bool (*decode)(const struct image_file *file, uint8_t *pixels, struct error *error);
};

extern const struct image_codec jpeg_codec;
extern const struct image_codec png_codec;
extern const struct image_codec webp_codec;

/* Sets the orientation, if `exif` is well formed and has one. */
void image_file_take_exif(struct image_file *file, const uint8_t *exif, size_t length);
