/* Finds the parts of a conversation that its chat template would leave out of the prompt, by rendering it
 * with a numbered marker in place of each text, tool call, tool and document. Runs on worker threads. */
#pragma once

#include "coordinator/api/api.h"

/* What a chat template is given. */
struct chat {
    const struct served_model *model;
    cJSON *variables;   /* all template variables; each of `messages` has strings in `role` and `content` */
    bool as_parts;      /* the template gets each content as a list of parts */
    bool has_images;    /* otherwise an image's tag in the text is only text */
    bool is_from_agent; /* see struct conversation */
    bool
        joins_turns; /* where the template refuses them apart. In a plain chat that is the sender's mistake */
};

bool chat_render(const struct chat *chat, struct buffer *out, struct error *error);

struct message_loss {
    bool text;
    size_t calls;
    bool is_moved; /* its text stands before that of an earlier message */
};

struct chat_probe {
    bool failed;                   /* the template raised an error, so the other fields are meaningless */
    struct message_loss *messages; /* one for each message */
    bool loses_tools;
    bool loses_documents;
    const char *lost_member; /* NULL, or the dropped member of a message: `tools` or `function_call` */
    struct buffer text;      /* the prompt as rendered with markers */
};

/* First frees what `probe` held. It may be all zeros. */
void chat_probe_run(struct chat_probe *probe, const struct chat *chat);
void chat_probe_free(struct chat_probe *probe);

/* A message's list of calls, or NULL if it has none. */
cJSON *chat_calls_of(const cJSON *message);
