/* The format that a request demands of its reply: structured output and tool calls. */
#pragma once

#include "coordinator/api/answer_form.h"
#include "coordinator/api/conversation.h"
#include "coordinator/text/grammar/grammar.h"

enum {
    OUTPUT_MAX_NAME_BYTES = 256 /* of a tool */
};

/* All zeros means free text. */
struct output_format {
    struct grammar *grammar; /* constrains sampling; NULL allows any token */
    struct reply_syntax syntax;
    cJSON *tools;              /* the tools that may be called, as the reply parser takes them */
    bool needs_special_tokens; /* overrides skip_special_tokens */
};

/* Runs on a worker thread; free the format whether or not it succeeds. `start` says in which state the
 * conversation's prompt leaves the reply. Both are NULL for a raw prompt. */
bool output_format_make(struct output_format *format, const struct answer_form *form,
                        const struct conversation *conversation, const struct reply_start *start,
                        struct error *error);
void output_format_free(struct output_format *format);
