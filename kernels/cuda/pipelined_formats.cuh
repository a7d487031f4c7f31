/* How the pipelined product turns codes into tensor-core operands, two at a time and in registers. A new
 * weight format is one more specialization of `operand_format`.
 *
 * An operand is the weight rounded once to the activations' type, provided that this type holds its scale. It
 * holds those that are made at load, and a checkpoint's own 16-bit ones. A float32 scale is rounded first,
 * and so are NF4's values.
 * The weight's `scale_shift` keeps every scale within the range that a format needs. */
#pragma once

#include "kernels/cuda/integer_weights.cuh"

/* A whole number below 256, read as the bits of a 16-bit float, is that many of the type's smallest step.
 * Times LIFT, the type's largest power of two, it becomes so many UNITs. */
template <typename Element> struct element_traits;

template <> struct element_traits<__nv_bfloat16> {
    static constexpr uint32_t LIFT = 0x7F007F00U, SIXTEENTH_OF_LIFT = 0x7D007D00U;
    static constexpr float UNIT = 0x1p-6F;
    /* FP8's exponent and mantissa, moved up to this type's places, read as FP8_UNIT times their value. */
    static constexpr int FP8_SHIFT = 4;
    static constexpr float FP8_UNIT = 0x1p-120F;
    static constexpr float E2M1_UNIT = 0x1p-126F; /* likewise */
    static constexpr int MANTISSA_BITS = 7;
};

template <> struct element_traits<__half> {
    static constexpr uint32_t LIFT = 0x78007800U, SIXTEENTH_OF_LIFT = 0x68006800U;
    static constexpr float UNIT = 0x1p-9F;
    static constexpr int FP8_SHIFT = 7;
    static constexpr float FP8_UNIT = 0x1p-8F;
    static constexpr float E2M1_UNIT = 0x1p-14F;
    static constexpr int MANTISSA_BITS = 10;
};

/* A group's scale and zero as a format wants them: a factor in the low half, and an offset in the high one.
 * NVFP4 has there the factor of the group's second half.
 */
using operand_scale = uint32_t;

/* Before it is scaled, a code reads as UNIT times its value. `prepare` takes a scale that has been divided by
 * UNIT. `widen` gives the operands of the first eight codes, in order. */
template <typename Element, weight_format FORMAT> struct operand_format;

/* The difference of a code and a zero has at most eight significant bits, so only the last product rounds. */
template <typename Element> struct integer_format {
    static constexpr float UNIT = element_traits<Element>::UNIT;

    DEVICE operand_scale prepare(float scale, float zero)
    {
        return pack_operands(Element(), scale, zero * -UNIT);
    }

    DEVICE uint32_t scale_pair(uint32_t codes, uint32_t lift, operand_scale scale)
    {
        return multiply_pairs(Element(), multiply_add_pairs(Element(), codes, lift, spread_half<1>(scale)),
                              spread_half<0>(scale));
    }
};

template <typename Element> struct operand_format<Element, WEIGHT_INT4> : integer_format<Element> {
    DEVICE uint4 widen(uint4 codes, operand_scale scale)
    {
        using traits = element_traits<Element>;
        auto low = [&](uint32_t word) {
            return integer_format<Element>::scale_pair(word & 0x000F000FU, traits::LIFT, scale);
        };
        auto high = [&](uint32_t word) {
            return integer_format<Element>::scale_pair(word & 0x00F000F0U, traits::SIXTEENTH_OF_LIFT, scale);
        };
        return make_uint4(low(codes.x), high(codes.x), low(codes.x >> 8), high(codes.x >> 8));
    }
};

/* Calls `widen_pair(word, first of its two bytes)` for each pair of the first eight 8-bit codes. */
template <typename WidenPair> DEVICE uint4 widen_bytes(uint4 codes, WidenPair widen_pair)
{
    return make_uint4(widen_pair(codes.x, 0), widen_pair(codes.x, 2), widen_pair(codes.y, 0),
                      widen_pair(codes.y, 2));
}

template <typename Element> struct operand_format<Element, WEIGHT_INT8> : integer_format<Element> {
    DEVICE uint4 widen(uint4 codes, operand_scale scale)
    {
        return widen_bytes(codes, [&](uint32_t word, int byte) {
            uint32_t pair = permute_bytes(word ^ INT8_FLIPS, byte == 0 ? 0x4140 : 0x4342);
            return integer_format<Element>::scale_pair(pair, element_traits<Element>::LIFT, scale);
        });
    }
};

template <typename Element> struct operand_format<Element, WEIGHT_FP8> {
    using traits = element_traits<Element>;
    static constexpr float UNIT = traits::FP8_UNIT;

    DEVICE operand_scale prepare(float scale, float)
    {
        return pack_operands(Element(), scale, 0);
    }

    DEVICE uint4 widen(uint4 codes, operand_scale scale)
    {
        return widen_bytes(codes, [&](uint32_t word, int byte) {
            uint32_t sign_extended = permute_bytes(word, byte == 0 ? 0x9180 : 0xB3A2);
            uint32_t kept = 0x80008000U | 0x007F007FU << traits::FP8_SHIFT;
            return multiply_pairs(Element(), sign_extended << traits::FP8_SHIFT & kept,
                                  spread_half<0>(scale));
        });
    }
};

