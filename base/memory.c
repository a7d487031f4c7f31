#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *or_exit(void *block, size_t count, size_t size)
{
    if (!block) {
        fprintf(stderr, "trireme: out of memory for %zu items of %zu bytes\n", count, size);
        _exit(EXIT_FAILURE);
    }
    return block;
}

void *memory_new(size_t count, size_t size)
{
    return or_exit(calloc(count ? count : 1, size), count, size);
}

void *memory_resize(void *block, size_t count, size_t size)
{
    return or_exit(reallocarray(block, count ? count : 1, size), count, size);
}

void *memory_duplicate(const void *source, size_t count, size_t size)
{
    void *copy = memory_resize(NULL, count, size);
    return count ? memcpy(copy, source, count * size) : copy;
}

char *memory_duplicate_string(const char *text)
{
    return memory_duplicate(text, strlen(text) + 1, 1);
}

void *memory_reserve(void *items, size_t *capacity, size_t needed, size_t size)
{
    if (items && needed <= *capacity)
        return items;
    size_t doubled = *capacity < 4 ? 8 : 2 * *capacity;
    *capacity = needed > doubled ? needed : doubled;
    return memory_resize(items, *capacity, size);
}
