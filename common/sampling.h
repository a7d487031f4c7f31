/* What the coordinator asks of a sampler, and what it gets back. Both cross the link as they are. */
#pragma once

#include <stdint.h>

enum {
    SAMPLING_MAX_LOGPROBS = 20,
    SAMPLING_NO_LOGPROBS = -1,
};

/* Logits are divided by the temperature, cut to the top k, and then cut to the top p of what is left. A cut
 * keeps every token that ties with the last one kept. */
struct sampling {
    uint64_t key;      /* from the seed and the choice */
    float temperature; /* 0 takes the largest logit, the lowest id on a tie */
    float top_p;       /* 1 cuts nothing */
    int32_t top_k;     /* 0 cuts nothing */
    int32_t logprobs;  /* how many top tokens to list, or SAMPLING_NO_LOGPROBS to skip the softmax */
};

/* A logprob is the log-softmax of the raw logits, before temperature and cuts. */
struct token_logprob {
    int32_t token;
    float logprob;
};

struct sample {
    struct token_logprob chosen; /* the token is SAMPLE_NOT_A_NUMBER if no logit was finite */
    int32_t top_count;
    struct token_logprob top[SAMPLING_MAX_LOGPROBS]; /* likeliest first, then by id */
};

enum {
    SAMPLE_NOT_A_NUMBER = -1
};
