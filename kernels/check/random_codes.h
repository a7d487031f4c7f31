/* Random codes and scales for the formats with a table or with byte scales, as checks and benchmarks want
 * them. */
#pragma once

#include <math.h>

#include "base/types/quantize.h"

static inline bool random_codes_cover(enum weight_format format)
{
    return quantize_has_table(format) || quantize_byte_scale_span(format);
}

/* Fills `rows` rows of the arrays of `struct weight_codes`. Every weight is below `bound`, a power of two,
 * and except in NF4 both 16-bit types hold it exactly. */
static inline void random_codes_fill(enum weight_format format, size_t rows, int32_t inputs, int32_t span,
                                     float bound, uint64_t seed, uint8_t *codes, float *scales,
                                     uint8_t *zeros)
{
    size_t stride = quantize_row_bytes(format, inputs);
    size_t used = (size_t)DIVIDE_UP(inputs, quantize_codes_per_byte(format));
    size_t spans = (size_t)DIVIDE_UP(inputs, span);
    int exponent = ilogbf(bound) - (format == WEIGHT_MXFP8 ? 9 : 3);
    for (size_t row = 0; row < rows; row++) {
        uint64_t key = random_at(seed, row);
        for (size_t i = 0; i < stride; i++) {
            uint8_t code = i < used ? (uint8_t)random_at(key, i) : 0;
            codes[row * stride + i] = format == WEIGHT_MXFP8 && (code & FP8_NAN) == FP8_NAN ? 0 : code;
        }
        for (size_t i = 0; i < spans; i++, scales++, zeros++) {
            uint32_t drawn = (uint32_t)random_at(key, stride + i);
            *scales = 1;
            *zeros = (uint8_t)(127 + exponent - (int)(drawn % 3));
            if (format == WEIGHT_NVFP4) {
                *scales = ldexpf((float)(1 + key % 3), exponent - 10);
                *zeros = (uint8_t)(96 + drawn % 24); /* from 32 to 240 */
            } else if (format == WEIGHT_NF4) {
                *scales = bound / 8 * (float)(1 + drawn % 7);
                *zeros = 0;
            }
        }
    }
}
