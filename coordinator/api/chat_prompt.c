#include "coordinator/api/chat_prompt.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/api/chat_fit.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/message_content.h"

/* The wire has a tool call's arguments as JSON text; templates expect the object. */
static bool parse_tool_arguments(cJSON *message, struct json_limits *limits, struct error *error)
{
    const cJSON *calls = json_get(message, "tool_calls");
    if (!calls)
        cJSON_DeleteItemFromObjectCaseSensitive(
            message, "tool_calls"); /* a template may test only whether the key exists */
    else if (!cJSON_IsArray(calls))
        return FAIL(error, "tool_calls must be a list");
    for (const cJSON *call = calls ? calls->child : NULL; call; call = call->next) {
        cJSON *function = json_get(call, "function");
        if (!json_get_string(function ? function : call, "name"))
            return FAIL(error, "each of tool_calls needs a string in function.name");
        const char *text = json_get_string(function, "arguments");
        cJSON *parsed = !text   ? NULL
                        : *text ? json_parse_within(text, strlen(text), limits, error)
                                : cJSON_CreateObject();
        if (parsed)
            json_set(function, "arguments", parsed);
        else if (limits->values_seen > limits->values)
            return false;
    }
    return true;
}

/* For members of OpenAI's and vLLM's requests that would have no effect here. `names` ends with NULL. */
static bool refuse_members(const cJSON *object, const char *const *names, struct error *error)
{
    for (; *names; names++)
        if (!field_is_empty(json_get(object, *names)))
            return FAIL(error, "%s is not supported; leave it out", *names);
    return true;
}

static bool prepare_messages(const struct served_model *model, cJSON *messages, struct prompt_images *images,
                             struct error *error)
{
    static const char *const refused[] = {"audio", NULL};
    struct json_limits limits = model->options.limits.json; /* for all calls together */
    if (!messages || !cJSON_IsArray(messages) || !messages->child)
        return FAIL(error, "messages must be a list with at least one message");
    size_t index = 0;
    for (cJSON *message = messages->child; message; message = message->next, index++) {
        if (!(json_get_string(message, "role") ||
              FAIL(error, "a message is an object with a string in role")) ||
            !refuse_members(message, refused, error) || !message_content_join(message, images, error) ||
            !parse_tool_arguments(message, &limits, error)) {
            error_prefix(error, "messages[%zu]", index);
            return false;
        }
    }
    return true;
}

bool prompt_prepare_messages(const struct served_model *model, cJSON *messages, struct error *error)
{
    return prepare_messages(model, messages, &(struct prompt_images){0}, error);
}

/* Renders the chat up to the end of its last message's text. As in transformers, a mark appended to that text
 * shows where it ends, and a template that trims the mark's space would have trimmed the text's too. */
static bool render_unfinished(const struct chat *chat, struct buffer *out, struct error *error)
{
    static const char mark[] = "CONTINUE_FINAL_MESSAGE_TAG";
    cJSON *last = json_get(chat->variables, "messages")->child->prev;
    struct buffer content = {0};
    buffer_printf(&content, "%s%s ", json_get_string(last, "content"), mark);
    json_set(last, "content", cJSON_CreateString(content.data));
    bool ok = chat_render(chat, out, error);
    buffer_truncate(&content, content.length - strlen(mark) - 1);
    json_set(last, "content", cJSON_CreateString(content.data));
    buffer_free(&content);
    if (!ok)
        return false;

    const char *text = buffer_text(out);
    const char *found = NULL;
    for (const char *at = text; (at = memmem(at, out->length - (size_t)(at - text), mark, strlen(mark)));
         at++)
        found = at;
    if (!found)
        return FAIL(error,
                    "continue_final_message is true, but the chat template leaves the last message out");
    bool trims = found[strlen(mark)] != ' ';
    while (trims && found > text && isspace((unsigned char)found[-1]))
        found--;
    buffer_truncate(out, (size_t)(found - text));
    return true;
}

/* Most templates call the switch for reasoning enable_thinking; DeepSeek's and Granite's call it thinking. */
static bool has_thinking_switch(const cJSON *variables)
{
    return json_get(variables, "enable_thinking") || json_get(variables, "thinking");
}

bool prompt_forbids_thinking(const cJSON *body)
{
    const char *effort = json_get_string(body, "reasoning_effort");
    return effort && strcmp(effort, "none") == 0 &&
           !has_thinking_switch(json_get(body, "chat_template_kwargs"));
}

/* The result holds references into the body. */
static cJSON *gather_variables(const cJSON *body, bool add_generation_prompt)
{
    static const char *const passed[] = {"messages", "tools", "documents", "reasoning_effort"};
    const cJSON *extras = json_get(body, "chat_template_kwargs");
    cJSON *variables = extras ? cJSON_Duplicate(extras, true) : cJSON_CreateObject();
    json_set(variables, "add_generation_prompt", cJSON_CreateBool(add_generation_prompt));
    for (size_t i = 0; i < COUNT_OF(passed); i++) {
        cJSON *value = json_get(body, passed[i]);
        if (value && (value->child || cJSON_IsString(value))) {
            cJSON_DeleteItemFromObjectCaseSensitive(variables, passed[i]);
            CHECK(cJSON_AddItemReferenceToObject(variables, passed[i], value));
        }
    }
    if (json_get(body, "reasoning_effort") && !has_thinking_switch(extras))
        json_set(variables, "enable_thinking", cJSON_CreateBool(!prompt_forbids_thinking(body)));
    if (prompt_forbids_thinking(body)) /* never true, since other templates keep a text under this name */
        json_set(variables, "thinking", cJSON_CreateFalse());
    return variables;
}

