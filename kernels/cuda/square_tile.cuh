/* Tiles of 16 x 16 on the tensor cores, as one warp holds them.
 *
 * In a 16 x 8 accumulator, lane l holds columns 2 * (l % 4) and the next, of row l / 4 (elements 0 and 1) and
 * of row l / 4 + 8 (elements 2 and 3). Two accumulators side by side are laid out as one operand. */
#pragma once

#include <type_traits>

#include "kernels/cuda/device.cuh"

constexpr int MMA_ROWS = 16;

template <typename Element>
constexpr enum dtype DTYPE_OF = std::is_same_v<Element, __half> ? DTYPE_FLOAT16 : DTYPE_BFLOAT16;

/* A row in shared memory. The padding puts the eight rows that `ldmatrix` reads in different banks. */
template <int SIZE> struct alignas(16) padded_row {
    uint16_t at[SIZE + VECTOR];
};

/* A lane has eight elements of a tile. */

struct square_sums {
    float halves[2][4];

    __device__ __forceinline__ float &operator[](int element)
    {
        return halves[element / 4][element % 4];
    }
};

struct square_operand {
    uint32_t pairs[4];
};

DEVICE int square_row(int element)
{
    return element / 2 % 2 * 8 + lane_index() / 4;
}

DEVICE int square_column(int element)
{
    return element / 4 * 8 + lane_index() % 4 * 2 + element % 2;
}

/* The 16 columns from `column` on. */
template <int SIZE> DEVICE square_operand load_square(const padded_row<SIZE> *rows, int column)
{
    square_operand tile;
    load_matrices(tile.pairs, &rows[lane_index() % 16].at[column + lane_index() / 16 * 8]);
    return tile;
}

template <int SIZE> DEVICE square_operand load_square_transposed(const padded_row<SIZE> *rows, int column)
{
    square_operand tile;
    int lane = lane_index();
    load_matrices_transposed(tile.pairs, &rows[lane / 16 * 8 + lane % 8].at[column + lane / 8 % 2 * 8]);
    return tile;
}

DEVICE square_operand square_from_bits(uint4 bits)
{
    return {{bits.x, bits.y, bits.z, bits.w}};
}

DEVICE uint4 bits_of_square(square_operand tile)
{
    return make_uint4(tile.pairs[0], tile.pairs[1], tile.pairs[2], tile.pairs[3]);
}

template <typename Element> DEVICE square_operand narrow_square(square_sums sums)
{
    square_operand tile;
    UNROLL
    for (int i = 0; i < 4; i++)
        tile.pairs[i] = pack_pair(Element(), sums[2 * i], sums[2 * i + 1]);
    return tile;
}

template <typename Element> DEVICE square_sums widen_square(square_operand tile)
{
    square_sums sums;
    UNROLL
    for (int i = 0; i < 8; i++)
        sums[i] = widen(DTYPE_OF<Element>, tile.pairs[i / 2] >> i % 2 * 16);
    return sums;
}

/* What `narrow_square` has lost of `sums`. A second product with it makes up for that rounding. */
template <typename Element> DEVICE square_operand narrow_remainder(square_sums sums, square_operand rounded)
{
    square_sums kept = widen_square<Element>(rounded);
    UNROLL
    for (int i = 0; i < 8; i++)
        sums[i] -= kept[i];
    return narrow_square<Element>(sums);
}

/* sums += left x right^T */
template <typename Element>
DEVICE void add_product(square_sums &sums, square_operand left, square_operand right)
{
    mma(Element(), sums.halves[0], left.pairs, right.pairs[0], right.pairs[2]);
    mma(Element(), sums.halves[1], left.pairs, right.pairs[1], right.pairs[3]);
}
