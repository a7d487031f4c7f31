/* The images of one conversation, from the wire to tiles. The steps stand in order, and only the last decodes
 * a pixel, so a request that breaks a limit has cost little. A request only ever brings an image's bytes: no
 * URL is fetched and no file is opened. Worker threads. */
#pragma once

#include "coordinator/api/api.h"
#include "coordinator/image/image_file.h"

struct prompt_image {
    struct buffer bytes; /* until it is decoded */
    struct image_file file;
    int32_t tile_count;
};

/* Starts as all zeros but for `rules`. */
struct prompt_images {
    const struct image_rules *rules;  /* NULL refuses all */
    struct image_processor processor; /* with the request's own settings */
    ARRAY(struct prompt_image) list;  /* in the order of the prompt */
    uint64_t pixels;
    span_array tiles;
    int64_t tile_bytes; /* its share of --max-image-memory */
    bool lacks_room;    /* the cut failed only because of what other requests hold */
};

void prompt_images_free(struct prompt_images *images);

/* Adds an image from a JSON string that holds a data URL or bare base64, if the model takes one more. */
bool prompt_images_add(struct prompt_images *images, const cJSON *source, struct error *error);
/* Replaces each placeholder in the rendered chat with what stands for its image. `settings` is the request's
 * mm_processor_kwargs, or NULL. */
bool prompt_images_expand(struct prompt_images *images, const cJSON *settings, struct buffer *text,
                          struct error *error);
/* Decodes and cuts the images, and finds each tile's place among the prompt's tokens. */
bool prompt_images_cut(struct prompt_images *images, const struct token_list *tokens, struct error *error);

static inline struct span_list prompt_images_spans(const struct prompt_images *images)
{
    return (struct span_list){images->tiles.items, (int32_t)images->tiles.count};
}

/* Appends a JSON list of [width, height], upright and before any resizing. */
void prompt_images_write_sizes(const struct prompt_images *images, struct buffer *out);