template <typename Element>
struct operand_format<Element, WEIGHT_MXFP8> : operand_format<Element, WEIGHT_FP8> {
};

/* The products are exact: a code has two significant bits, and a scale one or four. */
template <typename Element> struct e2m1_format {
    using traits = element_traits<Element>;
    static constexpr float UNIT = traits::E2M1_UNIT;

    DEVICE operand_scale prepare(float scale, float second_scale)
    {
        return pack_operands(Element(), scale, second_scale);
    }

    /* One multiplication makes two copies of the codes at bit PLACE of each half. The first has the exponent
     * and the mantissa where the type has them, and the second the sign. */
    template <int PLACE> DEVICE uint32_t scale_pair(uint32_t word, operand_scale scale)
    {
        constexpr int LOWEST = traits::MANTISSA_BITS - 1;
        uint32_t copies = (word & 0x000F000FU << PLACE) * (1U << (LOWEST - 1 - PLACE) | 1U << (15 - PLACE));
        return multiply_pairs(Element(), copies & (0x80008000U | 0x00070007U << LOWEST),
                              spread_half<0>(scale));
    }

    DEVICE uint4 widen(uint4 codes, operand_scale scale)
    {
        return make_uint4(scale_pair<0>(codes.x, scale), scale_pair<4>(codes.x, scale),
                          scale_pair<0>(codes.x >> 8, scale), scale_pair<4>(codes.x >> 8, scale));
    }
};

template <typename Element> struct operand_format<Element, WEIGHT_MXFP4> : e2m1_format<Element> {
};
template <typename Element> struct operand_format<Element, WEIGHT_NVFP4> : e2m1_format<Element> {
};

/* The bits of the 16-bit float that is nearest to a value from -1 to 1. */
static constexpr __host__ __device__ uint32_t nearest_bits(float value, int mantissa_bits)
{
    uint32_t exponent = (1U << (14 - mantissa_bits)) - 1;
    double size = value < 0 ? -value : value;
    if (size == 0)
        return 0;
    for (; size < 1; size *= 2)
        exponent--;
    uint32_t twice_mantissa = (uint32_t)((size - 1) * (2 << mantissa_bits));
    return (value < 0 ? 0x8000U : 0) + (exponent << mantissa_bits) + (twice_mantissa + 1) / 2;
}

/* The low or the high byte of four of NF4's values. */
static constexpr __host__ __device__ uint32_t nf4_bytes(int first_code, int byte, int mantissa_bits)
{
    const float values[FP4_CODES] = {NF4_VALUES(FP4_AS_IT_IS)};
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= (nearest_bits(values[first_code + i], mantissa_bits) >> 8 * byte & 255U) << 8 * i;
    return word;
}

/* The table lies in registers. A permutation picks among eight bytes, so two look up both halves of the
 * table, and a third chooses between them by each code's top bit. */
template <typename Element> struct operand_format<Element, WEIGHT_NF4> {
    static constexpr float UNIT = 1;

    DEVICE operand_scale prepare(float scale, float)
    {
        return pack_operands(Element(), scale, 0);
    }

    template <int BYTE> DEVICE uint32_t look_up_bytes(uint32_t places, uint32_t choices)
    {
        constexpr int BITS = element_traits<Element>::MANTISSA_BITS;
        constexpr uint32_t FROM_0 = nf4_bytes(0, BYTE, BITS), FROM_4 = nf4_bytes(4, BYTE, BITS);
        constexpr uint32_t FROM_8 = nf4_bytes(8, BYTE, BITS), FROM_12 = nf4_bytes(12, BYTE, BITS);
        return __byte_perm(__byte_perm(FROM_0, FROM_4, places), __byte_perm(FROM_8, FROM_12, places),
                           choices);
    }

    DEVICE uint2 widen_four(uint32_t places, uint32_t choices, operand_scale scale)
    {
        uint32_t low = look_up_bytes<0>(places, choices);
        uint32_t high = look_up_bytes<1>(places, choices);
        return make_uint2(multiply_pairs(Element(), __byte_perm(low, high, 0x5140), spread_half<0>(scale)),
                          multiply_pairs(Element(), __byte_perm(low, high, 0x7362), spread_half<0>(scale)));
    }

    DEVICE uint4 widen(uint4 codes, operand_scale scale)
    {
        uint32_t choices = (codes.x >> 1 & 0x44444444U) | 0x32103210U;
        uint2 first = widen_four(codes.x, choices, scale);
        uint2 second = widen_four(codes.x >> 16, choices >> 16, scale);
        return make_uint4(first.x, first.y, second.x, second.y);
    }
};
