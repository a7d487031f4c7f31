/* Moonshot's tokenizer, which Kimi models ship as a tiktoken.model and Python code. The file holds only the
 * vocabulary. The split pattern, the special ids and the cutting of long texts are fixed by that code, and so
 * they are fixed here. */
#pragma once

#include "coordinator/text/tokenizer/classes.h"
#include "coordinator/text/tokenizer/tokenizer.h"

#define KIMI_VOCABULARY_FILE "tiktoken.model"

/* Fills a tokenizer that is all zeros, and that the caller frees whether or not this succeeds. Refuses the
 * file if `kind` is another class. Adds the class's special tokens to `settings`. */
bool kimi_read(struct tokenizer *tokenizer, const char *folder, enum tokenizer_class kind, cJSON *settings,
               struct error *error);
