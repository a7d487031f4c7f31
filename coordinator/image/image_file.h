/* Decodes untrusted JPEG, PNG and WebP files in memory. The size is known before any pixel is decoded, so a
 * caller can refuse a small file that would fill the memory. Nothing is printed. Any thread may call
 * these. */
#pragma once

#include "base/error.h"
#include "coordinator/image/picture.h"

struct image_file {
    const uint8_t *bytes; /* owned by the caller */
    size_t length;
    const struct image_codec *codec;
    struct picture_size stored_size;
    int orientation; /* EXIF's, from 1 to 8 */
};

/* Whether the bytes start with the signature of one of the three formats. */
bool image_file_is_known(const void *bytes, size_t length);
/* Reads only headers. */
bool image_file_open(struct image_file *file, const void *bytes, size_t length, struct error *error);

static inline struct picture_size image_file_size(const struct image_file *file)
{
    return picture_upright_size(file->stored_size, file->orientation);
}

/* Decodes the first frame, upright, to 8-bit RGB, with white behind transparent pixels. Colour profiles and
 * gamma are ignored. A failure leaves nothing to free. */
bool image_file_decode(const struct image_file *file, struct picture *picture, struct error *error);
