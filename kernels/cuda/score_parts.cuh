/* Adds up scores whose columns several warps share. `Tiling` is the block's shared memory, and has
 * `score_parts`, [warps with different rows, COLUMN_WARPS, KEYS / 8, WARP]. */
#pragma once

#include "kernels/cuda/device.cuh"

template <typename Tiling>
DEVICE void offer_scores(Tiling &shared, const float (&scores)[Tiling::KEYS / 8][4])
{
    auto &mine = shared.score_parts[warp_index() / Tiling::COLUMN_WARPS][warp_index() % Tiling::COLUMN_WARPS];
    UNROLL
    for (int i = 0; i < Tiling::KEYS / 8; i++)
        mine[i][lane_index()] = make_float4(scores[i][0], scores[i][1], scores[i][2], scores[i][3]);
}

/* After a barrier. The warps of a row add in the same order, so their softmaxes agree. */
template <typename Tiling> DEVICE void join_scores(const Tiling &shared, float (&scores)[Tiling::KEYS / 8][4])
{
    const auto &parts = shared.score_parts[warp_index() / Tiling::COLUMN_WARPS];
    UNROLL
    for (int i = 0; i < Tiling::KEYS / 8; i++) {
        float4 sum = parts[0][i][lane_index()];
        UNROLL
        for (int warp = 1; warp < Tiling::COLUMN_WARPS; warp++) {
            float4 part = parts[warp][i][lane_index()];
            sum = make_float4(sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w);
        }
        scores[i][0] = sum.x, scores[i][1] = sum.y, scores[i][2] = sum.z, scores[i][3] = sum.w;
    }
}
