/* The input is an image file. One that decodes has the size that its headers gave, which the limits trust. */
#include "coordinator/image/image_file.h"
#include "tests/fuzz/fuzz.h"

#define MOST_PIXELS (1 << 14)

void fuzz_one(const char *data, size_t size)
{
    struct image_file file;
    struct picture picture;
    struct error error;
    if (!image_file_open(&file, data, size, &error) || picture_area(image_file_size(&file)) > MOST_PIXELS ||
        !image_file_decode(&file, &picture, &error))
        return;
    struct picture_size stated = image_file_size(&file);
    CHECK(picture.size.width == stated.width && picture.size.height == stated.height);
    picture_resize(&picture, (struct picture_size){1 + (int32_t)(size % 7), 5},
                   size % 2 ? FILTER_LANCZOS : FILTER_BICUBIC);
    free(picture.pixels);
}
