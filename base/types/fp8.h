/* The 8-bit float E4M3: a sign, four exponent bits and three mantissa bits. It has a NaN but no infinity. */
#pragma once

#include <stdint.h>

#include "base/numbers.h"

#define FP8_LARGEST 448.0F
#define FP8_NAN 0x7FU

union fp8_number {
    float value;
    uint32_t bits;
};

SHARED_INLINE float fp8_to_float(uint32_t code)
{
    uint32_t magnitude = code & 0x7FU;
    union fp8_number number = {(float)magnitude * 0x1p-9F};
    if (magnitude >= 8)
        number.bits = magnitude == FP8_NAN ? 0x7FC00000U : (magnitude + ((127U - 7U) << 3)) << 20;
    number.bits |= (code & 0x80U) << 24;
    return number.value;
}

/* Rounds to the nearest value, ties to even. Values out of range saturate. */
SHARED_INLINE uint8_t fp8_from_float(float value)
{
    union fp8_number number = {value};
    uint32_t sign = number.bits >> 24 & 0x80U;
    number.bits &= 0x7FFFFFFFU;
    /* At 2^14, the spacing of float32 values equals the spacing of FP8's subnormals. */
    union fp8_number small = {number.value + 0x1p14F};
    uint32_t normal = ((number.bits + 0x7FFFFU + (number.bits >> 20 & 1U)) >> 20) - ((127U - 7U) << 3);
    uint32_t code = number.value < 0x1p-6F ? small.bits & 15U : MIN(normal, FP8_NAN - 1);
    return (uint8_t)(sign | (number.bits > 0x7F800000U ? FP8_NAN : code));
}

/* The scale of a row whose largest magnitude has the float32 bits `peak_bits`; NaN if that magnitude is not
 * finite. The scale is a power of two and so adds no rounding, and a row gets the same values however it is
 * split. */
SHARED_INLINE float fp8_scale_for(uint32_t peak_bits)
{
    union fp8_number number = {0};
    number.bits = peak_bits;
    number.value = MAX(number.value, 1e-30F) / FP8_LARGEST;
    number.bits = peak_bits >= 0x7F800000U ? 0x7FC00000U : (number.bits + 0x7FFFFFU) & 0x7F800000U;
    return number.value;
}
