/* Rotary position embedding. */
#pragma once

#include "model/rope_config.h"

/* frequencies[rotated / 2], in radians per position, for that many rotated elements of a head. */
void rope_frequencies(const struct rope_config *rope, int32_t rotated, float *frequencies);
