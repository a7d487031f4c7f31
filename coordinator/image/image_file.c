#include "coordinator/image/image_file.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/image/codec.h"

/* EXIF is a TIFF file: a header that points to a directory, which is a count and then entries. */
enum {
    TIFF_HEADER_BYTES = 8,
    ENTRY_BYTES = 12,
    ENTRY_VALUE_AT = 8,
    ORIENTATION_TAG = 0x0112,
};

static uint32_t read_number(const uint8_t *at, int bytes, bool big_endian)
{
    uint32_t number = 0;
    for (int i = 0; i < bytes; i++)
        number = number << 8 | at[big_endian ? i : bytes - 1 - i];
    return number;
}

void image_file_take_exif(struct image_file *file, const uint8_t *exif, size_t length)
{
    static const char label[] = "Exif\0";
    if (length >= sizeof label && memcmp(exif, label, sizeof label) == 0) {
        exif += sizeof label;
        length -= sizeof label;
    }
    if (length < TIFF_HEADER_BYTES || (memcmp(exif, "MM\0*", 4) != 0 && memcmp(exif, "II*\0", 4) != 0))
        return;
    bool big_endian = exif[0] == 'M';
    size_t directory = read_number(exif + 4, 4, big_endian);
    uint32_t entries = directory + 2 <= length ? read_number(exif + directory, 2, big_endian) : 0;
    for (size_t at = directory + 2; entries > 0 && at + ENTRY_BYTES <= length; at += ENTRY_BYTES, entries--) {
        uint32_t value = read_number(exif + at + ENTRY_VALUE_AT, 2, big_endian);
        if (read_number(exif + at, 2, big_endian) == ORIENTATION_TAG && value >= 1 && value <= 8)
            file->orientation = (int)value;
    }
}

static const struct image_codec *find_codec(const uint8_t *bytes, size_t length)
{
    static const struct image_codec *const codecs[] = {&jpeg_codec, &png_codec, &webp_codec};
    for (size_t i = 0; i < COUNT_OF(codecs); i++)
        if (codecs[i]->recognizes(bytes, length))
            return codecs[i];
    return NULL;
}

bool image_file_is_known(const void *bytes, size_t length)
{
    return find_codec(bytes, length);
}

static bool broken(const struct image_file *file, const struct error *reason, struct error *error)
{
    return FAIL(error, "the %s file is broken or truncated (%.200s); send it whole, or save it again",
                file->codec->name, reason->message);
}

bool image_file_open(struct image_file *file, const void *bytes, size_t length, struct error *error)
{
    struct error reason;
    *file = (struct image_file){
        .bytes = bytes, .length = length, .codec = find_codec(bytes, length), .orientation = 1};
    if (!file->codec)
        return FAIL(error, "the %zu bytes are not a JPEG, PNG or WebP file; convert the image to one",
                    length);
    return file->codec->read_header(file, &reason) || broken(file, &reason, error);
}

bool image_file_decode(const struct image_file *file, struct picture *picture, struct error *error)
{
    struct error reason;
    uint8_t *pixels = calloc(picture_area(file->stored_size), PICTURE_CHANNELS + 1);
    if (!pixels)
        return FAIL(error, "the server has too little memory to decode the image; send a smaller one");
    if (!file->codec->decode(file, pixels, &reason)) {
        free(pixels);
        return broken(file, &reason, error);
    }
    *picture = (struct picture){file->stored_size, pixels};
    picture_turn_upright(picture, file->orientation);
    return true;
}
