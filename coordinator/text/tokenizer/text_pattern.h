/* The patterns of tokenizer.json, a string or a regular expression, and the search for their matches. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tokenizer/characters.h"

/* Exactly one of the three is set. All zeros can be freed. */
struct text_pattern {
    bool (*is_member)(int32_t code); /* matches one character of a class */
    struct buffer literal;
    struct re_pattern_buffer *regex;
};

/* Reads the member "pattern": {"String": ...} or {"Regex": ...}. */
bool text_pattern_read(struct text_pattern *pattern, const cJSON *json, struct error *error);
/* `source` is in Oniguruma's syntax. */
bool text_pattern_compile(struct text_pattern *pattern, const char *source, struct error *error);
void text_pattern_free(struct text_pattern *pattern);

/* Memory that one thread reuses from search to search. All zeros is empty. */
struct text_matcher {
    struct re_registers *match;
    struct OnigMatchParamStruct *budgets;
};

void text_matcher_free(struct text_matcher *matcher);

/* Set the first three members, and leave the others zero. Searches may share a matcher. */
struct text_search {
    const struct text_pattern *pattern;
    struct text_matcher *matcher;
    struct slice text;
    size_t start; /* of the latest match */
    size_t end;
    bool has_matched;
    bool failed;
};

/* Moves to the next match, which may be empty. Returns false at the end, or with `failed` and `error` set. */
bool text_search_next(struct text_search *search, struct error *error);
