/* A cheap bound leaves few candidates, and a radix selection finds the boundary among them. */
#include "kernels/cpu/cutoff.h"

#include <float.h>
#include <math.h>

#include "base/numbers.h"
#include "kernels/adjustments.h"

/* Unsigned integers in the order of the floats. */
static uint32_t order_key(float value)
{
    uint32_t bits = float_to_bits(value + 0.0F); /* -0 is 0 */
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* The largest logit such that the candidates with at least that logit weigh `wanted` or more; the smallest of
 * all if there is none. Reorders and spoils the candidates. */
static float select_by_weight(struct candidate *candidates, size_t count, double wanted)
{
    for (int shift = 24; shift >= 0 && count > 1; shift -= 8) {
        double weights[256] = {0};
        uint32_t lowest = 255;
        uint32_t digit = 0;
        for (size_t i = 0; i < count; i++) {
            uint32_t own = order_key(candidates[i].logit) >> shift & 255;
            weights[own] += candidates[i].weight;
            lowest = MIN(lowest, own);
            digit = MAX(digit, own);
        }
        for (; digit > lowest && weights[digit] < wanted; digit--)
            wanted -= weights[digit];

        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            candidates[kept] = candidates[i];
            kept += (order_key(candidates[kept].logit) >> shift & 255) == digit;
        }
        count = kept;
    }
    return candidates[0].logit;
}

size_t cutoff_find_largest(const struct cpu_kernels *kernels, size_t k, const float *logits, size_t count,
                           int32_t *indexes)
{
    /* Each of k stretches has a logit of at least `floor`, so the k-th largest is no smaller. */
    float floor = INFINITY;
    for (size_t stretch = 0; stretch < k; stretch++)
        floor = fminf(floor, kernels->largest(logits + stretch * (count / k), count / k));
    return kernels->find_at_least(indexes, logits, count, fmaxf(floor, -FLT_MAX));
}

static float cut_to_top_k(const struct cpu_kernels *kernels, size_t k, const float *logits, size_t count,
                          int32_t *indexes, struct candidate *candidates)
{
    size_t found = cutoff_find_largest(kernels, k, logits, count, indexes);
    for (size_t i = 0; i < found; i++)
        candidates[i] = (struct candidate){logits[indexes[i]], 1};
    return select_by_weight(candidates, found, (double)k);
}

float cutoff_find(const struct cpu_kernels *kernels, const struct sampling *sampling, const float *logits,
                  size_t count, int32_t *indexes, struct candidate *candidates)
{
    float peak = kernels->largest(logits, count);
    if (!isfinite(peak))
        return peak;
    bool top_k = sampling->top_k > 0 && (size_t)sampling->top_k < count;
    float floor =
        top_k ? cut_to_top_k(kernels, (size_t)sampling->top_k, logits, count, indexes, candidates) : -FLT_MAX;
    float least_likely = min_p_floor(sampling, peak);
    if (sampling->top_p >= 1)
        return fmaxf(floor, least_likely);

    float scale = 1 / sampling->temperature;
    double total = 0;
    if (!top_k) {
        /* Tokens that each weigh less than (1 - p) / count of the total cannot add up to what is cut. */
        total = kernels->sum_exponentials(logits, count, peak, scale);
        double least = (1.0 - sampling->top_p) * total / (double)count / 2;
        floor = fmaxf(floor, (float)(peak + log(least) * sampling->temperature));
    }
    size_t found = kernels->find_at_least(indexes, logits, count, floor);
    for (size_t i = 0; i < found; i++) {
        float logit = logits[indexes[i]];
        candidates[i] = (struct candidate){logit, expf((logit - peak) * scale)};
        total += top_k ? candidates[i].weight : 0;
    }
    return fmaxf(select_by_weight(candidates, found, sampling->top_p * total), least_likely);
}
