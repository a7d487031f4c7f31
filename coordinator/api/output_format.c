#include "coordinator/api/output_format.h"

#include <string.h>

#include "coordinator/api/prompt.h"

#define MAX_TOOLS 1024
#define MAX_NAME_BYTES 256

/* The form that a request asks of an answer. */
struct answer {
    const struct served_model *model;
    const char *field; /* the field that asked for it; NULL if none did */
    enum grammar_answer kind;
    const cJSON *source;
    cJSON *parsed; /* the source, if it came as JSON text */
};

static bool is_word(const cJSON *value, const char *word)
{
    return cJSON_IsString(value) && strcmp(value->valuestring, word) == 0;
}

static bool set_answer(struct answer *answer, const char *field, enum grammar_answer kind,
                       const cJSON *source, struct error *error)
{
    if (answer->field)
        return FAIL(error, "%s and %s both give the answer's form; send only one", answer->field, field);
    *answer = (struct answer){answer->model, field, kind, source, NULL};
    if (kind != ANSWER_JSON_OBJECT && !source)
        return FAIL(error, "%s lacks its %s", field, kind == ANSWER_JSON_SCHEMA ? "schema" : "value");
    if (kind != ANSWER_JSON_SCHEMA || !cJSON_IsString(source))
        return true;
    answer->source = answer->parsed =
        api_parse(answer->model, source->valuestring, strlen(source->valuestring), error);
    if (!answer->parsed)
        error_prefix(error, "%s", field);
    return answer->parsed;
}

/* OpenAI's `response_format`, and TGI's forms of it, which have a `value`. */
static bool read_typed(struct answer *answer, const char *field, const cJSON *typed, struct error *error)
{
    const cJSON *type = json_get(typed, "type");
    const cJSON *value = json_get(typed, "value");
    if (!typed || is_word(type, "text") || (cJSON_IsObject(typed) && !typed->child))
        return true;
    if (is_word(type, "json_object") || is_word(type, "json")) {
        value = value ? value : json_get(typed, "schema");
        return set_answer(answer, field, value ? ANSWER_JSON_SCHEMA : ANSWER_JSON_OBJECT, value, error);
    }
    if (is_word(type, "json_schema"))
        return set_answer(answer, field, ANSWER_JSON_SCHEMA,
                          json_get(value ? value : json_get(typed, "json_schema"), "schema"), error);
    if (is_word(type, "regex"))
        return set_answer(answer, field, ANSWER_REGEX, value, error);
    return FAIL(error, "%s must be an object whose type is text, json_object, json_schema or regex", field);
}

static bool asks_nothing(const cJSON *value)
{
    return !value || cJSON_IsFalse(value) || is_word(value, "") || (cJSON_IsArray(value) && !value->child);
}

static bool read_answer(struct answer *answer, const cJSON *body, struct error *error)
{
    static const struct {
        const char *field;
        enum grammar_answer kind; /* ANSWER_NONE is not supported */
    } fields[] = {
        {"structured_outputs.json", ANSWER_JSON_SCHEMA},
        {"structured_outputs.json_object", ANSWER_JSON_OBJECT},
        {"structured_outputs.regex", ANSWER_REGEX},
        {"structured_outputs.choice", ANSWER_CHOICE},
        {"structured_outputs.grammar", ANSWER_NONE},
        {"structured_outputs.structural_tag", ANSWER_NONE},
        {"structured_outputs.whitespace_pattern", ANSWER_NONE},
        {"structured_outputs.disable_any_whitespace", ANSWER_NONE},
        {"structured_outputs.disable_additional_properties", ANSWER_NONE},
        {"structured_outputs_regex", ANSWER_REGEX},
        {"guided_json", ANSWER_JSON_SCHEMA},
        {"guided_regex", ANSWER_REGEX},
        {"guided_choice", ANSWER_CHOICE},
        {"guided_grammar", ANSWER_NONE},
        {"guided_whitespace_pattern", ANSWER_NONE},
        {"structural_tag", ANSWER_NONE},
    };
    const cJSON *structured = json_get(body, "structured_outputs");
    if (structured && !cJSON_IsObject(structured))
        return FAIL(error, "structured_outputs must be an object with json, json_object, regex or choice");
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const char *dot = strchr(fields[i].field, '.');
        const cJSON *value = dot ? json_get(structured, dot + 1) : json_get(body, fields[i].field);
        if (asks_nothing(value))
            continue;
        if (fields[i].kind == ANSWER_NONE)
            return FAIL(error, "%s is not supported; use a JSON schema, a regex or a choice without it",
                        fields[i].field);
        if (!set_answer(answer, fields[i].field, fields[i].kind, value, error))
            return false;
    }
    return read_typed(answer, "response_format", json_get(body, "response_format"), error);
}

