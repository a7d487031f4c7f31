/* Quantized weight formats, the same on every back end. An integer weight is (code - zero) * scale.
 *
 * Integers that are quantized at load have a scale for each group of QUANTIZE_GROUP inputs; the last group is
 * padded with zeros. In int8 the zero point is always 128. In int4 it is stored, in sixteenths.
 *
 * A weight that was quantized in the checkpoint, and any FP8 weight, is called "coded". A coded weight has a
 * float32 scale and an integer zero point for each span of inputs. A span is any number of groups, so a
 * checkpoint's values are kept exactly. The other coded formats have no zero point, and keep less:
 *
 *   NF4      nf4(code) * scale                       a float32 for each span
 *   MXFP4    e2m1(code) * e8m0(byte)                 a byte for 32 inputs
 *   MXFP8    fp8(code) * e8m0(byte)                  the same
 *   NVFP4    e2m1(code) * (fp8(byte) * factor)       a byte for 16 inputs, and a float32 factor for each row
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/numbers.h"
#include "base/types/dtype.h"
#include "base/types/fp4.h"
#include "base/types/fp8.h"

enum {
    QUANTIZE_GROUP = 32,
    QUANTIZE_INT8_ZERO = 128,
    QUANTIZE_ZERO_STEPS = 16,
    /* Sums use this many accumulators, which a compiler can vectorize without changing the result. */
    QUANTIZE_PARTS = 8,
};

struct quantized_group {
    uint8_t codes[QUANTIZE_GROUP];
    float scale;        /* exact in bfloat16, which has the range for any weight */
    uint8_t zero_steps; /* int4 only */
};

/* Rows of a coded weight, in host memory. A format whose scales are bytes has those in `zeros`. NVFP4 then
 * has the row's factor in each of the row's `scales`. */
struct weight_codes {
    const uint8_t *codes; /* [rows, quantize_row_bytes]; of two in a byte, the even input is the low */
    const float *scales;  /* [rows, spans] */
    const uint8_t *zeros; /* [rows, spans]; 0 in FP8 and NF4 */
};

enum {
    QUANTIZE_SPAN_BYTES = sizeof(float) + 1 /* in `struct weight_codes` */
};

SHARED_INLINE bool quantize_is_e2m1(enum weight_format format)
{
    return format == WEIGHT_MXFP4 || format == WEIGHT_NVFP4;
}

/* Whether a code is an index into sixteen values. */
SHARED_INLINE bool quantize_has_table(enum weight_format format)
{
    return quantize_is_e2m1(format) || format == WEIGHT_NF4;
}

SHARED_INLINE bool quantize_has_fp8_codes(enum weight_format format)
{
    return format == WEIGHT_FP8 || format == WEIGHT_MXFP8;
}

SHARED_INLINE int32_t quantize_codes_per_byte(enum weight_format format)
{
    return format == WEIGHT_INT4 || quantize_has_table(format) ? 2 : 1;
}

/* The span of a format whose scales are bytes, which has no other. 0 for the rest. */
SHARED_INLINE int32_t quantize_byte_scale_span(enum weight_format format)
{
    return format == WEIGHT_NVFP4                             ? QUANTIZE_GROUP / 2
           : format == WEIGHT_MXFP4 || format == WEIGHT_MXFP8 ? QUANTIZE_GROUP
                                                              : 0;
}

/* What a coded weight keeps for each span, and for each row besides. */
SHARED_INLINE size_t quantize_span_bytes(enum weight_format format)
{
    return quantize_byte_scale_span(format) ? 1 : format == WEIGHT_NF4 ? sizeof(float) : sizeof(float) + 1;
}

SHARED_INLINE size_t quantize_factor_bytes(enum weight_format format)
{
    return format == WEIGHT_NVFP4 ? sizeof(float) : 0;
}

/* A row's codes, padded with zeros to whole groups. */
SHARED_INLINE size_t quantize_row_bytes(enum weight_format format, int32_t inputs)
{
    return ROUND_UP((size_t)inputs, QUANTIZE_GROUP) / (size_t)quantize_codes_per_byte(format);
}

/* The span that gives a row one scale. */
SHARED_INLINE int32_t quantize_whole_row(int32_t inputs)
{
    return ROUND_UP(MAX(inputs, 1), QUANTIZE_GROUP);
}

static inline uint8_t quantize_code_at(enum weight_format format, const uint8_t *row, size_t input)
{
    return quantize_codes_per_byte(format) == 2 ? row[input / 2] >> (input % 2 * 4) & 15 : row[input];
}

/* Of a format that has a table. */
static inline const float *quantize_table(enum weight_format format)
{
    return format == WEIGHT_NF4 ? nf4_values() : e2m1_values();
}

/* `scale` and `zero` are as in `struct weight_codes`. */
static inline float quantize_coded_value(enum weight_format format, uint8_t code, float scale, uint8_t zero)
{
    if (quantize_byte_scale_span(format))
        scale = format == WEIGHT_NVFP4 ? fp8_to_float(zero) * scale : e8m0_to_float(zero);
    if (quantize_has_table(format))
        return quantize_table(format)[code] * scale;
    return (quantize_has_fp8_codes(format) ? fp8_to_float(code) : (float)(code - zero)) * scale;
}

/* The bits of the largest magnitude among these values and `peak`. A NaN is the largest of all. */
static inline uint32_t quantize_peak_bits(const float *values, size_t count, uint32_t peak)
{
    for (size_t i = 0; i < count; i++)
        peak = MAX(peak, float_to_bits(values[i]) & 0x7FFFFFFFU);
    return peak;
}

