/* What the kernels share: vector loads and stores of any dtype, reductions, and the launch. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/platform.cuh"

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr int LINE_BYTES = 128; /* of L2 */
constexpr int VECTOR = 8;       /* elements in 16 bytes of a 16-bit type */
constexpr unsigned ALL_LANES = 0xFFFFFFFFU;
constexpr float HALF_LARGEST = 65504;
constexpr float LOG2_E = 1.44269504088896340736F;

DEVICE int thread_index()
{
    return (int)threadIdx.x;
}

DEVICE int thread_count()
{
    return (int)blockDim.x;
}

DEVICE int lane_index()
{
    return (int)(threadIdx.x % WARP);
}

DEVICE int warp_index()
{
    return (int)(threadIdx.x / WARP);
}

/* Keeps a value within float16's range. A NaN stays one. */
DEVICE float saturate_half(float value)
{
    return fabsf(value) > HALF_LARGEST ? copysignf(HALF_LARGEST, value) : value;
}

/* Two elements in one register, the first in the low half. This is for operands that are known to be in
 * range. */
DEVICE uint32_t pack_operands(__nv_bfloat16, float first, float second)
{
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

DEVICE uint32_t pack_operands(__half, float first, float second)
{
    __half2_raw pair = __floats2half2_rn(first, second);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

/* The same for results, which saturate. bfloat16 has the range of float32. */
DEVICE uint32_t pack_pair(__nv_bfloat16 type, float first, float second)
{
    return pack_operands(type, first, second);
}

DEVICE uint32_t pack_pair(__half type, float first, float second)
{
    return pack_operands(type, saturate_half(first), saturate_half(second));
}

DEVICE uint32_t pack_pair(enum dtype dtype, float first, float second)
{
    return dtype == DTYPE_BFLOAT16 ? pack_pair(__nv_bfloat16(), first, second)
                                   : pack_pair(__half(), first, second);
}

template <typename Element> DEVICE uint32_t multiply_pairs(Element type, uint32_t left, uint32_t right)
{
    return multiply_add_pairs(type, left, right, 0x80008000U); /* adding -0 changes nothing */
}

/* cuBLASLt stores an infinity where our kernels saturate, so float16 saturates here too. */
DEVICE float widen(enum dtype dtype, uint32_t bits)
{
    __half_raw half;
    half.x = (unsigned short)bits;
    return dtype == DTYPE_BFLOAT16 ? __uint_as_float(bits << 16) : saturate_half(__half2float(half));
}

/* WIDTH is VECTOR, which needs 16-byte alignment, or 1. The dtype is the same for a whole launch, so its
 * branches cost a memory-bound kernel nothing and save an instantiation for each type. */
template <int WIDTH> struct floats {
    float at[WIDTH];
};

template <int WIDTH> DEVICE floats<WIDTH> load(const void *array, enum dtype dtype, int64_t index)
{
    const float *wide = (const float *)array;
    const uint16_t *narrow = (const uint16_t *)array;
    if constexpr (WIDTH == 1) {
        return {{dtype == DTYPE_FLOAT32 ? wide[index] : widen(dtype, narrow[index])}};
    } else if (dtype == DTYPE_FLOAT32) {
        float4 low = *(const float4 *)(wide + index);
        float4 high = *(const float4 *)(wide + index + 4);
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
        uint4 bits = *(const uint4 *)(narrow + index);
        return {{widen(dtype, bits.x), widen(dtype, bits.x >> 16), widen(dtype, bits.y),
                 widen(dtype, bits.y >> 16), widen(dtype, bits.z), widen(dtype, bits.z >> 16),
                 widen(dtype, bits.w), widen(dtype, bits.w >> 16)}};
    }
}

template <int WIDTH> DEVICE void store(void *array, enum dtype dtype, int64_t index, floats<WIDTH> values)
{
    float *wide = (float *)array;
    uint16_t *narrow = (uint16_t *)array;
    const float(&at)[WIDTH] = values.at;
    if constexpr (WIDTH == 1) {
        if (dtype == DTYPE_FLOAT32)
            wide[index] = at[0];
        else
            narrow[index] = (uint16_t)pack_pair(dtype, at[0], 0);
    } else if (dtype == DTYPE_FLOAT32) {
        *(float4 *)(wide + index) = make_float4(at[0], at[1], at[2], at[3]);
        *(float4 *)(wide + index + 4) = make_float4(at[4], at[5], at[6], at[7]);
    } else {
        *(uint4 *)(narrow + index) =
            make_uint4(pack_pair(dtype, at[0], at[1]), pack_pair(dtype, at[2], at[3]),
                       pack_pair(dtype, at[4], at[5]), pack_pair(dtype, at[6], at[7]));
    }
}

DEVICE float activate(enum activation activation, float value)
{
    activation_terms terms = activation_terms_of(activation);
    return value / (1.0F + expf(-value * (terms.linear + terms.cubic * value * value)));
}

/* `limit` is a weight's `gate_limit`. A NaN stays one. */
template <int WIDTH>
DEVICE floats<WIDTH> gate(enum activation activation, float limit, floats<WIDTH> gates, floats<WIDTH> up)
{
    if (limit > 0) {
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            gates.at[i] = gates.at[i] > limit ? limit : gates.at[i];
            up.at[i] = fabsf(up.at[i]) > limit ? copysignf(limit, up.at[i]) : up.at[i];
        }
    }
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        up.at[i] *= activate(activation, gates.at[i]);
    return up;
}

template <int WIDTH>
DEVICE floats<WIDTH> gate(const weight_shape &shape, floats<WIDTH> gates, floats<WIDTH> up)
{
    return gate(shape.activation, shape.gate_limit, gates, up);
}

/* Adds `count` vectors that lie `stride` apart, first to last. */
template <int WIDTH> DEVICE floats<WIDTH> add_terms(const float *terms, int64_t stride, int count)
{
    floats<WIDTH> sum = load<WIDTH>(terms, DTYPE_FLOAT32, 0);
    for (int index = 1; index < count; index++) {
        floats<WIDTH> term = load<WIDTH>(terms, DTYPE_FLOAT32, index * stride);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            sum.at[i] += term.at[i];
    }
    return sum;
}

DEVICE float soft_cap(float value, float cap)
{
    return cap * tanhf(value / cap);
}

struct add {
    template <typename Value> __device__ Value operator()(Value left, Value right) const
    {
        return left + right;
    }
};

struct larger {
    template <typename Value> __device__ Value operator()(Value left, Value right) const
    {
        return left > right ? left : right;
    }
};

/* Combines each aligned group of LANES lanes; all of them get the result. */
template <int LANES, typename Value, typename Combine> DEVICE Value warp_reduce(Value value, Combine combine)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* The start of the shared memory of any kernel that calls `block_reduce`. */
struct reduce_scratch {
    unsigned long long warps[MAX_THREADS / WARP];
};

/* Every thread calls it and gets the result. It is also a barrier. */
template <typename Value, typename Combine> DEVICE Value block_reduce(Value value, Combine combine)
{
    Value *warps = (Value *)shared_memory();
    value = warp_reduce<WARP>(value, combine);
    if (lane_index() == 0)
        warps[warp_index()] = value;
    __syncthreads(); /* every warp's value is there */
    value = warps[0];
    for (int warp = 1; warp < thread_count() / WARP; warp++)
        value = combine(value, warps[warp]);
    __syncthreads();
    return value;
}

/* Whether rows of `width` elements that start at these addresses can be moved as vectors. */
template <typename... Pointers> static bool fits_vectors(int64_t width, Pointers... pointers)
{
    return width % VECTOR == 0 && (((uintptr_t)pointers % 16 == 0) && ...);
}

static inline bool rows_fit_vectors(head_rows rows)
{
    return fits_vectors(rows.row_stride, rows.values) && fits_vectors(rows.head_stride);
}

DEVICE int64_t head_offset(head_rows rows, int64_t row, int64_t head)
{
    return row * rows.row_stride + head * rows.head_stride;
}

/* Whole warps, enough for one item each if a block can have so many. */
static inline int threads_for(int items, int limit = MAX_THREADS)
{
    return MIN(ROUND_UP(MAX(items, 1), WARP), limit);
}

/* An empty grid launches nothing. */
template <typename Arguments>
static cudaError_t launch(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes,
                          launch_queue queue, const Arguments &arguments)
{
    if (grid.x == 0 || grid.y == 0)
        return cudaSuccess;
    if (shared_bytes > 48 * KIB) {
        cudaError_t status = cudaFuncSetAttribute(
            (const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes);
        if (status != cudaSuccess)
            return status;
    }
    return enqueue_kernel(kernel, grid, threads, shared_bytes, queue, arguments);
}
