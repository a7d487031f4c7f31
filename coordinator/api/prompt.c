#include "coordinator/api/prompt.h"

#include <ctype.h>
#include <stdlib.h>

#include "coordinator/api/message_content.h"

bool prompt_require_tokenizer(const struct served_model *model, struct error *error)
{
    return model->tokenizer ||
           FAIL(error, "this model has no tokenizer; send token ids, or start the server with --tokenizer");
}

bool prompt_check_tokens(const struct served_model *model, const struct token_list *tokens,
                         struct error *error)
{
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] >= model->vocabulary_size)
            return FAIL(error,
                        "the text has token %d, but the model has only %d; the tokenizer does not match it",
                        tokens->items[i], model->vocabulary_size);
    return true;
}

bool prompt_from_bytes(const struct served_model *model, const struct buffer *text, bool add_special_tokens,
                       struct token_list *out, struct error *error)
{
    return prompt_require_tokenizer(model, error) &&
           tokenizer_encode(model->tokenizer, buffer_text(text), text->length, add_special_tokens, out,
                            error) &&
           prompt_check_tokens(model, out, error);
}

bool prompt_from_text(const struct served_model *model, const cJSON *body, const cJSON *text,
                      struct token_list *out, struct error *error)
{
    bool add_special_tokens = true;
    struct buffer bytes = {0};
    json_unpack_text(&bytes, text->valuestring);
    bool ok = json_read_bool(body, "add_special_tokens", &add_special_tokens, error) &&
              prompt_from_bytes(model, &bytes, add_special_tokens, out, error);
    buffer_free(&bytes);
    return ok;
}

bool prompt_from_ids(const struct served_model *model, const cJSON *list, const char *field,
                     struct token_list *out, struct error *error)
{
    if (!cJSON_IsArray(list))
        return FAIL(error, "%s must be a list of token ids", field);
    size_t index = 0;
    for (const cJSON *item = list->child; item; item = item->next, index++) {
        int64_t token;
        if (!json_to_integer(item, &token))
            return FAIL(error, "%s[%zu] is not a token id; those are integers from 0 to %d", field, index,
                        model->vocabulary_size - 1);
        if (token < 0 || token >= model->vocabulary_size)
            return FAIL(error, "%s[%zu] is %lld; the vocabulary has token ids from 0 to %d", field, index,
                        (long long)token, model->vocabulary_size - 1);
        ARRAY_PUSH(out, (int32_t)token);
    }
    return true;
}

void prompt_to_text(const struct served_model *model, const struct token_list *tokens, struct buffer *out)
{
    if (!model->tokenizer)
        return;
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, model->tokenizer, false, false);
    for (size_t i = 0; i < tokens->count; i++)
        detokenizer_push(&detokenizer, tokens->items[i], out);
    detokenizer_finish(&detokenizer, out);
    detokenizer_free(&detokenizer);
}

void prompt_token_to_text(const struct served_model *model, int32_t token, struct buffer *out)
{
    prompt_to_text(model, &(struct token_list){.items = &token, .count = 1}, out);
}

/* The wire has a tool call's arguments as JSON text; templates expect the object. */
static bool parse_tool_arguments(cJSON *message, struct json_limits *limits, struct error *error)
{
    const cJSON *calls = json_get(message, "tool_calls");
    if (!calls)
        cJSON_DeleteItemFromObjectCaseSensitive(
            message, "tool_calls"); /* a template may only ask whether it is there */
    for (const cJSON *call = calls && cJSON_IsArray(calls) ? calls->child : NULL; call; call = call->next) {
        cJSON *function = json_get(call, "function");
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

static bool prepare_messages(const struct served_model *model, cJSON *messages, struct prompt_images *images,
                             struct error *error)
{
    struct json_limits limits = model->options.limits.json; /* for all calls together */
    if (!messages || !cJSON_IsArray(messages) || !messages->child)
        return FAIL(error, "messages must be a list with at least one message");
    size_t index = 0;
    for (cJSON *message = messages->child; message; message = message->next, index++) {
        if (!(json_get_string(message, "role") ||
              FAIL(error, "a message is an object with a string in role")) ||
            !message_content_join(message, images, error) || !parse_tool_arguments(message, &limits, error)) {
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

static bool render(const struct served_model *model, const cJSON *variables, struct buffer *out,
                   struct error *error)
{
    if (!model->images || !model->images->template_takes_parts)
        return chat_template_render(model->chat_template, variables, out, error);
    cJSON *copy = cJSON_Duplicate(variables, true);
    message_content_split_all(model->images, json_get(copy, "messages"));
    bool ok = chat_template_render(model->chat_template, copy, out, error);
    cJSON_Delete(copy);
    return ok;
}

/* Renders the chat up to the end of its last message's text. As in transformers, a mark put after that text
 * shows the place, and a template that trims the mark's space would have trimmed the text's too. */
static bool render_unfinished(const struct served_model *model, cJSON *variables, struct buffer *out,
                              struct error *error)
{
    static const char mark[] = "CONTINUE_FINAL_MESSAGE_TAG";
    cJSON *last = json_get(variables, "messages")->child->prev;
    struct buffer content = {0};
    buffer_printf(&content, "%s%s ", json_get_string(last, "content"), mark);
    json_set(last, "content", cJSON_CreateString(content.data));
    bool ok = render(model, variables, out, error);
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

/* The result refers to the body. */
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
    return variables;
}

bool prompt_from_messages(const struct served_model *model, cJSON *body, struct token_list *out,
                          struct prompt_images *images, struct error *error)
{
    bool continues = cJSON_IsTrue(json_get(body, "continue_final_message"));
    bool add_generation_prompt = !continues;
    bool add_special_tokens = false; /* the template prints them */
    const cJSON *extras = json_get(body, "chat_template_kwargs");
    if (!model->chat_template)
        return FAIL(
            error,
            "this model has no chat template; use /v1/completions, or start the server with --chat-template");
    if (extras && !cJSON_IsObject(extras))
        return FAIL(error, "chat_template_kwargs must be an object");
    images->rules = model->images;
    if (!prepare_messages(model, json_get(body, "messages"), images, error) ||
        !message_content_add_listed(body, images, error) ||
        !json_read_bool(body, "continue_final_message", &continues, error) ||
        !json_read_bool(body, "add_generation_prompt", &add_generation_prompt, error) ||
        !json_read_bool(body, "add_special_tokens", &add_special_tokens, error))
        return false;
    if (continues && add_generation_prompt)
        return FAIL(error, "continue_final_message and add_generation_prompt cannot both be true");

    cJSON *variables = gather_variables(body, add_generation_prompt);
    struct buffer text = {0};
    bool ok = (continues ? render_unfinished(model, variables, &text, error)
                         : render(model, variables, &text, error)) &&
              prompt_images_expand(images, json_get(body, "mm_processor_kwargs"), &text, error) &&
              prompt_from_bytes(model, &text, add_special_tokens, out, error);
    buffer_free(&text);
    cJSON_Delete(variables);
    return ok;
}
