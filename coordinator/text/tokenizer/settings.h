/* What the files beside a tokenizer's vocabulary add to it: tokenizer_config.json, and the older
 * special_tokens_map.json and added_tokens.json. The rules are those of transformers. */
#pragma once

#include "base/json.h"

/* One object with the keys of tokenizer_config.json and special_tokens_map.json, and those of config.json
 * that choose a tokenizer's class and its steps. */
cJSON *tokenizer_settings_read(const char *folder, struct error *error);

/* Parses JSON that is known to be valid. */
cJSON *tokenizer_settings_constant(const char *text);
/* `tokens` is a JSON object with a class's special tokens. Adds those for which the settings have no key. */
void tokenizer_settings_add_defaults(cJSON *settings, const char *tokens);

/* The text of a token such as "eos_token", which may be saved as a string or as an object; NULL for none. */
const char *tokenizer_settings_token(const cJSON *settings, const char *key);

/* Appends the tokens that those files list or name to the `added_tokens` of `root`, a tokenizer.json. */
bool tokenizer_settings_add_tokens(const cJSON *settings, const char *folder, cJSON *root,
                                   struct error *error);
