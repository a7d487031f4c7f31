/* Rotary position embedding. */
#pragma once

#include "common/model_config.h"

/* frequencies[head_size / 2], in radians per position. */
void rope_frequencies(const struct rope_config *rope, int32_t head_size, float *frequencies);
