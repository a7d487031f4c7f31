/* The sampling parameters that the coordinator sends to the shards, and the samples that come back. To "draw"
 * a token is to sample it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"

enum {
    SAMPLING_MAX_LOGPROBS = 1024, /* the highest value of --max-logprobs */
    SAMPLING_MAX_LISTED = 256,    /* tokens that a request names for their logprobs */
    SAMPLING_NO_LOGPROBS = -1,
    SAMPLING_MAX_BIASES = 1024,
    SAMPLING_MAX_PROPOSALS = 15, /* drafted tokens that one step verifies for a sequence */
};

/* The bits of `sampling.logprob_mode`, which counts through the choices of --logprobs-mode. With neither, a
 * logprob is the log-softmax of the model's own logits. */
enum {
    /* The logits are those that the token is sampled from: after biases, penalties, masks, temperature and
     * filters. A token that these rule out has minus infinity. A temperature of 0 counts as 1, with no
     * filter. */
    LOGPROBS_PROCESSED = 1,
    LOGPROBS_AS_LOGITS = 2, /* there is no log-softmax */
};

/* Biases are applied to the logits first, then penalties, then the token mask. The logits are then divided by
 * the temperature, and filtered by top-k, top-p and min-p in that order. Each filter keeps every token that
 * ties with the last one kept. */
struct sampling {
    uint64_t key;      /* of the random stream; derived from the request's seed and the choice's index */
    float temperature; /* 0 takes the largest logit, the lowest id on a tie */
    float top_p;       /* 1 turns it off */
    int32_t top_k;     /* 0 turns it off */
    int32_t logprobs;  /* how many top tokens to list, or SAMPLING_NO_LOGPROBS to skip the softmax */
    float min_p;       /* drops tokens whose probability is below this fraction of the likeliest token's */
    /* For a token of the prompt or the output: divides a positive logit and multiplies a negative one. 0
     * stands for 1. */
    float repetition_penalty;
    float presence_penalty;  /* subtracted once from the logit of each token that occurs in the output */
    float frequency_penalty; /* subtracted once for each time that the token occurs in the output */
    int32_t logprob_mode;
};

struct token_bias {
    int32_t token;
    float bias;
};

SHARED_INLINE bool sampling_penalizes(struct sampling sampling)
{
    return (sampling.repetition_penalty != 0 && sampling.repetition_penalty != 1) ||
           sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
}

/* A token mask has a bit for each id of the vocabulary, which is set if the token may be drawn. */
enum {
    MASK_WORD_BITS = 32
};

SHARED_INLINE int32_t mask_words(int32_t vocabulary_size)
{
    return DIVIDE_UP(vocabulary_size, MASK_WORD_BITS);
}

SHARED_INLINE uint32_t mask_bit(int32_t token)
{
    return 1U << token % MASK_WORD_BITS;
}

SHARED_INLINE bool mask_allows(const uint32_t *mask, int32_t token)
{
    return (mask[token / MASK_WORD_BITS] & mask_bit(token)) != 0;
}

struct token_logprob {
    int32_t token;
    float logprob;
};

struct sample {
    struct token_logprob chosen; /* the token is SAMPLE_NOT_A_NUMBER if no logit was finite */
    int32_t top_count;
    /* Likeliest first, then by id; or the tokens that the draw has listed, in that order. The memory belongs
     * to whoever made the sample. */
    struct token_logprob *top;
};

/* `target->top` has room for the source's list. */
static inline void sample_copy(struct sample *target, const struct sample *source)
{
    target->chosen = source->chosen;
    target->top_count = source->top_count;
    for (int32_t i = 0; i < source->top_count; i++)
        target->top[i] = source->top[i];
}

enum {
    SAMPLE_NOT_A_NUMBER = -1
};