struct tool_choice {
    bool none;
    bool required;
    const char *name; /* of the one tool to call */
};

static bool read_tool_choice(struct tool_choice *choice, const cJSON *value, struct error *error)
{
    const char *name = json_get_string(json_get(value, "function"), "name");
    *choice = (struct tool_choice){is_word(value, "none"), name || is_word(value, "required"), name};
    return !value || choice->none || choice->required || is_word(value, "auto") ||
           FAIL(error, "tool_choice must be auto, none, required, or {\"type\": \"function\", \"function\": "
                       "{\"name\": ...}}");
}

/* Sets `*strict` if the tool asks for its arguments to be enforced. */
static bool add_tool(cJSON *tools, const cJSON *tool, struct tool_choice choice, bool *strict,
                     struct error *error)
{
    const cJSON *function = json_get(tool, "function");
    const cJSON *parameters = json_get(function, "parameters");
    const char *name = json_get_string(function, "name");
    bool own_strict = false;
    if (json_get(tool, "type") && !is_word(json_get(tool, "type"), "function"))
        return FAIL(error, "only tools of type function are supported");
    if (!name || !*name || strlen(name) > MAX_NAME_BYTES)
        return FAIL(error, "function.name must be a string of 1 to %d bytes", MAX_NAME_BYTES);
    if (parameters && !cJSON_IsObject(parameters))
        return FAIL(error, "function.parameters must be a JSON schema object");
    if (!json_read_bool(function, "strict", &own_strict, error))
        return false;
    if (choice.name && strcmp(name, choice.name) != 0)
        return true;

    cJSON *entry = cJSON_CreateObject();
    CHECK(cJSON_AddItemToArray(tools, entry) && cJSON_AddStringToObject(entry, "name", name));
    *strict |= own_strict;
    if (!own_strict && !choice.required)
        return true;
    if (parameters) /* only the compilation reads this, and the body outlives it */
        CHECK(cJSON_AddItemReferenceToObject(entry, "parameters", (cJSON *)parameters));
    else
        CHECK(cJSON_AddObjectToObject(cJSON_AddObjectToObject(entry, "parameters"), "properties"));
    return true;
}

static bool list_tools(struct output_format *format, const cJSON *tools, struct tool_choice choice,
                       bool *strict, struct error *error)
{
    format->tools = cJSON_CreateArray();
    size_t index = 0;
    for (const cJSON *tool = tools ? tools->child : NULL; tool; tool = tool->next, index++) {
        if (index == MAX_TOOLS)
            return FAIL(error, "there are %d tools; the limit is %d", cJSON_GetArraySize(tools), MAX_TOOLS);
        if (!add_tool(format->tools, tool, choice, strict, error)) {
            error_prefix(error, "tools[%zu]", index);
            return false;
        }
    }
    if (!format->tools->child && choice.name)
        return FAIL(error, "tool_choice names the function '%.100s', which is not in tools", choice.name);
    return format->tools->child || FAIL(error, "tool_choice is required, but there are no tools");
}

