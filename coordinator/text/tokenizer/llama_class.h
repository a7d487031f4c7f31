/* For a folder whose class is LlamaTokenizer, transformers takes only the vocabulary and the post-processor
 * from tokenizer.json, and makes the other steps from `legacy` and `add_prefix_space`. */
#pragma once

#include "base/json.h"

/* If transformers would use that class, rewrites `root`, a tokenizer.json, and adds the class's special
 * tokens to `settings`. */
void llama_class_apply(cJSON *root, cJSON *settings);
