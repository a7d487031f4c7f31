/* The second half of sampling: one block per draw merges the chunks' summaries, applies the cuts, and
 * lists the likeliest tokens. Nothing is sorted. Every shard runs it on the same inputs, and every sum has a
 * fixed order, so all of them choose the same token. */
#include <float.h>

#include "kernels/cuda/ranking.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 1 << DIGIT_BITS;

struct choose_shared {
    reduce_scratch reduce;
    uint32_t counts[DIGITS];
};

/* Calls `visit(logit, token)` for this thread's share of the draw's logits. */
template <typename Visit> DEVICE void for_each_logit(const choose_arguments &call, Visit visit)
{
    for (int shard = 0; shard < call.shards; shard++) {
        range ids = call.vocabulary[shard];
        const float *row = call.logits + ((int64_t)shard * call.pass.draw_count + blockIdx.x) * call.width;
        /* All rows or none, or the order of a draw's sums would depend on its place in the batch. */
        bool vectors = (uintptr_t)call.logits % 16 == 0 && call.width % 4 == 0;
        int whole = vectors ? ids.count / VECTOR * VECTOR : 0;
        for (int column = thread_index() * VECTOR; column < whole; column += thread_count() * VECTOR) {
            floats<VECTOR> logits = load<VECTOR>(row, DTYPE_FLOAT32, column);
            UNROLL
            for (int i = 0; i < VECTOR; i++) {
                if (takes_part(logits.at[i]))
                    visit(logits.at[i], ids.first + column + i);
            }
        }
        for (int column = whole + thread_index(); column < ids.count; column += thread_count()) {
            if (takes_part(row[column]))
                visit(row[column], ids.first + column);
        }
    }
}

/* This thread's likeliest token among those that rank below `ceiling`. */
DEVICE rank_t best_below(const choose_arguments &call, rank_t ceiling)
{
    rank_t best = 0;
    for_each_logit(call, [&](float logit, int32_t token) {
        rank_t rank = make_rank(logit, token);
        if (rank < ceiling && rank > best)
            best = rank;
    });
    return best;
}

/* Radix selection of the k-th largest of the values that `offer` passes to its argument, over the whole
 * block. With fewer than k values it is minus infinity. */
template <typename Offer> DEVICE float kth_largest(uint32_t k, Offer offer)
{
    uint32_t *counts = ((choose_shared *)shared_memory())->counts;
    uint32_t found = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (int digit = thread_index(); digit < DIGITS; digit += thread_count())
            counts[digit] = 0;
        __syncthreads();
        offer([&](float value) {
            uint32_t bits = ordered_bits(value);
            if (((bits ^ found) >> shift) < DIGITS)
                atomicAdd(&counts[(bits >> shift) % DIGITS], 1U);
        });
        __syncthreads();

        /* The largest digit that has k values at or above it, with how many of them are above it. */
        rank_t best = 0;
        for (int digit = thread_index(); digit < DIGITS; digit += thread_count()) {
            if (counts[digit] == 0)
                continue;
            uint32_t above = 0;
            for (int higher = digit + 1; higher < DIGITS; higher++)
                above += counts[higher];
            if (above + counts[digit] >= k)
                best = (rank_t)(digit + 1) << 32 | above;
        }
        best = block_reduce(best, larger());
        if (best == 0)
            return -INFINITY;
        found |= (uint32_t)((best >> 32) - 1) << shift;
        k -= (uint32_t)best;
    }
    return from_ordered_bits(found);
}

/* The smallest logit that top-k keeps. The k-th largest of the threads' maxima bounds it from below, which
 * keeps nearly the whole vocabulary away from the atomic counters. */
DEVICE float top_k_floor(const choose_arguments &call, int32_t k)
{
    rank_t mine = best_below(call, ~0ULL);
    float bound = kth_largest(k, [&](auto count) {
        if (mine != 0)
            count(rank_value(mine));
    });
    return kth_largest(k, [&](auto count) {
        for_each_logit(call, [&](float logit, int32_t) {
            if (logit >= bound)
                count(logit);
        });
    });
}

/* Each cut keeps all logits above some threshold. So if the race's winner was cut, the winner among the kept
 * tokens has a larger logit, and the race is run again among those. Each round halves the probability that is
 * left, on average, and the first winner stands with probability top_p. `floor` is that of top-k. */
