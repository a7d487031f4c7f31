/* Makes sure that the prompt contains all of a conversation. A chat that its template renders in full is left
 * as it is; any other is rewritten until it is rendered in full, or refused. Runs on worker threads. */
#pragma once

#include "coordinator/api/chat_probe.h"

/* May replace the chat's variables, but never modifies the JSON that they refer to. Tools may be left out of
 * the prompt unless `needs_tools`. `probe` ends up describing the result, and the caller frees it in any
 * case. A template that raises an error is no failure here, since the real rendering will report it. */
bool chat_fit(struct chat *chat, bool needs_tools, struct chat_probe *probe, struct error *error);
