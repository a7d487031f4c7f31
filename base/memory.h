/* Heap memory for small things. These never return NULL: they end the process when the heap is exhausted.
 * Weights and KV pages come from a back end instead, which reports a shortage as an error. */
#pragma once

#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* `count` zeroed elements. */
void *memory_new(size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_resize(void *block, size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_duplicate(const void *source, size_t count, size_t size) __attribute__((returns_nonnull));
char *memory_duplicate_string(const char *text) __attribute__((returns_nonnull));

/* Returns `items` with room for `needed` elements, growing it and `*capacity` geometrically. */
void *memory_reserve(void *items, size_t *capacity, size_t needed, size_t size)
    __attribute__((returns_nonnull));

/* A growable array; all zeros is an empty one. Free `items` when done. */
#define ARRAY(type)      \
    struct {             \
        type *items;     \
        size_t count;    \
        size_t capacity; \
    }

#define ARRAY_RESERVE(array, needed)                                                                         \
    ((array)->items = (__typeof__((array)->items))memory_reserve((array)->items, &(array)->capacity, needed, \
                                                                 sizeof(*(array)->items)))

#define ARRAY_PUSH(array, ...)                                                                 \
    (ARRAY_RESERVE(array, (array)->count + 1), (array)->items[(array)->count] = (__VA_ARGS__), \
     (void)(array)->count++)
