/* Sees to it that the model is shown all of a conversation. A chat that its template shows whole is left as
 * it is; any other is rewritten until it is shown, or refused. Worker threads. */
#pragma once

#include "coordinator/api/chat_probe.h"

/* May replace the chat's variables, and never changes what their members refer to. Tools may stay unseen
 * unless `needs_tools`. `probe` is left as that of the result, and the caller frees it in any case. A
 * template that raises an error is no failure here, since the real rendering will report it. */
bool chat_fit(struct chat *chat, bool needs_tools, struct chat_probe *probe, struct error *error);
