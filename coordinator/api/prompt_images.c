#include "coordinator/api/prompt_images.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

#include "base/base64.h"
#include "base/log.h"

#define EXAMPLE "data:image/png;base64,..."

/* The tile memory of all requests. A file of a hundred bytes may become tiles of many megabytes, which wait
 * in the queue. */
static _Atomic int64_t all_tile_bytes;

void prompt_images_free(struct prompt_images *images)
{
    all_tile_bytes -= images->tile_bytes;
    for (size_t i = 0; i < images->list.count; i++)
        buffer_free(&images->list.items[i].bytes);
    free(images->list.items);
    span_list_free(prompt_images_spans(images));
    *images = (struct prompt_images){0};
}

/* The media type is not looked at: clients often name the wrong one, and the bytes tell. */
static bool decode_data_url(const char *url, struct buffer *bytes, struct error *error)
{
    static const char mark[] = ";base64";
    const char *comma = strchr(url, ',');
    if (!comma || (size_t)(comma - url) < strlen(mark) ||
        strncasecmp(comma - strlen(mark), mark, strlen(mark)) != 0)
        return FAIL(error, "the image's data URL must be in base64, as in " EXAMPLE);
    return base64_decode(comma + 1, bytes) || FAIL(error, "the image's data URL is not valid base64");
}

static bool decode_source(const char *source, struct buffer *bytes, struct error *error)
{
    if (strncasecmp(source, "data:", strlen("data:")) == 0)
        return decode_data_url(source, bytes, error);
    return (base64_decode(source, bytes) && image_file_is_known(bytes->data, bytes->length)) ||
           FAIL(error,
                "this server fetches no URL and opens no file; send the JPEG, PNG or WebP image itself, "
                "as a data URL: " EXAMPLE);
}

bool prompt_images_add(struct prompt_images *images, const cJSON *source, struct error *error)
{
    const struct image_rules *rules = images->rules;
    if (!rules)
        return FAIL(error, "this model takes only text, not images");
    if (rules->refusal)
        return FAIL(error, "this server takes only text, not images: %s", rules->refusal);
    if (images->list.count == (size_t)rules->max_images)
        return FAIL(error, "the request has more than %d image%s; send fewer, or raise --limit-mm-per-prompt",
                    rules->max_images, rules->max_images == 1 ? "" : "s");
    if (!cJSON_IsString(source))
        return FAIL(error, "an image must be a string with a data URL, as in " EXAMPLE);
    ARRAY_PUSH(&images->list, (struct prompt_image){0});
    struct prompt_image *image = &images->list.items[images->list.count - 1];
    if (!decode_source(source->valuestring, &image->bytes, error) ||
        !image_file_open(&image->file, image->bytes.data, image->bytes.length, error))
        return false;
    struct picture_size size = image_file_size(&image->file);
    images->pixels += picture_area(size);
    return images->pixels <= (uint64_t)rules->max_pixels ||
           FAIL(error,
                "the image is %d x %d, which brings the request to %" PRIu64 " pixels; the limit is %d; send "
                "smaller images, or raise --max-image-pixels",
                size.width, size.height, images->pixels, rules->max_pixels);
}

