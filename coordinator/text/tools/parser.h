/* Splits a reply that arrives in pieces into reasoning, content and tool calls. Text that might be a mark is
 * held back, and nothing that was given out is taken back, so the result does not depend on where the pieces
 * were cut. What only looks like a call is content. Time is linear in the text. */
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
/* The text has ended: gives out what was held back. Whole calls that end a reply inside its reasoning are
 * calls, unless a limit has `cut_short` the reply, when they may be only a draft. */
void reply_parser_finish(struct reply_parser *parser, bool cut_short);
/* NULL is fine. */
void reply_parser_free(struct reply_parser *parser);
