/* Which element of a matrix each lane holds in `mma.m16n8k16` and `ldmatrix`, as the PTX manual gives it. The
 * twins in tensor_core.cpp use nothing else, and check_layouts.cpp compares these with CuTe's. */
#pragma once

namespace harness
{

struct place {
    int row;
    int column;
};

/* Two 16-bit elements share a register, the even one in its low half. */

constexpr place place_in_a(int lane, int element) /* [16, 16] */
{
    return {lane / 4 + element / 2 % 2 * 8, lane % 4 * 2 + element % 2 + element / 4 * 8};
}

constexpr place place_in_b(int lane, int element) /* [16, 8] */
{
    return {lane % 4 * 2 + element % 2 + element / 2 * 8, lane / 4};
}

constexpr place place_in_sums(int lane, int element) /* [16, 8] */
{
    return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
}

/* The row is the lane that gave its address. */
constexpr place place_in_loaded(int lane, int element, bool transposed)
{
    int first_row = element / 2 * 8;
    int pair = lane % 4 * 2 + element % 2;
    return transposed ? place{first_row + pair, lane / 4} : place{first_row + lane / 4, pair};
}

} // namespace harness
