#include "base/types/dtype.h"

#include <math.h>

#include "base/error.h"
#include "base/types/fp8.h"

size_t dtype_size(enum dtype dtype)
{
    CHECK(dtype != DTYPE_AUTO);
    return dtype == DTYPE_FLOAT32 ? 4 : dtype == DTYPE_FP8 ? 1 : 2;
}

const char *dtype_name(enum dtype dtype)
{
    static const char *const names[] = {"auto", "float32", "float16", "bfloat16", "fp8"};
    return names[dtype];
}

const char *weight_format_name(enum weight_format format)
{
    static const char *const names[WEIGHT_FORMAT_COUNT] = {"floats", "int8",  "int4", "FP8",
                                                           "MXFP4",  "NVFP4", "NF4",  "MXFP8"};
    return names[format];
}

static float from_float16(uint32_t half)
{
    uint32_t sign = (half & 0x8000U) << 16;
    uint32_t magnitude = half & 0x7FFFU;
    if (magnitude >= 0x7C00U)
        return float_from_bits(sign | 0x7F800000U | magnitude << 13);
    if (magnitude < 0x0400U)
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}

/* Drops the low `count` bits, rounding to even. */
static uint32_t round_off(uint32_t bits, int count)
{
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1U)) >> count;
}

static uint16_t to_float16(float value)
{
    uint32_t sign = float_to_bits(value) >> 16 & 0x8000U;
    float magnitude = fabsf(value);
    if (!(magnitude < 65520.0F))
        return (uint16_t)(sign | (isnan(value) ? 0x7E00U : 0x7C00U));
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)lrintf(magnitude * 0x1p24F));
    return (uint16_t)(sign | round_off(float_to_bits(magnitude) - ((127U - 15U) << 23), 13));
}

float dtype_load(const void *array, enum dtype dtype, size_t index)
{
    if (dtype == DTYPE_FLOAT32)
        return ((const float *)array)[index];
    if (dtype == DTYPE_FP8)
        return fp8_to_float(((const uint8_t *)array)[index]);
    uint32_t bits = ((const uint16_t *)array)[index];
    return dtype == DTYPE_BFLOAT16 ? float_from_bits(bits << 16) : from_float16(bits);
}

void dtype_store(void *array, enum dtype dtype, size_t index, float value)
{
    if (dtype == DTYPE_FLOAT32)
        ((float *)array)[index] = value;
    else if (dtype == DTYPE_FLOAT16)
        ((uint16_t *)array)[index] = to_float16(value);
    else if (dtype == DTYPE_FP8)
        ((uint8_t *)array)[index] = fp8_from_float(value);
    else
        ((uint16_t *)array)[index] = (uint16_t)(isnan(value) ? 0x7FC0U : round_off(float_to_bits(value), 16));
}

void dtype_convert(void *target, enum dtype target_dtype, const void *source, enum dtype source_dtype,
                   size_t count)
{
    if (target_dtype == source_dtype) {
        memcpy(target, source, count * dtype_size(source_dtype));
        return;
    }
    if (target_dtype == DTYPE_FLOAT32 && source_dtype == DTYPE_BFLOAT16) { /* a loop that vectorizes */
        for (size_t i = 0; i < count; i++)
            ((float *)target)[i] = dtype_load(source, DTYPE_BFLOAT16, i);
        return;
    }
    for (size_t i = 0; i < count; i++)
        dtype_store(target, target_dtype, i, dtype_load(source, source_dtype, i));
}
