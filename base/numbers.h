/* Integer arithmetic that C leaves out, and the project's one pseudo-random function. */
#pragma once

#include <stdint.h>
#include <sys/param.h> /* MIN, MAX */

/* Marks the inline functions that CUDA kernels share with the host. */
#ifdef __CUDACC__
#define SHARED_INLINE static inline __host__ __device__
#else
#define SHARED_INLINE static inline
#endif

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

#define DIVIDE_UP(value, divisor) (((value) + (divisor)-1) / (divisor))
#define ROUND_UP(value, multiple) (DIVIDE_UP(value, multiple) * (multiple))

/* The indexes first .. first + count - 1. */
struct range {
    int32_t first;
    int32_t count;
};

/* Splits `total` items into `parts` ranges and returns range `index`. Sizes differ by at most one, and the
 * larger ranges come first. */
static inline struct range range_split(int32_t total, int32_t parts, int32_t index)
{
    struct range part = {index * (total / parts) + MIN(index, total % parts),
                         total / parts + (index < total % parts)};
    return part;
}

/* Element `counter` of the SplitMix64 stream that `key` names. */
SHARED_INLINE uint64_t random_at(uint64_t key, uint64_t counter)
{
    uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31);
}
