/* Reads the scales in a coded panel's header, for the float and the integer products alike. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/inline.h"

/* Those of a vector of outputs from `place` on. NVFP4's lack their factor, and are divided by
 * FP8_LOAD_DIVISOR. */
INLINE vector load_span_scales(enum weight_format format, const char *header, size_t place)
{
    if (!quantize_byte_scale_span(format))
        return vector_load((const float *)header + place);
    return format == WEIGHT_NVFP4 ? vector_load_fp8(header + place) : vector_load_e8m0(header + place);
}
