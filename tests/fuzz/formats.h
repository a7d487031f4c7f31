/* Picks one of the known formats by any number. */
#pragma once

#include "coordinator/text/tools/formats.h"

static inline const struct call_format *fuzz_calls(size_t number)
{
    size_t count = 1;
    while (known_calls[count].name)
        count++;
    return &known_calls[number % count].format;
}

static inline const struct known_reasoning *fuzz_reasoning(size_t number)
{
    size_t count = 1;
    while (known_reasoning[count].name)
        count++;
    return &known_reasoning[number % count];
}
