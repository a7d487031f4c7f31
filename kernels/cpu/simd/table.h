/* Makes one `struct cpu_kernels` from the vector operations that the including file defined:
 *
 *   KERNELS                    the table's symbol
 *   vector, LANES              a register of float32
 *   WIDE_TILE_ROWS             the most rows for which four vectors of sums each fit in registers
 *   WIDENING_TAKES_TURNS       whether widening a 16-bit weight occupies a unit that could multiply
 *   vector_load, _store, _all, _add, _subtract, _multiply, _divide, _fma, and the 16-bit loads and stores
 *   vector_load_bits           (bytes >> shift) & mask
 *   vector_look_up             table[(bytes >> shift) & 15]
 *   vector_load_e8m0           bytes as exponents, of which the lowest gives 0
 *   vector_load_fp8            FP8 codes moved into float16's places, and so divided by FP8_LOAD_DIVISOR
 *   vector_load_fp8_pair       two vectors of them
 *   vector_max(a, b)           b where a is NaN
 *   vector_bits_to_exponent    each lane's bits, shifted left by 23
 *   vector_at_least            one bit per lane */
#pragma once

#include "kernels/cpu/simd/attend.h"
#include "kernels/cpu/simd/attend_whole.h"
#include "kernels/cpu/simd/entries.h"
#include "kernels/cpu/simd/lora.h"
#include "kernels/cpu/simd/multiply.h"
#include "kernels/cpu/simd/multiply_coded.h"
#include "kernels/cpu/simd/recur.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/exact.h"

#define DEFINE_MULTIPLY(function, word)                 \
    static void function(const struct product *product) \
    {                                                   \
        multiply(word, product);                        \
    }

DEFINE_MULTIPLY(multiply_float32, WORD_FLOAT32)
DEFINE_MULTIPLY(multiply_float16, WORD_FLOAT16)
DEFINE_MULTIPLY(multiply_bfloat16, WORD_BFLOAT16)

/* The compiler vectorizes this loop. */
static void add_grid_units(double *restrict totals, const float *restrict sums, size_t count)
{
    for (size_t i = 0; i < count; i++)
        totals[i] += exact_grid_units(sums[i]);
}

#define MATRIX_KERNEL(function)                                                  \
    {                                                                            \
        .multiply = (function), .panel_width = 2 * LANES, .tile_rows = TILE_ROWS \
    }

const struct cpu_kernels KERNELS = {
    .matrix = {[DTYPE_FLOAT32] = MATRIX_KERNEL(multiply_float32),
               [DTYPE_FLOAT16] = MATRIX_KERNEL(multiply_float16),
               [DTYPE_BFLOAT16] = MATRIX_KERNEL(multiply_bfloat16)},
    .coded = {[WEIGHT_INT8] = MATRIX_KERNEL(multiply_coded_int8),
              [WEIGHT_INT4] = MATRIX_KERNEL(multiply_coded_int4),
              [WEIGHT_FP8] = MATRIX_KERNEL(multiply_coded_fp8),
              [WEIGHT_MXFP4] = MATRIX_KERNEL(multiply_coded_mxfp4),
              [WEIGHT_NVFP4] = MATRIX_KERNEL(multiply_coded_nvfp4),
              [WEIGHT_NF4] = MATRIX_KERNEL(multiply_coded_nf4),
              [WEIGHT_MXFP8] = MATRIX_KERNEL(multiply_coded_mxfp8)},
    .attend = {[DTYPE_FLOAT32] = attend_float32, [DTYPE_FLOAT16] = attend_float16, [DTYPE_FP8] = attend_fp8},
    .merge_span = merge_span,
    .attend_whole = attend_whole,
    .widen = widen_entry,
    .score_keys = score_keys,
    .weigh = weigh_queries,
    .fold_gated = fold_gated,
    .combine = combine_rows,
    .convolve = convolve,
    .scan = scan_head,
    .shrink = lora_shrink,
    .expand = lora_expand,
    .add_and_normalize = add_and_normalize,
    .normalize = normalize_row,
    .sum_of_squares = sum_of_squares,
    .subtract_mean = subtract_mean,
    .add = add_row,
    .gate = gate_row,
    .activate = activate_row,
    .cap = cap_row,
    .add_grid_units = add_grid_units,
    .to_float16 = to_float16,
    .largest = largest,
    .sum_exponentials = sum_exponentials,
    .find_at_least = find_at_least,
    .bound_scores = bound_scores,
};
