/* The format that a request demands of its reply: structured output and tool calls. */
#pragma once

#include "coordinator/api/api.h"
#include "coordinator/text/grammar/grammar.h"

/* All zeros means free text. */
struct output_format {
    struct grammar *grammar; /* constrains sampling; NULL allows any token */
    struct reply_syntax syntax;
    cJSON *tools;              /* the tools that may be called, as objects with a `name` */
    bool needs_special_tokens; /* overrides skip_special_tokens */
};

/* These run on worker threads. Free the format whether or not they succeed. */

/* Reads `response_format`, `structured_outputs`, `structured_outputs_regex` and `guided_*`; and in a chat,
 * `tools`, `tool_choice` and `parallel_tool_calls`. `chat` says in which state the rendered prompt leaves the
 * reply, and is NULL for a raw prompt. */
bool output_format_read(struct output_format *format, const struct served_model *model, const cJSON *body,
                        const struct reply_start *chat, struct error *error);
/* Reads TGI's `grammar`, a {type, value}, which may be NULL. */
bool output_format_read_typed(struct output_format *format, const struct served_model *model,
                              const cJSON *grammar, struct error *error);
void output_format_free(struct output_format *format);
