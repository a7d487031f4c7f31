/* The first half of sampling, spread over the whole GPU and over the shards: each chunk of a draw's logits
 * yields its winner, its maximum and its share of the softmax. Most draws need nothing else of the logits. */
#include "kernels/cuda/ranking.cuh"

constexpr int SUMMARIZE_THREADS = 128;
constexpr int LOGITS_PER_THREAD = SAMPLING_CHUNK / SUMMARIZE_THREADS;

template <int WIDTH> DEVICE int column_of(int index)
{
    return (int)blockIdx.y * SAMPLING_CHUNK + (index / WIDTH * SUMMARIZE_THREADS + thread_index()) * WIDTH +
           index % WIDTH;
}

DEVICE float bias_of(const batch_draw &draw, int32_t token)
{
    int32_t low = 0;
    for (int32_t high = draw.bias_count; low < high;) {
        int32_t middle = (low + high) / 2;
        if (draw.biases[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low < draw.bias_count && draw.biases[low].token == token ? draw.biases[low].bias : 0;
}

DEVICE float adjust(const sampling_pass &pass, const batch_draw &draw, int column, float logit)
{
    if (draw.mask && !mask_allows(draw.mask, pass.vocabulary.first % MASK_WORD_BITS + column))
        return -INFINITY;
    int32_t token = pass.vocabulary.first + column;
    logit += bias_of(draw, token);
    if (!draw_is_penalized(&draw))
        return logit;
    tally_t tally = tally_with_proposals(tallies_of(pass, draw)[column], &pass.draws[blockIdx.x], token);
    return penalize(logit, tally, &draw.sampling);
}

template <int WIDTH, bool ADJUSTS> static __global__ void summarize_kernel(summarize_arguments call)
{
    await_earlier_kernels();
    int64_t row = blockIdx.x;
    batch_draw draw = draw_of_block(call.pass);
    if (draw.slot < 0)
        return;

    float logits[LOGITS_PER_THREAD];
    float maximum = -INFINITY;
    UNROLL
    for (int first = 0; first < LOGITS_PER_THREAD; first += WIDTH) {
        int column = column_of<WIDTH>(first);
        bool exists = column < call.pass.vocabulary.count;
        floats<WIDTH> values = {};
        if (exists)
            values = load<WIDTH>(call.logits, DTYPE_FLOAT32, row * call.pass.vocabulary.count + column);
        if (ADJUSTS && exists) {
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                values.at[i] = adjust(call.pass, draw, column + i, values.at[i]);
        }
        if (exists && call.copy)
            store(call.copy, DTYPE_FLOAT32, row * call.copy_width + column, values);
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            logits[first + i] = exists && takes_part(values.at[i]) ? values.at[i] : -INFINITY;
            maximum = fmaxf(maximum, logits[first + i]);
        }
    }
    maximum = block_reduce(maximum, larger());

    bool wants_softmax = draw.sampling.logprobs != SAMPLING_NO_LOGPROBS;
    float scale = draw_logprob_scale(&draw);
    race contest(draw);
    float total = 0;
    UNROLL
    for (int i = 0; i < LOGITS_PER_THREAD; i++) {
        if (logits[i] == -INFINITY)
            continue;
        int32_t token = call.pass.vocabulary.first + column_of<WIDTH>(i);
        if (draw.is_given ? token == draw.given_token : contest.could_beat(logits[i], maximum))
            contest.enter(logits[i], token);
        if (wants_softmax)
            total += expf((logits[i] - maximum) * scale);
    }
    contest.settle();
    if (wants_softmax)
        total = block_reduce(total, add());
    if (thread_index() == 0)
        call.summaries[row * call.pass.chunks + blockIdx.y] = {contest.leader, contest.leader_logit, maximum,
                                                               total, 0};
}

cudaError_t launch_summarize(const summarize_arguments *arguments, launch_queue queue)
{
    bool vectors = fits_vectors(arguments->pass.vocabulary.count, arguments->logits) &&
                   fits_vectors(arguments->copy_width, arguments->copy);
    auto plain = vectors ? summarize_kernel<VECTOR, false> : summarize_kernel<1, false>;
    auto adjusting = vectors ? summarize_kernel<VECTOR, true> : summarize_kernel<1, true>;
    return launch(arguments->adjusts ? adjusting : plain,
                  dim3(arguments->pass.draw_count, arguments->pass.chunks), SUMMARIZE_THREADS,
                  sizeof(reduce_scratch), queue, *arguments);
}
