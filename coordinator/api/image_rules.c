#include "coordinator/api/image_rules.h"

#include <string.h>

enum {
    DEFAULT_MAX_IMAGES = 16,
    MOST_IMAGES = 4096,
};

/* Reads vLLM's form: a count for each kind of input, alone or in an object. Kinds other than images are
 * refused anyway. */
static bool take_limits(struct image_rules *rules, const cJSON *limits, struct error *error)
{
    const cJSON *image = json_get(limits, "image");
    if (!cJSON_IsObject(limits))
        return FAIL(error, "it must be a JSON object such as {\"image\": 4}");
    return cJSON_IsObject(image)
               ? json_read_int32(image, "count", 0, MOST_IMAGES, &rules->max_images, error)
               : json_read_int32(limits, "image", 0, MOST_IMAGES, &rules->max_images, error);
}

static bool take_settings(struct image_rules *rules, const cJSON *settings, struct error *error)
{
    return image_processor_override(&rules->processor, settings, error);
}

static bool read_flag(struct image_rules *rules, const char *flag, const char *text,
                      bool (*take)(struct image_rules *, const cJSON *, struct error *), struct error *error)
{
    if (!text)
        return true;
    cJSON *value = json_parse(text, strlen(text), error);
    bool ok = value && take(rules, value, error);
    if (!ok)
        error_prefix(error, "%s", flag);
    cJSON_Delete(value);
    return ok;
}

bool image_rules_load(struct image_rules *rules, const char *folder, const struct tower_config *tower,
                      const struct chat_template *template, const struct api_options *options,
                      struct error *error)
{
    *rules = (struct image_rules){
        .max_images = DEFAULT_MAX_IMAGES,
        .max_pixels = options->limits.image_pixels,
        .max_tile_bytes = options->limits.tile_bytes,
        .template_takes_parts = template && strstr(chat_template_source(template), "image"),
    };
    return image_processor_load(&rules->processor, folder, tower, error) &&
           read_flag(rules, "--mm-processor-kwargs", options->image_settings, take_settings, error) &&
           read_flag(rules, "--limit-mm-per-prompt", options->limits.images, take_limits, error);
}