bool prompt_images_expand(struct prompt_images *images, const cJSON *settings, struct buffer *text,
                          struct error *error)
{
    if (images->list.count == 0)
        return true;
    images->processor = images->rules->processor;
    if (settings && !image_processor_override(&images->processor, settings, error)) {
        error_prefix(error, "mm_processor_kwargs");
        return false;
    }
    const struct image_family *family = images->processor.family;
    size_t length = strlen(family->placeholder);
    const char *rest = buffer_text(text);
    const char *end = rest + text->length;
    struct buffer expanded = {0};
    size_t found = 0;
    for (const char *at; (at = memmem(rest, (size_t)(end - rest), family->placeholder, length)); found++) {
        buffer_append(&expanded, rest, (size_t)(at - rest));
        rest = at + length;
        struct prompt_image *image = found < images->list.count ? &images->list.items[found] : NULL;
        if (image && !family->expand(&images->processor, image_file_size(&image->file), &expanded,
                                     &images->demand, error)) {
            error_prefix(error, "image %zu of %zu", found + 1, images->list.count);
            buffer_free(&expanded);
            return false;
        }
    }
    buffer_append(&expanded, rest, (size_t)(end - rest));
    buffer_free(text);
    *text = expanded;
    return found == images->list.count ||
           FAIL(error,
                "the request has %zu image%s, but %s stands %zu times in the chat as its template prints it",
                images->list.count, images->list.count == 1 ? "" : "s", family->placeholder, found);
}

/* Gives each tile the next run of the image token. */
static bool place_tiles(struct prompt_images *images, const struct token_list *tokens, struct error *error)
{
    int32_t image_token = images->processor.tower.image_token;
    size_t placed = 0;
    int32_t run = 0;
    for (size_t i = 0; i < tokens->count && placed < images->tiles.count; i++) {
        struct span *tile = &images->tiles.items[placed];
        run = tokens->items[i] == image_token ? run + 1 : 0;
        if (run == tile->attachment->rows) {
            tile->first_position = (int32_t)i + 1 - run;
            placed++;
            run = 0;
        }
    }
    return placed == images->tiles.count ||
           FAIL(error,
                "the tokenizer does not make %s the model's image token, %d; it does not match the model",
                images->processor.family->placeholder, image_token);
}

static bool reserve_memory(struct prompt_images *images, struct error *error)
{
    int64_t bytes = images->demand.bytes;
    int64_t most = images->rules->max_tile_bytes;
    if (bytes > most)
        return FAIL(error,
                    "the images' tiles need %s; the limit is %s; send fewer, or raise --max-image-memory",
                    size_text((uint64_t)bytes).text, size_text((uint64_t)most).text);
    images->lacks_room = atomic_fetch_add(&all_tile_bytes, bytes) + bytes > most;
    if (images->lacks_room) {
        all_tile_bytes -= bytes;
        return FAIL(error, "the server holds too many images; try again, or raise --max-image-memory");
    }
    images->tile_bytes = bytes;
    return true;
}

/* Whether the prompt has just the tiles' image tokens: it has lost none, and its text has made none. */
static bool is_whole(const struct prompt_images *images, const struct token_list *tokens)
{
    int64_t missing = images->demand.tokens;
    for (size_t i = 0; i < tokens->count; i++)
        missing -= tokens->items[i] == images->processor.tower.image_token;
    return missing == 0;
}

bool prompt_images_cut(struct prompt_images *images, const struct token_list *tokens, struct error *error)
{
    if (images->list.count == 0)
        return true;
    if (!is_whole(images, tokens))
        return FAIL(error,
                    "the prompt lacks some tokens of an image: it was truncated, or the tokenizer does not "
                    "match the model; leave truncate_prompt_tokens out, or send fewer images");
    if (!reserve_memory(images, error))
        return false;
    for (size_t i = 0; i < images->list.count; i++) {
        struct prompt_image *image = &images->list.items[i];
        struct picture picture;
        if (!image_file_decode(&image->file, &picture, error)) {
            error_prefix(error, "image %zu of %zu", i + 1, images->list.count);
            return false;
        }
        buffer_free(&image->bytes);
        images->processor.family->cut(&images->processor, &picture, &images->tiles);
        free(picture.pixels);
    }
    return place_tiles(images, tokens, error);
}

void prompt_images_write_sizes(const struct prompt_images *images, struct buffer *out)
{
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < images->list.count; i++) {
        struct picture_size size = image_file_size(&images->list.items[i].file);
        buffer_printf(api_next_item(out), "[%d,%d]", size.width, size.height);
    }
    buffer_append_byte(out, ']');
}
