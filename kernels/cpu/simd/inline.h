/* A tile's shape is a constant argument of functions that are always inlined and loops that are always
 * unrolled, so that its arrays of vectors become registers. */
#pragma once

#ifdef SIMD_WITHOUT_SPEED
/* Builds that only check the arithmetic would spend minutes on the unrolled code. */
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Calls `function(R, ...)` with R a constant equal to `rows`, from 1 to TILE_ROWS. */
#define WITH_CONSTANT_ROWS(rows, function, ...) \
    switch (rows) {                             \
    case 1:                                     \
        function(1, __VA_ARGS__);               \
        break;                                  \
    case 2:                                     \
        function(2, __VA_ARGS__);               \
        break;                                  \
    case 3:                                     \
        function(3, __VA_ARGS__);               \
        break;                                  \
    case 4:                                     \
        function(4, __VA_ARGS__);               \
        break;                                  \
    case 5:                                     \
        function(5, __VA_ARGS__);               \
        break;                                  \
    default:                                    \
        function(6, __VA_ARGS__);               \
        break;                                  \
    }

/* GCC reorders a tile's sums into more live values than there are registers. */
#if defined(SIMD_WITHOUT_SPEED) || !defined(__x86_64__)
#define KEEP_IN_REGISTER(value) ((void)0)
#else
#define KEEP_IN_REGISTER(value) __asm__("" : "+v"(value))
#endif
