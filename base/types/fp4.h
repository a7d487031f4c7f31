/* The 4-bit floats, and the scale that the MX formats give them.
 *
 * E2M1 has a sign, two exponent bits and one mantissa bit. NF4 is sixteen quantiles of a normal distribution.
 * E8M0 is a byte that holds only an exponent. */
#pragma once

#include "base/types/fp8.h"

#define E8M0_NAN 0xFFU

/* By code, as arguments of a macro. */
#define E2M1_VALUES(each)                                                                           \
    each(0.0F), each(0.5F), each(1.0F), each(1.5F), each(2.0F), each(3.0F), each(4.0F), each(6.0F), \
        each(-0.0F), each(-0.5F), each(-1.0F), each(-1.5F), each(-2.0F), each(-3.0F), each(-4.0F),  \
        each(-6.0F)
#define NF4_VALUES(each)                                                                                   \
    each(-1.0F), each(-0.6961928009986877F), each(-0.5250730514526367F), each(-0.39491748809814453F),      \
        each(-0.28444138169288635F), each(-0.18477343022823334F), each(-0.09105003625154495F), each(0.0F), \
        each(0.07958029955625534F), each(0.16093020141124725F), each(0.24611230194568634F),                \
        each(0.33791524171829224F), each(0.44070982933044434F), each(0.5626170039176941F),                 \
        each(0.7229568362236023F), each(1.0F)
#define FP4_AS_IT_IS(value) (value)

enum {
    FP4_CODES = 16
};

static inline const float *e2m1_values(void)
{
    static const float values[FP4_CODES] = {E2M1_VALUES(FP4_AS_IT_IS)};
    return values;
}

static inline const float *nf4_values(void)
{
    static const float values[FP4_CODES] = {NF4_VALUES(FP4_AS_IT_IS)};
    return values;
}

SHARED_INLINE float e8m0_to_float(uint32_t code)
{
    union fp8_number number = {0};
    number.bits = code == E8M0_NAN ? 0x7FC00000U : code == 0 ? 1U << 22 : code << 23;
    return number.value;
}
