/* The tokenizer classes of transformers that were saved before there was a tokenizer.json: BERT's as
 * vocab.txt, and RoBERTa's, GPT-2's and Qwen2's as vocab.json with merges.txt. `settings` are those of
 * settings.h. */
#pragma once

#include "base/json.h"

/* Whether they are there, and the settings say that they belong to one of these classes. */
bool older_files_exist(const char *folder, const cJSON *settings);
/* The tokenizer.json that transformers would make of them, but for added tokens. `settings` get the class's
 * default special tokens. */
cJSON *older_files_read(const char *folder, cJSON *settings, struct error *error);

/* These classes let a few settings, such as do_lower_case, overrule even a saved tokenizer.json. */
void older_files_apply_settings(cJSON *root, const cJSON *settings);
