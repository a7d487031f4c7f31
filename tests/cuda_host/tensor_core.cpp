/* The twins of `ldmatrix` and `mma.sync`, computed for a whole warp at once, and of the arithmetic on their
 * operands. */
#include "tests/cuda_host/fragments.h"
#include "tests/cuda_host/harness.h"
#include "tests/cuda_host/intrinsics.h"

namespace harness
{

constexpr int LANES = 32;

template <bool TRANSPOSED> void ldmatrix(void *const *operands)
{
    uint16_t rows[LANES][8];
    for (int lane = 0; lane < LANES; lane++) {
        const void *row = ((const load_operands *)operands[lane])->row;
        REQUIRE((uintptr_t)row % 16 == 0, "ldmatrix is misaligned");
        REQUIRE(is_shared(row, 16), "ldmatrix overruns shared memory");
        memcpy(rows[lane], row, 16);
    }
    for (int lane = 0; lane < LANES; lane++) {
        uint16_t elements[8];
        for (int i = 0; i < 8; i++) {
            place at = place_in_loaded(lane, i, TRANSPOSED);
            elements[i] = rows[at.row][at.column];
        }
        memcpy(((const load_operands *)operands[lane])->fragments, elements, sizeof elements);
    }
}

template <bool BFLOAT16> static float element_of(const uint32_t *registers, int element)
{
    uint32_t bits = registers[element / 2] >> (element % 2 * 16);
    return BFLOAT16 ? __uint_as_float(bits << 16) : widen_float16((uint16_t)bits);
}

template <bool BFLOAT16> void mma_sync(void *const *operands)
{
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < LANES; lane++) {
        const auto *mine = (const mma_operands *)operands[lane];
        for (int i = 0; i < 8; i++)
            a[place_in_a(lane, i).row][place_in_a(lane, i).column] = element_of<BFLOAT16>(mine->a, i);
        for (int i = 0; i < 4; i++)
            b[place_in_b(lane, i).row][place_in_b(lane, i).column] = element_of<BFLOAT16>(mine->b, i);
    }

    using four = float __attribute__((vector_size(16), aligned(4), may_alias));
    float product[16][8];
    for (int row = 0; row < 16; row++) {
        four left = {};
        four right = {};
        for (int k = 0; k < 16; k++) {
            left += a[row][k] * *(const four *)&b[k][0];
            right += a[row][k] * *(const four *)&b[k][4];
        }
        *(four *)&product[row][0] = left;
        *(four *)&product[row][4] = right;
    }
    for (int lane = 0; lane < LANES; lane++) {
        float *sums = ((const mma_operands *)operands[lane])->sums;
        for (int i = 0; i < 4; i++) {
            sums[i] += product[place_in_sums(lane, i).row][place_in_sums(lane, i).column];
            sums[i] = std::isnan(sums[i]) ? __uint_as_float(GPU_NAN) : sums[i];
        }
    }
}

/* float32 holds the product of two elements, and so rounds twice only with a term that is far smaller or
 * larger. */
template <bool BFLOAT16> uint32_t fma_pairs(uint32_t left, uint32_t right, uint32_t term)
{
    uint16_t results[2];
    for (int i = 0; i < 2; i++) {
        float exact =
            element_of<BFLOAT16>(&left, i) * element_of<BFLOAT16>(&right, i) + element_of<BFLOAT16>(&term, i);
        results[i] =
            BFLOAT16 ? __nv_bfloat16_raw(__float2bfloat16_rn(exact)).x : __half_raw(__float2half_rn(exact)).x;
    }
    return results[0] | (uint32_t)results[1] << 16;
}

template uint32_t fma_pairs<false>(uint32_t, uint32_t, uint32_t);
template uint32_t fma_pairs<true>(uint32_t, uint32_t, uint32_t);
template void ldmatrix<false>(void *const *);
template void ldmatrix<true>(void *const *);
template void mma_sync<false>(void *const *);
template void mma_sync<true>(void *const *);

} // namespace harness
