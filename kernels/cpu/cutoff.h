/* Turns top-k, top-p and min-p into one number: the smallest logit that survives them. No sort is needed. */
#pragma once

#include "base/types/sampling.h"
#include "kernels/cpu/kernels.h"

struct candidate {
    float logit;
    float weight;
};

/* `logits` is one draw's whole vocabulary, in which minus infinity may pad. The scratch arrays are as long.
 */
float cutoff_find(const struct cpu_kernels *kernels, const struct sampling *sampling, const float *logits,
                  size_t count, int32_t *indexes, struct candidate *candidates);

/* Writes, in order, the indexes of a few logits among which the k largest are, and returns how many. */
size_t cutoff_find_largest(const struct cpu_kernels *kernels, size_t k, const float *logits, size_t count,
                           int32_t *indexes);
