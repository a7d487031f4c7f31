/* How a model marks reasoning and tool calls in its text. The parser reads these marks, and grammars write
 * them. */
#pragma once

#include <stdbool.h>

#include "coordinator/text/jinja/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/reasoning.h"

enum call_format {
    CALLS_NONE,
    CALLS_HERMES,  /* <tool_call>{"name": ..., "arguments": ...}</tool_call>, as in Qwen too */
    CALLS_LLAMA3,  /* {"name": ..., "parameters": ...}, and nothing else in the reply */
    CALLS_MISTRAL, /* [TOOL_CALLS][{"name": ..., "arguments": ...}] */
};

/* A run of calls is: opener, lead, a JSON object for each call with `separator` between them, trail,
 * closer. */
struct call_marks {
    const char *opener;
    const char *lead;
    const char *separator; /* NULL if each call is a run of its own */
    const char *trail;
    const char *closer;
    const char *arguments_key;
};

const struct call_marks *call_marks_of(enum call_format format);

/* All zeros is plain text. */
struct reply_syntax {
    enum reasoning_state reasoning; /* at the reply's start */
    enum call_format calls;
    bool one_call;            /* at most one call is allowed */
    bool calls_alone;         /* a reply is either calls or content, so content is not searched for calls */
    size_t reasoning_matched; /* `reasoning_cursor.matched` at the reply's start */
};

static inline struct reasoning_cursor reply_syntax_cursor(const struct reply_syntax *syntax)
{
    return (struct reasoning_cursor){syntax->reasoning, syntax->reasoning_matched};
}

/* Detects the model's syntax by rendering a sample conversation. Either argument may be NULL. */
struct reply_syntax reply_syntax_detect(const struct chat_template *template,
                                        const struct tokenizer *tokenizer);

/* Whether the parser would miss a mark if special tokens were left out of the text. */
bool reply_syntax_needs_special_tokens(const struct reply_syntax *syntax, const struct tokenizer *tokenizer);
