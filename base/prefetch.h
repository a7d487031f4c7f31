/* Hints that bring memory into the CPU's caches ahead of its use. They have no other effect, and take any
 * address, NULL too. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum {
    CACHE_LINE_BYTES = 64,
    SECOND_LEVEL_CACHE = 2, /* the locality that `__builtin_prefetch` takes for that cache */
};

static inline void prefetch_line(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, SECOND_LEVEL_CACHE); /* NOLINT(performance-no-int-to-ptr) */
    /* GCC removes the calls of a function that does nothing but prefetch. */
    __asm__ volatile("");
}

static inline void prefetch_bytes(const void *start, size_t length)
{
    uintptr_t first = (uintptr_t)start / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
    for (uintptr_t line = first; line < (uintptr_t)start + length; line += CACHE_LINE_BYTES)
        prefetch_line(line);
}

#define PREFETCH(pointer) prefetch_bytes(pointer, sizeof *(pointer))

/* This and the next fetch the place that the next append will write to. */
#define PREFETCH_ARRAY_END(array) \
    prefetch_line((uintptr_t)(array)->items + (array)->count * sizeof *(array)->items)

static inline void prefetch_buffer_end(const struct buffer *buffer)
{
    prefetch_line((uintptr_t)buffer->data + buffer->length);
}
