/* Many encoders were saved before there was a tokenizer.json: BERT's as vocab.txt, and RoBERTa's as
 * vocab.json with merges.txt. */
#pragma once

#include "common/json.h"

/* Whether they are there, and nothing says that they belong to another kind of tokenizer. */
bool older_files_exist(const char *folder);
/* The tokenizer.json that transformers would make of them and of their settings. */
cJSON *older_files_read(const char *folder, struct error *error);
