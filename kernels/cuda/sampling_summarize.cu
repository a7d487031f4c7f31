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

template <int WIDTH> static __global__ void summarize_kernel(summarize_arguments call)
{
    int64_t row = blockIdx.x;
    batch_draw draw = call.draws[row];
    if (draw.slot < 0)
        return;

    float logits[LOGITS_PER_THREAD];
    float maximum = -INFINITY;
    UNROLL
    for (int first = 0; first < LOGITS_PER_THREAD; first += WIDTH) {
        int column = column_of<WIDTH>(first);
        bool exists = column < call.vocabulary.count;
        floats<WIDTH> values = {};
        if (exists)
            values = load<WIDTH>(call.logits, DTYPE_FLOAT32, row * call.vocabulary.count + column);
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
    race contest(draw);
    float total = 0;
    UNROLL
    for (int i = 0; i < LOGITS_PER_THREAD; i++) {
        if (logits[i] == -INFINITY)
            continue;
        if (contest.could_beat(logits[i], maximum))
            contest.enter(logits[i], call.vocabulary.first + column_of<WIDTH>(i));
        if (wants_softmax)
            total += expf(logits[i] - maximum);
    }
    contest.settle();
    if (wants_softmax)
        total = block_reduce(total, add());
    if (thread_index() == 0)
        call.summaries[row * call.chunks + blockIdx.y] = {contest.leader, contest.leader_logit, maximum,
                                                          total, 0};
}

cudaError_t launch_summarize(const summarize_arguments *arguments, cudaStream_t stream)
{
    bool vectors = fits_vectors(arguments->vocabulary.count, arguments->logits) &&
                   fits_vectors(arguments->copy_width, arguments->copy);
    return launch(vectors ? summarize_kernel<VECTOR> : summarize_kernel<1>,
                  dim3(arguments->draw_count, arguments->chunks), SUMMARIZE_THREADS, sizeof(reduce_scratch),
                  stream, *arguments);
}
