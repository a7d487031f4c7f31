#include "coordinator/api/history_rewrites.h"

#include "coordinator/text/tools/argument_types.h"

/* Results mostly come in the order of their calls, so the search for one's call is short. It is bounded for
 * when they do not. */
#define FARTHEST_CALL 256

static const char *const reasoning_keys[] = {"reasoning_content", "thinking", "reasoning"};

static cJSON *first_message(const struct chat *chat)
{
    return json_get(chat->variables, "messages")->child;
}

static cJSON *function_of(cJSON *item)
{
    return json_get(item, "function") ? json_get(item, "function") : item;
}

static void set_id(const struct chat *chat, cJSON *object, const char *key, const char *name, size_t number)
{
    struct buffer id = {0};
    if (chat->model->format.calls.ids == IDS_NAMED)
        buffer_printf(&id, "functions.%s:%zu", name, number);
    else
        buffer_printf(&id, "call%05zx", number % 0x100000);
    json_set(object, key, cJSON_CreateString(id.data));
    buffer_free(&id);
}

/* The call with the result's id, or else `usual`. `*index` is that of `usual`, and becomes that of the call.
 */
static cJSON *find_call(const cJSON *calls, const cJSON *result, cJSON *usual, size_t *index)
{
    const char *id = json_get_string(result, "tool_call_id");
    const char *usual_id = json_get_string(usual, "id");
    if (!id || (usual_id && strcmp(id, usual_id) == 0))
        return usual;
    cJSON *call = calls ? calls->child : NULL;
    for (size_t i = 0; call && i < FARTHEST_CALL; call = call->next, i++) {
        if (json_get_string(call, "id") && strcmp(json_get_string(call, "id"), id) == 0) {
            *index = i;
            return call;
        }
    }
    return usual;
}

/* Gives new ids to the results from `result` on, and returns the next other message. The calls still have
 * their old ids, and will get the numbers from `first` on. */
static cJSON *rename_results(const struct chat *chat, const cJSON *calls, cJSON *result, size_t first)
{
    cJSON *usual = calls ? calls->child : NULL;
    for (size_t position = 0; message_has_role(result, "tool"); result = result->next, position++) {
        size_t index = position;
        cJSON *call = find_call(calls, result, usual, &index);
        const char *name = call ? json_get_string(function_of(call), "name") : "tool";
        set_id(chat, result, "tool_call_id", name, first + index);
        if (!json_get(result, "name"))
            json_set(result, "name", cJSON_CreateString(name));
        usual = usual ? usual->next : NULL;
    }
    return result;
}

bool rewrite_call_ids(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    size_t number = 0;
    for (cJSON *message = first_message(chat); message;) {
        cJSON *calls = chat_calls_of(message);
        bool is_result = message_has_role(message, "tool");
        changed |= calls || is_result;
        message = rename_results(chat, calls, is_result ? message : message->next, number);
        for (cJSON *call = calls ? calls->child : NULL; call; call = call->next)
            set_id(chat, call, "id", json_get_string(function_of(call), "name"), number++);
    }
    return changed;
}

/* Takes ownership of `value`. */
static bool fill_in(cJSON *object, const char *key, cJSON *value)
{
    bool is_missing = object && cJSON_IsObject(object) && !json_get(object, key);
    if (is_missing)
        json_set(object, key, value);
    else
        cJSON_Delete(value);
    return is_missing;
}

/* Templates know only single types by their usual names, so this is one of those that the schema allows. */
static const char *one_type_of(const cJSON *table, const char *key)
{
    unsigned types = argument_types_of(table, key);
    return type_name(types & TYPE_STRING ? TYPE_STRING : types & ~(unsigned)TYPE_NULL);
}

