/* The floating-point kernels for AVX-512 F and BW. */
#define KERNELS cpu_kernels_avx512

#include "kernels/cpu/simd/avx512.h"

#include "kernels/cpu/simd/table.h"
