#include "coordinator/api/message_content.h"

#include <stdlib.h>

#include "coordinator/api/fields.h"

static const char *placeholder_of(const struct image_rules *rules)
{
    return rules->processor.family->placeholder;
}

/* OpenAI's `image_url.url`, Instill's two names for that, and the `image` or `url` of ms-swift and
 * transformers. */
static const cJSON *source_of(const cJSON *part, const char *type)
{
    static const char *const keys[] = {"url", "prompt_image_base64", "prompt_image_url"};
    const cJSON *holder = json_get(part, type) ? json_get(part, type) : part;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_get(holder, keys[i]))
            return json_get(holder, keys[i]);
    return holder;
}

static bool append_part(const cJSON *part, struct prompt_images *images, struct buffer *joined,
                        struct error *error)
{
    const char *type = json_get_string(part, "type");
    const char *text = cJSON_IsString(part) ? part->valuestring : json_get_string(part, "text");
    if (type && (strcmp(type, "image_url") == 0 || strcmp(type, "image") == 0)) {
        if (!prompt_images_add(images, source_of(part, type), error))
            return false;
        text = placeholder_of(images->rules);
    } else if (type && strcmp(type, "text") != 0) {
        return FAIL(error, "content parts of type %.40s are not supported; this model takes only text%s",
                    type, images->rules ? " and images" : "");
    }
    if (!text)
        return FAIL(error, "a text part needs a string in text");
    buffer_append_string(joined, text);
    return true;
}

/* Parts are joined by line breaks, as in vLLM, unless the template will get them apart again. */
bool message_content_join(cJSON *message, struct prompt_images *images, struct error *error)
{
    const cJSON *content = json_get(message, "content");
    if (cJSON_IsString(content))
        return true;
    if (content ? !cJSON_IsArray(content) : strcmp(json_get_string(message, "role"), "assistant") != 0)
        return FAIL(error, "content must be a string or a list of parts");
    const char *separator = images->rules && images->rules->template_takes_parts ? "" : "\n";
    struct buffer joined = {0};
    bool ok = true;
    for (const cJSON *part = content ? content->child : NULL; ok && part; part = part->next) {
        buffer_append_string(&joined, part == content->child ? "" : separator);
        ok = append_part(part, images, &joined, error);
    }
    if (ok)
        json_set(message, "content", cJSON_CreateString(buffer_text(&joined)));
    buffer_free(&joined);
    return ok;
}

static size_t count_placeholders(const cJSON *messages, const char *placeholder)
{
    size_t count = 0;
    for (const cJSON *message = messages->child; message; message = message->next)
        for (const char *at = json_get_string(message, "content"); (at = strstr(at, placeholder)); at++)
            count++;
    return count;
}

static void add_missing_placeholders(cJSON *messages, const char *placeholder, size_t wanted)
{
    cJSON *message = messages->child;
    while (message->next && strcmp(json_get_string(message, "role"), "user") != 0)
        message = message->next;
    struct buffer content = {0};
    for (size_t count = count_placeholders(messages, placeholder); count < wanted; count++)
        buffer_append_string(&content, placeholder);
    buffer_append_string(&content, json_get_string(message, "content"));
    json_set(message, "content", cJSON_CreateString(buffer_text(&content)));
    buffer_free(&content);
}

bool message_content_add_listed(cJSON *body, struct prompt_images *images, struct error *error)
{
    const cJSON *listed = json_get(body, "images");
    if (field_is_empty(listed))
        return true;
    if (images->list.count > 0)
        return FAIL(error, "there are images both in images and in the messages; send all in one of the two");
    bool several = cJSON_IsArray(listed);
    size_t index = 0;
    for (const cJSON *item = several ? listed->child : listed; item;
         item = several ? item->next : NULL, index++) {
        if (!prompt_images_add(images, item, error)) {
            error_prefix(error, "images[%zu]", index);
            return false;
        }
    }
    add_missing_placeholders(json_get(body, "messages"), placeholder_of(images->rules), images->list.count);
    return true;
}

static cJSON *add_part(cJSON *parts, const char *type)
{
    cJSON *part = cJSON_CreateObject();
    CHECK(cJSON_AddStringToObject(part, "type", type) && cJSON_AddItemToArray(parts, part));
    return part;
}

/* At least one part, since templates look at the first. */
static cJSON *split(const char *content, const char *placeholder)
{
    cJSON *parts = cJSON_CreateArray();
    char *copy = memory_duplicate_string(content);
    char *text = copy;
    for (char *at; (at = strstr(text, placeholder)); text = at + strlen(placeholder)) {
        *at = '\0';
        if (*text)
            CHECK(cJSON_AddStringToObject(add_part(parts, "text"), "text", text));
        add_part(parts, "image");
    }
    if (*text || !parts->child)
        CHECK(cJSON_AddStringToObject(add_part(parts, "text"), "text", text));
    free(copy);
    return parts;
}

void message_content_split_all(const struct image_rules *rules, cJSON *messages)
{
    for (cJSON *message = messages->child; message; message = message->next)
        json_set(message, "content", split(json_get_string(message, "content"), placeholder_of(rules)));
}

cJSON *message_content_create(const char *role, const cJSON *images, const char *text)
{
    cJSON *message = cJSON_CreateObject();
    CHECK(cJSON_AddStringToObject(message, "role", role));
    cJSON *parts = cJSON_AddArrayToObject(message, "content");
    for (const cJSON *image = images->child; image; image = image->next)
        json_set(add_part(parts, "image"), "image", cJSON_Duplicate(image, true));
    CHECK(cJSON_AddStringToObject(add_part(parts, "text"), "text", text));
    return message;
}
