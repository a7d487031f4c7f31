/* PNG through libpng, which reports a failure by a long jump. */
#include <png.h>
#include <string.h>

#include "coordinator/image/codec.h"

enum {
    SIGNATURE_BYTES = 8,
    CHUNK_NAME_AT = 4, /* after its length */
    CHUNK_DATA_AT = 8,
    CHUNK_FRAME_BYTES = 12, /* with the checksum */
};

struct reader {
    png_structp png;
    png_infop info;
    const uint8_t *next;
    size_t left;
};

static void fail(png_structp png, png_const_charp message)
{
    error_format(png_get_error_ptr(png), "%s", message);
    png_longjmp(png, 1);
}

static void ignore_warning(png_structp png, png_const_charp message)
{
    (void)png, (void)message;
}

static void take_bytes(png_structp png, png_bytep target, size_t count)
{
    struct reader *reader = png_get_io_ptr(png);
    if (count > reader->left)
        png_error(png, "it ends too soon");
    memcpy(target, reader->next, count);
    reader->next += count;
    reader->left -= count;
}

static void read_pixels(const struct reader *reader, struct picture_size size, uint8_t *pixels)
{
    png_structp png = reader->png;
    size_t row_bytes = (size_t)size.width * (PICTURE_CHANNELS + 1);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, UINT8_MAX, PNG_FILLER_AFTER);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, reader->info);
    CHECK(png_get_rowbytes(png, reader->info) == row_bytes);
    for (int pass = 0; pass < passes; pass++)
        for (int32_t y = 0; y < size.height; y++)
            png_read_row(png, pixels + y * row_bytes, NULL);
    picture_flatten(pixels, pixels, picture_area(size));
}

static bool try_reading(struct reader *reader, struct picture_size *size, uint8_t *pixels)
{
    if (setjmp(png_jmpbuf(reader->png)))
        return false;
    png_set_read_fn(reader->png, reader, take_bytes);
    /* Text and profiles are compressed too, and would be inflated for nothing. */
    png_set_keep_unknown_chunks(reader->png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(reader->png, reader->info);
    *size = (struct picture_size){(int32_t)png_get_image_width(reader->png, reader->info),
                                  (int32_t)png_get_image_height(reader->png, reader->info)};
    if (pixels)
        read_pixels(reader, *size, pixels);
    return true;
}

/* With `pixels` NULL, reads only as far as the size. */
static bool read_file(const struct image_file *file, struct picture_size *size, uint8_t *pixels,
                      struct error *error)
{
    struct reader reader = {.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, fail, ignore_warning),
                            .next = file->bytes,
                            .left = file->length};
    CHECK(reader.png && (reader.info = png_create_info_struct(reader.png)));
    bool ok = try_reading(&reader, size, pixels);
    png_destroy_read_struct(&reader.png, &reader.info, NULL);
    return ok;
}

/* The EXIF chunk may follow the pixels, where the library would find it only after decoding them. */
static void find_exif(struct image_file *file)
{
    for (size_t at = SIGNATURE_BYTES; at + CHUNK_FRAME_BYTES <= file->length;) {
        const uint8_t *chunk = file->bytes + at;
        size_t length = png_get_uint_32(chunk);
        at += CHUNK_FRAME_BYTES + length;
        if (at <= file->length && memcmp(chunk + CHUNK_NAME_AT, "eXIf", 4) == 0)
            image_file_take_exif(file, chunk + CHUNK_DATA_AT, length);
    }
}

static bool read_header(struct image_file *file, struct error *error)
{
    find_exif(file);
    return read_file(file, &file->stored_size, NULL, error);
}

static bool decode(const struct image_file *file, uint8_t *pixels, struct error *error)
{
    return read_file(file, &(struct picture_size){0}, pixels, error);
}

static bool recognizes(const uint8_t *bytes, size_t length)
{
    return length >= SIGNATURE_BYTES && png_sig_cmp(bytes, 0, SIGNATURE_BYTES) == 0;
}

const struct image_codec png_codec = {"PNG", recognizes, read_header, decode};
