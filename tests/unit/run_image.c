/* For tests/e2e/test_image_files.py: reads an image file from standard input.
 *
 *   run_image                   writes its width and height as int32, then its pixels
 *   run_image MODEL SETTINGS    writes the pixels of each tile that the model's processor cuts */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "coordinator/image/image_file.h"
#include "coordinator/image/processor.h"

static bool write_tiles(struct picture *picture, const char *folder, const char *text, struct error *error)
{
    struct model_config model;
    struct generation_config generation;
    struct image_processor processor;
    cJSON *settings = json_parse(text, strlen(text), error);
    bool ok = settings && model_config_load(folder, &model, &generation, error) &&
              image_processor_load(&processor, folder, &model.tower, error) &&
              image_processor_override(&processor, settings, error);
    cJSON_Delete(settings);
    if (!ok)
        return false;

    struct buffer expansion = {0};
    span_array tiles = {0};
    struct image_demand promised = {0};
    if (!processor.family->expand(&processor, picture->size, &expansion, &promised, error))
        return false;
    processor.family->cut(&processor, picture, &tiles);
    CHECK(tiles.count == (size_t)promised.tiles);
    for (size_t i = 0; i < tiles.count; i++) {
        const struct attachment *tile = tiles.items[i].attachment;
        fwrite(tile->data + sizeof(struct link_tile), 1, tile->size - sizeof(struct link_tile), stdout);
    }
    span_list_free((struct span_list){tiles.items, (int32_t)tiles.count});
    buffer_free(&expansion);
    return true;
}

int main(int count, char **arguments)
{
    struct buffer bytes = {0};
    struct image_file file;
    struct picture picture = {0};
    struct error error;
    bool ok = file_read_text("/dev/stdin", &bytes, &error) &&
              image_file_open(&file, bytes.data, bytes.length, &error) &&
              image_file_decode(&file, &picture, &error);
    if (ok && count == 3) {
        ok = write_tiles(&picture, arguments[1], arguments[2], &error);
    } else if (ok) {
        fwrite(&picture.size, sizeof picture.size, 1, stdout);
        fwrite(picture.pixels, PICTURE_CHANNELS, picture_area(picture.size), stdout);
    }
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    free(picture.pixels);
    buffer_free(&bytes);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
