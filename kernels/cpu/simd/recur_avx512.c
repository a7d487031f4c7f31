/* The kernels of recurrent layers for AVX-512. */
#define KERNELS recurrence_kernels_avx512

#include "kernels/cpu/simd/avx512.h"

#include "kernels/cpu/simd/recur.h"
