/* The integer kernels for AVX-512 with VNNI. */
#define KERNELS cpu_kernels_avx512_vnni
#define INTEGER_TILE_ROWS 6
#define HIGH_NIBBLE_FACTOR 16
#define SIGNED_CODES false

#include <stdbool.h>

#include "kernels/cpu/simd/avx512.h"

typedef __m512i integers;

#define integers_load(source) _mm512_loadu_si512(source)
#define integers_all(word) _mm512_set1_epi32(word)
#define integers_add(first, second) _mm512_add_epi32(first, second)
#define integers_low_nibbles(words) _mm512_and_si512(words, _mm512_set1_epi8(15))
#define integers_high_nibbles(words) _mm512_and_si512(words, _mm512_set1_epi8(-16))
#define integers_dot(sums, codes, in) _mm512_dpbusd_epi32(sums, codes, in)
#define vector_of_bits(words) _mm512_castsi512_ps(words)

INLINE integers integers_look_up(const void *table, integers words, bool high)
{
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)),
                               integers_low_nibbles(high ? _mm512_srli_epi32(words, 4) : words));
}

INLINE vector vector_load_bfloat16(const void *source)
{
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source)), 16));
}

INLINE void vector_store_int8(void *target, vector whole)
{
    _mm_storeu_si128(target, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(whole)));
}

#include "kernels/cpu/simd/integer_table.h"