/* A group's codes, its 16-bit scale and, in int4, its zero. */
SHARED_INLINE int32_t quantize_group_bytes(enum weight_format format)
{
    return format == WEIGHT_INT8 ? QUANTIZE_GROUP + 2 : QUANTIZE_GROUP / 2 + 3;
}

SHARED_INLINE float quantize_value(enum weight_format format, int code, float scale, int zero_steps)
{
    return ((float)code -
            (format == WEIGHT_INT8 ? (float)QUANTIZE_INT8_ZERO : (float)zero_steps / QUANTIZE_ZERO_STEPS)) *
           scale;
}

/* The nearest integer within 0 to `highest`. */
SHARED_INLINE float quantize_round(float value, float highest)
{
    value = value > 0 ? value : 0;
    value = value < highest ? value : highest;
    return (value + 0x1p23F) - 0x1p23F;
}

/* Rounds up to eight significant bits. */
SHARED_INLINE float quantize_round_scale(float scale)
{
    union {
        float value;
        uint32_t bits;
    } number = {scale};
    number.bits = (number.bits + 0xFFFFU) & 0xFFFF0000U;
    return number.value;
}

SHARED_INLINE float quantize_sum_parts(const float *parts)
{
    return ((parts[0] + parts[4]) + (parts[1] + parts[5])) + ((parts[2] + parts[6]) + (parts[3] + parts[7]));
}

/* One round of least squares: quantizes with `*scale` and `*zero`, then fits both to the resulting codes. */
SHARED_INLINE void quantize_refit(const float *values, float *scale, float *zero)
{
    float inverse = 1 / *scale;
    float sums[4][QUANTIZE_PARTS] = {{0}};
    for (int first = 0; first < QUANTIZE_GROUP; first += QUANTIZE_PARTS) {
        for (int i = 0; i < QUANTIZE_PARTS; i++) {
            float steps = values[first + i] * inverse;
            float code = quantize_round(steps + *zero, 15);
            sums[0][i] += code;
            sums[1][i] += code * code;
            sums[2][i] += steps;
            sums[3][i] += code * steps;
        }
    }
    float codes = quantize_sum_parts(sums[0]);
    float steps = quantize_sum_parts(sums[2]);
    float spread = QUANTIZE_GROUP * quantize_sum_parts(sums[1]) - codes * codes;
    float slope = (QUANTIZE_GROUP * quantize_sum_parts(sums[3]) - codes * steps) / spread;
    if (spread > 0 && slope > 0.5F) {
        *scale *= slope;
        *zero = (codes - steps / slope) / QUANTIZE_GROUP;
    }
}

SHARED_INLINE struct quantized_group quantize_group(enum weight_format format, const float *values)
{
    float lows[QUANTIZE_PARTS] = {0};
    float highs[QUANTIZE_PARTS] = {0};
    float poison[QUANTIZE_PARTS] = {0}; /* NaN if a weight is not finite, so that damage stays visible */
    for (int first = 0; first < QUANTIZE_GROUP; first += QUANTIZE_PARTS) {
        for (int i = 0; i < QUANTIZE_PARTS; i++) {
            lows[i] = MIN(values[first + i], lows[i]);
            highs[i] = MAX(values[first + i], highs[i]);
            poison[i] += values[first + i] * 0;
        }
    }
    float low = 0;
    float high = 0;
    for (int i = 0; i < QUANTIZE_PARTS; i++) {
        low = MIN(lows[i], low);
        high = MAX(highs[i], high);
    }

    struct quantized_group group;
    float scale = MAX(format == WEIGHT_INT8 ? MAX(high, -low) / 127 : (high - low) / 15, 1e-30F);
    float zero = QUANTIZE_INT8_ZERO;
    group.zero_steps = 0;
    if (format == WEIGHT_INT4) {
        zero = -low / scale;
        quantize_refit(values, &scale, &zero);
        quantize_refit(values, &scale, &zero);
        group.zero_steps = (uint8_t)quantize_round(zero * QUANTIZE_ZERO_STEPS, 255);
        zero = (float)group.zero_steps / QUANTIZE_ZERO_STEPS;
    }
    group.scale = quantize_round_scale(scale) + quantize_sum_parts(poison);
    float inverse = 1 / group.scale;
    float highest = format == WEIGHT_INT8 ? 255 : 15;
    for (int i = 0; i < QUANTIZE_GROUP; i++)
        group.codes[i] = (uint8_t)quantize_round(values[i] * inverse + zero, highest);
    return group;
}

/* Replaces a row of weights by the values that their codes stand for. */
static inline void quantize_and_restore(enum weight_format format, float *row, size_t inputs)
{
    if (format == WEIGHT_FP8) {
        float scale = fp8_scale_for(quantize_peak_bits(row, inputs, 0));
        for (size_t i = 0; i < inputs; i++)
            row[i] = fp8_to_float(fp8_from_float(row[i] / scale)) * scale;
        return;
    }
    for (size_t first = 0; first < inputs; first += QUANTIZE_GROUP) {
        float values[QUANTIZE_GROUP] = {0};
        size_t count = MIN(inputs - first, (size_t)QUANTIZE_GROUP);
        memcpy(values, row + first, count * sizeof *row);
        struct quantized_group group = quantize_group(format, values);
        for (size_t i = 0; i < count; i++)
            row[first + i] = quantize_value(format, group.codes[i], group.scale, group.zero_steps);
    }
}
