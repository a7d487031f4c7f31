/* The images of one conversation, from the request to tiles. The functions are declared in the order of use,
 * and only the last decodes pixels, so a request that breaks a limit has cost little. A request must contain
 * an image's bytes: no URL is fetched and no file is opened. Runs on worker threads. */
#pragma once

#include "coordinator/api/api.h"
#include "coordinator/image/image_file.h"

struct prompt_image {
    struct buffer bytes; /* the encoded file; freed when it is decoded */
    struct image_file file;
};

/* Initialize it to all zeros but for `rules`. */
struct prompt_images {
    const struct image_rules *rules;  /* NULL refuses all images */
    struct image_processor processor; /* with the request's own settings applied */
    ARRAY(struct prompt_image) list;  /* in the order of the prompt */
    uint64_t pixels;
    struct image_demand demand;
    span_array tiles;
    int64_t tile_bytes; /* charged against --max-image-memory */
    bool lacks_room;    /* `prompt_images_cut` failed only because other requests hold that memory */
};

void prompt_images_free(struct prompt_images *images);

/* Adds an image from a JSON string that holds a data URL or bare base64. Fails past the limit on images. */
bool prompt_images_add(struct prompt_images *images, const cJSON *source, struct error *error);
/* Replaces each placeholder in the rendered chat with the text of its image's tokens. `settings` is the
 * request's mm_processor_kwargs, or NULL. */
bool prompt_images_expand(struct prompt_images *images, const cJSON *settings, struct buffer *text,
                          struct error *error);
/* Decodes the images, cuts them into tiles, and finds each tile's position among the prompt's tokens. */
bool prompt_images_cut(struct prompt_images *images, const struct token_list *tokens, struct error *error);

static inline struct span_list prompt_images_spans(const struct prompt_images *images)
{
    return (struct span_list){images->tiles.items, (int32_t)images->tiles.count};
}

/* Appends a JSON list of [width, height], upright and before any resizing. */
void prompt_images_write_sizes(const struct prompt_images *images, struct buffer *out);