struct chat_options {
    bool continues;
    bool add_generation_prompt;
    bool add_special_tokens; /* off by default, since the template prints them */
};

static bool check_list(const cJSON *body, const char *name, struct error *error)
{
    return !json_get(body, name) || cJSON_IsArray(json_get(body, name)) ||
           FAIL(error, "%s must be a list", name);
}

static bool read_options(const struct served_model *model, const cJSON *body, struct chat_options *options,
                         struct error *error)
{
    static const char *const refused[] = {"chat_template", "media_io_kwargs", NULL};
    const cJSON *extras = json_get(body, "chat_template_kwargs");
    const char *effort = NULL;
    *options = (struct chat_options){.add_generation_prompt =
                                         !cJSON_IsTrue(json_get(body, "continue_final_message"))};
    if (!model->chat_template)
        return FAIL(
            error,
            "this model has no chat template; use /v1/completions, or start the server with --chat-template");
    if (extras && !cJSON_IsObject(extras))
        return FAIL(error, "chat_template_kwargs must be an object");
    return refuse_members(body, refused, error) && check_list(body, "tools", error) &&
           check_list(body, "documents", error) &&
           json_read_string(body, "reasoning_effort", &effort, error) &&
           json_read_bool(body, "continue_final_message", &options->continues, error) &&
           json_read_bool(body, "add_generation_prompt", &options->add_generation_prompt, error) &&
           json_read_bool(body, "add_special_tokens", &options->add_special_tokens, error) &&
           (!options->continues || !options->add_generation_prompt ||
            FAIL(error, "continue_final_message and add_generation_prompt cannot both be true"));
}

static struct chat open_chat(const struct served_model *model, const cJSON *body, struct chat_options options)
{
    return (struct chat){model, gather_variables(body, options.add_generation_prompt),
                         .as_parts = model->images && model->images->template_takes_parts};
}

/* The length of the suffix that the prompt shares with the marked prompt, which is the template's own
 * text. */
static size_t shared_ending(const struct buffer *text, const struct buffer *marked)
{
    size_t length = 0;
    while (length < MIN(text->length, marked->length) &&
           text->data[text->length - 1 - length] == marked->data[marked->length - 1 - length])
        length++;
    return length;
}

/* If the request wants no reasoning and the template opens it regardless, it is closed here. */
static struct reply_start find_start(const struct chat *chat, const cJSON *body, bool continues,
                                     const struct chat_probe *probe, struct buffer *text)
{
    if (chat->model->syntax.reasoning == REASONING_NONE)
        return (struct reply_start){.continues = continues};
    if (continues)
        return reasoning_after_unfinished(
            buffer_text(text), text->length,
            json_get_string(json_get(chat->variables, "messages")->child->prev, "content"));
    struct reply_start start =
        reasoning_after_prompt(buffer_text(text), text->length, shared_ending(text, &probe->text));
    if (!reasoning_is_inside(start.cursor) || !prompt_forbids_thinking(body))
        return start;
    buffer_append_string(text, "\n" REASONING_CLOSER "\n\n");
    return (struct reply_start){0};
}

bool prompt_from_messages(const struct served_model *model, cJSON *body, struct token_list *out,
                          struct prompt_images *images, struct reply_start *start, struct error *error)
{
    struct chat_options options;
    images->rules = model->images;
    if (!read_options(model, body, &options, error) ||
        !prepare_messages(model, json_get(body, "messages"), images, error) ||
        !message_content_add_listed(body, images, error))
        return false;

    const char *tool_choice = json_get_string(body, "tool_choice");
    struct chat chat = open_chat(model, body, options);
    chat.has_images = images->list.count > 0;
    struct chat_probe probe = {0};
    struct buffer text = {0};
    bool ok = chat_fit(&chat, !tool_choice || strcmp(tool_choice, "none") != 0, &probe, error) &&
              (options.continues ? render_unfinished(&chat, &text, error) : chat_render(&chat, &text, error));
    if (ok) {
        struct reply_start found = find_start(&chat, body, options.continues, &probe, &text);
        if (start)
            *start = found;
    }
    ok = ok && prompt_images_expand(images, json_get(body, "mm_processor_kwargs"), &text, error) &&
         prompt_from_bytes(model, &text, options.add_special_tokens, out, error);
    buffer_free(&text);
    chat_probe_free(&probe);
    cJSON_Delete(chat.variables);
    return ok;
}

bool prompt_from_own_messages(const struct served_model *model, cJSON *body, struct token_list *out,
                              struct error *error)
{
    struct chat_options options;
    if (!read_options(model, body, &options, error))
        return false;
    struct chat chat = open_chat(model, body, options);
    struct buffer text = {0};
    bool ok = chat_render(&chat, &text, error) &&
              prompt_from_bytes(model, &text, options.add_special_tokens, out, error);
    buffer_free(&text);
    cJSON_Delete(chat.variables);
    return ok;
}
