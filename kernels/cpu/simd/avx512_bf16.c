/* Matrix products with AVX-512's bfloat16 dot product. */
#define HAS_BFLOAT16_DOT

#include "kernels/cpu/simd/avx512.h"

/* sums += both products of each pair in `weights` with the one pair in `input`. */
INLINE vector vector_dot_bfloat16(vector sums, vector weights, vector input)
{
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)input);
}

#include "kernels/cpu/simd/multiply.h"

static void multiply_rounded(const struct product *product)
{
    multiply(WORD_BFLOAT16_DOT, product);
}

static void round_inputs(void *out, const float *in, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        _mm256_storeu_si256((void *)((uint16_t *)out + i),
                            (__m256i)_mm512_cvtneps_pbh(vector_load_some(in + i, count - i, 0)));
}

const struct matrix_kernel cpu_kernels_avx512_bf16 = {
    .multiply = multiply_rounded,
    .prepare = round_inputs,
    .group_bytes = QUANTIZE_GROUP * sizeof(uint16_t),
    .panel_width = 2 * LANES,
    .tile_rows = TILE_ROWS,
};
