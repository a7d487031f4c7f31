/* The items of a Responses request. Neighbouring reasoning, text and calls become one assistant's message. */
#include <stdlib.h>

#include "coordinator/api/fields.h"
#include "coordinator/api/response_store.h"
#include "coordinator/api/responses.h"

struct reader {
    struct responses_inference *self;
    struct conversation *conversation;
    struct error *error;
    cJSON *referred; /* the stored response that the last item_reference led to */
    char referred_id[RESPONSE_ID_DIGITS + sizeof RESPONSE_ID_PREFIX];
    size_t referred_bytes; /* of all that references have fetched or repeated */
};

static bool read_part(const struct reader *reader, const cJSON *part)
{
    const char *type = json_get_string(part, "type");
    if (!type)
        return FAIL(reader->error, "a content part is an object with a string in type");
    if (strcmp(type, "input_image") == 0)
        return (json_get(part, "image_url") ||
                FAIL(reader->error,
                     "input_image needs a data URL in image_url; this server keeps no files")) &&
               conversation_add_image(reader->conversation, json_get(part, "image_url"), reader->error);
    const char *key = strcmp(type, "refusal") == 0 ? "refusal" : "text";
    if (strcmp(type, key) != 0 && strcmp(type, "input_text") != 0 && strcmp(type, "output_text") != 0)
        return FAIL(reader->error, "content parts of type %.40s are not supported; send text or images",
                    type);
    if (!json_get_string(part, key))
        return FAIL(reader->error, "a part of type %s needs a string in %s", type, key);
    conversation_add_text(reader->conversation, json_get_string(part, key));
    return true;
}

static bool read_content(const struct reader *reader, const cJSON *item, const char *key)
{
    const cJSON *content = json_get(item, key);
    if (!content || !(cJSON_IsString(content) || cJSON_IsArray(content)))
        return FAIL(reader->error, "%s must be a string or a list of parts", key);
    if (cJSON_IsString(content))
        conversation_add_text(reader->conversation, content->valuestring);
    for (const cJSON *part = content->child; part; part = part->next)
        if (!read_part(reader, part))
            return false;
    return true;
}

static bool read_message(struct reader *reader, const cJSON *item)
{
    const cJSON *role = json_get(item, "role");
    if (field_is_word(role, "assistant"))
        conversation_resume(reader->conversation, "assistant");
    else if (field_is_word(role, "user") || field_is_word(role, "system") || field_is_word(role, "developer"))
        conversation_begin(reader->conversation, role->valuestring);
    else
        return FAIL(reader->error, "a message's role must be user, assistant, system or developer");
    return read_content(reader, item, "content");
}

/* Another server's reasoning comes encrypted, and at most its summary can be read. */
static bool read_reasoning(struct reader *reader, const cJSON *item)
{
    const cJSON *parts = json_get(item, field_is_empty(json_get(item, "content")) ? "summary" : "content");
    for (const cJSON *part = parts ? parts->child : NULL; part; part = part->next)
        if (json_get_string(part, "text"))
            conversation_add_reasoning(reader->conversation, json_get_string(part, "text"));
    return true;
}

static bool add_call(const struct reader *reader, const cJSON *item, const cJSON *arguments)
{
    const char *id = json_get_string(item, "call_id");
    const char *name = json_get_string(item, "name");
    if (!id || !name)
        return FAIL(reader->error, "a call needs strings in call_id and name");
    char *shown = responses_tool_name(json_get_string(item, "namespace"), name);
    bool ok = conversation_add_call(reader->conversation, id, shown, arguments, reader->error);
    free(shown);
    return ok;
}

static bool read_function_call(struct reader *reader, const cJSON *item)
{
    return add_call(reader, item, json_get(item, "arguments"));
}

static bool read_custom_call(struct reader *reader, const cJSON *item)
{
    const char *input = "";
    cJSON *arguments = cJSON_CreateObject();
    bool ok = json_read_string(item, "input", &input, reader->error) &&
              cJSON_AddStringToObject(arguments, "input", input) && add_call(reader, item, arguments);
    cJSON_Delete(arguments);
    return ok;
}

static bool read_output(struct reader *reader, const cJSON *item)
{
    const char *id = json_get_string(item, "call_id");
    if (!id)
        return FAIL(reader->error, "a call's output needs a string in call_id");
    conversation_begin_result(reader->conversation, id);
    return read_content(reader, item, "output");
}

static bool read_more_tools(struct reader *reader, const cJSON *item)
{
    return responses_read_tools(reader->self, reader->conversation, json_get(item, "tools"), reader->error);
}

/* The records of tools that another server ran. Those tools are left out of the prompt, and so are these. */
static bool is_hosted(const char *type)
{
    static const char *const kinds[] = {
        "web_search_",  "file_search_", "image_generation_", "code_interpreter_", "computer_",
        "local_shell_", "shell_",       "apply_patch_",      "tool_search_",      "mcp_"};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strncmp(type, kinds[i], strlen(kinds[i])) == 0)
            return true;
    return false;
}

