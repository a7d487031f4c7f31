/* Rewrites of a conversation, for templates that would drop a part of it. Each changes the chat's `messages`,
 * which the chat must own, and returns false if it found nothing to change. `probe` describes the chat before
 * the rewrite. Runs on worker threads. */
#pragma once

#include "coordinator/api/chat_probe.h"

typedef bool chat_rewrite(struct chat *chat, const struct chat_probe *probe);

/* Every developer message becomes a system message. */
chat_rewrite rewrite_developer_as_system;
/* The system messages at the start become one. */
chat_rewrite rewrite_join_system_messages;
/* A system message that the template drops becomes user text at the same position. Without a probe, all do.
 */
chat_rewrite rewrite_system_as_user;
/* So does every system message that comes after a message of another role. */
chat_rewrite rewrite_later_system_as_user;
/* An agent's user messages in a row become one. */
chat_rewrite rewrite_join_user_turns;
/* The tools are described in the first system or user message, and the template no longer gets them. */
chat_rewrite rewrite_tools_as_text;
/* Earlier tool calls are written into their message's text, as the model would write them. */
chat_rewrite rewrite_calls_as_text;
/* Tool messages become the user's text. */
chat_rewrite rewrite_results_as_user;
/* A message with several calls becomes one for each, followed by its result. */
chat_rewrite rewrite_one_call_per_message;
/* Text that the template drops beside tool calls becomes a separate message before them. */
chat_rewrite rewrite_text_before_calls;

/* These two accept NULL. The second is for the roles `system` and `developer`. */
bool message_has_role(const cJSON *message, const char *role);
bool message_is_instruction(const cJSON *message);
/* Adds the texts of the messages after `first` to its own, and removes them, as long as they are of the kind.
 * Returns whether there were any. */
bool message_absorb(cJSON *messages, cJSON *first, bool (*is_of_kind)(const cJSON *));
