/* Conversions between floats and the FP8 of base/types/fp8.h, four codes to a word. */
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/device.cuh"

/* Byte `index`, moved into a float's place and rebiased. The NaN code reads as 480. */
DEVICE float widen_fp8(uint32_t word, int index)
{
    return __uint_as_float((uint32_t)((int32_t)(word << (24 - 8 * index)) >> 4) & 0x87F00000U) * 0x1p120F;
}

DEVICE uint32_t narrow_to_fp8(float first, float second)
{
    return __nv_cvt_float2_to_fp8x2(make_float2(first, second), __NV_SATFINITE, __NV_E4M3);
}

/* WIDTH is VECTOR, which needs 8-byte alignment, or 1. */
template <int WIDTH> DEVICE floats<WIDTH> load_fp8(const uint8_t *codes)
{
    floats<WIDTH> values;
    uint2 words = WIDTH == 1 ? make_uint2(*codes, 0) : *(const uint2 *)codes;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] = widen_fp8(i < 4 ? words.x : words.y, i % 4);
    return values;
}

template <int WIDTH> DEVICE void store_fp8(uint8_t *codes, floats<WIDTH> values)
{
    const float(&at)[WIDTH] = values.at;
    if constexpr (WIDTH == 1)
        *codes = (uint8_t)narrow_to_fp8(at[0], 0);
    else
        *(uint2 *)codes = make_uint2(narrow_to_fp8(at[0], at[1]) | narrow_to_fp8(at[2], at[3]) << 16,
                                     narrow_to_fp8(at[4], at[5]) | narrow_to_fp8(at[6], at[7]) << 16);
}
