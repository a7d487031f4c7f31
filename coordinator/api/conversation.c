#include "coordinator/api/conversation.h"

#include "coordinator/api/fields.h"
#include "coordinator/api/message_content.h"

#define IMAGE_LEFT_OUT "[An image is left out here, since this model takes only text.]"

void conversation_init(struct conversation *conversation, const struct served_model *model)
{
    *conversation = (struct conversation){.model = model,
                                          .images.rules = model->images,
                                          .add_generation_prompt = true,
                                          .made = cJSON_CreateObject(),
                                          .limits = model->options.limits.json};
    conversation->messages = cJSON_AddArrayToObject(conversation->made, "messages");
}

void conversation_free(struct conversation *conversation)
{
    cJSON_Delete(conversation->made);
    prompt_images_free(&conversation->images);
    buffer_free(&conversation->text);
    buffer_free(&conversation->reasoning);
}

/* The wire has a call's arguments as JSON text; templates expect the object. Damaged text stays text. */
static bool parse_arguments(cJSON *function, struct json_limits *limits, struct error *error)
{
    const cJSON *arguments = json_get(function, "arguments");
    if (arguments && !cJSON_IsString(arguments))
        return true;
    const char *text = arguments ? arguments->valuestring : "";
    cJSON *parsed = *text ? json_parse_within(text, strlen(text), limits, error) : cJSON_CreateObject();
    if (parsed)
        json_set(function, "arguments", parsed);
    return parsed || limits->values_seen <= limits->values;
}

static bool prepare_calls(cJSON *message, struct json_limits *limits, struct error *error)
{
    const cJSON *calls = json_get(message, "tool_calls");
    if (!calls) /* a template may test only whether the key exists */
        cJSON_DeleteItemFromObjectCaseSensitive(message, "tool_calls");
    else if (!cJSON_IsArray(calls))
        return FAIL(error, "tool_calls must be a list");
    for (const cJSON *call = calls ? calls->child : NULL; call; call = call->next) {
        cJSON *function = json_get(call, "function");
        if (!json_get_string(function ? function : call, "name"))
            return FAIL(error, "each of tool_calls needs a string in function.name");
        if (function && !parse_arguments(function, limits, error))
            return false;
    }
    return true;
}

static bool prepare_message(struct conversation *conversation, cJSON *message, struct error *error)
{
    const cJSON *audio = json_get(message, "audio");
    return (json_get_string(message, "role") ||
            FAIL(error, "a message is an object with a string in role")) &&
           (field_is_empty(audio) || FAIL(error, "audio is not supported; leave it out")) &&
           message_content_join(message, &conversation->images, error) &&
           prepare_calls(message, &conversation->limits, error);
}

bool conversation_use_messages(struct conversation *conversation, cJSON *messages, struct error *error)
{
    if (!messages || !cJSON_IsArray(messages) || !messages->child)
        return FAIL(error, "messages must be a list with at least one message");
    conversation->messages = messages;
    size_t index = 0;
    for (cJSON *message = messages->child; message; message = message->next, index++) {
        if (!prepare_message(conversation, message, error)) {
            error_prefix(error, "messages[%zu]", index);
            return false;
        }
    }
    return true;
}

bool conversation_add_copy(struct conversation *conversation, const cJSON *message, struct error *error)
{
    conversation_end(conversation);
    cJSON *copy = cJSON_Duplicate(message, true);
    CHECK(cJSON_AddItemToArray(conversation->messages, copy));
    return prepare_message(conversation, copy, error);
}

void conversation_end(struct conversation *conversation)
{
    cJSON *message = conversation->open;
    if (!message)
        return;
    json_set(message, "content", cJSON_CreateString(buffer_text(&conversation->text)));
    if (conversation->reasoning.length > 0) /* chat_template.c offers it under the other names too */
        json_set(message, "reasoning", cJSON_CreateString(conversation->reasoning.data));
    buffer_truncate(&conversation->text, 0);
    buffer_truncate(&conversation->reasoning, 0);
    conversation->parts = 0;
    conversation->open = NULL;
}

void conversation_begin(struct conversation *conversation, const char *role)
{
    conversation_end(conversation);
    cJSON *message = conversation->open = cJSON_CreateObject();
    CHECK(cJSON_AddItemToArray(conversation->messages, message) &&
          cJSON_AddStringToObject(message, "role", role) && cJSON_AddStringToObject(message, "content", ""));
}

static bool is_open_as(const struct conversation *conversation, const char *role)
{
    return conversation->open && strcmp(json_get_string(conversation->open, "role"), role) == 0;
}

