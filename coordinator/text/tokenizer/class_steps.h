/* A tokenizer class of transformers makes some steps from the keys of tokenizer_config.json, whatever
 * tokenizer.json says. These functions write those steps into `root`, a tokenizer.json. A file with another
 * kind of vocabulary than the class's is left alone. */
#pragma once

#include "coordinator/text/tokenizer/classes.h"
#include "coordinator/text/tokenizer/tokenizer.h"

/* Call this before anything is read from `root`. It may add the class's special tokens to `settings`. */
void class_steps_write(enum tokenizer_class kind, cJSON *root, cJSON *settings);

/* Writes the steps that depend on the ids. `tokenizer` must have its vocabulary and added tokens by now. */
bool class_steps_finish(enum tokenizer_class kind, const struct tokenizer *tokenizer, cJSON *root,
                        const cJSON *settings, struct error *error);
