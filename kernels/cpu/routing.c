/* Chooses a row's experts, as `struct expert_routing` says. */
#include <math.h>

#include "kernels/cpu/tuned.h"

/* chosen[wanted] = the places of the largest of ranks[count], best first, the lower place on a tie. */
static void choose(const float *ranks, int32_t count, int32_t wanted, int32_t *chosen)
{
    for (int32_t next = 0; next < count; next++) {
        int32_t place = MIN(next, wanted);
        for (; place > 0 && ranks[next] > ranks[chosen[place - 1]]; place--)
            if (place < wanted)
                chosen[place] = chosen[place - 1];
        if (place < wanted)
            chosen[place] = next;
    }
}

/* Gives the experts outside the best groups the lowest rank. `group_ranks` is scratch memory. */
static void strike_out_groups(const struct expert_routing *routing, float *ranks, float *group_ranks)
{
    size_t size = (size_t)(routing->experts / routing->groups);
    for (int32_t group = 0; group < routing->groups; group++) {
        int32_t best[2] = {0};
        choose(ranks + group * size, (int32_t)size, 2, best);
        group_ranks[group] = ranks[group * size + best[0]] + ranks[group * size + best[1]];
    }
    for (int32_t group = 0; group < routing->groups; group++) {
        int32_t better = 0;
        for (int32_t other = 0; other < routing->groups; other++)
            better += group_ranks[other] > group_ranks[group] ||
                      (group_ranks[other] == group_ranks[group] && other < group);
        for (size_t i = 0; better >= routing->chosen_groups && i < size; i++)
            ranks[group * size + i] = -INFINITY;
    }
}

/* `peak` matters only to a softmax. */
static float score_of(enum expert_scoring scoring, float logit, float peak)
{
    if (scoring == SCORING_ROOT_OF_SOFTPLUS)
        return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
    return scoring == SCORING_SIGMOID ? 1 / (1 + expf(-logit)) : expf(logit - peak);
}

static void choose_by_rank(const struct cpu_kernels *kernels, const struct expert_routing *routing,
                           const float *logits, float *scratch, int32_t *chosen)
{
    size_t experts = (size_t)routing->experts;
    if (routing->rank_biases) {
        memcpy(scratch, logits, experts * sizeof *logits);
        if (routing->scoring == SCORING_SIGMOID)
            kernels->activate(scratch, experts, ACTIVATION_SIGMOID);
        else
            for (size_t i = 0; i < experts; i++)
                scratch[i] = score_of(routing->scoring, logits[i], 0);
        kernels->add(scratch, routing->rank_biases, experts);
        if (routing->groups > 1)
            strike_out_groups(routing, scratch, scratch + experts);
    }
    choose(routing->rank_biases ? scratch : logits, routing->experts, routing->per_token, chosen);
}

/* An expert that is listed again takes both shares at its first place. */
static void join_repeats(int32_t count, int32_t *chosen, float *shares)
{
    for (int32_t i = 1; i < count; i++) {
        for (int32_t earlier = 0; earlier < i && chosen[i] != NO_EXPERT; earlier++) {
            if (chosen[earlier] == chosen[i]) {
                shares[earlier] += shares[i];
                chosen[i] = NO_EXPERT;
            }
        }
    }
}

void tuned_route(const struct tuned *tuned, const struct expert_routing *routing, const float *listed,
                 float *logits, float *scratch, int32_t *chosen, float *shares)
{
    const struct cpu_kernels *kernels = tuned->kernels;
    size_t experts = (size_t)routing->experts;
    if (routing->logit_biases)
        kernels->add(logits, routing->logit_biases, experts);
    for (int32_t i = 0; listed && i < routing->per_token; i++)
        chosen[i] = (int32_t)listed[i];
    if (!listed)
        choose_by_rank(kernels, routing, logits, scratch, chosen);

    float peak = logits[chosen[0]];
    float total = 1e-20F; /* scores may all be 0 */
    for (int32_t i = 0; i < routing->per_token; i++) {
        shares[i] = score_of(routing->scoring, logits[chosen[i]], peak);
        total += shares[i];
    }
    if (!routing->renormalize)
        total = routing->scoring == SCORING_SOFTMAX
                    ? (float)kernels->sum_exponentials(logits, experts, peak, 1)
                    : 1;
    for (int32_t i = 0; i < routing->per_token; i++)
        shares[i] = shares[i] / total * (routing->factor != 0 ? routing->factor : 1) *
                    (routing->expert_factors ? routing->expert_factors[chosen[i]] : 1);
    if (listed)
        join_repeats(routing->per_token, chosen, shares);
}
