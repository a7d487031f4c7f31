/* The part of a forward-only task's settings that needs the tokenizer and the chat template. */
#pragma once

#include "coordinator/text/jinja/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "model/tasks/settings.h"

/* Looks up the tokens that the task's settings name. `tokenizer` may be NULL. */
bool task_text_use_tokenizer(struct task_settings *settings, struct model_config *model,
                             struct tokenizer *tokenizer, struct error *error);

/* Decides whether pairs are rendered through `*template`, which may be NULL. For a yes-or-no reranker whose
 * template does not handle pairs, replaces the template. `chosen` is whether it came from --chat-template. */
bool task_text_choose_template(struct task_settings *settings, const struct model_config *model,
                               const struct tokenizer *tokenizer, const char *folder, bool chosen,
                               struct chat_template **template, struct error *error);
