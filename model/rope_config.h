/* How a model's rotary position embedding is scaled. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum rope_type {
    ROPE_DEFAULT,
    ROPE_LINEAR,
    ROPE_LLAMA3,
    ROPE_YARN,
    ROPE_LONG,
};

enum {
    ROPE_MAX_FACTORS = 128
};

struct rope_config {
    enum rope_type type;
    int32_t original_context; /* that the model was first trained on */
    double base;
    double amplitude; /* of the cosines and sines */
    double factor;

    /* llama3 and YaRN slow a wave that turns fewer times than the first in the original context, keep one
     * that turns more than the second, and blend those between. */
    double few_turns;
    double many_turns;
    bool whole_bounds; /* YaRN's blend starts and ends at whole indexes */

    /* LongRoPE divides each frequency by a factor of its own. */
    bool takes_long_factors;
    float short_factors[ROPE_MAX_FACTORS];
    float long_factors[ROPE_MAX_FACTORS];
};
