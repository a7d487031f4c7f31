#include "coordinator/api/image_rules.h"

#include <string.h>

#include "base/log.h"
#include "model/tasks/traits.h"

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

static bool load(struct image_rules *rules, const char *folder, const struct tower_config *tower,
                 const struct api_options *options, struct error *error)
{
    struct image_processor *processor = &rules->processor;
    if (!read_flag(rules, "--limit-mm-per-prompt", options->limits.images, take_limits, error))
        return false;
    if (options->text_only)
        rules->refusal = "it was started with --language-model-only";
    else if (rules->max_images == 0)
        rules->refusal = "its --limit-mm-per-prompt allows 0 images";
    if (!image_processor_load(processor, rules->refusal ? NULL : folder, tower, error) ||
        !read_flag(rules, "--mm-processor-kwargs", options->image_settings, take_settings, error))
        return false;
    if (!rules->refusal && processor->family->needs_file && !processor->has_file)
        rules->refusal = "the model's folder has no preprocessor_config.json, and no image_processor in a "
                         "processor_config.json";
    if (processor->family->most_rows)
        processor->tower.most_rows = processor->family->most_rows(processor);
    return true;
}

bool image_rules_load(struct image_rules *rules, const char *folder, struct model_config *model,
                      const struct api_options *options, struct error *error)
{
    *rules = (struct image_rules){.max_images = DEFAULT_MAX_IMAGES,
                                  .max_pixels = options->limits.image_pixels,
                                  .max_tile_bytes = options->limits.tile_bytes};
    if (model->tower.kind && task_traits(&model->task)->takes_supplied_rows &&
        !load(rules, folder, &model->tower, options, error))
        return false;
    model->tower = rules->refusal ? (struct tower_config){0} : rules->processor.tower;
    return true;
}

const struct image_rules *image_rules_with_template(struct image_rules *rules,
                                                    const struct chat_template *template)
{
    const struct image_processor *processor = &rules->processor;
    rules->template_takes_parts = template && strstr(chat_template_source(template), "image");
    if (rules->refusal)
        log_info("this server takes no images: %s", rules->refusal);
    else if (processor->file_max_pixels)
        log_info("an image is scaled down to %d pixels; for the %d that the model's processor allows, give "
                 "max_pixels in --mm-processor-kwargs",
                 processor->max_pixels, processor->file_max_pixels);
    return processor->family ? rules : NULL;
}
