/* JPEG through libjpeg-turbo, which reports a failure by a long jump. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include "coordinator/image/codec.h"

#include <jpeglib.h>
/* It depends on what the one above defines. */
#include <jerror.h>

enum {
    EXIF_MARKER = JPEG_APP0 + 1,
    /* A progressive file passes over all its pixels once for each scan. Encoders write a dozen or so. */
    MAX_SCANS = 100,
};

struct reader {
    struct jpeg_decompress_struct jpeg; /* first, so that the library's callbacks can find this struct */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    struct error *error;
};

static void fail(j_common_ptr jpeg)
{
    struct reader *reader = (struct reader *)jpeg;
    _Static_assert(sizeof reader->error->message >= JMSG_LENGTH_MAX, "the library's message must fit");
    jpeg->err->format_message(jpeg, reader->error->message);
    longjmp(reader->escape, 1);
}

/* After these warnings the library would go on, with grey or noise for what is lost. */
static void warn(j_common_ptr jpeg, int level)
{
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
                      code == JWRN_MUST_RESYNC))
        fail(jpeg);
}

static void count_scans(j_common_ptr jpeg)
{
    struct reader *reader = (struct reader *)jpeg;
    if (reader->jpeg.input_scan_number <= MAX_SCANS)
        return;
    error_format(reader->error, "it has more than %d scans", MAX_SCANS);
    longjmp(reader->escape, 1);
}

static void start(struct reader *reader, const struct image_file *file)
{
    reader->jpeg.err = jpeg_std_error(&reader->errors);
    reader->errors.error_exit = fail;
    reader->errors.emit_message = warn;
    jpeg_create_decompress(&reader->jpeg);
    reader->progress.progress_monitor = count_scans;
    reader->jpeg.progress = &reader->progress;
    jpeg_mem_src(&reader->jpeg, file->bytes, file->length);
}

/* Saving the markers would let a file of empty ones take many times its size. */
static boolean read_exif_marker(j_decompress_ptr jpeg)
{
    struct jpeg_source_mgr *source = jpeg->src;
    const uint8_t *at = source->next_input_byte;
    size_t length = source->bytes_in_buffer >= 2 ? (size_t)at[0] << 8 | at[1] : SIZE_MAX;
    if (length < 2 || length > source->bytes_in_buffer)
        ERREXIT(jpeg, JERR_BAD_LENGTH);
    image_file_take_exif(jpeg->client_data, at + 2, length - 2);
    source->skip_input_data(jpeg, (long)length);
    return TRUE;
}

static bool try_header(struct reader *reader, struct image_file *file)
{
    if (setjmp(reader->escape))
        return false;
    start(reader, file);
    reader->jpeg.client_data = file;
    jpeg_set_marker_processor(&reader->jpeg, EXIF_MARKER, read_exif_marker);
    jpeg_read_header(&reader->jpeg, TRUE);
    file->stored_size =
        (struct picture_size){(int32_t)reader->jpeg.image_width, (int32_t)reader->jpeg.image_height};
    return true;
}

static bool read_header(struct image_file *file, struct error *error)
{
    struct reader reader = {.error = error};
    bool ok = try_header(&reader, file);
    jpeg_destroy_decompress(&reader.jpeg);
    return ok;
}

/* Converts CMYK to RGB. Files hold inks as Adobe's programs write them, with 255 for none. */
static void inks_to_light(uint8_t *pixels, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const uint8_t *inks = pixels + i * (PICTURE_CHANNELS + 1);
        int unblackened = inks[PICTURE_CHANNELS];
        for (int channel = 0; channel < PICTURE_CHANNELS; channel++)
            pixels[i * PICTURE_CHANNELS + channel] = (uint8_t)((inks[channel] * unblackened + 127) / 255);
    }
}

static bool try_pixels(struct reader *reader, const struct image_file *file, uint8_t *pixels)
{
    struct jpeg_decompress_struct *jpeg = &reader->jpeg;
    if (setjmp(reader->escape))
        return false;
    start(reader, file);
    jpeg_read_header(jpeg, TRUE);
    CHECK((int32_t)jpeg->image_width == file->stored_size.width &&
          (int32_t)jpeg->image_height == file->stored_size.height);
    if (jpeg->out_color_space != JCS_CMYK)
        jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = pixels + (size_t)jpeg->output_scanline * jpeg->output_width * jpeg->output_components;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (jpeg->out_color_space == JCS_CMYK)
        inks_to_light(pixels, picture_area(file->stored_size));
    return true;
}

static bool decode(const struct image_file *file, uint8_t *pixels, struct error *error)
{
    struct reader reader = {.error = error};
    bool ok = try_pixels(&reader, file, pixels);
    jpeg_destroy_decompress(&reader.jpeg);
    return ok;
}

static bool recognizes(const uint8_t *bytes, size_t length)
{
    return length >= 3 && memcmp(bytes, "\xff\xd8\xff", 3) == 0;
}

const struct image_codec jpeg_codec = {"JPEG", recognizes, read_header, decode};
