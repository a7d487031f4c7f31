/* Tokenizers that were saved without a tokenizer.json: as vocab.txt, or as vocab.json and merges.txt. */
#pragma once

#include "coordinator/text/tokenizer/classes.h"

/* Whether the folder has such files, and this class can read them. */
bool older_files_exist(const char *folder, enum tokenizer_class kind);

/* Makes a tokenizer.json of files that exist, for class_steps.h to complete. Adds the class's special tokens
 * to `settings`. */
cJSON *older_files_read(const char *folder, enum tokenizer_class kind, cJSON *settings, struct error *error);
