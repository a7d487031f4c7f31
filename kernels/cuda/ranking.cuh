/* Floats and (value, token) pairs as unsigned integers that sort the same way, for sampling and routing. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/noise.h"

/* The larger value is the larger rank, and among equals the lower token. Zero is below them all. */
using rank_t = unsigned long long;

DEVICE uint32_t ordered_bits(float value)
{
    uint32_t bits = __float_as_uint(value + 0.0F); /* the sum turns -0 into 0 */
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

DEVICE float from_ordered_bits(uint32_t bits)
{
    return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFFU : ~bits);
}

DEVICE rank_t make_rank(float value, int32_t token)
{
    return (rank_t)ordered_bits(value) << 32 | ~(uint32_t)token;
}

DEVICE float rank_value(rank_t rank)
{
    return from_ordered_bits((uint32_t)(rank >> 32));
}

DEVICE int32_t rank_token(rank_t rank)
{
    return (int32_t) ~(uint32_t)rank;
}

/* Neither a NaN nor minus infinity can be drawn or listed. */
DEVICE bool takes_part(float logit)
{
    return logit > -INFINITY;
}

/* This block's draw as the pass takes it. Its slot is negative if the pass has nothing to do for it. */
DEVICE batch_draw draw_of_block(const sampling_pass &pass)
{
    batch_draw draw = pass.draws[blockIdx.x];
    bool twice = draw.slot >= 0 && draw_takes_two_passes(&draw);
    if (!pass.is_second) {
        draw.sampling.logprobs = twice ? (int32_t)SAMPLING_NO_LOGPROBS : draw.sampling.logprobs;
    } else if (twice) {
        draw.is_given = true;
        draw.given_token = pass.samples[blockIdx.x].chosen.token;
    } else {
        draw.slot = -1;
    }
    return draw;
}

DEVICE tally_t *tallies_of(const sampling_pass &pass, const batch_draw &draw)
{
    return pass.tallies + (int64_t)draw.slot * pass.vocabulary.count;
}

/* The Gumbel-max race of one draw, as one thread sees it. */
struct race {
    uint64_t stream;
    float inverse_temperature;
    rank_t leader;
    float leader_logit;

    __device__ explicit race(const batch_draw &draw)
        : stream(noise_stream(draw.sampling.key, draw.position)),
          inverse_temperature(draw.sampling.temperature > 0 ? 1.0F / draw.sampling.temperature : 0),
          leader(0), leader_logit(-INFINITY)
    {
    }

    /* Noise lies between -3 and 23, which rules out most of a vocabulary without computing any. */
    __device__ bool could_beat(float logit, float other_logit) const
    {
        return fmaf(logit, inverse_temperature, 23.0F) >= fmaf(other_logit, inverse_temperature, -3.0F);
    }

    __device__ void enter(float logit, int32_t token)
    {
        float score = inverse_temperature > 0
                          ? noise_score(logit, inverse_temperature, noise_bits(stream, token))
                          : logit;
        offer(make_rank(score, token), logit);
    }

    __device__ void offer(rank_t rank, float logit)
    {
        if (rank > leader) {
            leader = rank;
            leader_logit = logit;
        }
    }

    /* Gives every thread of the block the block's leader. */
    __device__ void settle()
    {
        rank_t best = block_reduce(leader, larger());
        leader_logit = block_reduce(leader == best ? leader_logit : -INFINITY, larger());
        leader = best;
    }
};
