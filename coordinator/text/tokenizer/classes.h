/* Which tokenizer class transformers picks for a folder. The class says which keys of tokenizer_config.json
 * count. */
#pragma once

#include "base/json.h"

enum tokenizer_class {
    CLASS_PLAIN, /* any other; it keeps the steps of tokenizer.json */
    CLASS_BERT,
    CLASS_ROBERTA,
    CLASS_XLM_ROBERTA,
    CLASS_GPT2,
    CLASS_QWEN2,
    CLASS_QWEN3_5,
    CLASS_GEMMA,
    CLASS_LLAMA,
    CLASS_CODE_LLAMA,
    CLASS_KIMI,
    CLASS_COUNT,
};

/* `settings` is from tokenizer_settings_read. `has_json` says whether the folder has a tokenizer.json. */
enum tokenizer_class tokenizer_class_choose(const cJSON *settings, bool has_json);

/* Adds the class's usual special tokens, where the settings have no key for them. */
void tokenizer_class_add_tokens(enum tokenizer_class kind, cJSON *settings);
