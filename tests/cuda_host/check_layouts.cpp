/* Compares the harness's fragment layouts with those of NVIDIA's CuTe, so that the kernels and their twins
 * cannot share one misreading of the PTX manual. */
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include <cstdio>

#include "tests/cuda_host/fragments.h"

using namespace harness;

/* CuTe numbers A as (m, k), B as (n, k) and the sums as (m, n), the first coordinate running fastest. */
template <typename Instruction> static int mma_mismatches()
{
    using traits = cute::MMA_Traits<Instruction>;
    int count = 0;
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 8; i++)
            count += typename traits::ALayout()(lane, i) !=
                     place_in_a(lane, i).row + 16 * place_in_a(lane, i).column;
        for (int i = 0; i < 4; i++) {
            count += typename traits::BLayout()(lane, i) !=
                     place_in_b(lane, i).column + 8 * place_in_b(lane, i).row;
            count += typename traits::CLayout()(lane, i) !=
                     place_in_sums(lane, i).row + 16 * place_in_sums(lane, i).column;
        }
    }
    return count;
}

/* A copy's two layouts map (lane, bit) to the same numbering of all the bits that are moved. */
template <typename Instruction> static int ldmatrix_mismatches(bool transposed)
{
    using traits = cute::Copy_Traits<Instruction>;
    int count = 0;
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 8; i++) {
            place source = place_in_loaded(lane, i, transposed);
            count += typename traits::DstLayout()(lane, 16 * i) !=
                     typename traits::SrcLayout()(source.row, 16 * source.column);
        }
    }
    return count;
}

int main()
{
    const struct {
        const char *instruction;
        int mismatches;
    } results[] = {
        {"mma for bfloat16", mma_mismatches<cute::SM80_16x8x16_F32BF16BF16F32_TN>()},
        {"mma for float16", mma_mismatches<cute::SM80_16x8x16_F32F16F16F32_TN>()},
        {"ldmatrix", ldmatrix_mismatches<cute::SM75_U32x4_LDSM_N>(false)},
        {"ldmatrix.trans", ldmatrix_mismatches<cute::SM75_U16x8_LDSM_T>(true)},
    };
    bool all_match = true;
    for (auto [instruction, mismatches] : results) {
        printf("%s: %d elements differ from CuTe's layout\n", instruction, mismatches);
        all_match = all_match && mismatches == 0;
    }
    return all_match ? 0 : 1;
}
