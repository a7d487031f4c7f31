/* The integer kernels for AVX2. Its byte product gives 16-bit sums, and widening one takes a second
 * multiplication. So sums stay narrow for as long as they cannot overflow: over a group of int4 or MXFP4
 * codes, and over half a group of int8 codes, whose inputs are rounded to fewer levels where that is needed.
 */
#define KERNELS cpu_kernels_avx2_integer
#define INTEGER_TILE_ROWS 4
#define HIGH_NIBBLE_FACTOR 1
#define SIGNED_CODES false
#define NARROW_SUMS true

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/avx2.h"
#include "kernels/cpu/simd/vector_math.h"

typedef __m256i integers;

#define integers_all _mm256_set1_epi32
#define integers_add _mm256_add_epi32
#define vector_of_bits _mm256_castsi256_ps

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

INLINE integers integers_look_up(const void *table, integers words, bool high)
{
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)),
                               high ? integers_high_nibbles(words) : integers_low_nibbles(words));
}

INLINE integers integers_widen(integers pairs)
{
    return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

/* Sixteen products of at most 15 * 127 fit in 16 bits. So do those of half a group of int8 codes, given
 * `narrow_levels`. */
INLINE integers integers_dot(integers pairs, integers codes, integers in)
{
    return _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, in));
}

INLINE vector magnitudes(vector values)
{
    return _mm256_andnot_ps(vector_all(-0.0F), values);
}

INLINE vector add_neighbours(vector values)
{
    return vector_add(values, _mm256_permute_ps(values, 0xB1));
}

/* The integer that a group's largest input becomes: from 31 to 127, and the higher the more it stands out.
 * Once rounded, two neighbours times codes up to 255 must fit 16 bits, and so must the eight inputs of one
 * sum times weights up to 128. */
INLINE float narrow_levels(const float *values, float peak)
{
    vector pairs = vector_all(peak);
    vector eights = vector_all(0);
    UNROLLED
    for (size_t i = 0; i < QUANTIZE_GROUP; i += (size_t)2 * LANES) {
        vector low = vector_load(values + i);
        vector high = vector_load(values + i + LANES);
        pairs =
            vector_max(vector_max(magnitudes(add_neighbours(low)), magnitudes(add_neighbours(high))), pairs);
        vector fours = add_neighbours(vector_add(magnitudes(low), magnitudes(high)));
        eights = vector_max(vector_add(fours, _mm256_permute2f128_ps(fours, fours, 1)), eights);
    }
    float bound = vector_largest_lane(vector_max(vector_multiply(eights, vector_all(127.0F / 251)), pairs));
    return __builtin_floorf(127 * (peak / bound));
}

/* A narrow sum starts at minus its inputs times the codes' zero. It may wrap on the way, but ends in range.
 */
INLINE void narrow_store(struct input_group *group, const vector *rounded, int zero, bool in_halves)
{
    integers low = _mm256_packs_epi32(_mm256_cvtps_epi32(rounded[0]), _mm256_cvtps_epi32(rounded[1]));
    integers high = _mm256_packs_epi32(_mm256_cvtps_epi32(rounded[2]), _mm256_cvtps_epi32(rounded[3]));
    integers values =
        _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((void *)group->values, values);

    integers zeros = _mm256_set1_epi8((char)zero);
    integers sums = _mm256_sub_epi16(integers_all(0), _mm256_maddubs_epi16(zeros, values));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
    if (!in_halves)
        sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
    group->starts[0] = _mm256_extract_epi32(sums, 0);
    group->starts[1] = _mm256_extract_epi32(sums, 4);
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
