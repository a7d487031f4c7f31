/* The kernels for AVX-512 with bfloat16 dot products. */
#define KERNELS cpu_kernels_avx512_bf16
#define KERNELS_NAME "avx512 with bf16"
#define HAS_BFLOAT16_DOT

#include "kernels/cpu/simd/avx512.h"

/* sums += both products of each pair in `weights` with the one pair in `input`. */
INLINE vector vector_dot_bfloat16(vector sums, vector weights, vector input)
{
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)input);
}

INLINE void vector_store_bfloat16(void *target, vector values)
{
    _mm256_storeu_si256(target, (__m256i)_mm512_cvtneps_pbh(values));
}

#include "kernels/cpu/simd/table.h"
