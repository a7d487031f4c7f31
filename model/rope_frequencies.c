#include "model/rope_frequencies.h"

#include <math.h>

/* The multiplier of a frequency: 1 if `kept` is 1, 1 / factor if `kept` is 0, and linear in between. */
static double blend(const struct rope_config *rope, double kept)
{
    kept = fmin(fmax(kept, 0), 1);
    return kept + (1 - kept) / rope->factor;
}

static double llama3_kept(const struct rope_config *rope, double frequency)
{
    double turns = rope->original_context * frequency / (2 * M_PI);
    return (turns - rope->few_turns) / (rope->many_turns - rope->few_turns);
}

/* The fractional index of the frequency that makes `turns` full turns in the original context. */
static double index_with_turns(const struct rope_config *rope, int32_t rotated, double turns)
{
    return rotated * log(rope->original_context / (2 * M_PI * turns)) / (2 * log(rope->base));
}

/* Like `llama3_kept`, but linear in the index instead of the frequency. */
static double yarn_kept(const struct rope_config *rope, int32_t rotated, int32_t index)
{
    double start = index_with_turns(rope, rotated, rope->many_turns);
    double end = index_with_turns(rope, rotated, rope->few_turns);
    start = fmax(rope->whole_bounds ? floor(start) : start, 0);
    end = fmin(rope->whole_bounds ? ceil(end) : end, rotated - 1);
    return 1 - (index - start) / (end == start ? 0.001 : end - start);
}

static double multiplier(const struct rope_config *rope, int32_t rotated, int32_t index, double frequency)
{
    switch (rope->type) {
    case ROPE_LINEAR:
        return 1 / rope->factor;
    case ROPE_PROPORTIONAL:
        return index < (int32_t)(rope->turning_share * rotated / 2) ? 1 / rope->factor : 0;
    case ROPE_LLAMA3:
        return blend(rope, llama3_kept(rope, frequency));
    case ROPE_YARN:
        return blend(rope, yarn_kept(rope, rotated, index));
    case ROPE_LONG:
        return 1.0 / (rope->takes_long_factors ? rope->long_factors : rope->short_factors)[index];
    default:
        return 1;
    }
}

void rope_frequencies(const struct rope_config *rope, int32_t rotated, float *frequencies)
{
    for (int32_t i = 0; i < rotated / 2; i++) {
        /* Rounded where transformers rounds: the error grows with the position. */
        float frequency = 1 / powf((float)rope->base, (float)(2 * i) / (float)rotated);
        frequencies[i] = (float)(frequency * multiplier(rope, rotated, i, frequency));
    }
}
