/* Finds out what of a conversation its chat template would leave out of the prompt: the conversation is
 * rendered with a numbered mark in place of each text, call, tool and document. Worker threads. */
#pragma once

#include "coordinator/api/api.h"

/* What a chat template is given. */
struct chat {
    const struct served_model *model;
    cJSON *variables; /* `messages`, each with a string in `role` and `content`, and all others */
    bool as_parts;    /* the template gets each content as a list of parts */
};

bool chat_render(const struct chat *chat, struct buffer *out, struct error *error);

struct message_loss {
    bool text;
    size_t calls;
};

struct chat_probe {
    bool failed;                   /* the template raised an error, so the rest says nothing */
    struct message_loss *messages; /* one for each */
    bool loses_tools;
    bool loses_documents;
    const char *lost_member; /* NULL, or the name of a message's own `tools` or `function_call` */
    struct buffer text;      /* the marked prompt */
};

/* Frees what `probe` held before; all zeros is fine. */
void chat_probe_run(struct chat_probe *probe, const struct chat *chat);
void chat_probe_free(struct chat_probe *probe);

/* A message's list of calls, or NULL if it has none. */
cJSON *chat_calls_of(const cJSON *message);
