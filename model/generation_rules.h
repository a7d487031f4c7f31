/* The keys of generation_config.json that say which tokens a model may write, and when it may stop. They mean
 * what they mean to transformers' `generate`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/types/sampling.h"

/* The keys that are honoured. */
#define GENERATION_RULE_KEYS                                                                        \
    "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "min_new_tokens", \
        "min_length", "stop_strings"

enum {
    RULES_MAX_RUNS = 512,
    RULES_MAX_BIASES = 256,
    RULES_STOP_BYTES = 512,
};

/* A set of tokens, as runs of consecutive ids. Some may lie past the vocabulary. */
struct token_runs {
    struct range items[RULES_MAX_RUNS];
    int32_t count;
};

/* All zeros is no rule. */
struct generation_rules {
    struct token_runs suppressed;
    struct token_runs suppressed_at_first; /* as a reply's first token */
    struct token_runs bad_words;
    struct token_bias biases[RULES_MAX_BIASES];
    int32_t bias_count;
    int32_t min_new_tokens;
    int32_t min_length; /* of the prompt and the reply together */
    /* Packed like cJSON strings, each with its NUL. An empty one ends the list. */
    char stop_strings[RULES_STOP_BYTES];
};

struct cJSON;

/* Replaces the rules whose keys `root` has. Fails on a key that changes the choice of tokens in a way that
 * the server cannot follow. */
bool generation_rules_read(struct generation_rules *rules, const struct cJSON *root, struct error *error);
/* Whether `key` is such a key, which is accepted only where it is turned off. */
bool generation_rules_is_unsupported(const char *key);

/* Whether some token is barred at every position of a reply. */
bool generation_rules_always_bar(const struct generation_rules *rules);
/* Whether some token is barred at any position of a reply. */
bool generation_rules_bar(const struct generation_rules *rules);
/* The fewest tokens that follow a prompt of this length. */
int32_t generation_rules_min_tokens(const struct generation_rules *rules, int32_t prompt_length);