static bool complete_parameters(cJSON *parameters)
{
    bool changed = fill_in(parameters, "type", cJSON_CreateString("object"));
    changed |= fill_in(parameters, "properties", cJSON_CreateObject());
    changed |= fill_in(parameters, "required", cJSON_CreateArray());
    const cJSON *properties = json_get(parameters, "properties");
    cJSON *table = cJSON_CreateObject();
    argument_types_add(table, parameters);
    for (cJSON *property = properties ? properties->child : NULL; property; property = property->next) {
        changed |= fill_in(property, "description", cJSON_CreateString(""));
        if (property->string && !json_get(property, "type"))
            changed |= fill_in(property, "type", cJSON_CreateString(one_type_of(table, property->string)));
    }
    cJSON_Delete(table);
    return changed;
}

bool rewrite_complete_tools(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    const cJSON *tools = json_get(chat->variables, "tools");
    bool changed = false;
    for (cJSON *tool = tools ? tools->child : NULL; tool; tool = tool->next) {
        cJSON *function = function_of(tool);
        changed |= fill_in(tool, "type", cJSON_CreateString("function"));
        changed |= fill_in(function, "description", cJSON_CreateString(""));
        changed |= fill_in(function, "parameters", cJSON_CreateObject());
        changed |= complete_parameters(json_get(function, "parameters"));
    }
    return changed;
}

/* `convert` returns a call's new arguments, or NULL to keep them. */
static bool convert_arguments(struct chat *chat, cJSON *(*convert)(const cJSON *arguments))
{
    bool changed = false;
    for (cJSON *message = first_message(chat); message; message = message->next) {
        const cJSON *calls = chat_calls_of(message);
        for (cJSON *call = calls ? calls->child : NULL; call; call = call->next) {
            const cJSON *arguments = json_get(function_of(call), "arguments");
            cJSON *converted = arguments ? convert(arguments) : cJSON_CreateObject();
            if (converted)
                json_set(function_of(call), "arguments", converted);
            changed |= converted != NULL;
        }
    }
    return changed;
}

static cJSON *wrap_unless_object(const cJSON *arguments)
{
    if (cJSON_IsObject(arguments))
        return NULL;
    cJSON *object = cJSON_CreateObject();
    json_set(object, "arguments", cJSON_Duplicate(arguments, true));
    return object;
}

static cJSON *write_unless_text(const cJSON *arguments)
{
    if (cJSON_IsString(arguments))
        return NULL;
    struct buffer text = {0};
    json_write_value(&text, arguments);
    cJSON *string = cJSON_CreateString(text.data);
    buffer_free(&text);
    return string;
}

bool rewrite_damaged_arguments(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    return !chat->model->format.arguments_as_text && convert_arguments(chat, wrap_unless_object);
}

bool rewrite_arguments_as_text(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    return convert_arguments(chat, write_unless_text);
}

bool rewrite_add_empty_reasoning(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = first_message(chat); message; message = message->next) {
        bool lacks = message_has_role(message, "assistant");
        for (size_t i = 0; i < COUNT_OF(reasoning_keys); i++)
            lacks &= !json_get(message, reasoning_keys[i]);
        if (lacks)
            json_set(message, reasoning_keys[0], cJSON_CreateString(""));
        changed |= lacks;
    }
    return changed;
}

bool rewrite_text_into_reasoning(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = first_message(chat); message; message = message->next) {
        const char *text = json_get_string(message, "content");
        bool moved = false;
        for (size_t i = 0; i < COUNT_OF(reasoning_keys) && *text && chat_calls_of(message); i++) {
            const char *reasoning = json_get_string(message, reasoning_keys[i]);
            if (!reasoning || !*reasoning)
                continue;
            struct buffer joined = {0};
            buffer_printf(&joined, "%s\n\n%s", reasoning, text);
            json_set(message, reasoning_keys[i], cJSON_CreateString(joined.data));
            buffer_free(&joined);
            moved = true;
        }
        if (moved)
            json_set(message, "content", cJSON_CreateString(""));
        changed |= moved;
    }
    return changed;
}

static bool is_user_or_instruction(const cJSON *message)
{
    return message_has_role(message, "user") || message_is_instruction(message);
}

bool rewrite_user_into_result(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = first_message(chat); chat->joins_turns && message; message = message->next)
        if (message_has_role(message, "tool"))
            changed |= message_absorb(json_get(chat->variables, "messages"), message, is_user_or_instruction);
    return changed;
}
