#include "shard/models/rope.h"

#include <math.h>

/* Waves that fit the original context many times are kept, those that hardly fit are slowed, the rest
 * blended. */
static double llama3_share(const struct rope_config *rope, double frequency)
{
    double turns = rope->original_context * frequency / (2 * M_PI);
    if (turns < rope->low_frequency_factor)
        return 1 / rope->factor;
    if (turns >= rope->high_frequency_factor)
        return 1;
    double kept =
        (turns - rope->low_frequency_factor) / (rope->high_frequency_factor - rope->low_frequency_factor);
    return kept + (1 - kept) / rope->factor;
}

void rope_frequencies(const struct rope_config *rope, int32_t head_size, float *frequencies)
{
    for (int32_t i = 0; i < head_size / 2; i++) {
        /* Rounded where transformers rounds: the error grows with the position. */
        float frequency = 1 / powf((float)rope->base, (float)(2 * i) / (float)head_size);
        double share = rope->type == ROPE_LINEAR   ? 1 / rope->factor
                       : rope->type == ROPE_LLAMA3 ? llama3_share(rope, frequency)
                                                   : 1;
        frequencies[i] = (float)(frequency * share);
    }
}
