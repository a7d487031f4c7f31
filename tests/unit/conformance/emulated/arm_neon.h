/* Stands in for the compiler's header, so that the NEON kernels can be checked on x86. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>

#ifndef vdivq_f32
#define vdivq_f32(a, b) ((a) / (b))
#endif

/* SIMDe rounds the product first, unless the host is built for FMA. */
#undef vfmaq_f32
static inline float32x4_t vfmaq_f32(float32x4_t sum, float32x4_t first, float32x4_t second)
{
    for (int i = 0; i < 4; i++)
        sum[i] = fmaf(first[i], second[i], sum[i]);
    return sum;
}
