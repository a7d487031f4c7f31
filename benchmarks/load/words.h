/* Common English words, from which random prompts are made. After a space each is one token in the usual
 * vocabularies. */
#pragma once

#include <stddef.h>

extern const char *const words[];
extern const size_t word_count;
