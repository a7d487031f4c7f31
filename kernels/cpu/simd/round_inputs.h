/* Rounds a product's inputs to int8, a group at a time, for simd/integer_table.h. */
#pragma once

#include "kernels/cpu/simd/vector_math.h"

/* A sum of products starts at the bits of this float32. Floats near it are whole numbers one apart, so the
 * finished sum is the float32 SUM_BASE + sum, with no conversion. */
#define SUM_BASE 0x1.8p23F
#define SUM_BASE_BITS 0x4B400000

#ifndef NARROW_SUMS
#define NARROW_SUMS false
/* Never used. */
#define integers_widen(sums) (sums)
#define narrow_levels(values, peak) 0
#define narrow_store(group, rounded) ((void)0)
#endif

INLINE bool is_narrow(enum weight_format format)
{
    return NARROW_SUMS && format == WEIGHT_INT8;
}

/* Sets `scale`, and leaves its inverse in `negated_sum` for `round_group`. */
INLINE void measure_group(enum weight_format format, struct input_group *group, const float *values)
{
    vector peaks = vector_all(1e-30F);
    UNROLLED
    for (size_t i = 0; i < QUANTIZE_GROUP; i += LANES)
        peaks = vector_max(vector_subtract(vector_all(0), vector_load(values + i)),
                           vector_max(vector_load(values + i), peaks));
    float peak = vector_largest_lane(peaks);
    float levels = is_narrow(format) ? narrow_levels(values, peak) : 127;
    group->scale = peak * (1 / levels);
    group->negated_sum = levels / peak;
}

INLINE void round_group(enum weight_format format, struct input_group *group, const float *values)
{
    const vector rounder = vector_all(0x1.8p23F);
    vector inverse = vector_all(group->negated_sum);
    vector rounded[QUANTIZE_GROUP / LANES];
    vector sums = vector_all(0);
    UNROLLED
    for (size_t i = 0; i < QUANTIZE_GROUP / LANES; i++) {
        rounded[i] = vector_subtract(vector_fma(vector_load(values + i * LANES), inverse, rounder), rounder);
        sums = vector_add(sums, rounded[i]);
        if (!is_narrow(format))
            vector_store_int8(group->values + i * LANES, rounded[i]);
    }
    if (is_narrow(format))
        narrow_store(group, rounded);
    group->negated_sum = -vector_sum_lanes(sums);
    group->scale += 0 * group->negated_sum; /* a NaN must not get lost */
    /* Unsigned int8 codes are too large by their zero. The sum takes that back in advance. */
    if (format == WEIGHT_INT8 && !SIGNED_CODES && !NARROW_SUMS)
        group->starts[0] = (int32_t)float_to_bits(SUM_BASE + QUANTIZE_INT8_ZERO * group->negated_sum);
}

/* In two passes, each short enough that a core overlaps several groups. */
INLINE void quantize_inputs(enum weight_format format, void *out, const float *in, size_t count)
{
    struct input_group *groups = out;
    size_t whole = count / QUANTIZE_GROUP;
    for (size_t i = 0; i < whole; i++)
        measure_group(format, &groups[i], in + i * QUANTIZE_GROUP);
    for (size_t i = 0; i < whole; i++)
        round_group(format, &groups[i], in + i * QUANTIZE_GROUP);
    if (count % QUANTIZE_GROUP == 0)
        return;
    float padded[QUANTIZE_GROUP] = {0};
    memcpy(padded, in + whole * QUANTIZE_GROUP, count % QUANTIZE_GROUP * sizeof *in);
    measure_group(format, &groups[whole], padded);
    round_group(format, &groups[whole], padded);
}
