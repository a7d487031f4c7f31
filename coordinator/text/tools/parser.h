/* Splits a reply that arrives in pieces into reasoning, text and tool calls, as its syntax describes them.
 * Text that might be a mark is held back, and output is never retracted, so the result does not depend on
 * where the pieces were split. Text that only looks like a call is text. Time is linear in the reply. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tools/reply_items.h"
#include "coordinator/text/tools/syntax.h"

struct reply_parser;

/* `tools` is NULL, or a list of objects with a `name` and the table of argument_types.h. It and `items` must
 * outlive the parser. */
struct reply_parser *reply_parser_create(struct reply_syntax syntax, const cJSON *tools,
                                         struct reply_items *items);
void reply_parser_feed(struct reply_parser *parser, const char *text, size_t length);
/* Call when the text has ended: outputs what was held back. Complete calls at the end of unclosed reasoning
 * count as calls, unless a length limit has `cut_short` the reply, in which case they may be only a draft. A
 * call that is cut short keeps what it has, so its arguments are only the start of a JSON object. */
void reply_parser_finish(struct reply_parser *parser, bool cut_short);
/* Accepts NULL. */
void reply_parser_free(struct reply_parser *parser);
