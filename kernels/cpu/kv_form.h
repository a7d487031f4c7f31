/* How a float16 KV pool holds a head's key or value that float16 cannot: one with an element beyond 65,504,
 * or with none as large as the least normal number. A bfloat16 model may have either.
 *
 * Each key and each value has a form, which depends on its own elements alone, so the batch changes no bit.
 * Nearly all are plain. The others are scaled by a power of two, which keeps float16's 11 bits; or they are
 * bfloat16, where their elements lie so far apart that scaling would leave the small ones fewer than its 8.
 *
 * In an FP8 pool every key and value is scaled by a power of two. */
#pragma once

#include <math.h>
#include <stdbool.h>

#include "base/numbers.h"
#include "base/types/dtype.h"
#include "base/types/fp8.h"
#include "kernels/attention.h"

/* An element is its float16 times 2 ^ form, unless the form is KV_BFLOAT16. */
typedef int8_t kv_form;

enum {
    KV_PLAIN = 0,
    KV_BFLOAT16 = INT8_MIN,
};

/* Whether these elements, rounded to float16, have kept their range. */
static inline bool kv_halves_fit(const uint16_t *halves, size_t count)
{
    enum {
        LEAST_NORMAL = 0x0400,
        INFINITE = 0x7C00,
    };
    int16_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int16_t magnitude = (int16_t)(halves[i] & INT16_MAX);
        largest = (int16_t)MAX(largest, magnitude);
    }
    return largest >= LEAST_NORMAL && largest < INFINITE;
}

static inline kv_form kv_choose_form(const float *values, size_t count)
{
    enum {
        SCALED_EXPONENT = 14,       /* of the largest element: it may round up, and still be finite */
        LEAST_EXACT_EXPONENT = -17, /* of a float16 that has 8 bits */
        FURTHEST_SCALE = 126,
    };
    float largest = 0;
    float least = INFINITY;
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return KV_PLAIN; /* the model is at fault, and its logits will show it */
        largest = fmaxf(largest, fabsf(values[i]));
        least = values[i] == 0 ? least : fminf(least, fabsf(values[i]));
    }
    if (largest == 0 || (largest >= 0x1p-14F && largest < 65520.0F))
        return KV_PLAIN;
    int scale = ilogbf(largest) - SCALED_EXPONENT;
    return (kv_form)(scale < -FURTHEST_SCALE || ilogbf(least) - scale < LEAST_EXACT_EXPONENT ? KV_BFLOAT16
                                                                                             : scale);
}

/* A form's scale. Multiplying by it is exact. */
static inline float kv_form_scale(kv_form form)
{
    return form == KV_BFLOAT16 ? 1 : float_from_bits((uint32_t)(127 + form) << 23);
}

/* Stores one key or value in the form that suits it, with its elements `stride` apart. */
static inline kv_form kv_store(uint16_t *halves, size_t stride, const float *values, size_t count)
{
    kv_form form = kv_choose_form(values, count);
    for (size_t i = 0; i < count; i++)
        dtype_store(halves, form == KV_BFLOAT16 ? DTYPE_BFLOAT16 : DTYPE_FLOAT16, i * stride,
                    values[i] / kv_form_scale(form));
    return form;
}

static inline float kv_load(const uint16_t *halves, size_t index, kv_form form)
{
    return form == KV_BFLOAT16 ? float_from_bits((uint32_t)halves[index] << 16)
                               : dtype_load(halves, DTYPE_FLOAT16, index) * kv_form_scale(form);
}

/* `kv_store` for an FP8 pool. An element is its code's value times `kv_form_scale`. */
static inline kv_form kv_store_fp8(uint8_t *codes, size_t stride, const float *values, size_t count)
{
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = MAX(largest, float_to_bits(fabsf(values[i])));
    kv_form form = (kv_form)fp8_kv_exponent(largest);
    float factor = kv_form_scale((kv_form)-form);
    for (size_t i = 0; i < count; i++)
        codes[i * stride] = fp8_from_float(values[i] * factor);
    return form;
}
