/* The formats that weights, activations and KV pages come in. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* These values are part of the link protocol. */
enum dtype {
    DTYPE_AUTO, /* only in options: follow the checkpoint */
    DTYPE_FLOAT32,
    DTYPE_FLOAT16,
    DTYPE_BFLOAT16,
    DTYPE_FP8, /* only for KV pages */
};

/* base/types/quantize.h describes the quantized formats. These values are part of the link protocol too. */
enum weight_format {
    WEIGHT_FLOAT, /* the back end's `weight_dtype` */
    WEIGHT_INT8,
    WEIGHT_INT4,
    WEIGHT_FP8,
    /* Only checkpoints have these. */
    WEIGHT_MXFP4,
    WEIGHT_NVFP4,
    WEIGHT_NF4,
    WEIGHT_MXFP8,
};

enum {
    WEIGHT_FORMAT_COUNT = WEIGHT_MXFP8 + 1
};

size_t dtype_size(enum dtype dtype);
const char *dtype_name(enum dtype dtype);
const char *weight_format_name(enum weight_format format);

/* Element `index` of an array of `dtype`. Stores round to the nearest value, ties to even. */
float dtype_load(const void *array, enum dtype dtype, size_t index);
void dtype_store(void *array, enum dtype dtype, size_t index, float value);
void dtype_convert(void *target, enum dtype target_dtype, const void *source, enum dtype source_dtype,
                   size_t count);

static inline uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
