#include "coordinator/api/chat_prompt.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/api/chat_fit.h"

#define MAX_TOOLS 1024

bool chat_prompt_require_template(const struct served_model *model, struct error *error)
{
    return model->chat_template || FAIL(error, "this model has no chat template; use /v1/completions, or "
                                               "start the server with --chat-template");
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

static void refer_to_list(cJSON *variables, const char *name, const cJSON *list)
{
    if (!list || !list->child)
        return;
    cJSON_DeleteItemFromObjectCaseSensitive(variables, name);
    CHECK(cJSON_AddItemReferenceToObject(variables, name, (cJSON *)list));
}

/* The result holds references into the conversation. */
static cJSON *gather_variables(const struct conversation *conversation)
{
    const cJSON *extras = conversation->variables;
    cJSON *variables = extras ? cJSON_Duplicate(extras, true) : cJSON_CreateObject();
    json_set(variables, "add_generation_prompt", cJSON_CreateBool(conversation->add_generation_prompt));
    refer_to_list(variables, "messages", conversation->messages);
    refer_to_list(variables, "tools", conversation->tools);
    refer_to_list(variables, "documents", conversation->documents);
    if (conversation->effort)
        json_set(variables, "reasoning_effort", cJSON_CreateString(conversation->effort));
    if (conversation->verbosity)
        json_set(variables, "verbosity", cJSON_CreateString(conversation->verbosity));
    enum thinking_switch thinking = conversation_thinking(conversation);
    if (thinking != THINKING_DEFAULT)
        json_set(variables, "enable_thinking", cJSON_CreateBool(thinking == THINKING_ON));
    if (thinking == THINKING_OFF) /* never true, since other templates keep a text under this name */
        json_set(variables, "thinking", cJSON_CreateFalse());
    return variables;
}

static struct chat open_chat(const struct conversation *conversation)
{
    const struct served_model *model = conversation->model;
    return (struct chat){model,
                         gather_variables(conversation),
                         .as_parts = model->images && model->images->template_takes_parts,
                         .has_images = conversation->images.list.count > 0,
                         .is_from_agent = conversation->is_from_agent,
                         .joins_turns =
                             conversation->is_from_agent || cJSON_GetArraySize(conversation->tools) > 0};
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
static struct reply_start find_start(const struct chat *chat, const struct conversation *conversation,
                                     const struct chat_probe *probe, struct buffer *text)
{
    const struct reply_format *format = &chat->model->format;
    if (!reply_format_reasons(format))
        return (struct reply_start){.continues = conversation->continues};
    if (conversation->continues)
        return reasoning_after_unfinished(
            &format->reasoning, buffer_text(text), text->length,
            json_get_string(json_get(chat->variables, "messages")->child->prev, "content"));
    struct reply_start start = reasoning_after_prompt(&format->reasoning, buffer_text(text), text->length,
                                                      shared_ending(text, &probe->text));
    if (!reasoning_is_inside(start.cursor) || conversation_thinking(conversation) != THINKING_OFF)
        return start;
    buffer_printf(text, *format->text.opener ? "%s" : "\n%s\n\n", format->reasoning.closer);
    return (struct reply_start){0};
}

bool chat_prompt_build(struct conversation *conversation, struct token_list *out,
                       struct prompt_images *images, struct reply_start *start, struct error *error)
{
    int tools = MAX(cJSON_GetArraySize(conversation->tools), cJSON_GetArraySize(conversation->callable));
    if (tools > MAX_TOOLS)
        return FAIL(error, "there are %d tools; the limit is %d", tools, MAX_TOOLS);
    if (!chat_prompt_require_template(conversation->model, error))
        return false;
    struct chat chat = open_chat(conversation);
    *images = conversation->images;
    conversation->images = (struct prompt_images){0};
    struct chat_probe probe = {0};
    struct buffer text = {0};
    bool ok =
        chat_fit(&chat, conversation->tool_mode != TOOLS_NONE, &probe, error) &&
        (conversation->continues ? render_unfinished(&chat, &text, error) : chat_render(&chat, &text, error));
    if (ok)
        *start = find_start(&chat, conversation, &probe, &text);
    ok = ok && prompt_images_expand(images, conversation->image_settings, &text, error) &&
         prompt_from_bytes(chat.model, &text, conversation->add_special_tokens, out, error);
    buffer_free(&text);
    chat_probe_free(&probe);
    cJSON_Delete(chat.variables);
    return ok;
}

bool chat_prompt_build_unfitted(const struct conversation *conversation, struct token_list *out,
                                struct error *error)
{
    struct chat chat = open_chat(conversation);
    struct buffer text = {0};
    bool ok = chat_render(&chat, &text, error) &&
              prompt_from_bytes(chat.model, &text, conversation->add_special_tokens, out, error);
    buffer_free(&text);
    cJSON_Delete(chat.variables);
    return ok;
}
