/* Makes one `struct cpu_kernels` from the vector operations that the including file defined:
 *
 *   KERNELS, KERNELS_NAME      the table's symbol and name
 *   vector, LANES              a register of float32
 *   WIDE_TILE_ROWS             the most rows for which four vectors of sums each fit in registers
 *   vector_load, _store, _all, _add, _subtract, _multiply, _divide, _fma, and the 16-bit loads and stores
 *   vector_max(a, b)           b where a is NaN
 *   vector_bits_to_exponent    each lane's bits, shifted left by 23
 *   vector_at_least            one bit per lane */
#pragma once

#include "kernels/cpu/simd/attend.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/rows.h"

const struct cpu_kernels KERNELS = {
    .name = KERNELS_NAME,
    .panel_width = 2 * LANES,
    .multiply = {[DTYPE_FLOAT32] = multiply_float32,
                 [DTYPE_FLOAT16] = multiply_float16,
                 [DTYPE_BFLOAT16] = multiply_bfloat16},
#ifdef HAS_BFLOAT16_DOT
    .multiply_rounded = multiply_rounded,
    .round_input = to_bfloat16,
#endif
    .attend = {[DTYPE_FLOAT32] = attend_float32, [DTYPE_FLOAT16] = attend_float16},
    .add_and_normalize = add_and_normalize,
    .gate = gate_row,
    .to_float16 = to_float16,
    .largest = largest,
    .sum_exponentials = sum_exponentials,
    .find_at_least = find_at_least,
};
