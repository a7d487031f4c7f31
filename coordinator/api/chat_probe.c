#include "coordinator/api/chat_probe.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/api/fields.h"
#include "coordinator/api/message_content.h"

/* A mark is these digits and then its number, so that no change of case or quoting alters it. */
#define MARK_PREFIX "9047160853"
#define MARK_DIGITS 9

bool chat_render(const struct chat *chat, struct buffer *out, struct error *error)
{
    if (!chat->as_parts)
        return chat_template_render(chat->model->chat_template, chat->variables, out, error);
    cJSON *copy = cJSON_Duplicate(chat->variables, true);
    message_content_split_all(chat->has_images ? chat->model->images : NULL, json_get(copy, "messages"));
    bool ok = chat_template_render(chat->model->chat_template, copy, out, error);
    cJSON_Delete(copy);
    return ok;
}

cJSON *chat_calls_of(const cJSON *message)
{
    cJSON *calls = json_get(message, "tool_calls");
    return calls && cJSON_IsArray(calls) && calls->child ? calls : NULL;
}

/* What a mark stands for. */
struct mark {
    enum {
        MARK_TEXT,
        MARK_CALL,
        MARK_TOOL,
        MARK_DOCUMENT,
        MARK_OWN_TOOLS,
        MARK_FUNCTION_CALL
    } kind;
    size_t message;
    size_t place; /* 0 if the prompt lacks it; otherwise its first offset there, plus one */
};

struct marks {
    struct mark *items;
    size_t count;
    size_t capacity;
};

static cJSON *new_mark(struct marks *marks, struct mark mark)
{
    char text[sizeof MARK_PREFIX + 20];
    snprintf(text, sizeof text, MARK_PREFIX "%0*zu", MARK_DIGITS, marks->count);
    ARRAY_PUSH(marks, mark);
    return cJSON_CreateString(text);
}

/* An object whose members refer to those of `object`. */
static cJSON *shallow_copy(const cJSON *object)
{
    cJSON *copy = cJSON_CreateObject();
    for (cJSON *member = object->child; member; member = member->next)
        CHECK(cJSON_AddItemReferenceToObject(copy, member->string, member));
    return copy;
}

/* A call or a tool, with a mark for its name. */
static cJSON *mark_function(const cJSON *item, struct marks *marks, struct mark mark)
{
    const cJSON *function = json_get(item, "function");
    if (!json_get_string(function ? function : item, "name"))
        return cJSON_Duplicate(item, true);
    cJSON *named = shallow_copy(function ? function : item);
    json_set(named, "name", new_mark(marks, mark));
    if (!function)
        return named;
    cJSON *copy = shallow_copy(item);
    json_set(copy, "function", named);
    const char *id = json_get_string(item, "id");
    if (id && strncmp(id, "functions.", strlen("functions.")) == 0) /* the id may stand for the name */
        json_set(copy, "id", cJSON_Duplicate(json_get(named, "name"), false));
    return copy;
}

static cJSON *mark_functions(const cJSON *list, struct marks *marks, struct mark mark)
{
    cJSON *copy = cJSON_CreateArray();
    for (const cJSON *item = list->child; item; item = item->next)
        CHECK(cJSON_AddItemToArray(copy, mark_function(item, marks, mark)));
    return copy;
}

static void mark_member(cJSON *message, const char *name, struct marks *marks, struct mark mark)
{
    const cJSON *value = json_get(message, name);
    if (!field_is_empty(value))
        json_set(message, name,
                 cJSON_IsArray(value)    ? mark_functions(value, marks, mark)
                 : cJSON_IsObject(value) ? mark_function(value, marks, mark)
                                         : new_mark(marks, mark));
}

static cJSON *mark_messages(const cJSON *messages, struct marks *marks)
{
    cJSON *copies = cJSON_CreateArray();
    size_t index = 0;
    for (const cJSON *message = messages->child; message; message = message->next, index++) {
        cJSON *copy = shallow_copy(message);
        const char *text = json_get_string(message, "content");
        if (text[strspn(text, " \n\t\r")])
            json_set(copy, "content", new_mark(marks, (struct mark){MARK_TEXT, index, 0}));
        mark_member(copy, "tool_calls", marks, (struct mark){MARK_CALL, index, 0});
        mark_member(copy, "tools", marks, (struct mark){MARK_OWN_TOOLS, index, 0});
        mark_member(copy, "function_call", marks, (struct mark){MARK_FUNCTION_CALL, index, 0});
        CHECK(cJSON_AddItemToArray(copies, copy));
    }
    return copies;
}

