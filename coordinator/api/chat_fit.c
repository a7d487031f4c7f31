#include "coordinator/api/chat_fit.h"

#include "coordinator/api/history_rewrites.h"

/* What a template drops, as a set of bits. */
enum loss {
    LOSS_DEVELOPER = 1 << 0,
    LOSS_OPENING = 1 << 1, /* one of the system messages at the start */
    LOSS_SYSTEM = 1 << 2,  /* any system or developer message */
    LOSS_RESULT = 1 << 3,
    LOSS_TEXT_BESIDE_CALLS = 1 << 4,
    LOSS_OTHER_TEXT = 1 << 5,
    LOSS_SOME_CALLS = 1 << 6, /* some of a message's calls, while others are rendered */
    LOSS_CALLS = 1 << 7,
    LOSS_TOOLS = 1 << 8,
    LOSS_ORDER = 1 << 9, /* a later system message is moved to the front, which spoils the prefix cache */
};

struct fitting {
    struct chat *chat;
    struct chat_probe *probe;
    bool needs_tools;
    unsigned losses;
};

static unsigned losses_of_message(const cJSON *message, struct message_loss loss, bool opens)
{
    unsigned losses = loss.calls > 0 ? LOSS_CALLS : 0;
    if (loss.calls > 0 && loss.calls < (size_t)cJSON_GetArraySize(chat_calls_of(message)))
        losses |= LOSS_SOME_CALLS;
    if (!loss.text)
        return losses;
    return losses | (opens ? LOSS_OPENING : 0) |
           (message_has_role(message, "developer") ? LOSS_DEVELOPER | LOSS_SYSTEM
            : message_has_role(message, "system")  ? LOSS_SYSTEM
            : message_has_role(message, "tool")    ? LOSS_RESULT
            : chat_calls_of(message)               ? LOSS_TEXT_BESIDE_CALLS
                                                   : LOSS_OTHER_TEXT);
}

static unsigned find_losses(const struct fitting *fitting)
{
    const struct chat_probe *probe = fitting->probe;
    if (probe->failed)
        return 0;
    unsigned losses = probe->loses_tools && fitting->needs_tools ? LOSS_TOOLS : 0;
    const struct message_loss *loss = probe->messages;
    bool opens = true;
    for (const cJSON *message = json_get(fitting->chat->variables, "messages")->child; message;
         message = message->next, loss++) {
        opens &= message_is_instruction(message);
        losses |= losses_of_message(message, *loss, opens);
        if (fitting->chat->is_from_agent && loss->is_moved && !opens && message_is_instruction(message))
            losses |= LOSS_ORDER;
    }
    return losses;
}

/* Some templates read only lists of parts, and find no text in a string. */
static bool rewrite_as_parts(struct chat *chat, const struct chat_probe *probe)
{
    struct chat_probe parted = {0};
    chat->as_parts = true;
    chat_probe_run(&parted, chat);
    bool shows_more = false;
    size_t count = (size_t)cJSON_GetArraySize(json_get(chat->variables, "messages"));
    for (size_t i = 0; !parted.failed && i < count; i++)
        shows_more |= probe->messages[i].text && !parted.messages[i].text;
    chat_probe_free(&parted);
    return shows_more;
}

static struct chat copy_of(const struct chat *chat)
{
    struct chat copy = *chat;
    copy.variables = cJSON_Duplicate(chat->variables, true);
    return copy;
}

/* Takes ownership of `rewritten`, and makes it the chat unless the template raises an error on it. */
static bool adopt(struct fitting *fitting, struct chat rewritten)
{
    struct chat_probe probe = {0};
    chat_probe_run(&probe, &rewritten);
    if (probe.failed) {
        cJSON_Delete(rewritten.variables);
        chat_probe_free(&probe);
        return false;
    }
    cJSON_Delete(fitting->chat->variables);
    chat_probe_free(fitting->probe);
    *fitting->chat = rewritten;
    *fitting->probe = probe;
    fitting->losses = find_losses(fitting);
    return true;
}

static void try_rewrite(struct fitting *fitting, chat_rewrite *rewrite)
{
    struct chat rewritten = copy_of(fitting->chat);
    if (rewrite(&rewritten, fitting->probe))
        adopt(fitting, rewritten);
    else
        cJSON_Delete(rewritten.variables);
}

/* For a template that raises an error. The mildest comes first. */
static chat_rewrite *const error_remedies[] = {
    rewrite_join_system_messages, rewrite_call_ids,
    rewrite_complete_tools,       rewrite_damaged_arguments,
    rewrite_developer_as_system,  rewrite_text_into_reasoning,
    rewrite_one_call_per_message, rewrite_add_empty_reasoning,
    rewrite_join_user_turns,      rewrite_user_into_result,
    rewrite_later_system_as_user, rewrite_system_as_user,
    rewrite_calls_as_text,        rewrite_results_as_user,
    rewrite_tools_as_text,
};

/* `*chosen` has a bit for each remedy. If the template accepts the result, it becomes the chat, and `*chosen`
 * keeps only the remedies that changed something. */
static bool try_remedies(struct fitting *fitting, const struct chat *original, unsigned *chosen)
{
    struct chat rewritten = copy_of(original);
    unsigned used = 0;
    for (size_t i = 0; i < COUNT_OF(error_remedies); i++)
        if (*chosen >> i & 1 && error_remedies[i](&rewritten, NULL))
            used |= 1U << i;
    if (!used)
        cJSON_Delete(rewritten.variables);
    if (!used || !adopt(fitting, rewritten))
        return false;
    *chosen = used;
    return true;
}

