/* The vector operations of simd/table.h in NEON. */
#pragma once

#include <arm_neon.h>

#include "kernels/cpu/simd/inline.h"

#define LANES 4
#define WIDE_TILE_ROWS 6

typedef float32x4_t vector;

#define vector_load(source) vld1q_f32(source)
#define vector_store(target, values) vst1q_f32(target, values)
#define vector_all(value) vdupq_n_f32(value)
#define vector_add(a, b) vaddq_f32(a, b)
#define vector_subtract(a, b) vsubq_f32(a, b)
#define vector_multiply(a, b) vmulq_f32(a, b)
#define vector_divide(a, b) vdivq_f32(a, b)
#define vector_fma(a, b, c) vfmaq_f32(c, a, b)
#define vector_max(a, b) vmaxnmq_f32(a, b)

INLINE vector vector_load_float16(const void *source)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

INLINE void vector_store_float16(void *target, vector values)
{
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

INLINE vector vector_load_even_bfloat16(const void *pairs)
{
    return vreinterpretq_f32_u32(vshlq_n_u32(vld1q_u32(pairs), 16));
}

INLINE vector vector_load_odd_bfloat16(const void *pairs)
{
    return vreinterpretq_f32_u32(vandq_u32(vld1q_u32(pairs), vdupq_n_u32(0xFFFF0000U)));
}

INLINE vector vector_bits_to_exponent(vector values)
{
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(values), 23));
}

INLINE unsigned vector_at_least(vector values, vector floor)
{
    static const uint32_t bits[LANES] = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(vcgeq_f32(values, floor), vld1q_u32(bits)));
}
