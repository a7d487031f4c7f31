/* The vector operations of simd/table.h in AVX-512. */
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/inline.h"

#define LANES 16
#define WIDE_TILE_ROWS 6
#define WIDENING_TAKES_TURNS true

typedef __m512 vector;

#define vector_load(source) _mm512_loadu_ps(source)
#define vector_store(target, values) _mm512_storeu_ps(target, values)
#define vector_all(value) _mm512_set1_ps(value)
#define vector_add(a, b) _mm512_add_ps(a, b)
#define vector_subtract(a, b) _mm512_sub_ps(a, b)
#define vector_multiply(a, b) _mm512_mul_ps(a, b)
#define vector_divide(a, b) _mm512_div_ps(a, b)
#define vector_fma(a, b, c) _mm512_fmadd_ps(a, b, c)
#define vector_max(a, b) _mm512_max_ps(a, b)

INLINE vector vector_load_float16(const void *source)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(source));
}

INLINE void vector_store_float16(void *target, vector values)
{
    _mm256_storeu_si256(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vector vector_load_even_bfloat16(const void *pairs)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(pairs), 16));
}

INLINE vector vector_load_odd_bfloat16(const void *pairs)
{
    return _mm512_castsi512_ps(_mm512_and_si512(_mm512_loadu_si512(pairs), _mm512_set1_epi32(-0x10000)));
}

INLINE vector vector_load_bits(const void *source, int shift, int mask)
{
    __m512i words = _mm512_srli_epi32(_mm512_cvtepu8_epi32(_mm_loadu_si128(source)), shift);
    return _mm512_cvtepi32_ps(mask == 255 ? words : _mm512_and_si512(words, _mm512_set1_epi32(mask)));
}

INLINE vector vector_look_up(const float *table, const void *source, int shift)
{
    return _mm512_permutexvar_ps(_mm512_srli_epi32(_mm512_cvtepu8_epi32(_mm_loadu_si128(source)), shift),
                                 vector_load(table));
}

INLINE vector vector_load_e8m0(const void *source)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu8_epi32(_mm_loadu_si128(source)), 23));
}

INLINE vector vector_load_fp8(const void *source)
{
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7);
    return _mm512_cvtph_ps(_mm256_and_si256(halves, _mm256_set1_epi16(~0x4000)));
}

INLINE void vector_load_fp8_pair(const void *source, vector *pair)
{
    __m512i halves = _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256(source)), 7);
    halves = _mm512_and_si512(halves, _mm512_set1_epi16(~0x4000));
    pair[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    pair[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

INLINE vector vector_bits_to_exponent(vector values)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(values), 23));
}

INLINE unsigned vector_at_least(vector values, vector floor)
{
    return _mm512_cmp_ps_mask(values, floor, _CMP_GE_OQ);
}

/* In the order of the portable ones in vector_math.h, which GCC takes through memory. */
#define HAS_LANE_REDUCTIONS
#define DEFINE_REDUCTION(function, combine)                                   \
    INLINE float function(vector values)                                      \
    {                                                                         \
        values = combine(values, _mm512_shuffle_f32x4(values, values, 0x4E)); \
        values = combine(values, _mm512_shuffle_f32x4(values, values, 0xB1)); \
        values = combine(values, _mm512_shuffle_ps(values, values, 0x4E));    \
        return combine(values, _mm512_shuffle_ps(values, values, 0xB1))[0];   \
    }

DEFINE_REDUCTION(vector_sum_lanes, vector_add)
DEFINE_REDUCTION(vector_largest_lane, vector_max)
