/* Splits a reply that arrives in pieces into reasoning, content and tool calls. Text that might be a mark is
 * held back, and output is never retracted, so the result does not depend on where the pieces were split.
 * Text that only looks like a call is content. Time is linear in the text. */
#pragma once

#include "base/memory.h"
#include "coordinator/text/tools/syntax.h"

struct tool_call {
    char *name;
    struct buffer arguments; /* JSON text */
};

/* The parser only appends. The caller may empty any of the buffers between pieces. */
struct reply_parts {
    struct buffer reasoning;
    struct buffer content;
    ARRAY(struct tool_call) calls;
};

void reply_parts_free(struct reply_parts *parts);

struct reply_parser;

/* `tools` is a list of objects with a `name`, or NULL. It and `parts` must outlive the parser. */
struct reply_parser *reply_parser_create(struct reply_syntax syntax, const cJSON *tools,
                                         struct reply_parts *parts);
void reply_parser_feed(struct reply_parser *parser, const char *text, size_t length);
/* Call when the text has ended: outputs what was held back. Complete calls at the end of unclosed reasoning
 * count as calls, unless a length limit has `cut_short` the reply, in which case they may be only a draft. */
void reply_parser_finish(struct reply_parser *parser, bool cut_short);
/* Accepts NULL. */
void reply_parser_free(struct reply_parser *parser);
