#include "coordinator/api/chat_rewrites.h"

#include <stdlib.h>

#include "coordinator/text/tools/call_writer.h"

#define PARAGRAPH "\n\n"

bool message_has_role(const cJSON *message, const char *role)
{
    return message && strcmp(json_get_string(message, "role"), role) == 0;
}

static cJSON *messages_of(const struct chat *chat)
{
    return json_get(chat->variables, "messages");
}

static const char *text_of(const cJSON *message)
{
    return json_get_string(message, "content");
}

/* Frees `text`. */
static void set_text(cJSON *message, struct buffer *text)
{
    json_set(message, "content", cJSON_CreateString(buffer_text(text)));
    buffer_free(text);
}

static void append_paragraph(struct buffer *out, const char *text)
{
    buffer_append_string(out, out->length > 0 && *text ? PARAGRAPH : "");
    buffer_append_string(out, text);
}

bool message_is_instruction(const cJSON *message)
{
    return message_has_role(message, "system") || message_has_role(message, "developer");
}

static bool is_user(const cJSON *message)
{
    return message_has_role(message, "user");
}

bool message_absorb(cJSON *messages, cJSON *first, bool (*is_of_kind)(const cJSON *))
{
    if (!is_of_kind(first->next))
        return false;
    struct buffer text = {0};
    append_paragraph(&text, text_of(first));
    while (is_of_kind(first->next)) {
        append_paragraph(&text, text_of(first->next));
        cJSON_Delete(cJSON_DetachItemViaPointer(messages, first->next));
    }
    set_text(first, &text);
    return true;
}

static bool join_run(cJSON *messages, cJSON *first, bool (*is_of_kind)(const cJSON *))
{
    return is_of_kind(first) && message_absorb(messages, first, is_of_kind);
}

/* Many templates insist that the user and the assistant take turns. */
bool rewrite_join_user_turns(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = messages_of(chat)->child; chat->joins_turns && message; message = message->next)
        changed |= join_run(messages_of(chat), message, is_user);
    return changed;
}

static void set_role(cJSON *message, const char *role)
{
    json_set(message, "role", cJSON_CreateString(role));
}

bool rewrite_developer_as_system(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = messages_of(chat)->child; message; message = message->next) {
        if (message_has_role(message, "developer")) {
            set_role(message, "system");
            changed = true;
        }
    }
    return changed;
}

bool rewrite_join_system_messages(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    return join_run(messages_of(chat), messages_of(chat)->child, message_is_instruction);
}

/* Returns whether the message is to become the user's, and then may have changed its text. */
typedef bool conversion(cJSON *message, const struct message_loss *loss);

/* Goes through the messages from `first` on; `loss` is NULL or has an entry for each. A message that becomes
 * the user's is joined to the user's messages beside it. Others stay apart, as they were in earlier turns. */
static bool give_to_user(struct chat *chat, cJSON *first, const struct message_loss *loss,
                         conversion *convert)
{
    bool changed = false;
    cJSON *run = NULL; /* the first of the user's messages that stand just before this one */
    bool joins = false;
    for (cJSON *message = first; message; message = message->next) {
        if (convert(message, loss ? loss++ : NULL)) {
            set_role(message, "user");
            changed = joins = true;
        }
        if (is_user(message)) {
            run = run ? run : message;
            continue;
        }
        if (joins)
            join_run(messages_of(chat), run, is_user);
        run = NULL;
        joins = false;
    }
    if (joins)
        join_run(messages_of(chat), run, is_user);
    return changed;
}

static bool is_lost_instruction(cJSON *message, const struct message_loss *loss)
{
    return (!loss || loss->text) && message_is_instruction(message);
}

bool rewrite_system_as_user(struct chat *chat, const struct chat_probe *probe)
{
    return give_to_user(chat, messages_of(chat)->child, probe ? probe->messages : NULL, is_lost_instruction);
}

bool rewrite_later_system_as_user(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    cJSON *message = messages_of(chat)->child;
    while (message_is_instruction(message))
        message = message->next;
    return give_to_user(chat, message, NULL, is_lost_instruction);
}

static const struct call_format *format_of(const struct chat *chat)
{
    return reply_format_calls_to_write(&chat->model->format);
}

static void write_sample_call(const struct call_format *format, struct buffer *out)
{
    bool is_json = format->style == ARGUMENTS_IN_OBJECT || format->style == ARGUMENTS_JSON;
    const char *sample = is_json ? "[{\"name\": \"NAME\", \"arguments\": \"JSON_OBJECT\"}]"
                                 : "[{\"name\": \"NAME\", \"arguments\": {\"KEY\": \"VALUE\"}}]";
    struct error ignored;
    cJSON *calls = json_parse(sample, strlen(sample), &ignored);
    call_writer_write(format, calls, out);
    cJSON_Delete(calls);
}