/* An error does not say which part of the chat caused it. So all remedies are applied, and then each is left
 * out if the template can do without it, the harshest first. */
static void avoid_error(struct fitting *fitting)
{
    struct chat original = copy_of(fitting->chat);
    unsigned chosen = ~0U;
    bool is_accepted = try_remedies(fitting, &original, &chosen);
    if (!is_accepted && json_get(original.variables, "tools")) {
        /* The last remedy takes `tools` away, and a template that is only for tools cannot do without. */
        chosen &= ~(1U << (COUNT_OF(error_remedies) - 1));
        is_accepted = try_remedies(fitting, &original, &chosen);
    }
    for (size_t i = COUNT_OF(error_remedies); is_accepted && i-- > 0;) {
        unsigned fewer = chosen & ~(1U << i);
        if (fewer != chosen && try_remedies(fitting, &original, &fewer))
            chosen = fewer;
    }
    cJSON_Delete(original.variables);
}

static bool has_calls(const cJSON *messages)
{
    const cJSON *message = messages->child;
    while (message && !chat_calls_of(message))
        message = message->next;
    return message;
}

static bool has_developer(const cJSON *messages)
{
    const cJSON *message = messages->child;
    while (message && !message_has_role(message, "developer"))
        message = message->next;
    return message;
}

static bool knows_developer(const struct chat_template *template)
{
    return chat_template_mentions(template, "\"developer\"") ||
           chat_template_mentions(template, "'developer'");
}

/* These rewrites are for faults that no probe would show. A template that prints any role's name would show a
 * word that the model was never trained on, and one that lists arguments may skip those that are no object.
 */
static void rewrite_for_model(struct chat *chat)
{
    const struct reply_format *format = &chat->model->format;
    const cJSON *messages = json_get(chat->variables, "messages");
    bool calls = has_calls(messages);
    const struct {
        bool applies;
        chat_rewrite *rewrite;
    } rewrites[] = {
        {has_developer(messages) && !knows_developer(chat->model->chat_template),
         rewrite_developer_as_system},
        {calls && format->calls.ids == IDS_NAMED, rewrite_call_ids},
        {calls && *format->calls.key, rewrite_damaged_arguments},
        {calls && format->arguments_as_text, rewrite_arguments_as_text},
    };
    bool owns_messages = false;
    for (size_t i = 0; i < COUNT_OF(rewrites); i++) {
        if (!rewrites[i].applies)
            continue;
        if (!owns_messages)
            json_set(chat->variables, "messages",
                     cJSON_Duplicate(json_get(chat->variables, "messages"), true));
        owns_messages = true;
        rewrites[i].rewrite(chat, NULL);
    }
}

static bool check_losses(const struct fitting *fitting, struct error *error)
{
    const struct message_loss *loss = fitting->probe->messages;
    for (const cJSON *message = json_get(fitting->chat->variables, "messages")->child; message;
         message = message->next, loss++)
        if (losses_of_message(message, *loss, false))
            return FAIL(error,
                        "messages: this model's chat template would leave out %s message whose role is "
                        "'%.40s'; use another role, or start the server with another --chat-template",
                        loss->calls > 0 ? "the tool_calls of a" : "a", json_get_string(message, "role"));
    if (fitting->probe->lost_member)
        return FAIL(
            error,
            "messages: this model's chat template does not show a message's %s; use the request's tools, "
            "and tool_calls",
            fitting->probe->lost_member);
    if (fitting->losses & LOSS_TOOLS)
        return FAIL(error, "this model's chat template does not show tools, and there is no system or user "
                           "message to describe them in; add one");
    return !fitting->probe->loses_documents ||
           FAIL(error, "this model's chat template does not show documents; put their text in a message");
}

bool chat_fit(struct chat *chat, bool needs_tools, struct chat_probe *probe, struct error *error)
{
    /* The mildest rewrite comes first. Tools are described only after the system message has been placed. */
    static const struct {
        unsigned losses;
        chat_rewrite *rewrite;
    } remedies[] = {
        {LOSS_OPENING, rewrite_join_system_messages},
        {LOSS_ORDER, rewrite_later_system_as_user},
        {LOSS_OTHER_TEXT, rewrite_as_parts},
        {LOSS_DEVELOPER, rewrite_developer_as_system},
        {LOSS_SYSTEM, rewrite_system_as_user},
        {LOSS_SOME_CALLS, rewrite_one_call_per_message},
        {LOSS_CALLS, rewrite_calls_as_text},
        {LOSS_RESULT, rewrite_results_as_user},
        {LOSS_TEXT_BESIDE_CALLS, rewrite_text_before_calls},
        /* A template that insists on alternating roles rejects that extra message, so the calls go into the
         * text. */
        {LOSS_TEXT_BESIDE_CALLS, rewrite_calls_as_text},
        {LOSS_RESULT, rewrite_results_as_user},
        {LOSS_TOOLS, rewrite_tools_as_text},
    };
    struct fitting fitting = {chat, probe, needs_tools, 0};
    rewrite_for_model(chat);
    chat_probe_run(probe, chat);
    if (probe->failed)
        avoid_error(&fitting);
    fitting.losses = find_losses(&fitting);
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (fitting.losses & remedies[i].losses)
            try_rewrite(&fitting, remedies[i].rewrite);
    return check_losses(&fitting, error);
}
