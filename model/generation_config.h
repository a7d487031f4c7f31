/* What a request gets where it is silent, from config.json and generation_config.json. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "model/generation_rules.h"

enum {
    GENERATION_MAX_END_TOKENS = 32
};

struct generation_config {
    int32_t end_tokens[GENERATION_MAX_END_TOKENS];
    int32_t end_token_count;
    double temperature;
    double top_p;
    int32_t top_k;
    double min_p;
    double repetition_penalty; /* 0 is none, as is 1 */
    int32_t max_new_tokens;    /* 0 for the rest of the context */
    bool samples;              /* do_sample, which only some dialects heed */
    struct generation_rules rules;
    /* Why the model's own rules cannot be followed, or empty. That matters only if they are chosen. */
    struct error refusal;
};

bool generation_config_load(const char *folder, struct generation_config *generation, struct error *error);

struct generation_choice {
    const char *folder; /* the model's */
    /* NULL or "auto" for the model's defaults, "vllm" for none, or the folder of another
     * generation_config.json */
    const char *source;
    const char *override; /* for generation_config_override, or NULL */
};

/* The end tokens stay. The source's keys that cannot be followed are refused, unless the override replaces
 * them. */
bool generation_config_choose(struct generation_config *generation, struct generation_choice choice,
                              struct error *error);
/* `text` is a JSON object with keys of generation_config.json. Its end tokens are added to the others. */
bool generation_config_override(struct generation_config *generation, const char *text, struct error *error);

/* Ignores a token that is already there. False if the list is full. */
bool generation_config_add_end_token(struct generation_config *generation, int32_t token);
bool generation_config_is_end_token(const struct generation_config *generation, int32_t token);
