/* The assistant's message in OpenAI's shape: content, reasoning and tool calls, whole or as deltas. */
#pragma once

#include "coordinator/api/request.h"
#include "coordinator/text/tools/parser.h"

struct chat_message;

/* The message begins with the text that `echo` repeats. The request must outlive it. */
struct chat_message *chat_message_create(const struct request *request, const struct buffer *echo);
/* Accepts NULL. */
void chat_message_free(struct chat_message *message);

/* Prefetches the memory that adding and writing plain text will use. */
void chat_message_prefetch(const struct chat_message *message);
/* Adds generated text. Any `finish` but FINISH_NONE marks the end. */
void chat_message_add(struct chat_message *message, const char *text, size_t length,
                      enum finish_reason finish);

/* Appends the members of a `message` or a `delta`, without braces or a comma at either end: `content`, and
 * `reasoning_content`, `reasoning` and `tool_calls` if there are any. They hold the text added since the last
 * call. */
void chat_message_write(struct chat_message *message, bool delta, struct buffer *out);

/* If it has tool calls, the finish reason `stop` becomes `tool_calls`. */
bool chat_message_has_calls(const struct chat_message *message);
