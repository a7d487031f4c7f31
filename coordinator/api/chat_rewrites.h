/* Other ways to say the same conversation, for templates that would drop a part of it. Each changes the
 * chat's `messages`, which it must own, and returns false if it found nothing to change. `probe` is that of
 * the chat as it was. Worker threads. */
#pragma once

#include "coordinator/api/chat_probe.h"

typedef bool chat_rewrite(struct chat *chat, const struct chat_probe *probe);

/* Every developer message becomes a system message. */
chat_rewrite rewrite_developer_as_system;
/* The system messages at the start become one. */
chat_rewrite rewrite_join_system_messages;
/* A system message that is dropped becomes the user's text, in its place. */
chat_rewrite rewrite_system_as_user;
/* The tools are described in the first system or user message, and the template no longer gets them. */
chat_rewrite rewrite_tools_as_text;
/* Past calls are written into their message's text, as the model would write them. */
chat_rewrite rewrite_calls_as_text;
/* Tool messages become the user's text. */
chat_rewrite rewrite_results_as_user;
/* A message with several calls becomes one for each, followed by its result. */
chat_rewrite rewrite_one_call_per_message;
/* Text that is dropped beside calls becomes a message of its own before them. */
chat_rewrite rewrite_text_before_calls;

bool message_has_role(const cJSON *message, const char *role);
