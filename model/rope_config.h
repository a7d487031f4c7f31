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
    ROPE_PROPORTIONAL, /* linear, where only the first `turning_share` of the frequencies are not 0 */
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
    double turning_share;
    /* M-RoPE's numbers of frequencies for an image's rows and columns; see `struct rope_sections`. */
    int32_t row_section;
    int32_t column_section;

    /* llama3 and YaRN go by how many full turns a frequency makes in the original context. Below `few_turns`
     * the frequency is divided by `factor`, above `many_turns` it is kept, and in between the two are
     * blended. */
    double few_turns;
    double many_turns;
    bool whole_bounds; /* YaRN's blend starts and ends at whole indexes */

    /* LongRoPE divides each frequency by a factor of its own. */
    bool takes_long_factors;
    float short_factors[ROPE_MAX_FACTORS];
    float long_factors[ROPE_MAX_FACTORS];
};
