/* FNV-1a, for telling files apart. It does not resist deliberate collisions. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Start with 0, or go on from an earlier result. */
static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t length)
{
    const uint64_t basis = 0xcbf29ce484222325U;
    hash ^= basis;
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3U;
    return hash ^ basis;
}