/* Templates differ in which members of a document they show, so all its texts get the same mark. */
static cJSON *mark_documents(const cJSON *documents, struct marks *marks)
{
    cJSON *copies = cJSON_CreateArray();
    for (const cJSON *document = documents->child; document; document = document->next) {
        cJSON *mark = new_mark(marks, (struct mark){.kind = MARK_DOCUMENT});
        cJSON *copy = cJSON_IsObject(document) ? cJSON_CreateObject() : cJSON_Duplicate(mark, false);
        for (const cJSON *member = cJSON_IsObject(document) ? document->child : NULL; member;
             member = member->next)
            CHECK(cJSON_AddItemToObject(copy, member->string,
                                        cJSON_Duplicate(cJSON_IsString(member) ? mark : member, true)));
        cJSON_Delete(mark);
        CHECK(cJSON_AddItemToArray(copies, copy));
    }
    return copies;
}

static void find_marks(const struct buffer *text, struct marks *marks)
{
    const char *at = buffer_text(text);
    const char *end = at + text->length;
    for (; (at = memmem(at, (size_t)(end - at), MARK_PREFIX, strlen(MARK_PREFIX))); at++) {
        char digits[MARK_DIGITS + 1] = {0};
        const char *first = at + strlen(MARK_PREFIX);
        memcpy(digits, first, strnlen(first, MARK_DIGITS));
        size_t number = strtoul(digits, NULL, 10);
        if (number < marks->count && !marks->items[number].place)
            marks->items[number].place = (size_t)(at - text->data) + 1;
    }
}

/* Whether the prompt depends on texts whose marks are missing from it, as when a template truncates or
 * rewrites them. */
static bool reads_lost_texts(const struct chat *marked, const struct chat_probe *probe)
{
    bool any = false;
    const struct message_loss *loss = probe->messages;
    for (cJSON *message = json_get(marked->variables, "messages")->child; message;
         message = message->next, loss++) {
        if (loss->text)
            json_set(message, "content", cJSON_CreateString("Other words"));
        any |= loss->text;
    }
    struct error ignored;
    struct buffer other = {0};
    bool differs = any && chat_render(marked, &other, &ignored) &&
                   (other.length != probe->text.length ||
                    memcmp(buffer_text(&other), buffer_text(&probe->text), other.length) != 0);
    buffer_free(&other);
    return differs;
}

void chat_probe_run(struct chat_probe *probe, const struct chat *chat)
{
    const cJSON *messages = json_get(chat->variables, "messages");
    const cJSON *tools = json_get(chat->variables, "tools");
    const cJSON *documents = json_get(chat->variables, "documents");
    struct marks marks = {0};
    struct chat marked = *chat;
    marked.variables = shallow_copy(chat->variables);
    json_set(marked.variables, "messages", mark_messages(messages, &marks));
    if (tools && cJSON_IsArray(tools))
        json_set(marked.variables, "tools", mark_functions(tools, &marks, (struct mark){.kind = MARK_TOOL}));
    if (documents && cJSON_IsArray(documents))
        json_set(marked.variables, "documents", mark_documents(documents, &marks));

    struct error ignored;
    chat_probe_free(probe);
    probe->failed = !chat_render(&marked, &probe->text, &ignored);
    size_t count = (size_t)cJSON_GetArraySize(messages);
    probe->messages = memory_new(count, sizeof *probe->messages);
    find_marks(&probe->text, &marks);
    size_t farthest = 0;
    for (size_t i = 0; !probe->failed && i < marks.count; i++) {
        const struct mark *mark = &marks.items[i];
        if (mark->kind == MARK_TEXT && mark->place) {
            probe->messages[mark->message].is_moved = mark->place < farthest;
            farthest = MAX(farthest, mark->place);
        }
        if (mark->place)
            continue;
        probe->messages[mark->message].text |= mark->kind == MARK_TEXT;
        probe->messages[mark->message].calls += mark->kind == MARK_CALL;
        if (mark->kind == MARK_OWN_TOOLS || mark->kind == MARK_FUNCTION_CALL)
            probe->lost_member = mark->kind == MARK_OWN_TOOLS ? "tools" : "function_call";
        probe->loses_tools |= mark->kind == MARK_TOOL;
        probe->loses_documents |= mark->kind == MARK_DOCUMENT;
    }
    if (reads_lost_texts(&marked, probe))
        for (size_t i = 0; i < count; i++)
            probe->messages[i].text = false;
    cJSON_Delete(marked.variables);
    free(marks.items);
}

void chat_probe_free(struct chat_probe *probe)
{
    free(probe->messages);
    buffer_free(&probe->text);
    *probe = (struct chat_probe){0};
}
