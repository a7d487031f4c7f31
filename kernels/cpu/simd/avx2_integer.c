/* The integer kernels for AVX2. */
#define KERNELS cpu_kernels_avx2_integer
#define INTEGER_TILE_ROWS 4
#define SIGNED_CODES true

#include "kernels/cpu/simd/avx2.h"

typedef __m256i integers;

#define integers_all _mm256_set1_epi32
#define vector_from_integers _mm256_cvtepi32_ps

INLINE integers integers_load(const void *source)
{
    return _mm256_loadu_si256(source);
}

INLINE integers integers_low_nibbles(integers words)
{
    return _mm256_and_si256(words, _mm256_set1_epi8(15));
}

INLINE integers integers_high_nibbles(integers words)
{
    return integers_low_nibbles(_mm256_srli_epi16(words, 4));
}

INLINE integers integers_finish_nibbles(integers pairs)
{
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

/* The instruction adds two products in 16 bits, which holds them only if the unsigned one is at most 128. So
 * the codes give their signs to the inputs. */
INLINE integers integers_dot(integers sums, integers codes, integers in)
{
    integers pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(in, codes));
    return _mm256_add_epi32(sums, integers_finish_nibbles(pairs));
}

/* Sixteen products of at most 15 * 127 fit in 16 bits. */
INLINE integers integers_dot_nibbles(integers pairs, integers codes, integers in)
{
    return _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, in));
}

INLINE vector vector_load_bytes(const void *source)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source)));
}

INLINE vector vector_load_bfloat16(const void *source)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(source)), 16));
}

INLINE void vector_store_int8(void *target, vector whole)
{
    integers words = _mm256_cvtps_epi32(whole);
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storel_epi64(target, _mm_packs_epi16(halves, halves));
}

#include "kernels/cpu/simd/integer_table.h"
