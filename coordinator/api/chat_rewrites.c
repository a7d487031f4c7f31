#include "coordinator/api/chat_rewrites.h"

#include <stdlib.h>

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

static bool is_instruction(const cJSON *message)
{
    return message_has_role(message, "system") || message_has_role(message, "developer");
}

static bool is_user(const cJSON *message)
{
    return message_has_role(message, "user");
}

/* Merges the messages that follow `first` into it, as long as both satisfy `is_of_kind`. */
static bool join_run(cJSON *messages, cJSON *first, bool (*is_of_kind)(const cJSON *))
{
    if (!is_of_kind(first) || !is_of_kind(first->next))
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

/* Many templates insist that the user and the assistant take turns. */
static void join_user_turns(cJSON *messages)
{
    for (cJSON *message = messages->child; message; message = message->next)
        join_run(messages, message, is_user);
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
    return join_run(messages_of(chat), messages_of(chat)->child, is_instruction);
}

bool rewrite_system_as_user(struct chat *chat, const struct chat_probe *probe)
{
    bool changed = false;
    const struct message_loss *loss = probe->messages;
    for (cJSON *message = messages_of(chat)->child; message; message = message->next, loss++) {
        if (loss->text && is_instruction(message)) {
            set_role(message, "user");
            changed = true;
        }
    }
    join_user_turns(messages_of(chat));
    return changed;
}

/* A model without a tool-call format is given Llama's, which is bare JSON. */
static enum call_format format_of(const struct chat *chat)
{
    return chat->model->syntax.calls == CALLS_NONE ? CALLS_LLAMA3 : chat->model->syntax.calls;
}

static void open_calls(enum call_format format, struct buffer *out)
{
    const struct call_marks *marks = call_marks_of(format);
    buffer_printf(out, "%s%s", format == CALLS_LLAMA3 ? "" : marks->opener, marks->lead);
}

static void close_calls(enum call_format format, struct buffer *out)
{
    buffer_printf(out, "%s%s", call_marks_of(format)->trail, call_marks_of(format)->closer);
}

/* json_write_value writes a NUL as an escape, so the result is a valid cJSON string. */
static void describe_tools(const cJSON *tools, enum call_format format, struct buffer *out)
{
    buffer_append_string(out, "You can call these functions:\n");
    for (const cJSON *tool = tools->child; tool; tool = tool->next) {
        json_write_value(out, json_get(tool, "function") ? json_get(tool, "function") : tool);
        buffer_append_byte(out, '\n');
    }
    buffer_append_string(out, "\nTo call one, reply in this form:\n");
    open_calls(format, out);
    buffer_printf(out, "{\"name\": NAME, \"%s\": JSON_OBJECT}", call_marks_of(format)->arguments_key);
    close_calls(format, out);
}

bool rewrite_tools_as_text(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    const cJSON *tools = json_get(chat->variables, "tools");
    cJSON *message = messages_of(chat)->child;
    while (message && !is_instruction(message) && !is_user(message))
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

static void write_calls(const cJSON *calls, enum call_format format, struct buffer *out)
{
    const struct call_marks *marks = call_marks_of(format);
    open_calls(format, out);
    for (const cJSON *call = calls->child; call; call = call->next) {
        const cJSON *function = json_get(call, "function") ? json_get(call, "function") : call;
        buffer_append_string(out, "{\"name\": ");
        json_write_value(out, json_get(function, "name"));
        buffer_printf(out, ", \"%s\": ", marks->arguments_key);
        if (json_get(function, "arguments"))
            json_write_value(out, json_get(function, "arguments"));
        else
            buffer_append_string(out, "{}");
        buffer_append_byte(out, '}');
        if (call->next && marks->separator) {
            buffer_printf(out, "%s ", marks->separator);
        } else if (call->next) {
            close_calls(format, out);
            buffer_append_byte(out, '\n');
            open_calls(format, out);
        }
    }
    close_calls(format, out);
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
        write_calls(chat_calls_of(message), format_of(chat), &text);
        set_text(message, &text);
        json_set(message, "tool_calls", cJSON_CreateNull());
        changed = true;
    }
    return changed;
}

bool rewrite_results_as_user(struct chat *chat, const struct chat_probe *probe)
{
    (void)probe;
    bool changed = false;
    for (cJSON *message = messages_of(chat)->child; message; message = message->next) {
        if (!message_has_role(message, "tool"))
            continue;
        struct buffer text = {0};
        buffer_printf(&text, "<tool_response>\n%s\n</tool_response>", text_of(message));
        set_text(message, &text);
        set_role(message, "user");
        changed = true;
    }
    join_user_turns(messages_of(chat));
    return changed;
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
