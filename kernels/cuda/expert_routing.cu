/* Sends rows to their experts. A pair is one row with one of its experts: pair p belongs to row
 * p / per_token. The host never learns the routing, so a graph of these launches serves any batch. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/ranking.cuh"

constexpr int ROUTE_THREADS = 256;
constexpr int MOST_FUSED_ROWS = MAX_THREADS / WARP;
constexpr int MOST_FUSED_LOGITS = 4 * MAX_THREADS; /* beyond it, one block takes too long to add the splits */

/* Orders ranks as unsigned integers. A NaN, whatever its bits, counts as infinity, so that no key is 0 and
 * every round finds an expert. Its row's shares are then NaNs. */
DEVICE uint32_t rank_key(float rank)
{
    return ordered_bits(isnan(rank) ? INFINITY : rank);
}

/* A row's keys in shared memory: those of its experts, and then those of its groups. The padding puts the
 * experts that one lane has in different banks. */
static __host__ __device__ int key_place(int expert)
{
    return expert + expert / WARP;
}

static __host__ __device__ int keys_of_row(const expert_routing &routing)
{
    return key_place(routing.experts) + routing.groups;
}

/* Of any scoring but the softmax. */
DEVICE float score_alone(enum expert_scoring scoring, float logit)
{
    return scoring == SCORING_ROOT_OF_SOFTPLUS ? sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))))
                                               : sigmoid(logit);
}

/* The whole block completes the logits of `rows`, and gives each its key. */
DEVICE void rank_experts(const routing_arguments &call, range rows, uint32_t *keys)
{
    const expert_routing &routing = call.routing;
    int64_t split_stride = (int64_t)call.rows * routing.experts;
    for (int item = thread_index(); item < rows.count * routing.experts; item += thread_count()) {
        int expert = item % routing.experts;
        float *terms = call.logits + (int64_t)rows.first * routing.experts + item;
        float loaded[CUDA_MOST_SPLITS];
        UNROLL
        for (int split = 0; split < CUDA_MOST_SPLITS; split++)
            loaded[split] = split < call.splits ? terms[split * split_stride] : 0;
        float logit_bias = routing.logit_biases ? routing.logit_biases[expert] : 0;
        float rank_bias = routing.rank_biases ? routing.rank_biases[expert] : 0;
        float logit = 0;
        UNROLL
        for (float term : loaded)
            logit += term;
        logit += logit_bias;
        *terms = logit;
        keys[item / routing.experts * keys_of_row(routing) + key_place(expert)] =
            rank_key(routing.rank_biases ? score_alone(routing.scoring, logit) + rank_bias : logit);
    }
    __syncthreads();
}

/* A lane takes a group. */
DEVICE void strike_out_groups(const expert_routing &routing, uint32_t *keys)
{
    uint32_t *group_keys = keys + key_place(routing.experts);
    int size = routing.experts / routing.groups;
    for (int group = lane_index(); group < routing.groups; group += WARP) {
        uint32_t best = 0;
        uint32_t second = 0;
        for (int expert = group * size; expert < (group + 1) * size; expert++) {
            uint32_t key = keys[key_place(expert)];
            second = MAX(second, MIN(best, key));
            best = MAX(best, key);
        }
        group_keys[group] = rank_key(from_ordered_bits(best) + (second ? from_ordered_bits(second) : 0));
    }
    __syncwarp();
    for (int group = lane_index(); group < routing.groups; group += WARP) {
        int better = 0;
        for (int other = 0; other < routing.groups; other++)
            better += group_keys[other] > group_keys[group] ||
                      (group_keys[other] == group_keys[group] && other < group);
        for (int expert = group * size; better >= routing.chosen_groups && expert < (group + 1) * size;
             expert++)
            keys[key_place(expert)] = rank_key(-INFINITY);
    }
    __syncwarp();
}

struct candidate {
    uint32_t key; /* 0 for none */
    int expert;
};

