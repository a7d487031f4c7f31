/* How a server takes images: the model's processor under --mm-processor-kwargs, and the limits. */
#pragma once

#include "coordinator/api/options.h"
#include "coordinator/image/processor.h"
#include "coordinator/text/jinja/chat_template.h"

struct image_rules {
    struct image_processor processor;
    int32_t max_images; /* these two for one conversation */
    int32_t max_pixels;
    int64_t max_tile_bytes;    /* for all requests together */
    bool template_takes_parts; /* a message's content as a list; otherwise it gets placeholders in a string */
};

/* For a model with a tower. `template` may be NULL. */
bool image_rules_load(struct image_rules *rules, const char *folder, const struct tower_config *tower,
                      const struct chat_template *template, const struct api_options *options,
                      struct error *error);
