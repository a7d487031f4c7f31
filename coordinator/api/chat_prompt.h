/* Turns a conversation into token ids, through the chat template. Runs on worker threads. */
#pragma once

#include "coordinator/api/conversation.h"
#include "coordinator/api/prompt.h"

bool chat_prompt_require_template(const struct served_model *model, struct error *error);

/* Appends the tokens to `out`. The prompt contains all of the conversation: see chat_fit.h. The images move
 * to `images`, which must be empty, and are not yet cut into tiles. `start` tells where the reply begins. */
bool chat_prompt_build(struct conversation *conversation, struct token_list *out,
                       struct prompt_images *images, struct reply_start *start, struct error *error);
/* The template gets the messages as they are. They have no images. */
bool chat_prompt_build_unfitted(const struct conversation *conversation, struct token_list *out,
                                struct error *error);