/* Of the experts `first`, `first + step` and so on. The lower one wins a tie. */
DEVICE candidate best_among(const uint32_t *keys, int experts, int first, int step)
{
    candidate best = {0, 0};
    for (int expert = first; expert < experts; expert += step) {
        uint32_t key = keys[key_place(expert)];
        best = key > best.key ? candidate{key, expert} : best;
    }
    return best;
}

DEVICE candidate best_of_warp(candidate own)
{
    uint32_t key = __reduce_max_sync(ALL_LANES, own.key);
    return {key, (int)~__reduce_max_sync(ALL_LANES, own.key == key ? ~(uint32_t)own.expert : 0U)};
}

/* A lane knows the best of every 32nd expert. Each round takes the best of those, and the whole warp then
 * finds that lane its next. Returns the first choice. */
DEVICE int choose_best(const expert_routing &routing, uint32_t *keys, int32_t *chosen)
{
    candidate own = best_among(keys, routing.experts, lane_index(), WARP);
    int first = 0;
    __syncwarp();
    for (int place = 0; place < routing.per_token; place++) {
        int expert = best_of_warp(own).expert;
        first = place == 0 ? expert : first;
        if (lane_index() == place % WARP)
            chosen[place] = expert;
        if (lane_index() == expert / WARP % WARP)
            keys[key_place(expert)] = 0; /* only this lane reads it again */
        candidate next =
            best_of_warp(best_among(keys, routing.experts, expert % WARP + lane_index() * WARP, WARP * WARP));
        own = lane_index() == expert % WARP ? next : own;
    }
    return first;
}

DEVICE void choose_by_token(const routing_arguments &call, int64_t row, int32_t *chosen)
{
    const expert_routing &routing = call.routing;
    int32_t token = call.tokens[row];
    if (token < 0)
        token = call.last_sampled[BATCH_LAST_SAMPLED(token)];
    int64_t first = (int64_t)(token < routing.tabled_tokens ? token : 0) * routing.per_token;
    for (int place = lane_index(); place < routing.per_token; place += WARP)
        chosen[place] = MIN(MAX((int32_t)routing.token_experts[first + place], 0), routing.experts - 1);
}

/* A warp takes a row. A lane reads back only the choices that it wrote. */
DEVICE void choose_experts(const routing_arguments &call, int64_t row, uint32_t *keys)
{
    const expert_routing &routing = call.routing;
    const float *logits = call.logits + row * routing.experts;
    int32_t *chosen = call.chosen + row * routing.per_token;
    if (routing.groups > 1)
        strike_out_groups(routing, keys);
    float peak = 0;
    if (routing.token_experts)
        choose_by_token(call, row, chosen);
    else
        peak = logits[choose_best(routing, keys, chosen)];
    bool is_softmax = routing.scoring == SCORING_SOFTMAX;
    auto score = [&](int expert) {
        return is_softmax ? expf(logits[expert] - peak) : score_alone(routing.scoring, logits[expert]);
    };

    float total = 1;
    if (routing.renormalize || is_softmax) {
        total = 0;
        for (int i = lane_index(); i < (routing.renormalize ? routing.per_token : routing.experts); i += WARP)
            total += score(routing.renormalize ? chosen[i] : i);
        total = warp_reduce<WARP>(total, add()) + 1e-20F; /* every sigmoid may be 0 */
    }
    for (int place = lane_index(); place < routing.per_token; place += WARP)
        call.shares[row * routing.per_token + place] =
            score(chosen[place]) / total * (routing.factor != 0 ? routing.factor : 1) *
            (routing.expert_factors ? routing.expert_factors[chosen[place]] : 1);
}

/* One block sorts the pairs of this shard's experts by expert, and cuts each expert's into tiles. Their order
 * within an expert varies, which changes no result. `counts` has room for those experts. */
