/* Stands in for the compiler's header, so that the NEON kernels can be checked on x86. */
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>

#ifndef vdivq_f32
#define vdivq_f32(a, b) ((a) / (b))
#endif
