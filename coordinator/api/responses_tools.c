/* The tools of a Responses request. The model knows only functions, so a custom tool becomes one with a
 * single string, and a namespace's members get longer names. Tools that OpenAI's servers would run are left
 * out. */
#include <stdlib.h>

#include "coordinator/api/fields.h"
#include "coordinator/api/responses.h"

#define CUSTOM_PARAMETERS \
    "{\"type\":\"object\",\"properties\":{\"input\":{\"type\":\"string\"}},\"required\":[\"input\"]}"

char *responses_tool_name(const char *namespace, const char *name)
{
    struct buffer joined = {0};
    buffer_printf(&joined, "%s%s%s", namespace ? namespace : "", namespace ? NAMESPACE_JOINT : "", name);
    return buffer_release(&joined);
}

static void describe_input(const cJSON *tool, struct buffer *description)
{
    const cJSON *format = json_get(tool, "format");
    const char *syntax = json_get_string(format, "syntax");
    const char *definition = json_get_string(format, "definition");
    if (syntax && definition)
        buffer_printf(description, "%sThe text in `input` must match this %s grammar:\n%s",
                      description->length > 0 ? "\n\n" : "", syntax, definition);
}

static void note_renamed(struct responses_inference *self, const char *shown, const char *namespace,
                         const char *name, bool is_custom)
{
    cJSON *entry = cJSON_AddObjectToObject(self->renamed, shown);
    CHECK(cJSON_AddStringToObject(entry, "name", name) &&
          cJSON_AddBoolToObject(entry, "is_custom", is_custom) &&
          (!namespace || cJSON_AddStringToObject(entry, "namespace", namespace)));
}

/* `namespace` may be NULL. */
static bool read_callable(struct responses_inference *self, struct conversation *conversation,
                          const cJSON *tool, const char *namespace, struct error *error)
{
    bool is_custom = field_is_word(json_get(tool, "type"), "custom");
    const char *name = json_get_string(tool, "name");
    struct tool_definition definition = {.parameters = json_get(tool, "parameters")};
    if (!name || !*name)
        return FAIL(error, "a tool needs a string in name");
    if (!json_read_string(tool, "description", &definition.description, error) ||
        !json_read_bool(tool, "strict", &definition.strict, error) ||
        !field_check_object(tool, "parameters", error))
        return false;

    char *shown = responses_tool_name(namespace, name);
    struct buffer description = {0};
    cJSON *parameters = is_custom ? json_parse(CUSTOM_PARAMETERS, strlen(CUSTOM_PARAMETERS), error) : NULL;
    definition.name = shown;
    if (is_custom) {
        buffer_append_string(&description, definition.description ? definition.description : "");
        describe_input(tool, &description);
        definition = (struct tool_definition){shown, buffer_text(&description), parameters, false};
    }
    conversation_add_tool(conversation, definition);
    if (is_custom || namespace)
        note_renamed(self, shown, namespace, name, is_custom);
    cJSON_Delete(parameters);
    buffer_free(&description);
    free(shown);
    return true;
}

static bool is_callable(const cJSON *tool)
{
    return field_is_word(json_get(tool, "type"), "function") ||
           field_is_word(json_get(tool, "type"), "custom");
}

static bool read_list(struct responses_inference *self, struct conversation *conversation, const cJSON *tools,
                      const char *namespace, struct error *error)
{
    if (tools && !cJSON_IsArray(tools))
        return FAIL(error, "tools must be a list");
    size_t index = 0;
    for (const cJSON *tool = tools ? tools->child : NULL; tool; tool = tool->next, index++) {
        const char *name = json_get_string(tool, "name");
        bool ok = json_get_string(tool, "type") || FAIL(error, "a tool is an object with a string in type");
        if (is_callable(tool))
            ok = read_callable(self, conversation, tool, namespace, error);
        else if (!namespace && field_is_word(json_get(tool, "type"), "namespace"))
            ok = ((name && strlen(name) <= OUTPUT_MAX_NAME_BYTES) ||
                  FAIL(error, "a namespace needs a name of up to %d bytes", OUTPUT_MAX_NAME_BYTES)) &&
                 read_list(self, conversation, json_get(tool, "tools"), name, error);
        if (!ok) {
            error_prefix(error, "tools[%zu]", index);
            return false;
        }
    }
    return true;
}

bool responses_read_tools(struct responses_inference *self, struct conversation *conversation,
                          const cJSON *tools, struct error *error)
{
    return read_list(self, conversation, tools, NULL, error);
}

static bool allow(struct conversation *conversation, const cJSON *tool, struct error *error)
{
    const char *name = json_get_string(tool, "name");
    if (!name)
        return FAIL(error, "tool_choice needs a string in each tool's name");
    char *shown = responses_tool_name(json_get_string(tool, "namespace"), name);
    conversation_allow_tool(conversation, shown);
    free(shown);
    return true;
}

static bool read_mode(struct conversation *conversation, const cJSON *mode, struct error *error)
{
    conversation->tool_mode = field_is_word(mode, "required") ? TOOLS_REQUIRED
                              : field_is_word(mode, "none")   ? TOOLS_NONE
                                                              : TOOLS_AUTO;
    return !mode || conversation->tool_mode != TOOLS_AUTO || field_is_word(mode, "auto") ||
           FAIL(error, "tool_choice must be auto, none, required, or an object of type function, custom or "
                       "allowed_tools; this server runs no tool itself");
}

static bool read_allowed_tools(struct conversation *conversation, const cJSON *choice, struct error *error)
{
    const cJSON *tools = json_get(choice, "tools");
    if (!tools || !cJSON_IsArray(tools))
        return FAIL(error, "tool_choice of type allowed_tools needs a list in tools");
    for (const cJSON *tool = tools->child; tool; tool = tool->next)
        if (is_callable(tool) && !allow(conversation, tool, error))
            return false;
    if (!read_mode(conversation, json_get(choice, "mode"), error))
        return false;
    if (conversation->callable)
        return true;
    bool is_required = conversation->tool_mode == TOOLS_REQUIRED;
    conversation->tool_mode = TOOLS_NONE;
    return !is_required || FAIL(error, "tool_choice is required, but allows no function or custom tool");
}

bool responses_read_tool_choice(struct conversation *conversation, const cJSON *body, struct error *error)
{
    const cJSON *choice = json_get(body, "tool_choice");
    bool parallel = true;
    if (!json_read_bool(body, "parallel_tool_calls", &parallel, error))
        return false;
    conversation->one_call = !parallel || is_callable(choice);
    if (field_is_word(json_get(choice, "type"), "allowed_tools"))
        return read_allowed_tools(conversation, choice, error);
    if (!is_callable(choice))
        return read_mode(conversation, choice, error);
    conversation->tool_mode = TOOLS_REQUIRED;
    return allow(conversation, choice, error);
}
