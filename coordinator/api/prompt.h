/* Turns a request's text or ids into token ids that are in the model's vocabulary. Each function appends to
 * `out`. Runs on worker threads. */
#pragma once

#include "coordinator/api/prompt_images.h"

/* Every refusal of a prompt that is too long contains these words. Clients look for them, and OpenAI's routes
 * give such an error the code context_length_exceeded. */
#define PROMPT_CONTEXT_IS "this model's maximum context length is"

bool prompt_require_tokenizer(const struct served_model *model, struct error *error);

/* Checks that every token from the tokenizer is in the model's vocabulary. */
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

/* Detokenizes, with special tokens. Without a tokenizer nothing is appended. */
void prompt_to_text(const struct served_model *model, const struct token_list *tokens, struct buffer *out);
void prompt_token_to_text(const struct served_model *model, int32_t token, struct buffer *out);
