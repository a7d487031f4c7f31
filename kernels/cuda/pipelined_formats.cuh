/* How the pipelined product turns codes into tensor-core operands, two at a time and in registers. A new
 * weight format is one more specialization of `operand_format`.
 *
 * An operand is the weight rounded once to the activations' type, provided that this type holds its scale. It
 * holds those that are made at load, and a checkpoint's own 16-bit ones. A float32 scale is rounded first.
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
};

template <> struct element_traits<__half> {
    static constexpr uint32_t LIFT = 0x78007800U, SIXTEENTH_OF_LIFT = 0x68006800U;
    static constexpr float UNIT = 0x1p-9F;
    static constexpr int FP8_SHIFT = 7;
    static constexpr float FP8_UNIT = 0x1p-8F;
};

/* A group's scale and zero as a format wants them: a factor in the low half, and an offset in the high one.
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
