/* Sums over some neighbouring lanes of a warp. Every lane of the warp calls these. */
#pragma once

#include "kernels/cuda/device.cuh"

/* The least power of two that gives each item a lane, but at most a warp. */
static inline __host__ __device__ int lanes_for(int items)
{
    int lanes = 1;
    while (lanes < MIN(items, WARP))
        lanes *= 2;
    return lanes;
}

/* `warp_reduce`, for a number of lanes that is not known when compiling. */
template <typename Value, typename Combine> DEVICE Value lanes_reduce(int lanes, Value value, Combine combine)
{
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <typename Value> struct prefix_sum {
    Value before; /* of the lower lanes */
    Value total;
};

/* Within each aligned group of LANES lanes. */
template <int LANES, typename Value> DEVICE prefix_sum<Value> warp_prefix(Value value)
{
    prefix_sum<Value> sums = {0, value};
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2) {
        Value other = __shfl_xor_sync(ALL_LANES, sums.total, distance);
        sums.before += lane_index() & distance ? other : 0;
        sums.total += other;
    }
    return sums;
}

/* The same over a block, whose shared memory starts with a `reduce_scratch`. A barrier must follow before
 * that is used again. */
template <typename Value> DEVICE prefix_sum<Value> block_prefix(Value value)
{
    auto *warps = (Value *)shared_memory();
    prefix_sum<Value> own = warp_prefix<WARP>(value);
    if (lane_index() == 0)
        warps[warp_index()] = own.total;
    __syncthreads();
    Value of_warp = lane_index() < thread_count() / WARP ? warps[lane_index()] : 0;
    return {own.before + warp_reduce<WARP>(lane_index() < warp_index() ? of_warp : 0, add()),
            warp_reduce<WARP>(of_warp, add())};
}

template <int WIDTH> DEVICE float sum_of_squares(floats<WIDTH> values)
{
    float sum = 0;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        sum = fmaf(values.at[i], values.at[i], sum);
    return sum;
}

template <int WIDTH> DEVICE floats<WIDTH> multiplied(floats<WIDTH> values, float factor, floats<WIDTH> scales)
{
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        values.at[i] = values.at[i] * factor * scales.at[i];
    return values;
}
