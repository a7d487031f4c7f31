/* The server's settings for images: the model's processor with --mm-processor-kwargs applied, and the
 * limits. */
#pragma once

#include "coordinator/api/options.h"
#include "coordinator/image/processor.h"
#include "coordinator/text/jinja/chat_template.h"

struct image_rules {
    struct image_processor processor; /* without a family if the model takes only text */
    const char *refusal;              /* NULL, or why the model's vision tower was left out */
    int32_t max_images;               /* this and `max_pixels` apply to one conversation */
    int32_t max_pixels;
    int64_t max_tile_bytes; /* for all requests together */
    /* The template takes content as a list of parts, and not a string with placeholders. */
    bool template_takes_parts;
};

/* Also fits the model's vision tower to the rules: it is sized for the largest image that they allow, or
 * taken out of the model if they allow none. */
bool image_rules_load(struct image_rules *rules, const char *folder, struct model_config *model,
                      const struct api_options *options, struct error *error);
/* Completes the rules, and returns them. NULL if the model takes only text. `template` may be NULL. */
const struct image_rules *image_rules_with_template(struct image_rules *rules,
                                                    const struct chat_template *template);
