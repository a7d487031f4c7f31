/* What changes a draw's logits before it is made, the same on every back end. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels/ops.h"

/* For penalties, a back end keeps a tally of each of its tokens in each slot: how often the output has it,
 * up to TALLY_MOST, and whether the prompt does. */
typedef uint16_t tally_t;

enum {
    TALLY_MOST = 0x7FFF,
    TALLY_IN_PROMPT = 0x8000,
};

SHARED_INLINE bool sampling_cuts(struct sampling sampling)
{
    return sampling.temperature > 0 && (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0);
}

/* `batch` is in host memory. */
static inline bool batch_defers_draws(const struct batch *batch)
{
    return batch->draw_count > 0 && batch->draws[0].slot == BATCH_DEFERRED;
}

SHARED_INLINE bool draw_is_penalized(const struct batch_draw *draw)
{
    return !draw->is_given && sampling_penalizes(draw->sampling);
}

SHARED_INLINE bool draw_is_adjusted(const struct batch_draw *draw)
{
    return draw_is_penalized(draw) || draw->mask || draw->bias_count > 0;
}

/* Whether the draw's logprobs are those of the logits that it samples from. */
SHARED_INLINE bool draw_reports_processed(const struct batch_draw *draw)
{
    return !draw->is_given && draw->sampling.logprobs != SAMPLING_NO_LOGPROBS &&
           (draw->sampling.logprob_mode & LOGPROBS_PROCESSED) != 0;
}

/* What the draw's logits are multiplied by for its logprobs. */
SHARED_INLINE float draw_logprob_scale(const struct batch_draw *draw)
{
    return draw_reports_processed(draw) && draw->sampling.temperature > 0 ? 1 / draw->sampling.temperature
                                                                          : 1;
}

/* The longest list that any of these draws, in host memory, asks for. */
static inline int32_t draws_longest_list(const struct batch_draw *draws, int32_t count)
{
    int32_t longest = 0;
    for (int32_t i = 0; i < count; i++)
        longest = MAX(longest, draws[i].sampling.logprobs);
    return longest;
}

/* The token's tally as `draw` sees it, given the slot's. `draw` must point into its batch. */
SHARED_INLINE tally_t tally_with_proposals(tally_t tally, const struct batch_draw *draw, int32_t token)
{
    for (int32_t back = 0; back < draw->depth; back++)
        tally = (tally_t)(tally + (draw[-back].proposal == token && (tally & TALLY_MOST) < TALLY_MOST));
    return tally;
}

/* Whether the proposals up to the draw's own were right. Both arguments point into a step's arrays. */
SHARED_INLINE bool draw_is_accepted(const struct batch_draw *draw, const struct sample *sample)
{
    for (int32_t back = 0; back < draw->depth; back++)
        if (draw[-back].proposal != sample[-back - 1].chosen.token)
            return false;
    return true;
}

/* `tallies` are those of `vocabulary`, which need not hold the token. */
SHARED_INLINE void tally_output(tally_t *tallies, struct range vocabulary, int32_t token)
{
    int32_t index = token - vocabulary.first;
    if (index >= 0 && index < vocabulary.count && (tallies[index] & TALLY_MOST) < TALLY_MOST)
        tallies[index]++;
}

static inline void tally_history(tally_t *tallies, struct range vocabulary, const struct batch_draw *draw)
{
    memset(tallies, 0, (size_t)vocabulary.count * sizeof *tallies);
    for (int32_t i = 0; i < draw->prompt_length; i++) {
        int32_t index = draw->history[i] - vocabulary.first;
        if (index >= 0 && index < vocabulary.count)
            tallies[index] = TALLY_IN_PROMPT;
    }
    for (int32_t i = draw->prompt_length; i < draw->position; i++)
        tally_output(tallies, vocabulary, draw->history[i]);
}

SHARED_INLINE float penalize(float logit, tally_t tally, const struct sampling *sampling)
{
    float repetition = sampling->repetition_penalty;
    if (tally != 0 && repetition != 0)
        logit = logit > 0 ? logit / repetition : logit * repetition;
    int32_t count = tally & TALLY_MOST;
    return count > 0 ? logit - fmaf((float)count, sampling->frequency_penalty, sampling->presence_penalty)
                     : logit;
}

/* The smallest logit that min p keeps, where `peak` is the largest. */
SHARED_INLINE float min_p_floor(const struct sampling *sampling, float peak)
{
    return sampling->min_p > 0 ? fmaf(sampling->temperature, logf(sampling->min_p), peak) : -INFINITY;
}
