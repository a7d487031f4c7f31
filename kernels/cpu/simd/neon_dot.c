/* The integer kernels for NEON with the dot-product extension. */
#define KERNELS cpu_kernels_neon_dot
#define INTEGER_TILE_ROWS 4
#define HIGH_NIBBLE_FACTOR 1
#define SIGNED_CODES true

#include <stdbool.h>
#include <string.h>

#include "kernels/cpu/simd/neon.h"

typedef int32x4_t integers;

#define integers_load(source) vld1q_s32((const void *)(source))
#define integers_all(word) vdupq_n_s32(word)
#define integers_add(first, second) vaddq_s32(first, second)
#define integers_low_nibbles(words) vandq_s32(words, vdupq_n_s32(0x0F0F0F0F))
#define integers_high_nibbles(words) vreinterpretq_s32_u8(vshrq_n_u8(vreinterpretq_u8_s32(words), 4))
#define integers_dot(sums, codes, in) vdotq_s32(sums, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(in))
#define vector_of_bits(words) vreinterpretq_f32_s32(words)

INLINE integers integers_look_up(const void *table, integers words, bool high)
{
    integers nibbles = high ? integers_high_nibbles(words) : integers_low_nibbles(words);
    return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(nibbles)));
}

INLINE vector vector_load_bfloat16(const void *source)
{
    return vreinterpretq_f32_u32(vshlq_n_u32(vmovl_u16(vld1_u16(source)), 16));
}

INLINE void vector_store_int8(void *target, vector whole)
{
    int16x4_t halves = vmovn_s32(vcvtq_s32_f32(whole));
    int32_t four = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
    memcpy(target, &four, sizeof four);
}

#include "kernels/cpu/simd/integer_table.h"
