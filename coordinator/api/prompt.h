/* From a request's text, ids or messages to token ids that the model has. Each appends to `out`. Worker
 * threads. */
#pragma once

#include "coordinator/api/prompt_images.h"

bool prompt_require_tokenizer(const struct served_model *model, struct error *error);

/* Whether the model has all that its tokenizer gave. */
bool prompt_check_tokens(const struct served_model *model, const struct token_list *tokens,
                         struct error *error);

bool prompt_from_bytes(const struct served_model *model, const struct buffer *text, bool add_special_tokens,
                       struct token_list *out, struct error *error);
/* `text` is a JSON string. The body's `add_special_tokens` is true unless given. */
bool prompt_from_text(const struct served_model *model, const cJSON *body, const cJSON *text,
                      struct token_list *out, struct error *error);

/* `field` names `list` in errors. */
bool prompt_from_ids(const struct served_model *model, const cJSON *list, const char *field,
                     struct token_list *out, struct error *error);

/* The way back, special tokens included. Without a tokenizer there is no text. */
void prompt_to_text(const struct served_model *model, const struct token_list *tokens, struct buffer *out);
void prompt_token_to_text(const struct served_model *model, int32_t token, struct buffer *out);

/* Checks the list, and rewrites it in place so that each `role` and `content` is a string. */
bool prompt_prepare_messages(const struct served_model *model, cJSON *messages, struct error *error);
/* Applies the chat template to the body's `messages`, `tools` and `chat_template_kwargs`. The messages are
 * rewritten in place, so that each `content` is a string. Their images, and the body's, are added to
 * `images`, and not yet cut. */
bool prompt_from_messages(const struct served_model *model, cJSON *body, struct token_list *out,
                          struct prompt_images *images, struct error *error);