static bool read_item(struct reader *reader, const cJSON *item)
{
    static const struct {
        const char *type;
        bool (*read)(struct reader *reader, const cJSON *item);
    } kinds[] = {
        {"message", read_message},
        {"reasoning", read_reasoning},
        {"function_call", read_function_call},
        {"custom_tool_call", read_custom_call},
        {"function_call_output", read_output},
        {"custom_tool_call_output", read_output},
        {"additional_tools", read_more_tools},
        {"tool_search_output", read_more_tools},
    };
    const char *type = "message";
    if (!cJSON_IsObject(item))
        return FAIL(reader->error, "an item must be an object");
    if (!json_read_string(item, "type", &type, reader->error))
        return false;
    if (reader->self->stores)
        json_write_value(api_next_item(&reader->self->history), item);
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(type, kinds[i].type) == 0)
            return kinds[i].read(reader, item);
    return is_hosted(type) || FAIL(reader->error, "items of type %.40s are not supported", type);
}

static cJSON *fetch(struct reader *reader, const char *id, enum stored_part part, size_t *bytes)
{
    const struct served_model *model = reader->conversation->model;
    struct buffer text = {0};
    if (!response_store_read(model->responses, (struct response_name){id, reader->self->owner}, part, &text,
                             reader->error)) {
        reader->self->inference.failure.status = HTTP_NOTFOUND;
        return NULL;
    }
    cJSON *parsed = api_parse(model, text.data, text.length, reader->error);
    *bytes += text.length;
    buffer_free(&text);
    return parsed;
}

/* A reference is a few bytes that stand for many, so all of them together may stand for no more than the
 * store holds. */
static bool read_reference(struct reader *reader, const char *id)
{
    const char *digits = id ? strchr(id, '_') : NULL;
    if (!digits || strlen(++digits) <= RESPONSE_ID_DIGITS)
        return FAIL(reader->error, "an item_reference needs the id of an item that this server has sent");
    char response_id[sizeof reader->referred_id] = RESPONSE_ID_PREFIX;
    memcpy(response_id + strlen(RESPONSE_ID_PREFIX), digits, RESPONSE_ID_DIGITS);
    if (strcmp(response_id, reader->referred_id) != 0) {
        cJSON_Delete(reader->referred);
        memcpy(reader->referred_id, response_id, sizeof response_id);
        if (!(reader->referred = fetch(reader, response_id, STORED_RESPONSE, &reader->referred_bytes)))
            return false;
    }
    cJSON *output = json_get(reader->referred, "output");
    cJSON *item = output->child;
    while (item && strcmp(json_get_string(item, "id"), id) != 0)
        item = item->next;
    if (!item)
        return FAIL(reader->error, "the item '%.100s' does not exist, or is referred to twice in a row", id);
    if (reader->referred_bytes > (size_t)reader->conversation->model->options.stored_response_bytes)
        return FAIL(reader->error,
                    "the references stand for more than all stored responses; refer to each item once");
    bool ok = read_item(reader, item);
    cJSON_Delete(cJSON_DetachItemViaPointer(output, item));
    return ok;
}

static bool read_items(struct reader *reader, const cJSON *items, const char *field)
{
    size_t index = 0;
    for (const cJSON *item = items->child; item; item = item->next, index++) {
        bool is_reference = field_is_word(json_get(item, "type"), "item_reference") ||
                            (!json_get(item, "type") && !json_get(item, "role") && json_get(item, "id"));
        if (!(is_reference ? read_reference(reader, json_get_string(item, "id")) : read_item(reader, item))) {
            error_prefix(reader->error, "%s[%zu]", field, index);
            return false;
        }
    }
    return true;
}

static bool read_previous(struct reader *reader, const char *id)
{
    cJSON *items = fetch(reader, id, STORED_HISTORY, &(size_t){0});
    if (!items)
        error_prefix(reader->error, "previous_response_id");
    bool ok = items && read_items(reader, items, "the previous response's items");
    cJSON_Delete(items);
    return ok;
}

static bool read_own(struct reader *reader, const cJSON *input)
{
    if (!input || cJSON_IsArray(input))
        return !input || read_items(reader, input, "input");
    if (!cJSON_IsString(input))
        return FAIL(reader->error, "input must be a string or a list of items");
    cJSON *message = cJSON_CreateObject();
    CHECK(cJSON_AddStringToObject(message, "role", "user") &&
          cJSON_AddItemReferenceToObject(message, "content", (cJSON *)input));
    bool ok = read_item(reader, message);
    cJSON_Delete(message);
    return ok;
}

bool responses_read_input(struct responses_inference *self, struct conversation *conversation,
                          const cJSON *body, struct error *error)
{
    struct reader reader = {self, conversation, .error = error};
    const char *previous = NULL;
    buffer_append_byte(&self->history, '[');
    bool ok = json_read_string(body, "previous_response_id", &previous, error) &&
              (!previous || read_previous(&reader, previous)) && read_own(&reader, json_get(body, "input"));
    cJSON_Delete(reader.referred);
    conversation_end(conversation);
    return ok && (conversation->messages->child || FAIL(error, "input is missing or empty"));
}
