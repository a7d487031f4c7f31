#include "coordinator/api/output_format.h"

#include <string.h>

#include "base/numbers.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/prompt.h"
#include "coordinator/text/tools/argument_types.h"

static bool has_name(const cJSON *list, const char *name)
{
    const cJSON *item = list->child;
    while (item &&
           strcmp(cJSON_IsString(item) ? item->valuestring : json_get_string(item, "name"), name) != 0)
        item = item->next;
    return item;
}

/* Sets `*strict` if the tool asks for its arguments to be enforced. */
static bool add_tool(struct output_format *format, const struct conversation *conversation, const cJSON *tool,
                     bool *strict, struct error *error)
{
    const cJSON *function = json_get(tool, "function");
    const cJSON *parameters = json_get(function, "parameters");
    const char *name = json_get_string(function, "name");
    bool own_strict = false;
    if (json_get(tool, "type") && !field_is_word(json_get(tool, "type"), "function"))
        return FAIL(error, "only tools of type function are supported");
    if (!name || !*name || strlen(name) > OUTPUT_MAX_NAME_BYTES)
        return FAIL(error, "function.name must be a string of 1 to %d bytes", OUTPUT_MAX_NAME_BYTES);
    if (parameters && !cJSON_IsObject(parameters))
        return FAIL(error, "function.parameters must be a JSON schema object");
    if (!json_read_bool(function, "strict", &own_strict, error))
        return false;
    if (conversation->callable && !has_name(conversation->callable, name))
        return true;

    cJSON *entry = cJSON_CreateObject();
    CHECK(cJSON_AddItemToArray(format->tools, entry) && cJSON_AddStringToObject(entry, "name", name));
    if (format->syntax.calls->style == ARGUMENTS_TAGGED)
        argument_types_add(entry, parameters);
    *strict |= own_strict;
    if (!own_strict && conversation->tool_mode != TOOLS_REQUIRED)
        return true;
    if (parameters) /* only the compilation reads this, and the conversation outlives it */
        CHECK(cJSON_AddItemReferenceToObject(entry, "parameters", (cJSON *)parameters));
    else
        CHECK(cJSON_AddObjectToObject(cJSON_AddObjectToObject(entry, "parameters"), "properties"));
    return true;
}

static bool list_tools(struct output_format *format, const struct conversation *conversation, bool *strict,
                       struct error *error)
{
    format->tools = cJSON_CreateArray();
    size_t index = 0;
    for (const cJSON *tool = conversation->tools ? conversation->tools->child : NULL; tool;
         tool = tool->next, index++) {
        if (!add_tool(format, conversation, tool, strict, error)) {
            error_prefix(error, "tools[%zu]", index);
            return false;
        }
    }
    for (const cJSON *name = conversation->callable ? conversation->callable->child : NULL; name;
         name = name->next)
        if (!has_name(format->tools, name->valuestring))
            return FAIL(error, "tool_choice names the function '%.100s', which is not in tools",
                        name->valuestring);
    return format->tools->child || FAIL(error, "tool_choice is required, but there are no tools");
}

/* Sets `*strict` if calls need a grammar even beside free text. */
static bool read_tools(struct output_format *format, const struct conversation *conversation,
                       struct grammar_request *request, bool *strict, struct error *error)
{
    const struct reply_format *own = &conversation->model->format;
    bool is_required = conversation->tool_mode == TOOLS_REQUIRED;
    if (conversation->tool_mode == TOOLS_NONE ||
        (field_is_empty(conversation->tools) && !is_required && !conversation->callable))
        return true;
    format->syntax.calls = reply_format_calls_to_write(own);
    format->syntax.one_call = conversation->one_call;
    format->syntax.calls_alone = request->answer != ANSWER_TEXT;
    if (!list_tools(format, conversation, strict, error))
        return false;
    /* Only a grammar keeps the model from the tools that it sees, but may not call. */
    *strict |= conversation->callable != NULL;
    if (is_required)
        *request = (struct grammar_request){.answer = ANSWER_NONE};
    return reply_format_calls(own) || is_required ||
           FAIL(error,
                "tools cannot be left to this model's choice, because its chat template writes calls in "
                "no known format; set tool_choice to required, none or a function, or start the server "
                "with --tool-call-parser");
}

static bool compile(struct output_format *format, const struct answer_form *form,
                    struct grammar_request request, struct error *error)
{
    const char *field = request.answer == ANSWER_NONE ? NULL : form->field;
    request.tools = format->tools;
    request.syntax = format->syntax;
    if (prompt_require_tokenizer(form->model, error))
        format->grammar = grammar_compile(form->model->grammars, &request, error);
    if (!format->grammar)
        error_prefix(error, "%s%s%s", field ? field : "", field && format->tools ? " or " : "",
                     format->tools ? "tools" : "");
    /* A grammar writes whole marks, and after a closer in the prompt it starts with the answer itself. */
    if (field && format->syntax.reasoning.state == REASONING_CLOSED)
        format->syntax.reasoning.state = REASONING_NONE;
    format->syntax.reasoning.matched = 0;
    return format->grammar;
}

bool output_format_make(struct output_format *format, const struct answer_form *form,
                        const struct conversation *conversation, const struct reply_start *start,
                        struct error *error)
{
    const struct served_model *model = form->model;
    *format = (struct output_format){0};
    if (conversation)
        format->syntax = (struct reply_syntax){.reasoning = start->cursor, .text = &model->format.text};
    struct grammar_request request = {.answer = form->kind, .source = form->source};
    bool strict = false;
    bool ok = (!conversation || read_tools(format, conversation, &request, &strict, error)) &&
              ((request.answer == ANSWER_TEXT && !strict) || compile(format, form, request, error));
    for (cJSON *tool = format->tools ? format->tools->child : NULL; tool; tool = tool->next)
        cJSON_DeleteItemFromObjectCaseSensitive(tool, "parameters");
    format->needs_special_tokens = ok && reply_syntax_needs_special_tokens(&format->syntax, model->tokenizer);
    return ok;
}

void output_format_free(struct output_format *format)
{
    grammar_release(format->grammar);
    cJSON_Delete(format->tools);
    *format = (struct output_format){0};
}
