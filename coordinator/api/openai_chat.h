/* Reads the conversation of a body in the form of OpenAI's chat completions, with what vLLM and ms-swift add
 * to it. /tokenize and the forward-only tasks take that form too. Runs on worker threads. */
#pragma once

#include "coordinator/api/conversation.h"

/* The conversation refers to the body, whose messages are normalized in place. */
bool openai_chat_read(struct conversation *conversation, cJSON *body, struct error *error);

/* For routes that need only the prompt. Appends its tokens to `out`. The images are added to `images`, which
 * must be empty, and not yet cut into tiles. */
bool openai_chat_tokenize(const struct served_model *model, cJSON *body, struct token_list *out,
                          struct prompt_images *images, struct error *error);
/* For messages that the server has built itself, as the model's own library would. The template gets them
 * unchanged. They have no images. */
bool openai_chat_tokenize_own(const struct served_model *model, cJSON *body, struct token_list *out,
                              struct error *error);
/* Checks a list of messages without images, and rewrites it in place so that each `content` is a string. */
bool openai_chat_prepare_messages(const struct served_model *model, cJSON *messages, struct error *error);
