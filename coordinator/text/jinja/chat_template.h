/* A model's chat template. It is looked for where transformers looks, and rendered with the same
 * variables. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/json.h"

struct chat_template;

/* `override` is --chat-template: a file's path, the name of one of the model's templates or of a built-in
 * one, the template text itself, or NULL. `*out` is NULL, with true returned, if the model has no template.
 * Special tokens come from tokenizer_config.json and special_tokens_map.json in `folder`. */
bool chat_template_load(const char *folder, const char *override, struct chat_template **out,
                        struct error *error);

/* If `*template` is NULL, gives it the built-in template for the `model_type` in the folder's config.json, if
 * there is one. */
bool chat_template_fall_back(const char *model_folder, struct chat_template **template, struct error *error);

/* `text` is --default-chat-template-kwargs: a JSON object of variables, which a render's own variables
 * override. If there is no template, the text is only validated. */
bool chat_template_add_defaults(struct chat_template *template, const char *text, struct error *error);

/* Appends the prompt to `out`, which is unchanged after a failure. `variables` is a JSON object from
 * json_parse (messages, tools, add_generation_prompt and any extras; members may be cJSON references). The
 * special tokens are supplied unless it overrides them; tools and documents default to none. Thread-safe. */
bool chat_template_render(const struct chat_template *template, const cJSON *variables, struct buffer *out,
                          struct error *error);

/* The source of the template for chats without tools if there is one, and otherwise of the one for tools. */
const char *chat_template_source(const struct chat_template *template);

/* Whether the text of any of the model's templates has `word` in it. */
bool chat_template_mentions(const struct chat_template *template, const char *word);

/* Accepts NULL. */
void chat_template_free(struct chat_template *template);