DEVICE void group_pairs(const routing_arguments &call, uint32_t *counts)
{
    int experts = call.held.count;
    int pairs = call.rows * call.routing.per_token;
    int tile_pairs = call.tile_pairs;
    auto for_held_pairs = [&](auto visit) {
        for (int pair = thread_index(); pair < pairs; pair += thread_count()) {
            int32_t expert = call.chosen[pair];
            if (expert_is_held(call.held, expert))
                visit(pair, atomicAdd(&counts[expert - call.held.first], 1U));
        }
    };
    for (int expert = thread_index(); expert < experts; expert += thread_count())
        counts[expert] = 0;
    for (int tile = thread_index(); tile < expert_most_tiles(pairs, experts, tile_pairs);
         tile += thread_count())
        call.tiles[tile] = {};
    __syncthreads();
    for_held_pairs([](int, uint32_t) {});
    __syncthreads();

    /* A thread takes some neighbouring experts. Their tiles are counted in the upper half of a word. */
    int share = DIVIDE_UP(experts, thread_count());
    int end = MIN((thread_index() + 1) * share, experts);
    unsigned long long own = 0;
    for (int expert = thread_index() * share; expert < end; expert++)
        own += (unsigned long long)DIVIDE_UP(counts[expert], tile_pairs) << 32 | counts[expert];
    unsigned long long before = block_prefix(own).before;
    int first = (int)(uint32_t)before;
    int tile = (int)(before >> 32);
    for (int expert = thread_index() * share; expert < end; expert++) {
        int count = (int)counts[expert];
        counts[expert] = first; /* from now on, its next place */
        for (int done = 0; done < count; done += tile_pairs)
            call.tiles[tile++] = {call.held.first + expert, {first + done, MIN(count - done, tile_pairs)}};
        first += count;
    }
    __syncthreads();
    for_held_pairs([&](int pair, uint32_t place) { call.order[place] = pair; });
}

static __global__ void __launch_bounds__(ROUTE_THREADS) choose_experts_kernel(routing_arguments call)
{
    await_earlier_kernels();
    auto *keys = (uint32_t *)shared_memory();
    rank_experts(call, {(int)blockIdx.x, 1}, keys);
    if (warp_index() == 0)
        choose_experts(call, blockIdx.x, keys);
}

template <bool CHOOSES>
static __global__ void __launch_bounds__(MAX_THREADS) group_pairs_kernel(routing_arguments call)
{
    await_earlier_kernels();
    auto *counts = (uint32_t *)((reduce_scratch *)shared_memory() + 1);
    if constexpr (CHOOSES) {
        uint32_t *keys = counts + call.held.count;
        rank_experts(call, {0, call.rows}, keys);
        if (warp_index() < call.rows)
            choose_experts(call, warp_index(), keys + (int64_t)warp_index() * keys_of_row(call.routing));
    }
    group_pairs(call, counts); /* which passes a barrier before it reads the choices */
}

cudaError_t launch_routing(const routing_arguments *arguments, launch_queue queue)
{
    const routing_arguments &call = *arguments;
    int experts = call.routing.experts;
    size_t key_bytes = sizeof(uint32_t) * keys_of_row(call.routing);
    size_t count_bytes = sizeof(reduce_scratch) + sizeof(uint32_t) * call.held.count;
    if (call.fuses && call.rows <= MOST_FUSED_ROWS && call.rows * experts <= MOST_FUSED_LOGITS)
        return launch(group_pairs_kernel<true>, 1, threads_for(call.rows * MAX(experts, WARP)),
                      count_bytes + key_bytes * call.rows, queue, call);
    /* Only the first warp chooses, so more of them pay only while there are splits to add. */
    cudaError_t status =
        launch(choose_experts_kernel, call.rows,
               threads_for(call.splits > 1 ? experts : experts / 4, ROUTE_THREADS), key_bytes, queue, call);
    if (status != cudaSuccess)
        return status;
    return launch(group_pairs_kernel<false>, 1,
                  threads_for(MAX(call.rows * call.routing.per_token / 4, call.held.count)), count_bytes,
                  queue, call);
}
