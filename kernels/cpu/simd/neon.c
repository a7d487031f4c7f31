/* The floating-point kernels for NEON. */
#define KERNELS cpu_kernels_neon

#include "kernels/cpu/simd/neon.h"

#include "kernels/cpu/simd/table.h"