DEVICE void apply_cuts(const choose_arguments &call, const batch_draw &draw, float floor, float maximum,
                       race &contest)
{
    float top_p = draw.sampling.top_p;
    float least = fmaxf(floor, min_p_floor(&draw.sampling, maximum));
    while (contest.leader_logit < maximum && (contest.leader_logit < least || top_p < 1)) {
        race rerun(draw);
        float total = 0;
        float above = 0;
        for_each_logit(call, [&](float logit, int32_t token) {
            if (logit < floor)
                return;
            float weight = fast_exp2((logit - maximum) * contest.inverse_temperature * LOG2_E);
            total += weight;
            if (logit > contest.leader_logit) {
                above += weight;
                if (logit >= least)
                    rerun.enter(logit, token);
            }
        });
        above = block_reduce(above, add());
        total = block_reduce(total, add());
        if (contest.leader_logit >= least && above < top_p * total)
            return;
        rerun.settle();
        contest = rerun;
    }
}

/* The smallest logit that top-p keeps among those from `floor` on, given one, `kept`, that it keeps. Each
 * pass over the logits narrows the range of its bits to one of PARTS parts. */
DEVICE float top_p_floor(const choose_arguments &call, float top_p, float scale, float floor, float maximum,
                         float kept)
{
    constexpr int PARTS = 8;
    uint32_t low = ordered_bits(fmaxf(floor, -FLT_MAX));
    uint32_t high = ordered_bits(kept);
    while (low < high) {
        uint32_t step = (high - low) / PARTS + 1;
        float sums[PARTS] = {}; /* of the weights from each part's start on */
        for_each_logit(call, [&](float logit, int32_t) {
            if (logit < floor)
                return;
            float weight = fast_exp2((logit - maximum) * scale * LOG2_E);
            uint32_t bits = ordered_bits(logit);
            sums[0] += weight;
            UNROLL
            for (int part = 1; part < PARTS; part++)
                sums[part] += bits >= low + part * step ? weight : 0;
        });
        float wanted = top_p * block_reduce(sums[0], add());
        uint32_t start = low;
        UNROLL
        for (int part = 1; part < PARTS; part++) {
            /* If the logits from there on fill top-p, all below them are cut. */
            if (block_reduce(sums[part], add()) >= wanted && start + part * step <= high)
                low = start + part * step;
        }
        high = MIN(high, low + step - 1);
    }
    return from_ordered_bits(high);
}

/* How a draw's logits become its logprobs. */
struct logprob_rule {
    float floor; /* a logit below it has been cut */
    float offset;
    float scale;
    float log_total;

    __device__ float of(float logit) const
    {
        return logit >= floor ? (logit - offset) * scale - log_total : -INFINITY;
    }
};

/* Each round takes the best of the threads' best tokens, and only its owner looks for another. */
DEVICE int32_t list_likeliest(const choose_arguments &call, int32_t wanted, logprob_rule rule,
                              token_logprob *top)
{
    rank_t mine = best_below(call, ~0ULL);
    for (int32_t count = 0; count < wanted; count++) {
        rank_t best = block_reduce(mine, larger());
        if (best == 0 || rank_value(best) < rule.floor)
            return count;
        if (mine == best) {
            top[count] = {rank_token(best), rule.of(rank_value(best))};
            mine = best_below(call, best);
        }
    }
    return wanted;
}

DEVICE int32_t list_named(const choose_arguments &call, const batch_draw &draw, logprob_rule rule,
                          token_logprob *top)
{
    for (int32_t i = thread_index(); i < draw.sampling.logprobs; i += thread_count()) {
        int32_t token = draw.listed[i];
        float logit = -INFINITY;
        for (int shard = 0; shard < call.shards; shard++) {
            int32_t column = token - call.vocabulary[shard].first;
            if (column >= 0 && column < call.vocabulary[shard].count)
                logit =
                    call.logits[((int64_t)shard * call.pass.draw_count + blockIdx.x) * call.width + column];
        }
        top[i] = {token, rule.of(logit)};
    }
    return draw.sampling.logprobs;
}

DEVICE chunk_summary summary_of(const choose_arguments &call, int index)
{
    int64_t row = (int64_t)(index / call.pass.chunks) * call.pass.draw_count + blockIdx.x;
    return call.summaries[row * call.pass.chunks + index % call.pass.chunks];
}

