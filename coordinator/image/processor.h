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
    bool has_file;        /* the model's folder has the settings */
    int32_t longest_edge; /* these two are Idefics3's */
    bool splits;
    int32_t min_pixels; /* and these three Qwen's */
    int32_t max_pixels;
    int32_t file_max_pixels; /* what the folder allows, if `max_pixels` was lowered from that; else 0 */
    bool rescales;
    bool normalizes;
    double rescale_factor;
    double mean[PICTURE_CHANNELS];
    double deviation[PICTURE_CHANNELS];
};

typedef ARRAY(struct span) span_array;

/* What images will come to, as their sizes tell. */
struct image_demand {
    int64_t tiles;
    int64_t tokens; /* the image tokens */
    int64_t bytes;  /* of the tiles' pixels */
};

/* How one model family processes images. Each has a file in this folder, and a row in processor.c. */
struct image_family {
    const char *tag;         /* what a chat template prints for an image */
    const char *placeholder; /* the part of that which `expand` replaces */
    enum picture_filter filter;
    bool needs_file; /* a folder without the processor's settings is one for text */
    void (*set_defaults)(struct image_processor *processor);
    /* NULL, or changes what the folder's files have said. */
    void (*bound_files)(struct image_processor *processor);
    /* NULL, or the most rows that these settings give a tile, if tiles differ in size. */
    int32_t (*most_rows)(const struct image_processor *processor);
    /* Reads a setting that is specific to the family. Sets `*known` if `name` is one. */
    bool (*read_setting)(struct image_processor *processor, const cJSON *object, const char *name,
                         bool *known, struct error *error);
    /* Appends what replaces the placeholder: text with a run of the image token for each tile. Adds to
     * `demand`. Fails if the model cannot take such a picture. */
    bool (*expand)(const struct image_processor *processor, struct picture_size size, struct buffer *text,
                   struct image_demand *demand, struct error *error);
    /* Calls `image_processor_add_tile` for each tile, in the order of the runs. May change the picture. */
    void (*cut)(const struct image_processor *processor, struct picture *picture, span_array *tiles);
};

extern const struct image_family idefics3_images;
extern const struct image_family qwen_images;

/* For a model with a vision tower: takes its family's defaults, then the settings in the folder's files,
 * unless `folder` is NULL. */
bool image_processor_load(struct image_processor *processor, const char *folder,
                          const struct tower_config *tower, struct error *error);
/* Applies a JSON object of settings, under transformers' names. Refuses unknown ones. */
bool image_processor_override(struct image_processor *processor, const cJSON *settings, struct error *error);

/* For a family's `expand`: appends the image tokens of a tile, and adds it to `demand`. */
void image_processor_expand_tile(const struct image_processor *processor, struct picture_size size,
                                 struct buffer *text, struct image_demand *demand);
/* For a family's `cut`: adds the tile whose top left corner is at (x, y), with no prompt position yet. */
void image_processor_add_tile(const struct image_processor *processor, const struct picture *picture,
                              int32_t x, int32_t y, struct picture_size size, span_array *tiles);
