/* The vector operations of simd/table.h in NEON. */
#pragma once

#include <arm_neon.h>
#include <string.h>

#include "kernels/cpu/simd/inline.h"

#define LANES 4
#define WIDE_TILE_ROWS 6
#define WIDENING_TAKES_TURNS false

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

INLINE uint8x8_t load_four_bytes(const void *source)
{
    uint32_t four;
    memcpy(&four, source, sizeof four);
    return vreinterpret_u8_u32(vdup_n_u32(four));
}

INLINE uint32x4_t load_bit_fields(const void *source, int shift, int mask)
{
    uint8x8_t bytes =
        vand_u8(vshl_u8(load_four_bytes(source), vdup_n_s8((int8_t)-shift)), vdup_n_u8((uint8_t)mask));
    return vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}

INLINE vector vector_load_bits(const void *source, int shift, int mask)
{
    return vcvtq_f32_u32(load_bit_fields(source, shift, mask));
}

/* Each of a float's four bytes is looked up by itself. */
INLINE vector vector_look_up(const float *table, const void *source, int shift)
{
    const uint8_t *bytes = (const uint8_t *)table;
    uint8x16x4_t all = {{vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
    uint32x4_t places = vmlaq_n_u32(vdupq_n_u32(0x03020100), load_bit_fields(source, shift, 15), 0x04040404);
    return vreinterpretq_f32_u32(vreinterpretq_u32_u8(vqtbl4q_u8(all, vreinterpretq_u8_u32(places))));
}

INLINE vector vector_load_e8m0(const void *source)
{
    return vreinterpretq_f32_u32(vshlq_n_u32(load_bit_fields(source, 0, 255), 23));
}

INLINE vector vector_load_fp8(const void *source)
{
    int16x4_t halves = vshl_n_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four_bytes(source)))), 7);
    return vcvt_f32_f16(vreinterpret_f16_u16(vreinterpret_u16_s16(vand_s16(halves, vdup_n_s16(~0x4000)))));
}

INLINE void vector_load_fp8_pair(const void *source, vector *pair)
{
    int16x8_t wide = vandq_s16(vshlq_n_s16(vmovl_s8(vld1_s8(source)), 7), vdupq_n_s16(~0x4000));
    uint16x8_t halves = vreinterpretq_u16_s16(wide);
    pair[0] = vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves)));
    pair[1] = vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(halves)));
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
