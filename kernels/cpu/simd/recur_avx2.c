/* The kernels of recurrent layers for AVX2. */
#define KERNELS recurrence_kernels_avx2

#include "kernels/cpu/simd/avx2.h"

#include "kernels/cpu/simd/recur.h"
