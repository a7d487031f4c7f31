/* Stands in for the compiler's header, so that the AVX-512 kernels can be checked on a CPU without AVX-512.
 * SIMDe has all that they use but the three 16-bit conversions. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "common/dtype.h"

#define __m512bh simde__m512bh
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps simde_mm512_dpbf16_ps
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
