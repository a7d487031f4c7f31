/* The server's settings for images: the model's processor with --mm-processor-kwargs applied, and the
 * limits. */
#pragma once

#include "coordinator/api/options.h"
#include "coordinator/image/processor.h"
#include "coordinator/text/jinja/chat_template.h"

struct image_rules {
    struct image_processor processor;
    int32_t max_images; /* this and `max_pixels` apply to one conversation */
    int32_t max_pixels;
    int64_t max_tile_bytes; /* for all requests together */
    /* The template takes content as a list of parts, and not a string with placeholders. */
    bool template_takes_parts;
};

/* For a model with a vision tower. `template` may be NULL. */
bool image_rules_load(struct image_rules *rules, const char *folder, const struct tower_config *tower,
                      const struct chat_template *template, const struct api_options *options,
                      struct error *error);
