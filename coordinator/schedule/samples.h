/* An array of samples in one allocation with their lists, for whoever keeps samples beyond their step. */
#pragma once

#include "base/memory.h"
#include "base/types/sampling.h"

/* The bytes of one sample with room for `longest_list` tokens. A negative length counts as 0. */
static inline size_t samples_bytes(int32_t longest_list)
{
    return sizeof(struct sample) + (size_t)MAX(longest_list, 0) * sizeof(struct token_logprob);
}

/* Fill them with `sample_copy`, and free them with `free`. */
static inline struct sample *samples_create(size_t count, int32_t longest_list)
{
    struct sample *samples = memory_new(count, samples_bytes(longest_list));
    for (size_t i = 0; i < count; i++)
        samples[i].top = (struct token_logprob *)(samples + count) + i * MAX(longest_list, 0);
    return samples;
}
