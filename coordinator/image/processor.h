/* The equivalent of a model's image processor in transformers: it gives the text that stands for an image in
 * a prompt, and cuts the image into the tiles that the vision tower takes. Any thread may call these. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/image/picture.h"
#include "coordinator/schedule/attachment.h"
#include "model/model_config.h"

/* Plain data, so that a request can change its own copy. */
struct image_processor {
    const struct image_family *family;
    struct tower_config tower;
    int32_t longest_edge;
    bool splits;
    bool rescales;
    bool normalizes;
    double rescale_factor;
    double mean[PICTURE_CHANNELS];
    double deviation[PICTURE_CHANNELS];
};

typedef ARRAY(struct span) span_array;

/* How one model family processes images. Each has a file in this folder, and a row in processor.c. */
struct image_family {
    const char *placeholder; /* what a chat template prints for an image */
    void (*set_defaults)(struct image_processor *processor);
    /* Reads a setting that is specific to the family. Sets `*known` if `name` is one. */
    bool (*read_setting)(struct image_processor *processor, const cJSON *object, const char *name,
                         bool *known, struct error *error);
    /* Appends what replaces the placeholder: text with a run of the image token for each tile. Returns the
     * number of tiles. */
    int32_t (*expand)(const struct image_processor *processor, struct picture_size size, struct buffer *text);
    /* Calls `image_processor_add_tile` for each tile, in the order of the runs. May change the picture. */
    void (*cut)(const struct image_processor *processor, struct picture *picture, span_array *tiles);
};

extern const struct image_family idefics3_images;

/* For a model with a vision tower: takes its family's defaults, then the settings in the folder's files. */
bool image_processor_load(struct image_processor *processor, const char *folder,
                          const struct tower_config *tower, struct error *error);
/* Applies a JSON object of settings, under transformers' names. Refuses unknown ones. */
bool image_processor_override(struct image_processor *processor, const cJSON *settings, struct error *error);

/* For a family's `cut`: adds the tile whose top left corner is at (x, y), with no prompt position yet. */
void image_processor_add_tile(const struct image_processor *processor, const struct picture *picture,
                              int32_t x, int32_t y, span_array *tiles);
