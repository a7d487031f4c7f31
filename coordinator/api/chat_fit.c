#include "coordinator/api/chat_fit.h"

#include "coordinator/api/chat_rewrites.h"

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
    LOSS_RAISES = 1 << 9,
    LOSS_RAISES_ON_TOOLS = 1 << 10, /* the template raises an error, and has no support for tools */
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
        return LOSS_RAISES |
               (chat_template_mentions(fitting->chat->model->chat_template, "tool") ? 0
                                                                                    : LOSS_RAISES_ON_TOOLS);
    unsigned losses = probe->loses_tools && fitting->needs_tools ? LOSS_TOOLS : 0;
    const struct message_loss *loss = probe->messages;
    bool opens = true;
    for (const cJSON *message = json_get(fitting->chat->variables, "messages")->child; message;
         message = message->next, loss++) {
        opens &= message_has_role(message, "system") || message_has_role(message, "developer");
        losses |= losses_of_message(message, *loss, opens);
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

/* Keeps the rewrite unless it makes the template raise an error. */
static void try_rewrite(struct fitting *fitting, chat_rewrite *rewrite)
{
    struct chat *chat = fitting->chat;
    struct chat rewritten = {chat->model, cJSON_Duplicate(chat->variables, true), chat->as_parts,
                             chat->has_images};
    struct chat_probe probe = {0};
    if (rewrite(&rewritten, fitting->probe)) {
        chat_probe_run(&probe, &rewritten);
        if (!probe.failed || fitting->probe->failed) {
            struct chat older = *chat;
            struct chat_probe older_probe = *fitting->probe;
            *chat = rewritten;
            *fitting->probe = probe;
            rewritten = older;
            probe = older_probe;
            fitting->losses = find_losses(fitting);
        }
    }
    cJSON_Delete(rewritten.variables);
    chat_probe_free(&probe);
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
        {LOSS_RAISES | LOSS_OPENING, rewrite_join_system_messages},
        {LOSS_RAISES_ON_TOOLS, rewrite_results_as_user},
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
    /* A template that prints any role's name would show a word that the model was never trained on. */
    if (has_developer(json_get(chat->variables, "messages")) &&
        !knows_developer(chat->model->chat_template)) {
        json_set(chat->variables, "messages", cJSON_Duplicate(json_get(chat->variables, "messages"), true));
        rewrite_developer_as_system(chat, probe);
    }
    chat_probe_run(probe, chat);
    fitting.losses = find_losses(&fitting);
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (fitting.losses & remedies[i].losses)
            try_rewrite(&fitting, remedies[i].rewrite);
    return check_losses(&fitting, error);
}
