/* Turns a request's messages into token ids, through the chat template. Runs on worker threads. */
#pragma once

#include "coordinator/api/prompt.h"

/* Checks the list, and rewrites it in place so that each `role` and `content` is a string. */
bool prompt_prepare_messages(const struct served_model *model, cJSON *messages, struct error *error);

/* Applies the chat template to the body's `messages`, `tools`, `documents`, `reasoning_effort` and
 * `chat_template_kwargs`, and appends the tokens to `out`. The prompt contains all of them: see chat_fit.h.
 * The messages are normalized in place. Their images, and the body's, are added to `images`, and not yet cut
 * into tiles. `start` may be NULL. */
bool prompt_from_messages(const struct served_model *model, cJSON *body, struct token_list *out,
                          struct prompt_images *images, struct reply_start *start, struct error *error);
/* For messages that the server has built itself, as the model's own library would. The template gets them
 * unchanged. They have no images. */
bool prompt_from_own_messages(const struct served_model *model, cJSON *body, struct token_list *out,
                              struct error *error);

/* Whether the body's `reasoning_effort` is "none", and no template variable says otherwise. */
bool prompt_forbids_thinking(const cJSON *body);
