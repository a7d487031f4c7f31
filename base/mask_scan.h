/* Walking a bit mask that is mostly zeros. */
#pragma once

#include <stdint.h>

/* The index of the first word from `index` on that is not zero; `end` if there is none before `end`. */
static inline int32_t mask_next_word(const uint32_t *mask, int32_t index, int32_t end)
{
    enum {
        STRIDE = 8 /* words are tested this many at a time, in a loop that the compiler vectorizes */
    };
    for (; end - index >= STRIDE; index += STRIDE) {
        uint32_t any = 0;
        for (int32_t i = 0; i < STRIDE; i++)
            any |= mask[index + i];
        if (any)
            break;
    }
    while (index < end && mask[index] == 0)
        index++;
    return index;
}
