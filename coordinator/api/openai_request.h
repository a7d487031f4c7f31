/* A chat or completions request, checked and tokenized. */
#pragma once

#include "coordinator/api/api.h"

struct openai_request {
    bool chat;
    ARRAY(struct token_list) prompts;
    int32_t choices_per_prompt;
    int32_t max_tokens;       /* 0 for the rest of the context */
    struct sampling sampling; /* its key is the seed */
    uint64_t cache_salt;
    struct stop_set stops;
    bool ignore_end_tokens;
    bool skip_special_tokens;
    bool stream;
    bool include_usage;
    bool return_token_ids;
    bool tokens_as_ids; /* in logprobs */
};

/* Free the request either way. Worker threads. */
bool openai_request_parse(struct openai_request *request, const struct served_model *model, bool chat,
                          cJSON *body, struct error *error);
void openai_request_free(struct openai_request *request);