/* Sets `*strict` if calls need a grammar even beside free text. */
static bool read_tools(struct output_format *format, const struct served_model *model, const cJSON *body,
                       struct answer *answer, bool *strict, struct error *error)
{
    const cJSON *tools = json_get(body, "tools");
    struct tool_choice choice;
    bool parallel = true;
    if (tools && !cJSON_IsArray(tools))
        return FAIL(error, "tools must be a list");
    if (!read_tool_choice(&choice, json_get(body, "tool_choice"), error) ||
        !json_read_bool(body, "parallel_tool_calls", &parallel, error))
        return false;
    if (choice.none || (asks_nothing(tools) && !choice.required))
        return true;
    if (!list_tools(format, tools, choice, strict, error))
        return false;
    if (model->syntax.calls == CALLS_NONE && !choice.required)
        return FAIL(error,
                    "tools cannot be left to this model's choice, because its chat template writes calls in "
                    "no known format; set tool_choice to required, none or a function, or start the server "
                    "with --tool-call-parser");

    /* Llama's format is bare JSON, which a grammar can force on any model. */
    format->syntax.calls = model->syntax.calls == CALLS_NONE ? CALLS_LLAMA3 : model->syntax.calls;
    format->syntax.one_call = !parallel || choice.name;
    format->syntax.calls_alone = answer->field;
    if (choice.required)
        *answer = (struct answer){.kind = ANSWER_NONE, .parsed = answer->parsed};
    return true;
}

static bool compile(struct output_format *format, const struct served_model *model,
                    const struct answer *answer, struct error *error)
{
    struct grammar_request request = {answer->kind, answer->source, format->tools, format->syntax};
    if (prompt_require_tokenizer(model, error))
        format->grammar = grammar_compile(model->grammars, &request, error);
    if (!format->grammar)
        error_prefix(error, "%s%s%s", answer->field ? answer->field : "",
                     answer->field && format->tools ? " or " : "", format->tools ? "tools" : "");
    for (cJSON *tool = format->tools ? format->tools->child : NULL; tool; tool = tool->next)
        cJSON_DeleteItemFromObjectCaseSensitive(tool, "parameters");
    return format->grammar;
}

bool output_format_read(struct output_format *format, const struct served_model *model, const cJSON *body,
                        const struct reply_start *chat, struct error *error)
{
    *format = (struct output_format){0};
    format->syntax.reasoning = chat ? chat->cursor.state : REASONING_NONE;
    struct answer answer = {.model = model};
    bool strict = false;
    bool ok = read_answer(&answer, body, error) &&
              (chat ? read_tools(format, model, body, &answer, &strict, error)
                    : asks_nothing(json_get(body, "tools")) ||
                          FAIL(error, "tools need messages; use /v1/chat/completions")) &&
              ((answer.kind == ANSWER_TEXT && !strict) || compile(format, model, &answer, error));
    cJSON_Delete(answer.parsed);
    /* A grammar writes whole marks, and after a closer in the prompt it starts with the answer itself. */
    if (format->grammar && answer.field && format->syntax.reasoning == REASONING_CLOSED)
        format->syntax.reasoning = REASONING_NONE;
    format->syntax.reasoning_matched = chat && !format->grammar ? chat->cursor.matched : 0;
    format->needs_special_tokens = ok && reply_syntax_needs_special_tokens(&format->syntax, model->tokenizer);
    return ok;
}

bool output_format_read_typed(struct output_format *format, const struct served_model *model,
                              const cJSON *grammar, struct error *error)
{
    *format = (struct output_format){0};
    struct answer answer = {.model = model};
    bool ok = read_typed(&answer, "grammar", grammar, error) &&
              (!answer.field || compile(format, model, &answer, error));
    cJSON_Delete(answer.parsed);
    return ok;
}

void output_format_free(struct output_format *format)
{
    grammar_release(format->grammar);
    cJSON_Delete(format->tools);
    *format = (struct output_format){0};
}
