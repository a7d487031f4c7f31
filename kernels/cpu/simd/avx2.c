/* The floating-point kernels for AVX2. */
#define KERNELS cpu_kernels_avx2

#include "kernels/cpu/simd/avx2.h"

#include "kernels/cpu/simd/table.h"
