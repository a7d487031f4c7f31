/* The kernels of recurrent layers for NEON. */
#define KERNELS recurrence_kernels_neon

#include "kernels/cpu/simd/neon.h"

#include "kernels/cpu/simd/recur.h"
