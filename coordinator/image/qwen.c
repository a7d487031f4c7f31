/* Qwen3-VL and Qwen3.5. A picture is one tile. Each side is rounded to whole groups of patches, and the
 * picture is scaled only if its area would then lie outside the processor's bounds. */
#include <math.h>
#include <string.h>

#include "coordinator/image/processor.h"

enum {
    MOST_ASPECT = 200
};

static int32_t group_side_pixels(const struct image_processor *processor)
{
    return processor->tower.patch_side * processor->tower.group_side;
}

static int32_t pixels_of_patches(const struct image_processor *processor, int64_t patches)
{
    return (int32_t)MIN(patches * processor->tower.patch_side * processor->tower.patch_side, INT32_MAX);
}

/* Those of transformers' Qwen2VLImageProcessor. */
static void set_defaults(struct image_processor *processor)
{
    static const double mean[PICTURE_CHANNELS] = {0.48145466, 0.4578275, 0.40821073};
    static const double deviation[PICTURE_CHANNELS] = {0.26862954, 0.26130258, 0.27577711};
    memcpy(processor->mean, mean, sizeof mean);
    memcpy(processor->deviation, deviation, sizeof deviation);
    processor->min_pixels = 56 * 56;
    processor->max_pixels = 28 * 28 * 1280;
}

static void bound_files(struct image_processor *processor)
{
    int32_t usual = pixels_of_patches(processor, TOWER_USUAL_PATCHES);
    if (processor->max_pixels > usual) {
        processor->file_max_pixels = processor->max_pixels;
        processor->max_pixels = usual;
    }
}

/* A picture that is scaled up has its sides rounded up, and a thin one is always one group thick. */
static int32_t most_rows(const struct image_processor *processor)
{
    double group = pow(group_side_pixels(processor), 2);
    double least = processor->min_pixels / group;
    double grown = least + sqrt(least * MOST_ASPECT) + sqrt(least / MOST_ASPECT) + 1;
    double most = fmax(fmax(processor->max_pixels / group, grown), MOST_ASPECT);
    return (int32_t)fmin(most, (double)TOWER_MAX_PATCHES / tower_group_patches(&processor->tower));
}

static bool read_bounds(struct image_processor *processor, const cJSON *object, const char *least,
                        const char *most, struct error *error)
{
    if (json_get(object, most))
        processor->file_max_pixels = 0;
    return json_read_int32(object, least, 1, pixels_of_patches(processor, TOWER_MAX_PATCHES),
                           &processor->min_pixels, error) &&
           json_read_int32(object, most, 1, INT32_MAX, &processor->max_pixels, error);
}

/* Despite their names, the edges are areas. Older files have the other pair of names in `size` too. */
static bool read_size(struct image_processor *processor, const cJSON *size, struct error *error)
{
    if (!json_get(size, "shortest_edge") && !json_get(size, "longest_edge") && !json_get(size, "max_pixels"))
        return FAIL(error, "size must be an object such as {\"shortest_edge\": %d, \"longest_edge\": %d}",
                    processor->min_pixels, processor->max_pixels);
    if (read_bounds(processor, size, "min_pixels", "max_pixels", error) &&
        read_bounds(processor, size, "shortest_edge", "longest_edge", error))
        return true;
    error_prefix(error, "size");
    return false;
}

static bool read_setting(struct image_processor *processor, const cJSON *object, const char *name,
                         bool *known, struct error *error)
{
    const struct {
        const char *name;
        int32_t value;
    } fixed[] = {{"patch_size", processor->tower.patch_side},
                 {"temporal_patch_size", processor->tower.frames},
                 {"merge_size", processor->tower.group_side}};
    *known = true;
    for (size_t i = 0; i < COUNT_OF(fixed); i++)
        if (strcmp(name, fixed[i].name) == 0)
            return cJSON_GetNumberValue(json_get(object, name)) == fixed[i].value ||
                   FAIL(error, "%s must be %d, as the model's vision_config says", name, fixed[i].value);
    bool is_size = strcmp(name, "size") == 0;
    *known = is_size || strcmp(name, "min_pixels") == 0 || strcmp(name, "max_pixels") == 0;
    /* These two overrule `size`, in whichever order they stand. */
    return !*known || ((!is_size || read_size(processor, json_get(object, name), error)) &&
                       read_bounds(processor, object, "min_pixels", "max_pixels", error));
}

/* The arithmetic is in the order of transformers', in which a half rounds to the even side. */
static struct picture_size resized(const struct image_processor *processor, struct picture_size size)
{
    double unit = group_side_pixels(processor);
    double area = (double)picture_area(size);
    double columns = nearbyint(size.width / unit);
    double rows = nearbyint(size.height / unit);
    if (columns * rows * unit * unit > processor->max_pixels) {
        double shrink = sqrt(area / processor->max_pixels);
        columns = fmax(floor(size.width / shrink / unit), 1);
        rows = fmax(floor(size.height / shrink / unit), 1);
    } else if (columns * rows * unit * unit < processor->min_pixels) {
        double growth = sqrt(processor->min_pixels / area);
        columns = ceil(size.width * growth / unit);
        rows = ceil(size.height * growth / unit);
    }
    return (struct picture_size){(int32_t)(columns * unit), (int32_t)(rows * unit)};
}

static bool expand(const struct image_processor *processor, struct picture_size size, struct buffer *text,
                   struct image_demand *demand, struct error *error)
{
    if (MAX(size.width, size.height) > (int64_t)MOST_ASPECT * MIN(size.width, size.height))
        return FAIL(error, "the image is %d x %d; one side may be at most %d times the other", size.width,
                    size.height, MOST_ASPECT);
    struct picture_size tile = resized(processor, size);
    size_t unit = (size_t)group_side_pixels(processor);
    size_t rows = picture_area(tile) / (unit * unit);
    if (rows > (size_t)processor->tower.most_rows)
        return FAIL(error,
                    "the image would be resized to %d x %d, which is %zu tokens; the limit is %d; ask for "
                    "fewer pixels, or raise max_pixels in --mm-processor-kwargs",
                    tile.width, tile.height, rows, processor->tower.most_rows);
    image_processor_expand_tile(processor, tile, text, demand);
    return true;
}

static void cut(const struct image_processor *processor, struct picture *picture, span_array *tiles)
{
    picture_resize(picture, resized(processor, picture->size), FILTER_BICUBIC);
    image_processor_add_tile(processor, picture, 0, 0, picture->size, tiles);
}

const struct image_family qwen_images = {
    .tag = "<|vision_start|><|image_pad|><|vision_end|>",
    .placeholder = "<|image_pad|>",
    .filter = FILTER_BICUBIC,
    .needs_file = true,
    .set_defaults = set_defaults,
    .bound_files = bound_files,
    .most_rows = most_rows,
    .read_setting = read_setting,
    .expand = expand,
    .cut = cut,
};
