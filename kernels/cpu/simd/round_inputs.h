/* Rounds a product's inputs to int8, a group at a time, for simd/integer_table.h. */
#pragma once

#include "kernels/cpu/simd/vector_math.h"

/* A sum of products starts at the bits of this float32. Floats near it are whole numbers one apart, so the
 * finished sum is the float32 SUM_BASE + sum, with no conversion. */
#define SUM_BASE 0x1.8p23F
#define SUM_BASE_BITS 0x4B400000

enum {
    HALF_GROUP = QUANTIZE_GROUP / 2
};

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

INLINE float largest_magnitude(const float *values, size_t count)
{
    vector peaks = vector_all(1e-30F);
    UNROLLED
    for (size_t i = 0; i < count; i += LANES)
        peaks = vector_max(vector_subtract(vector_all(0), vector_load(values + i)),
                           vector_max(vector_load(values + i), peaks));
    return vector_largest_lane(peaks);
}

/* Sets `scale`, and leaves its inverse in `negated_sum` for `round_group`. NVFP4 gets its halves' peaks. */
INLINE void measure_group(enum weight_format format, struct input_group *group, const float *values)
{
    if (format == WEIGHT_NVFP4) {
        group->scale = largest_magnitude(values, HALF_GROUP);
        group->second_scale = largest_magnitude(values + HALF_GROUP, HALF_GROUP);
        return;
    }
    float peak = largest_magnitude(values, QUANTIZE_GROUP);
    float levels = is_narrow(format) ? narrow_levels(values, peak) : 127;
    group->scale = peak * (1 / levels);
    group->negated_sum = levels / peak;
}

INLINE bool has_narrow_starts(enum weight_format format)
{
    return NARROW_SUMS && common_zero(format);
}

/* Rounds some of a group's values into `rounded`, and stores them unless `narrow_store` will. Returns minus
 * their sum. */
INLINE float round_values(enum weight_format format, struct input_group *group, const float *values,
                          struct range some, float inverse, vector *rounded)
{
    const vector rounder = vector_all(0x1.8p23F);
    vector sums = vector_all(0);
    UNROLLED
    for (size_t i = (size_t)some.first / LANES; i < (size_t)(some.first + some.count) / LANES; i++) {
        rounded[i] = vector_subtract(
            vector_fma(vector_load(values + i * LANES), vector_all(inverse), rounder), rounder);
        sums = vector_add(sums, rounded[i]);
        if (!has_narrow_starts(format))
            vector_store_int8(group->values + i * LANES, rounded[i]);
    }
    return -vector_sum_lanes(sums);
}

/* NVFP4's sums are scaled every half group anyway, so each half of the inputs has a scale of its own. */
INLINE void round_halves(struct input_group *group, const float *values, vector *rounded)
{
    UNROLLED
    for (int32_t half = 0; half < 2; half++) {
        float *scale = half ? &group->second_scale : &group->scale;
        float negated_sum =
            round_values(WEIGHT_NVFP4, group, values, (struct range){half * HALF_GROUP, HALF_GROUP},
                         127 / *scale, rounded);
        *scale = *scale * (1.0F / 127) + 0 * negated_sum;
        group->starts[half] = wide_start(WEIGHT_NVFP4, negated_sum);
    }
}

INLINE void round_group(enum weight_format format, struct input_group *group, const float *values)
{
    vector rounded[QUANTIZE_GROUP / LANES];
    if (format == WEIGHT_NVFP4) {
        round_halves(group, values, rounded);
    } else {
        group->negated_sum = round_values(format, group, values, (struct range){0, QUANTIZE_GROUP},
                                          group->negated_sum, rounded);
        group->scale += 0 * group->negated_sum; /* a NaN must not get lost */
        if (!NARROW_SUMS && common_zero(format))
            group->starts[0] = wide_start(format, group->negated_sum);
    }
    if (has_narrow_starts(format))
        narrow_store(group, rounded, common_zero(format), sums_in_halves(format));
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
