/* The vector operations of simd/table.h in AVX2, FMA and F16C. */
#pragma once

#include <immintrin.h>

#include "kernels/cpu/simd/inline.h"

#define LANES 8
#define WIDE_TILE_ROWS 2
#define WIDENING_TAKES_TURNS false

typedef __m256 vector;

#define vector_load _mm256_loadu_ps
#define vector_store _mm256_storeu_ps
#define vector_all _mm256_set1_ps
#define vector_add _mm256_add_ps
#define vector_subtract _mm256_sub_ps
#define vector_multiply _mm256_mul_ps
#define vector_divide _mm256_div_ps
#define vector_fma _mm256_fmadd_ps
#define vector_max _mm256_max_ps

INLINE vector vector_load_float16(const void *source)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(source));
}

INLINE void vector_store_float16(void *target, vector values)
{
    _mm_storeu_si128(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vector vector_load_even_bfloat16(const void *pairs)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_loadu_si256(pairs), 16));
}

INLINE vector vector_load_odd_bfloat16(const void *pairs)
{
    return _mm256_castsi256_ps(_mm256_and_si256(_mm256_loadu_si256(pairs), _mm256_set1_epi32(-0x10000)));
}

INLINE vector vector_load_bits(const void *source, int shift, int mask)
{
    __m256i words = _mm256_srli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)), shift);
    return _mm256_cvtepi32_ps(mask == 255 ? words : _mm256_and_si256(words, _mm256_set1_epi32(mask)));
}

INLINE vector vector_look_up(const float *table, const void *source, int shift)
{
    __m256i indexes = _mm256_srli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)), shift);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vector_load(table), indexes),
                            _mm256_permutevar8x32_ps(vector_load(table + LANES), indexes),
                            _mm256_castsi256_ps(_mm256_slli_epi32(indexes, 28)));
}

INLINE vector vector_load_e8m0(const void *source)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)), 23));
}

INLINE vector vector_load_fp8(const void *source)
{
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7);
    return _mm256_cvtph_ps(_mm_and_si128(halves, _mm_set1_epi16(~0x4000)));
}

INLINE void vector_load_fp8_pair(const void *source, vector *pair)
{
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7);
    halves = _mm256_and_si256(halves, _mm256_set1_epi16(~0x4000));
    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

INLINE vector vector_bits_to_exponent(vector values)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(values), 23));
}

INLINE unsigned vector_at_least(vector values, vector floor)
{
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(values, floor, _CMP_GE_OQ));
}

/* In the order of the portable ones in vector_math.h, which GCC takes through memory. */
#define HAS_LANE_REDUCTIONS
#define DEFINE_REDUCTION(function, combine)                                                       \
    INLINE float function(vector values)                                                          \
    {                                                                                             \
        __m128 lanes = combine(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1)); \
        lanes = combine(lanes, _mm_movehl_ps(lanes, lanes));                                      \
        return _mm_cvtss_f32(combine(lanes, _mm_movehdup_ps(lanes)));                             \
    }

DEFINE_REDUCTION(vector_sum_lanes, _mm_add_ps)
DEFINE_REDUCTION(vector_largest_lane, _mm_max_ps)