/* json_write_value writes a NUL as an escape, so the result is a valid cJSON string. */
static void describe_tools(const cJSON *tools, const struct call_format *format, struct buffer *out)
{
    buffer_append_string(out, "You can call these functions:\n");
    for (const cJSON *tool = tools->child; tool; tool = tool->next) {
        json_write_value(out, json_get(tool, "function") ? json_get(tool, "function") : tool);
        buffer_append_byte(out, '\n');
    }
    buffer_append_string(out, "\nTo call one, reply in this form:\n");
    write_sample_call(format, out);
}

bool rewrite_tools_as_text(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    const cJSON *tools = json_get(chat->variables, "tools");
    cJSON *message = messages_of(chat)->child;
    while (message && !message_is_instruction(message) && !is_user(message))
        message = message->next;
    if (!tools || !message)
        return false;
    struct buffer description = {0};
    struct buffer text = {0};
    describe_tools(tools, format_of(chat), &description);
    append_paragraph(&text, is_user(message) ? description.data : text_of(message));
    append_paragraph(&text, is_user(message) ? text_of(message) : description.data);
    set_text(message, &text);
    buffer_free(&description);
    json_set(chat->variables, "tools", cJSON_CreateNull());
    return true;
}

bool rewrite_calls_as_text(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = messages_of(chat)->child; message; message = message->next) {
        if (!chat_calls_of(message))
            continue;
        struct buffer text = {0};
        buffer_printf(&text, "%s%s", text_of(message), *text_of(message) ? "\n" : "");
        call_writer_write(format_of(chat), chat_calls_of(message), &text);
        set_text(message, &text);
        json_set(message, "tool_calls", cJSON_CreateNull());
        changed = true;
    }
    return changed;
}

static bool wrap_result(cJSON *message, const struct message_loss *loss)
{
    (void)loss;
    if (!message_has_role(message, "tool"))
        return false;
    struct buffer text = {0};
    buffer_printf(&text, "<tool_response>\n%s\n</tool_response>", text_of(message));
    set_text(message, &text);
    return true;
}

bool rewrite_results_as_user(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    return give_to_user(chat, messages_of(chat)->child, NULL, wrap_result);
}

/* Takes ownership of `call`, which may be NULL. */
static cJSON *new_message(const cJSON *like, const char *text, cJSON *call)
{
    cJSON *message = cJSON_CreateObject();
    set_role(message, json_get_string(like, "role"));
    json_set(message, "content", cJSON_CreateString(text));
    if (call)
        CHECK(cJSON_AddItemToArray(cJSON_AddArrayToObject(message, "tool_calls"), call));
    return message;
}

/* Moves the first item of `from` to the end of `to`. */
static cJSON *move_first(cJSON *from, cJSON *to)
{
    cJSON *item = cJSON_DetachItemViaPointer(from, from->child);
    CHECK(cJSON_AddItemToArray(to, item));
    return item;
}

/* Detaches the call that `result` answers: the one with its id, or else the first. Results mostly come in the
 * calls' order, so the search is short, and it is bounded for when they do not. */
static cJSON *take_call(cJSON *calls, const cJSON *result)
{
    enum {
        FARTHEST_CALL = 256
    };
    const char *id = json_get_string(result, "tool_call_id");
    cJSON *call = calls->child;
    for (int i = 0; id && call && i < FARTHEST_CALL; call = call->next, i++)
        if (json_get_string(call, "id") && strcmp(json_get_string(call, "id"), id) == 0)
            return cJSON_DetachItemViaPointer(calls, call);
    return cJSON_DetachItemViaPointer(calls, calls->child);
}

bool rewrite_one_call_per_message(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    cJSON *old = messages_of(chat);
    cJSON *messages = cJSON_CreateArray();
    bool changed = false;
    while (old->child) {
        cJSON *message = move_first(old, messages);
        cJSON *calls = chat_calls_of(message);
        if (!calls || !calls->child->next)
            continue;
        changed = true;
        cJSON *own = cJSON_CreateArray();
        while (calls->child) {
            const cJSON *result = message_has_role(old->child, "tool") ? old->child : NULL;
            cJSON *call = take_call(calls, result);
            CHECK(own->child ? cJSON_AddItemToArray(messages, new_message(message, "", call))
                             : cJSON_AddItemToArray(own, call));
            if (result)
                move_first(old, messages);
        }
        json_set(message, "tool_calls", own);
    }
    json_set(chat->variables, "messages", messages);
    return changed;
}

bool rewrite_text_before_calls(struct chat *chat, const struct chat_probe *probe)
{
    cJSON *old = messages_of(chat);
    cJSON *messages = cJSON_CreateArray();
    bool changed = false;
    for (const struct message_loss *loss = probe->messages; old->child; loss++) {
        if (loss->text && chat_calls_of(old->child)) {
            CHECK(cJSON_AddItemToArray(messages, new_message(old->child, text_of(old->child), NULL)));
            json_set(old->child, "content", cJSON_CreateString(""));
            changed = true;
        }
        move_first(old, messages);
    }
    json_set(chat->variables, "messages", messages);
    return changed;
}
