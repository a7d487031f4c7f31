/* A chat as every dialect hands it over: messages, tools, and what the request asks of the next turn.
 * Messages and tools are kept in the form that chat templates take. Runs on worker threads. */
#pragma once

#include "coordinator/api/prompt_images.h"

enum thinking_switch {
    THINKING_DEFAULT, /* the template decides */
    THINKING_ON,
    THINKING_OFF,
};

enum tool_mode {
    TOOLS_AUTO,
    TOOLS_NONE,
    TOOLS_REQUIRED,
};

struct conversation {
    const struct served_model *model;
    /* A list. Each message has strings in `role` and `content`, with a placeholder for each of its images. */
    cJSON *messages;
    cJSON *tools; /* NULL, or a list of {type, function: {name, description, parameters, strict}} */
    struct prompt_images images;

    enum tool_mode tool_mode;
    cJSON *callable; /* NULL, or the names of the only tools that may be called; the prompt shows all */
    bool one_call;

    /* For the template. The pointers lead into the request's body, and may be NULL. */
    const cJSON *documents;
    const cJSON *variables; /* an object, whose switches for reasoning win over `thinking` */
    const cJSON *image_settings;
    const char *effort;
    const char *verbosity;
    enum thinking_switch thinking;
    bool continues; /* the reply goes on from the last message's text */
    bool add_generation_prompt;
    bool add_special_tokens; /* off by default, since the template prints them */
    /* The history grows turn by turn, and its sender cannot change how it is laid out. So it is rewritten
     * where a template would put its turns in another order. */
    bool is_from_agent;

    cJSON *made; /* owns the lists above, unless they are a request's own */
    /* The last message, while parts are added to it. */
    cJSON *open;
    struct buffer text;
    struct buffer reasoning;
    size_t parts;
    struct json_limits limits; /* for the arguments of all calls together */
};

void conversation_init(struct conversation *conversation, const struct served_model *model);
void conversation_free(struct conversation *conversation);

/* For dialects whose messages have the templates' form, but for contents in parts and arguments as text. */

/* Uses a request's list, and normalizes it in place. It must outlive the conversation. */
bool conversation_use_messages(struct conversation *conversation, cJSON *messages, struct error *error);
bool conversation_add_copy(struct conversation *conversation, const cJSON *message, struct error *error);

/* For other dialects. Texts are packed like cJSON strings. Parts go to the message that was begun last. */

void conversation_begin(struct conversation *conversation, const char *role);
/* Begins a message unless the last one has this role. */
void conversation_resume(struct conversation *conversation, const char *role);
/* Begins a tool's message. */
void conversation_begin_result(struct conversation *conversation, const char *call_id);
void conversation_add_text(struct conversation *conversation, const char *text);
/* `source` is a JSON string with a data URL or base64. */
bool conversation_add_image(struct conversation *conversation, const cJSON *source, struct error *error);
/* These two resume the assistant's message. `arguments` is an object, JSON text or NULL, and is copied. */
void conversation_add_reasoning(struct conversation *conversation, const char *text);
bool conversation_add_call(struct conversation *conversation, const char *id, const char *name,
                           const cJSON *arguments, struct error *error);
/* Call after the last part. */
void conversation_end(struct conversation *conversation);

struct tool_definition {
    const char *name;
    const char *description; /* may be NULL */
    const cJSON *parameters; /* may be NULL; is copied */
    bool strict;
};

void conversation_add_tool(struct conversation *conversation, struct tool_definition tool);
/* Adds a name to `callable`. */
void conversation_allow_tool(struct conversation *conversation, const char *name);

/* Sets `effort`, which may be NULL, and `thinking` by it. */
void conversation_set_effort(struct conversation *conversation, const char *effort);
/* Reads vLLM's `chat_template_kwargs` and `mm_processor_kwargs`, which every chat route takes. */
bool conversation_read_extras(struct conversation *conversation, const cJSON *body, struct error *error);
/* `thinking`, unless a template variable says otherwise. */
enum thinking_switch conversation_thinking(const struct conversation *conversation);
