/* WebP through libwebp's animation decoder, to which a still picture is one frame. */
#include <string.h>
#include <webp/demux.h>

#include "coordinator/image/codec.h"

static bool read_header(struct image_file *file, struct error *error)
{
    WebPDemuxer *chunks = WebPDemux(&(WebPData){file->bytes, file->length});
    if (!chunks)
        return FAIL(error, "its chunks cannot be read");
    file->stored_size = (struct picture_size){(int32_t)WebPDemuxGetI(chunks, WEBP_FF_CANVAS_WIDTH),
                                              (int32_t)WebPDemuxGetI(chunks, WEBP_FF_CANVAS_HEIGHT)};
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(chunks, "EXIF", 1, &exif))
        image_file_take_exif(file, exif.chunk.bytes, exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
    WebPDemuxDelete(chunks);
    return true;
}

static bool decode(const struct image_file *file, uint8_t *pixels, struct error *error)
{
    WebPAnimDecoder *frames = WebPAnimDecoderNew(&(WebPData){file->bytes, file->length}, NULL);
    uint8_t *canvas;
    int timestamp;
    bool ok = frames && WebPAnimDecoderGetNext(frames, &canvas, &timestamp);
    if (ok)
        picture_flatten(pixels, canvas, picture_area(file->stored_size));
    WebPAnimDecoderDelete(frames);
    return ok || FAIL(error, "its pixels cannot be decoded");
}

static bool recognizes(const uint8_t *bytes, size_t length)
{
    return length >= 12 && memcmp(bytes, "RIFF", 4) == 0 && memcmp(bytes + 8, "WEBP", 4) == 0;
}

const struct image_codec webp_codec = {"WebP", recognizes, read_header, decode};
