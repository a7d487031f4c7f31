/* The randomness of sampling, the same on every back end.
 *
 * A token is drawn by Gumbel-max: the winner has the largest logit / temperature + noise, the lowest id on a
 * tie. The noise is a function of (key, position, token id) alone, so a draw does not depend on the batch, on
 * how the vocabulary is split, or on whether the sequence was preempted. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "base/numbers.h"

SHARED_INLINE uint64_t noise_stream(uint64_t key, int32_t position)
{
    return random_at(key, (uint64_t)position);
}

/* A keyed permutation of the ids, in 32-bit arithmetic so that a loop over tokens vectorizes. */
SHARED_INLINE uint32_t noise_bits(uint64_t stream, int32_t token)
{
    uint32_t bits = (uint32_t)token * 0x9e3779b9U + (uint32_t)stream;
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
    bits = ((bits ^ (bits >> 13)) + (uint32_t)(stream >> 32)) * 0xc2b2ae35U;
    return bits ^ (bits >> 16);
}

/* Small `bits` give large noise, so the tail that lets a rare token win has the finest steps. */
SHARED_INLINE float noise_gumbel(uint32_t bits)
{
    float uniform = fminf(((float)bits + 0.5F) * 0x1p-32F, 0x1.fffffep-1F);
    return -logf(-log1pf(-uniform));
}

SHARED_INLINE float noise_score(float logit, float inverse_temperature, uint32_t bits)
{
    return fmaf(logit, inverse_temperature, noise_gumbel(bits));
}
