#include "coordinator/image/processor.h"

#include <stdlib.h>
#include <string.h>

static const struct image_family *const families[] = {
    [TOWER_IDEFICS3] = &idefics3_images, [TOWER_QWEN] = &qwen_images};

/* One number for all channels, or a list of three. */
static bool read_channels(const cJSON *value, double lowest, double *channels, struct error *error)
{
    bool is_list = cJSON_IsArray(value) && cJSON_GetArraySize(value) == PICTURE_CHANNELS;
    for (int i = 0; i < PICTURE_CHANNELS; i++) {
        channels[i] = cJSON_GetNumberValue(is_list ? cJSON_GetArrayItem(value, i) : value);
        if (!(channels[i] >= lowest && channels[i] <= UINT8_MAX))
            return FAIL(error, "%s must be a number from %g to 255, or a list of three", value->string,
                        lowest);
    }
    return true;
}

/* Settings that all families have. */
static bool read_setting(struct image_processor *processor, const cJSON *object, const char *name,
                         bool *known, struct error *error)
{
    const cJSON *value = json_get(object, name);
    enum picture_filter filter = processor->family->filter;
    *known = true;
    if (!value)
        return true;
    if (strcmp(name, "do_rescale") == 0)
        return json_read_bool(object, name, &processor->rescales, error);
    if (strcmp(name, "rescale_factor") == 0)
        return json_read_number(object, name, 0, 1, &processor->rescale_factor, error);
    if (strcmp(name, "do_normalize") == 0)
        return json_read_bool(object, name, &processor->normalizes, error);
    if (strcmp(name, "image_mean") == 0)
        return read_channels(value, 0, processor->mean, error);
    if (strcmp(name, "image_std") == 0)
        return read_channels(value, 0.01, processor->deviation, error);
    if (strcmp(name, "resample") == 0)
        return cJSON_GetNumberValue(value) == filter ||
               FAIL(error, "resample must be %d, the %s filter; no other is supported", filter,
                    filter == FILTER_LANCZOS ? "Lanczos" : "bicubic");
    if (strcmp(name, "do_resize") == 0)
        return cJSON_IsTrue(value) || FAIL(error, "do_resize must be true; set the resolution with size");
    *known = false;
    return processor->family->read_setting(processor, object, name, known, error);
}

static bool read_settings(struct image_processor *processor, const cJSON *object, bool refuses_others,
                          struct error *error)
{
    enum {
        MAX_SETTINGS = 256
    };
    if (!cJSON_IsObject(object) || cJSON_GetArraySize(object) > MAX_SETTINGS)
        return FAIL(error, "it must be a JSON object with at most %d members", MAX_SETTINGS);
    for (const cJSON *member = object->child; member; member = member->next) {
        bool known;
        if (!read_setting(processor, object, member->string, &known, error))
            return false;
        if (!known && refuses_others)
            return FAIL(error, "%.60s is not a setting of this model's image processor; see docs/images.md",
                        member->string);
    }
    return true;
}

/* `key` names the part of the file that has the settings, if that is not all of it. */
static bool read_file(struct image_processor *processor, const char *folder, const char *name,
                      const char *key, struct error *error)
{
    cJSON *root;
    if (!json_parse_optional_file(folder, name, &root, error))
        return false;
    const cJSON *settings = key ? json_get(root, key) : root;
    processor->has_file |= settings != NULL;
    bool ok = !settings || read_settings(processor, settings, false, error);
    if (!ok)
        error_prefix(error, "%s/%s", folder, name);
    cJSON_Delete(root);
    return ok;
}

bool image_processor_load(struct image_processor *processor, const char *folder,
                          const struct tower_config *tower, struct error *error)
{
    *processor = (struct image_processor){.family = families[tower->kind],
                                          .tower = *tower,
                                          .rescales = true,
                                          .normalizes = true,
                                          .rescale_factor = 1.0 / UINT8_MAX,
                                          .mean = {0.5, 0.5, 0.5},
                                          .deviation = {0.5, 0.5, 0.5}};
    processor->family->set_defaults(processor);
    if (!folder)
        return true;
    if (!read_file(processor, folder, "preprocessor_config.json", NULL, error) ||
        !read_file(processor, folder, "processor_config.json", "image_processor", error))
        return false;
    if (processor->family->bound_files)
        processor->family->bound_files(processor);
    return true;
}

bool image_processor_override(struct image_processor *processor, const cJSON *settings, struct error *error)
{
    return read_settings(processor, settings, true, error);
}

static int32_t rows_of(const struct tower_config *tower, struct picture_size size)
{
    return tower_groups_along(tower, size.width) * tower_groups_along(tower, size.height);
}

void image_processor_expand_tile(const struct image_processor *processor, struct picture_size size,
                                 struct buffer *text, struct image_demand *demand)
{
    int32_t rows = rows_of(&processor->tower, size);
    for (int32_t i = 0; i < rows; i++)
        buffer_append_string(text, processor->family->placeholder);
    demand->tiles++;
    demand->tokens += rows;
    demand->bytes += (int64_t)picture_area(size) * PICTURE_CHANNELS;
}

void image_processor_add_tile(const struct image_processor *processor, const struct picture *picture,
                              int32_t x, int32_t y, struct picture_size size, span_array *tiles)
{
    const struct tower_config *tower = &processor->tower;
    size_t row_bytes = (size_t)size.width * PICTURE_CHANNELS;
    size_t bytes = sizeof(struct link_tile) + size.height * row_bytes;
    struct link_tile *tile = memory_new(1, bytes);
    *tile = (struct link_tile){.width = size.width, .height = size.height};
    for (int i = 0; i < PICTURE_CHANNELS; i++) {
        double deviation = processor->normalizes ? processor->deviation[i] : 1;
        tile->scale[i] = (float)((processor->rescales ? processor->rescale_factor : 1) / deviation);
        tile->offset[i] = (float)(processor->normalizes ? -processor->mean[i] / deviation : 0);
    }
    for (int32_t row = 0; row < size.height; row++)
        memcpy((uint8_t *)(tile + 1) + row * row_bytes, picture_at(picture, x, y + row), row_bytes);
    int32_t columns = tower->tile_side ? 0 : tower_groups_along(tower, size.width);
    ARRAY_PUSH(tiles,
               (struct span){.attachment = attachment_of_tile(tile, bytes, rows_of(tower, size), columns)});
    free(tile);
}
