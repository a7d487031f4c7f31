/* Everything that only nvcc can compile: one wrapper for each PTX instruction, the block's shared memory, and
 * the launch itself. These alone have twins in tests/cuda_host/; the rest of this folder runs there as it is.
 */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#include "kernels/cuda/kernels.h"

#ifdef __CUDACC__

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll(count))

DEVICE void *shared_memory()
{
    extern __shared__ uint4 dynamic_shared[];
    return dynamic_shared;
}

/* Waits until the kernel before this one has ended and its writes are visible, and then lets the next one
 * start. A kernel that ended without waiting would let the next overtake all before it. */
DEVICE void await_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Starts moving a line into L2, which all multiprocessors see alike. So this alone may come before the wait.
 */
DEVICE void prefetch(const void *source)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts copying 16 bytes into shared memory, and has L2 fetch their whole line. Unless `wanted` it writes
 * zeros, and does not read `source`. */
DEVICE void copy_async(void *target, const void *source, bool wanted)
{
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0)
                 : "memory");
}

/* The same for 8 bytes. */
DEVICE void copy_async_short(void *target, const void *source, bool wanted)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(target)),
                 "l"(__cvta_generic_to_global(source)), "r"(wanted ? 8 : 0)
                 : "memory");
}

DEVICE void copy_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING> DEVICE void copy_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Four 8 x 8 matrices of 16-bit elements. Lane l gives row l % 8 of matrix l / 8. */
DEVICE void load_matrices(uint32_t (&fragments)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&fragments)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* sums[16, 8] += a[16, 16] x b[16, 8]. The first argument only selects the element type. */
DEVICE void mma(__nv_bfloat16, float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

DEVICE void mma(__half, float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

/* Arithmetic on two elements in a register. It rounds once, and keeps subnormal numbers. */
DEVICE uint32_t multiply_add_pairs(__nv_bfloat16, uint32_t left, uint32_t right, uint32_t term)
{
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(term) : "r"(left), "r"(right));
    return term;
}

DEVICE uint32_t multiply_add_pairs(__half, uint32_t left, uint32_t right, uint32_t term)
{
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(term) : "r"(left), "r"(right));
    return term;
}

/* One half of a register in both halves, which costs the arithmetic above no instruction. */
template <int HALF> DEVICE uint32_t spread_half(uint32_t pair)
{
    if constexpr (HALF == 0)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    else
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    return pair;
}

/* Each of the selector's four digits gives one byte: 0 to 3 that of `word`, 4 a zero, and 8 to 11 the sign of
 * byte 0 to 3 in all its bits. */
DEVICE uint32_t permute_bytes(uint32_t word, uint32_t selector)
{
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
    return word;
}

/* 16 bytes that no running kernel writes and that are read once, so they should displace nothing from L1. */
DEVICE uint4 load_streaming(const void *source)
{
    uint4 bits;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(__cvta_generic_to_global(source)));
    return bits;
}

DEVICE float fast_exp2(float power)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

template <typename Arguments>
static cudaError_t enqueue_kernel(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes,
                                  launch_queue queue, Arguments arguments)
{
    void *addresses[] = {&arguments};
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid,         dim3(threads), shared_bytes,
                                 queue.stream, &overlap,      queue.overlaps ? 1U : 0U};
    return cudaLaunchKernelExC(&config, (const void *)kernel, addresses);
}

#endif
