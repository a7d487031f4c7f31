/* Stands in for the compiler's header, so that the AVX-512 kernels can be checked on a CPU without AVX-512.
 * SIMDe has all that they use but some conversions. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "base/types/dtype.h"

#define __m512bh simde__m512bh
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps simde_mm512_dpbf16_ps
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#define _mm512_cvtph_ps emulated_widen
#define _mm512_cvtps_ph(values, rounding) emulated_narrow(values, DTYPE_FLOAT16)
#define _mm512_cvtneps_pbh(values) emulated_narrow(values, DTYPE_BFLOAT16)

static inline simde__m512 emulated_widen(simde__m256i halves)
{
    uint16_t narrow[16];
    float wide[16];
    simde_mm256_storeu_si256(narrow, halves);
    dtype_convert(wide, DTYPE_FLOAT32, narrow, DTYPE_FLOAT16, 16);
    return simde_mm512_loadu_ps(wide);
}

static inline simde__m256i emulated_narrow(simde__m512 values, enum dtype dtype)
{
    float wide[16];
    uint16_t narrow[16];
    simde_mm512_storeu_ps(wide, values);
    dtype_convert(narrow, dtype, wide, DTYPE_FLOAT32, 16);
    return simde_mm256_loadu_si256(narrow);
}

/* SIMDe rounds the product first, unless the host is built for FMA. */
#undef _mm512_fmadd_ps
static inline simde__m512 _mm512_fmadd_ps(simde__m512 first, simde__m512 second, simde__m512 sum)
{
    for (int i = 0; i < 16; i++)
        sum[i] = fmaf(first[i], second[i], sum[i]);
    return sum;
}

#define DEFINE_CONVERSION(function, source_vector, source, target_vector, target, convert) \
    static inline target_vector function(source_vector values)                             \
    {                                                                                      \
        source from[16];                                                                   \
        target to[16];                                                                     \
        target_vector result;                                                              \
        memcpy(from, &values, sizeof from);                                                \
        for (int i = 0; i < 16; i++)                                                       \
            to[i] = (target)convert(from[i]);                                              \
        memcpy(&result, to, sizeof to);                                                    \
        return result;                                                                     \
    }

DEFINE_CONVERSION(_mm512_cvtepi32_ps, simde__m512i, int32_t, simde__m512, float, +)
DEFINE_CONVERSION(_mm512_cvtps_epi32, simde__m512, float, simde__m512i, int32_t, lrintf)
DEFINE_CONVERSION(_mm512_cvtepu8_epi32, simde__m128i, uint8_t, simde__m512i, int32_t, +)
DEFINE_CONVERSION(_mm512_cvtepu16_epi32, simde__m256i, uint16_t, simde__m512i, int32_t, +)
