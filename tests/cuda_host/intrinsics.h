/* Included ahead of each .cu file when the host compiler builds it: CUDA's built-ins, and the twins of the
 * wrappers in kernels/cuda/platform.cuh. The types and conversions are NVIDIA's own. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#include "kernels/cuda/kernels.h"
#include "tests/cuda_host/harness.h"

#define DEVICE static inline
#define UNROLL
#define UNROLL_BY(count)
#define __launch_bounds__(...)
/* The harness could neither poison nor bound a static shared variable. */
#undef __shared__
#define __shared__ use_shared_memory_from_platform_cuh_instead

using std::isnan;

extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

namespace harness
{

/* Runs once all 32 lanes have arrived from the same `line`, with each lane's operands. */
using warp_instruction = void (*)(void *const *operands);
void converge_warp(warp_instruction instruction, void *operands, unsigned mask, int line);

struct shuffle_operands {
    uint64_t value;
    uint64_t result;
    int distance;
};
void shuffle_xor(void *const *operands);
void reduce_max(void *const *operands); /* also of `shuffle_operands` */

struct load_operands {
    uint32_t *fragments;
    const void *row;
};
template <bool TRANSPOSED> void ldmatrix(void *const *operands);

struct mma_operands {
    float *sums;
    const uint32_t *a;
    uint32_t b[2];
};
template <bool BFLOAT16> void mma_sync(void *const *operands);

template <bool BFLOAT16> uint32_t fma_pairs(uint32_t left, uint32_t right, uint32_t term);

void finish_copies(size_t groups_left);
cudaError_t enqueue_grid(const void *kernel, std::function<void()> call, dim3 grid, int threads,
                         size_t shared_bytes, launch_queue queue);

} // namespace harness

void __syncthreads(int line = __builtin_LINE());

DEVICE void __syncwarp(unsigned mask = ~0U, int line = __builtin_LINE())
{
    harness::converge_warp(nullptr, nullptr, mask, line);
}

template <typename Value>
DEVICE Value __shfl_xor_sync(unsigned mask, Value value, int distance, int line = __builtin_LINE())
{
    harness::shuffle_operands operands = {0, 0, distance};
    memcpy(&operands.value, &value, sizeof value);
    harness::converge_warp(harness::shuffle_xor, &operands, mask, line);
    memcpy(&value, &operands.result, sizeof value);
    return value;
}

DEVICE uint32_t __reduce_max_sync(unsigned mask, uint32_t value, int line = __builtin_LINE())
{
    harness::shuffle_operands operands = {value, 0, 0};
    harness::converge_warp(harness::reduce_max, &operands, mask, line);
    return (uint32_t)operands.result;
}

DEVICE uint32_t atomicAdd(uint32_t *target, uint32_t value)
{
    return std::exchange(*target, *target + value);
}

DEVICE int atomicMax(int *target, int value)
{
    return std::exchange(*target, MAX(*target, value));
}

/* Only here can a NaN's bits become a rank or an index, so here it becomes the NaN that a GPU would have
 * made. */
DEVICE uint32_t __float_as_uint(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return std::isnan(value) ? harness::GPU_NAN : bits;
}

DEVICE void __nanosleep(unsigned)
{
}

DEVICE float __uint_as_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void *shared_memory();
void await_earlier_kernels();
void prefetch(const void *source);
void copy_async(void *target, const void *source, bool wanted);
void copy_async_short(void *target, const void *source, bool wanted);
void copy_async_commit();

template <int PENDING> DEVICE void copy_async_wait()
{
    harness::finish_copies(PENDING);
}

DEVICE void load_matrices(uint32_t (&fragments)[4], const void *row, int line = __builtin_LINE())
{
    harness::load_operands operands = {fragments, row};
    harness::converge_warp(harness::ldmatrix<false>, &operands, ~0U, line);
}

DEVICE void load_matrices_transposed(uint32_t (&fragments)[4], const void *row, int line = __builtin_LINE())
{
    harness::load_operands operands = {fragments, row};
    harness::converge_warp(harness::ldmatrix<true>, &operands, ~0U, line);
}

template <typename Element>
DEVICE void mma(Element, float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                int line = __builtin_LINE())
{
    harness::mma_operands operands = {sums, a, {b_low, b_high}};
    harness::converge_warp(harness::mma_sync<std::is_same_v<Element, __nv_bfloat16>>, &operands, ~0U, line);
}

template <typename Element>
DEVICE uint32_t multiply_add_pairs(Element, uint32_t left, uint32_t right, uint32_t term)
{
    return harness::fma_pairs<std::is_same_v<Element, __nv_bfloat16>>(left, right, term);
}

template <int HALF> DEVICE uint32_t spread_half(uint32_t pair)
{
    return (pair >> 16 * HALF & 0xFFFFU) * 0x10001U;
}

DEVICE uint32_t permute_bytes(uint32_t word, uint32_t selector)
{
    uint32_t result = 0;
    for (int place = 0; place < 4; place++) {
        uint32_t digit = selector >> 4 * place;
        uint32_t byte = digit & 4 ? 0 : word >> 8 * (digit & 3) & 255;
        result |= (digit & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
    }
    return result;
}

DEVICE uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector)
{
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int place = 0; place < 4; place++)
        result |= (uint32_t)(bytes >> 8 * (selector >> 4 * place & 7) & 255) << 8 * place;
    return result;
}

DEVICE uint32_t __umulhi(uint32_t left, uint32_t right)
{
    return (uint32_t)((uint64_t)left * right >> 32);
}

DEVICE uint4 load_streaming(const void *source)
{
    return *(const uint4 *)source;
}

DEVICE float __fdividef(float dividend, float divisor)
{
    return dividend / divisor;
}

DEVICE float fast_exp2(float power)
{
    return power < -126 ? 0 : exp2f(power);
}

template <typename Arguments>
static cudaError_t enqueue_kernel(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes,
                                  launch_queue queue, Arguments arguments)
{
    static_assert(std::is_trivially_copyable_v<Arguments> && sizeof(Arguments) <= 4096);
    return harness::enqueue_grid((const void *)kernel, [=] { kernel(arguments); }, grid, threads,
                                 shared_bytes, queue);
}
