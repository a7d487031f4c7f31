/* Sends rows to their experts and back. A pair is one row with one of its experts: pair p belongs to row
 * p / per_token. The host never learns the routing, so a graph of these launches serves any batch. */
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/ranking.cuh"

constexpr int ROUTE_WARPS = 4;
constexpr int MOST_FUSED_ROWS = MAX_THREADS / WARP;

/* Orders logits as their bits, and equal ones by the lower expert. A NaN, whatever its bits, counts as
 * infinity, so that no key is 0 or UINT64_MAX and every round finds an expert. Its row's shares are then
 * NaNs. */
DEVICE uint64_t rank_key(float logit, int expert)
{
    return make_rank(isnan(logit) ? INFINITY : logit, expert);
}

/* A warp takes a row. Each round finds the best expert below the last one found. */
DEVICE void choose_experts(const routing_arguments &call, int64_t row)
{
    float *logits = call.logits + row * call.routing.experts;
    for (int expert = lane_index(); call.splits > 1 && expert < call.routing.experts; expert += WARP)
        logits[expert] =
            add_terms<1>(logits + expert, (int64_t)call.rows * call.routing.experts, call.splits).at[0];
    __syncwarp();
    int32_t *chosen = call.chosen + row * call.routing.per_token;
    float peak = 0;
    float total = 0;
    uint64_t ceiling = UINT64_MAX;
    for (int place = 0; place < call.routing.per_token; place++) {
        uint64_t best = 0;
        for (int expert = lane_index(); expert < call.routing.experts; expert += WARP) {
            uint64_t key = rank_key(logits[expert], expert);
            best = key < ceiling && key > best ? key : best;
        }
        ceiling = warp_reduce<WARP>(best, larger());
        int expert = rank_token(ceiling);
        peak = place == 0 ? logits[expert] : peak;
        total += expf(logits[expert] - peak);
        if (lane_index() == place % WARP)
            chosen[place] = expert;
    }
    if (!call.routing.renormalize) {
        total = 0;
        for (int expert = lane_index(); expert < call.routing.experts; expert += WARP)
            total += expf(logits[expert] - peak);
        total = warp_reduce<WARP>(total, add());
    }
    for (int place = lane_index(); place < call.routing.per_token; place += WARP)
        call.shares[row * call.routing.per_token + place] = expf(logits[chosen[place]] - peak) / total;
}

/* One block sorts the pairs by expert, and cuts each expert's into tiles. Their order within an expert
 * varies, which changes no result. */
DEVICE void group_pairs(const routing_arguments &call)
{
    int experts = call.routing.experts;
    int pairs = call.rows * call.routing.per_token;
    int tile_pairs = call.tile_pairs;
    auto *counts = (uint32_t *)shared_memory();
    uint32_t *next_places = counts + experts;
    for (int expert = thread_index(); expert < experts; expert += thread_count())
        counts[expert] = 0;
    for (int tile = thread_index(); tile < expert_most_tiles(pairs, experts, tile_pairs);
         tile += thread_count())
        call.tiles[tile] = {};
    __syncthreads();
    for (int pair = thread_index(); pair < pairs; pair += thread_count())
        atomicAdd(&counts[call.chosen[pair]], 1U);
    __syncthreads();

    for (int expert = thread_index(); expert < experts; expert += thread_count()) {
        int first = 0;
        int tile = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            first += (int)counts[earlier];
            tile += DIVIDE_UP((int)counts[earlier], tile_pairs);
        }
        next_places[expert] = first;
        for (int done = 0; done < (int)counts[expert]; done += tile_pairs)
            call.tiles[tile++] = {expert, {first + done, MIN((int)counts[expert] - done, tile_pairs)}};
    }
    __syncthreads();
    for (int pair = thread_index(); pair < pairs; pair += thread_count())
        call.order[atomicAdd(&next_places[call.chosen[pair]], 1U)] = pair;
}

static __global__ void choose_experts_kernel(routing_arguments call)
{
    await_earlier_kernels();
    int64_t row = (int64_t)blockIdx.x * ROUTE_WARPS + warp_index();
    if (row < call.rows)
        choose_experts(call, row);
}

template <bool CHOOSES>
static __global__ void __launch_bounds__(MAX_THREADS) group_pairs_kernel(routing_arguments call)
{
    await_earlier_kernels();
    for (int row = warp_index(); CHOOSES && row < call.rows; row += thread_count() / WARP)
        choose_experts(call, row);
    group_pairs(call); /* which passes a barrier before it reads the choices */
}

cudaError_t launch_routing(const routing_arguments *arguments, launch_queue queue)
{
    const routing_arguments &call = *arguments;
    bool is_fused = call.fuses && call.rows <= MOST_FUSED_ROWS;
    cudaError_t status = launch(choose_experts_kernel, is_fused ? 0 : DIVIDE_UP(call.rows, ROUTE_WARPS),
                                ROUTE_WARPS * WARP, 0, queue, call);
    if (status != cudaSuccess)
        return status;
    int items = is_fused ? call.rows * WARP : call.rows * call.routing.per_token / 4;
    return launch(is_fused ? group_pairs_kernel<true> : group_pairs_kernel<false>, 1,
                  threads_for(MAX(items, call.routing.experts)), 2 * sizeof(uint32_t) * call.routing.experts,
                  queue, call);
}

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS) combine_kernel(combine_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    for (int column = thread_index() * WIDTH; column < call.hidden; column += thread_count() * WIDTH) {
        floats<WIDTH> sum = {};
        for (int64_t pair = row * call.per_token; pair < (row + 1) * call.per_token; pair++) {
            floats<WIDTH> output = load<WIDTH>(call.outputs, call.dtype, pair * call.hidden + column);
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                sum.at[i] += call.shares[pair] * output.at[i];
        }
        store(call.out, DTYPE_FLOAT32, row * call.hidden + column, sum);
    }
}

cudaError_t launch_combine(const combine_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->hidden, arguments->outputs, arguments->out);
    return launch(vectors ? combine_kernel<VECTOR> : combine_kernel<1>, arguments->rows,
                  threads_for(arguments->hidden / VECTOR), 0, queue, *arguments);
}