void conversation_resume(struct conversation *conversation, const char *role)
{
    if (!is_open_as(conversation, role))
        conversation_begin(conversation, role);
}

void conversation_begin_result(struct conversation *conversation, const char *call_id)
{
    conversation_begin(conversation, "tool");
    CHECK(cJSON_AddStringToObject(conversation->open, "tool_call_id", call_id));
}

void conversation_add_text(struct conversation *conversation, const char *text)
{
    if (is_open_as(conversation, "system") || is_open_as(conversation, "developer"))
        text = message_content_skip_billing(text);
    if (!*text)
        return;
    buffer_append_string(&conversation->text,
                         conversation->parts++ > 0 ? message_content_separator(&conversation->images) : "");
    buffer_append_string(&conversation->text, text);
}

/* An agent cannot take back a tool's result, so refusing one would refuse the rest of its session. */
bool conversation_add_image(struct conversation *conversation, const cJSON *source, struct error *error)
{
    const struct image_rules *rules = conversation->images.rules;
    bool is_left_out = is_open_as(conversation, "tool") && (!rules || rules->refusal);
    if (!is_left_out && !prompt_images_add(&conversation->images, source, error))
        return false;
    conversation_add_text(conversation, is_left_out ? IMAGE_LEFT_OUT : rules->processor.family->tag);
    return true;
}

void conversation_add_reasoning(struct conversation *conversation, const char *text)
{
    if (!*text)
        return;
    conversation_resume(conversation, "assistant");
    buffer_append_string(&conversation->reasoning, conversation->reasoning.length > 0 ? "\n" : "");
    buffer_append_string(&conversation->reasoning, text);
}

/* Adds {type, function: {name}} to the list, and returns its `function`. `id` may be NULL. */
static cJSON *add_function(cJSON *list, const char *id, const char *name)
{
    cJSON *item = cJSON_CreateObject();
    CHECK(cJSON_AddItemToArray(list, item) && (!id || cJSON_AddStringToObject(item, "id", id)) &&
          cJSON_AddStringToObject(item, "type", "function"));
    cJSON *function = cJSON_AddObjectToObject(item, "function");
    CHECK(cJSON_AddStringToObject(function, "name", name));
    return function;
}

bool conversation_add_call(struct conversation *conversation, const char *id, const char *name,
                           const cJSON *arguments, struct error *error)
{
    conversation_resume(conversation, "assistant");
    cJSON *calls = json_get(conversation->open, "tool_calls");
    cJSON *function =
        add_function(calls ? calls : cJSON_AddArrayToObject(conversation->open, "tool_calls"), id, name);
    if (arguments)
        json_set(function, "arguments", cJSON_Duplicate(arguments, true));
    return parse_arguments(function, &conversation->limits, error);
}

void conversation_add_tool(struct conversation *conversation, struct tool_definition tool)
{
    if (!conversation->tools)
        conversation->tools = cJSON_AddArrayToObject(conversation->made, "tools");
    cJSON *function = add_function(conversation->tools, NULL, tool.name);
    if (tool.description)
        json_set(function, "description", cJSON_CreateString(tool.description));
    if (tool.parameters)
        json_set(function, "parameters", cJSON_Duplicate(tool.parameters, true));
    if (tool.strict)
        json_set(function, "strict", cJSON_CreateTrue());
}

void conversation_allow_tool(struct conversation *conversation, const char *name)
{
    if (!conversation->callable)
        conversation->callable = cJSON_AddArrayToObject(conversation->made, "callable");
    CHECK(cJSON_AddItemToArray(conversation->callable, cJSON_CreateString(name)));
}

void conversation_set_effort(struct conversation *conversation, const char *effort)
{
    conversation->effort = effort;
    if (effort)
        conversation->thinking = strcmp(effort, "none") == 0 ? THINKING_OFF : THINKING_ON;
}

bool conversation_read_extras(struct conversation *conversation, const cJSON *body, struct error *error)
{
    conversation->variables = json_get(body, "chat_template_kwargs");
    conversation->image_settings = json_get(body, "mm_processor_kwargs");
    return !conversation->variables || cJSON_IsObject(conversation->variables) ||
           FAIL(error, "chat_template_kwargs must be an object");
}

/* Most templates call the switch for reasoning enable_thinking; DeepSeek's and Granite's call it thinking. */
enum thinking_switch conversation_thinking(const struct conversation *conversation)
{
    bool has_switch =
        json_get(conversation->variables, "enable_thinking") || json_get(conversation->variables, "thinking");
    return has_switch ? THINKING_DEFAULT : conversation->thinking;
}