/* `floor` is that of top-k, and `chosen` the logit of the sampled token. */
DEVICE logprob_rule find_logprob_rule(const choose_arguments &call, const batch_draw &draw, float floor,
                                      float maximum, float chosen)
{
    logprob_rule rule = {-INFINITY, 0, draw_logprob_scale(&draw), 0};
    bool is_cut = draw_reports_processed(&draw) && sampling_cuts(draw.sampling);
    if (is_cut) {
        if (draw.sampling.top_p < 1)
            floor = top_p_floor(call, draw.sampling.top_p, rule.scale, floor, maximum, chosen);
        rule.floor = fmaxf(floor, min_p_floor(&draw.sampling, maximum));
    }
    if (draw.sampling.logprob_mode & LOGPROBS_AS_LOGITS)
        return rule;
    float total = 0;
    if (is_cut)
        for_each_logit(call, [&](float logit, int32_t) {
            total += logit >= rule.floor ? expf((logit - maximum) * rule.scale) : 0;
        });
    /* One warp adds, because the block's size depends on what the other draws ask for. */
    for (int i = lane_index(); !is_cut && warp_index() == 0 && i < call.shards * call.pass.chunks; i += WARP)
        total += summary_of(call, i).total * expf((summary_of(call, i).maximum - maximum) * rule.scale);
    rule.offset = maximum;
    rule.log_total = logf(block_reduce(total, add()));
    return rule;
}

DEVICE void keep_sample(const sampling_pass &pass, const batch_draw &draw, int32_t token,
                        int32_t *last_sampled)
{
    if (!draw.is_given)
        last_sampled[draw.slot] = MAX(token, 0);
    if (draw_is_penalized(&draw))
        tally_output(tallies_of(pass, draw), pass.vocabulary, token);
}

static __global__ void __launch_bounds__(MAX_THREADS) choose_kernel(choose_arguments call)
{
    await_earlier_kernels();
    batch_draw draw = draw_of_block(call.pass);
    if (draw.slot < 0)
        return;

    race contest(draw);
    float maximum = -INFINITY;
    for (int i = thread_index(); i < call.shards * call.pass.chunks; i += thread_count()) {
        chunk_summary summary = summary_of(call, i);
        contest.offer(summary.winner, summary.winner_logit);
        maximum = fmaxf(maximum, summary.maximum);
    }
    contest.settle();
    maximum = block_reduce(maximum, larger());

    sample &result = call.pass.samples[blockIdx.x];
    token_logprob chosen = {SAMPLE_NOT_A_NUMBER, 0};
    int32_t top_count = 0;
    bool can_draw = fabsf(maximum) < INFINITY && contest.leader != 0;
    float floor = -INFINITY;
    if (can_draw && !draw.is_given && sampling_cuts(draw.sampling)) {
        if (draw.sampling.top_k > 0)
            floor = top_k_floor(call, draw.sampling.top_k);
        apply_cuts(call, draw, floor, maximum, contest);
    }
    if (can_draw)
        chosen.token = rank_token(contest.leader);
    if (can_draw && draw.sampling.logprobs != SAMPLING_NO_LOGPROBS) {
        logprob_rule rule = find_logprob_rule(call, draw, floor, maximum, contest.leader_logit);
        token_logprob *top = call.pass.lists + (int64_t)blockIdx.x * call.pass.longest_list;
        chosen.logprob = rule.of(contest.leader_logit);
        if (draw.sampling.logprobs > 0)
            top_count = draw.listed ? list_named(call, draw, rule, top)
                                    : list_likeliest(call, draw.sampling.logprobs, rule, top);
    }
    if (thread_index() == 0) {
        result.chosen = chosen;
        result.top_count = top_count;
        if (draw.depth == 0)
            keep_sample(call.pass, draw, chosen.token, call.last_sampled);
    }
}

/* The thread of a sequence's first proposal takes all of them in order, since they write to one slot. */
static __global__ void keep_accepted_kernel(keep_accepted_arguments call)
{
    await_earlier_kernels();
    const sampling_pass &pass = call.pass;
    int index = (int)blockIdx.x * thread_count() + thread_index();
    for (int depth = 1; index < pass.draw_count && pass.draws[index].depth == depth; index++, depth++) {
        if (pass.draws[index].proposal != pass.samples[index - 1].chosen.token)
            return;
        keep_sample(pass, pass.draws[index], pass.samples[index].chosen.token, call.last_sampled);
    }
}

cudaError_t launch_keep_accepted(const keep_accepted_arguments *arguments, launch_queue queue)
{
    return launch(keep_accepted_kernel, DIVIDE_UP(arguments->pass.draw_count, WARP), WARP, 0, queue,
                  *arguments);
}

cudaError_t launch_choose(const choose_arguments *arguments, launch_queue queue)
{
    int items =
        arguments->shards * (arguments->logits ? arguments->width / (2 * VECTOR) : arguments->pass.chunks);
    return launch(choose_kernel, arguments->pass.draw_count, threads_for(items), sizeof(choose_shared), queue,
                  *arguments);
}
