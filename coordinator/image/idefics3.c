/* Idefics3 and SmolVLM. A picture is scaled until its longer side is `longest_edge`, stretched to a whole
 * number of tiles, and shown tile by tile and then once more, shrunk to one. The sizes are worked out in
 * doubles and truncated as in transformers, since a pixel more may mean a row of tiles more. */
#include <string.h>

#include "coordinator/image/processor.h"

#define FENCE "<fake_token_around_image>"
#define IMAGE_TOKEN "<image>"

enum {
    DEFAULT_TILES_ALONG = 4,
    LONGEST_EDGE_OF_ALL = 4096,
    MOST_TILES_ALONG = 32,
};

static void set_defaults(struct image_processor *processor)
{
    processor->longest_edge = MIN(DEFAULT_TILES_ALONG * processor->tower.tile_side, LONGEST_EDGE_OF_ALL);
    processor->splits = true;
}

static bool read_edge(const cJSON *object, const char *name, int32_t lowest, int32_t highest, int32_t *edge,
                      struct error *error)
{
    const cJSON *size = json_get(object, name);
    if (!json_get(size, "longest_edge"))
        return FAIL(error, "%s must be an object such as {\"longest_edge\": %d}", name, *edge);
    if (json_read_int32(size, "longest_edge", lowest, highest, edge, error))
        return true;
    error_prefix(error, "%s", name);
    return false;
}

static bool read_setting(struct image_processor *processor, const cJSON *object, const char *name,
                         bool *known, struct error *error)
{
    int32_t side = processor->tower.tile_side;
    *known = true;
    if (strcmp(name, "do_image_splitting") == 0)
        return json_read_bool(object, name, &processor->splits, error);
    if (strcmp(name, "size") == 0)
        return read_edge(object, name, 1, MIN(MOST_TILES_ALONG * side, LONGEST_EDGE_OF_ALL),
                         &processor->longest_edge, error);
    if (strcmp(name, "max_image_size") == 0)
        return read_edge(object, name, side, side, &side, error);
    *known = false;
    return true;
}

/* The shorter side that keeps the shape of `size` when the longer one becomes `longer`. */
static int32_t shorter_side(struct picture_size size, int32_t longer)
{
    double aspect = (double)size.width / size.height;
    return (int32_t)(size.width >= size.height ? longer / aspect : longer * aspect);
}

static struct picture_size lying_like(struct picture_size size, int32_t longer, int32_t shorter)
{
    return size.width >= size.height ? (struct picture_size){longer, shorter}
                                     : (struct picture_size){shorter, longer};
}

static struct picture_size scaled_size(const struct image_processor *processor, struct picture_size size)
{
    int32_t shorter = shorter_side(size, processor->longest_edge);
    return lying_like(size, processor->longest_edge, MAX(ROUND_UP(shorter, 2), 1));
}

static struct picture_size tiled_size(const struct image_processor *processor, struct picture_size scaled)
{
    int32_t side = processor->tower.tile_side;
    if (!processor->splits)
        return (struct picture_size){side, side};
    int32_t longer = ROUND_UP(MAX(scaled.width, scaled.height), side);
    return lying_like(scaled, longer, ROUND_UP(MAX(shorter_side(scaled, longer), 1), side));
}

/* Columns and rows of tiles; none where one tile holds the whole picture. */
static struct picture_size grid_of(const struct image_processor *processor, struct picture_size tiled)
{
    struct picture_size grid = {tiled.width / processor->tower.tile_side,
                                tiled.height / processor->tower.tile_side};
    return picture_area(grid) > 1 ? grid : (struct picture_size){0};
}

static struct picture_size tile_size(const struct image_processor *processor)
{
    return (struct picture_size){processor->tower.tile_side, processor->tower.tile_side};
}

static bool expand(const struct image_processor *processor, struct picture_size size, struct buffer *text,
                   struct image_demand *demand, struct error *error)
{
    (void)error;
    struct picture_size grid = grid_of(processor, tiled_size(processor, scaled_size(processor, size)));
    for (int32_t row = 1; row <= grid.height; row++) {
        for (int32_t column = 1; column <= grid.width; column++) {
            buffer_printf(text, FENCE "<row_%d_col_%d>", row, column);
            image_processor_expand_tile(processor, tile_size(processor), text, demand);
        }
        buffer_append_string(text, row < grid.height ? "\n" : "\n\n");
    }
    buffer_append_string(text, FENCE "<global-img>");
    image_processor_expand_tile(processor, tile_size(processor), text, demand);
    buffer_append_string(text, FENCE);
    return true;
}

static void cut(const struct image_processor *processor, struct picture *picture, span_array *tiles)
{
    int32_t side = processor->tower.tile_side;
    picture_resize(picture, scaled_size(processor, picture->size), FILTER_LANCZOS);
    picture_resize(picture, tiled_size(processor, picture->size), FILTER_LANCZOS);
    struct picture_size grid = grid_of(processor, picture->size);
    for (int32_t row = 0; row < grid.height; row++)
        for (int32_t column = 0; column < grid.width; column++)
            image_processor_add_tile(processor, picture, column * side, row * side, tile_size(processor),
                                     tiles);
    picture_resize(picture, tile_size(processor), FILTER_LANCZOS);
    image_processor_add_tile(processor, picture, 0, 0, picture->size, tiles);
}

const struct image_family idefics3_images = {
    .tag = IMAGE_TOKEN,
    .placeholder = IMAGE_TOKEN,
    .filter = FILTER_LANCZOS,
    .set_defaults = set_defaults,
    .read_setting = read_setting,
    .expand = expand,
    .cut = cut,
};
