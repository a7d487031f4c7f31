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
#define narrow_store(group, rounded, zero, in_halves) ((void)0)
#endif

/* What E2M1's values, times two, need added to be unsigned. */
#define E2M1_ZERO 12

/* Whether the weights in a product take a whole byte, and so much of a narrow sum. */
INLINE bool is_narrow(enum weight_format format)
{
    return NARROW_SUMS && (format == WEIGHT_INT8 || format == WEIGHT_NF4);
}

INLINE bool sums_in_halves(enum weight_format format)
{
    return is_narrow(format) || format == WEIGHT_NVFP4;
}

/* By how much all unsigned weights are too large. A sum takes that back in advance, in its start. */
INLINE int common_zero(enum weight_format format)
{
    if (SIGNED_CODES || format == WEIGHT_INT4)
        return 0;
    return quantize_is_e2m1(format) ? E2M1_ZERO : QUANTIZE_INT8_ZERO;
}

INLINE int32_t wide_start(enum weight_format format, float negated_sum)
{
    return (int32_t)float_to_bits(SUM_BASE + (float)common_zero(format) * negated_sum);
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
    vector first_half = sums;
    bool has_narrow_starts = NARROW_SUMS && common_zero(format);
    UNROLLED
    for (size_t i = 0; i < QUANTIZE_GROUP / LANES; i++) {
        rounded[i] = vector_subtract(vector_fma(vector_load(values + i * LANES), inverse, rounder), rounder);
        sums = vector_add(sums, rounded[i]);
        first_half = i < QUANTIZE_GROUP / 2 / LANES ? sums : first_half;
        if (!has_narrow_starts)
            vector_store_int8(group->values + i * LANES, rounded[i]);
    }
    if (has_narrow_starts)
        narrow_store(group, rounded, common_zero(format), sums_in_halves(format));
    group->negated_sum = -vector_sum_lanes(sums);
    group->scale += 0 * group->negated_sum; /* a NaN must not get lost */
    if (NARROW_SUMS || !common_zero(format))
        return;
    float negated_first = sums_in_halves(format) ? -vector_sum_lanes(first_half) : group->negated_sum;
    group->starts[0] = wide_start(format, negated_first);
    if (sums_in_halves(format))
        group->starts[1] = wide_start(format, group->negated_sum - negated_first);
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
