#include "coordinator/api/message_content.h"

#include <stdlib.h>

#include "coordinator/api/fields.h"

/* What ms-swift writes for an image, whatever the model. */
#define LISTED_TAG "<image>"

const char *message_content_separator(const struct prompt_images *images)
{
    return images->rules && images->rules->template_takes_parts ? "" : "\n";
}

const char *message_content_skip_billing(const char *text)
{
    static const char start[] = "x-anthropic-billing-header";
    if (strncmp(text, start, strlen(start)) != 0)
        return text;
    text += strcspn(text, "\n");
    return text + strspn(text, "\n");
}

/* Removes the billing line from the start of a string, or of a list's first text part. */
static void drop_billing(cJSON *content)
{
    cJSON *first = cJSON_IsArray(content) ? content->child : NULL;
    cJSON *text = first ? json_get(first, "text") : content;
    if (!text || !cJSON_IsString(text))
        return;
    const char *rest = message_content_skip_billing(text->valuestring);
    if (first && !*rest && *text->valuestring)
        cJSON_Delete(cJSON_DetachItemViaPointer(content, first));
    else
        memmove(text->valuestring, rest, strlen(rest) + 1);
}

static const char *placeholder_of(const struct image_rules *rules)
{
    return rules->processor.family->tag;
}

const cJSON *message_content_image_source(const cJSON *holder)
{
    static const char *const keys[] = {"url", "prompt_image_base64", "prompt_image_url"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_get(holder, keys[i]))
            return json_get(holder, keys[i]);
    return holder;
}

static bool is_type(const cJSON *part, const char *type)
{
    const char *own = json_get_string(part, "type");
    return own && strcmp(own, type) == 0;
}

static bool append_part(const cJSON *part, struct prompt_images *images, struct buffer *joined,
                        struct error *error)
{
    const char *type = json_get_string(part, "type");
    const char *key = is_type(part, "refusal") ? "refusal" : "text";
    const char *text = cJSON_IsString(part) ? part->valuestring : json_get_string(part, key);
    if (is_type(part, "image_url") || is_type(part, "image")) {
        if (!prompt_images_add(
                images, message_content_image_source(json_get(part, type) ? json_get(part, type) : part),
                error))
            return false;
        text = placeholder_of(images->rules);
    } else if (type && !is_type(part, key) && !is_type(part, "input_text") && !is_type(part, "output_text")) {
        return FAIL(error, "content parts of type %.40s are not supported; this model takes only text%s",
                    type, images->rules && !images->rules->refusal ? " and images" : "");
    }
    if (!text)
        return FAIL(error, "a %s part needs a string in %s", key, key);
    buffer_append_string(joined, text);
    return true;
}

/* A thinking part holds a string, or, as Mistral has it, a list of text parts. A redacted one holds nothing
 * that this model could read. */
static bool append_thinking(const cJSON *part, struct buffer *reasoning, struct error *error)
{
    if (is_type(part, "redacted_thinking"))
        return true;
    const cJSON *thinking = json_get(part, "thinking");
    bool several = cJSON_IsArray(thinking);
    const cJSON *item = several ? thinking->child : thinking;
    for (; item; item = several ? item->next : NULL) {
        const char *text = cJSON_IsString(item) ? item->valuestring : json_get_string(item, "text");
        if (!text)
            break;
        buffer_printf(reasoning, "%s%s", reasoning->length > 0 ? "\n" : "", text);
    }
    return (thinking && !item) || FAIL(error, "a thinking part needs a string in thinking");
}

static bool join_parts(cJSON *message, const cJSON *parts, bool is_assistant, struct prompt_images *images,
                       struct error *error)
{
    const char *separator = message_content_separator(images);
    struct buffer joined = {0};
    struct buffer reasoning = {0};
    size_t count = 0;
    bool ok = true;
    for (const cJSON *part = parts ? parts->child : NULL; ok && part; part = part->next) {
        if (is_type(part, "thinking") || is_type(part, "redacted_thinking")) {
            ok = is_assistant ? append_thinking(part, &reasoning, error)
                              : FAIL(error, "only the assistant's messages may have thinking parts");
        } else {
            buffer_append_string(&joined, count++ ? separator : "");
            ok = append_part(part, images, &joined, error);
        }
    }
    if (ok)
        json_set(message, "content", cJSON_CreateString(buffer_text(&joined)));
    if (ok && reasoning.length > 0)
        json_set(message, "reasoning_content", cJSON_CreateString(reasoning.data));
    buffer_free(&joined);
    buffer_free(&reasoning);
    return ok;
}

/* OpenAI gives a refusal in a member of its own, which no template reads. */
static void take_refusal(cJSON *message)
{
    const char *refusal = json_get_string(message, "refusal");
    const char *content = json_get_string(message, "content");
    if (!refusal || strstr(content, refusal))
        return;
    struct buffer text = {0};
    buffer_printf(&text, "%s%s%s", content, *content ? "\n" : "", refusal);
    json_set(message, "content", cJSON_CreateString(text.data));
    buffer_free(&text);
}

bool message_content_join(cJSON *message, struct prompt_images *images, struct error *error)
{
    cJSON *content = json_get(message, "content");
    if (field_is_word(json_get(message, "role"), "system"))
        drop_billing(content);
    bool is_assistant = strcmp(json_get_string(message, "role"), "assistant") == 0;
    if (content ? !cJSON_IsArray(content) && !cJSON_IsString(content) : !is_assistant)
        return FAIL(error, "content must be a string or a list of parts");
    if (!cJSON_IsString(content) && !join_parts(message, content, is_assistant, images, error))
        return false;
    if (is_assistant)
        take_refusal(message);
    return true;
}

static size_t count_placeholders(const cJSON *messages, const char *placeholder)
{
    size_t count = 0;
    for (const cJSON *message = messages->child; message; message = message->next)
        for (const char *at = json_get_string(message, "content"); (at = strstr(at, placeholder)); at++)
            count++;
    return count;
}

static void replace_listed_tags(cJSON *messages, const char *placeholder)
{
    for (cJSON *message = messages->child; message; message = message->next) {
        struct buffer content = {0};
        const char *rest = json_get_string(message, "content");
        for (const char *at; (at = strstr(rest, LISTED_TAG)); rest = at + strlen(LISTED_TAG)) {
            buffer_append(&content, rest, (size_t)(at - rest));
            buffer_append_string(&content, placeholder);
        }
        buffer_append_string(&content, rest);
        json_set(message, "content", cJSON_CreateString(buffer_text(&content)));
        buffer_free(&content);
    }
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
    replace_listed_tags(json_get(body, "messages"), placeholder_of(images->rules));
    add_missing_placeholders(json_get(body, "messages"), placeholder_of(images->rules), images->list.count);
    return true;
}

static cJSON *add_part(cJSON *parts, const char *type)
{
    cJSON *part = cJSON_CreateObject();
    CHECK(cJSON_AddStringToObject(part, "type", type) && cJSON_AddItemToArray(parts, part));
    return part;
}

/* Gives at least one part, since templates look at the first. */
static cJSON *split(const char *content, const char *placeholder)
{
    cJSON *parts = cJSON_CreateArray();
    char *copy = memory_duplicate_string(content);
    char *text = copy;
    for (char *at; placeholder && (at = strstr(text, placeholder)); text = at + strlen(placeholder)) {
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
        json_set(message, "content",
                 split(json_get_string(message, "content"), rules ? placeholder_of(rules) : NULL));
}
