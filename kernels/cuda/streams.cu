/* Hyper-connections, in two launches.
 *
 * In the first, a block takes a chunk of the streams of 16 rows. It joins the last block's output to them,
 * and multiplies them by its part of the projection. So even one row's projection is read by many blocks. In
 * the second, a row's first block adds those sums, reads the streams and normalizes, while its second finds
 * the weights for writing and carrying. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/rounding.cuh"
#include "kernels/cuda/sparse_kernels.h"

constexpr int STREAM_WARPS = 8;
constexpr int STREAM_ROWS = 16;
constexpr int LOGITS_AT_ONCE = 3; /* of one warp, so that four streams take one round */
constexpr int MOST_STREAM_LOGITS = MAX_STREAMS * (2 + MAX_STREAMS);

DEVICE int stream_chunks(const streams_arguments &call)
{
    return DIVIDE_UP(call.norm.width, stream_chunk_columns(call.mixing.streams));
}

/* Brings WIDTH columns of a row's streams up to date, and copies them to `chunk`, `stride` apart. */
template <int WIDTH>
DEVICE void join_output(const streams_arguments &call, int64_t row, int column, float *chunk, int stride)
{
    int count = call.mixing.streams;
    int64_t hidden = call.norm.width;
    float *streams = call.streams + row * count * hidden + column;
    const float *weights = call.weights + row * stream_weights(count);
    floats<WIDTH> output = load<WIDTH>(call.sum, call.sum_dtype, row * hidden + column);
    floats<WIDTH> before[MAX_STREAMS];
    UNROLL
    for (int from = 0; from < MAX_STREAMS; from++)
        before[from] = from < count && !call.mixing.is_first
                           ? load<WIDTH>(streams, DTYPE_FLOAT32, from * hidden)
                           : floats<WIDTH>{};
    for (int to = 0; to < count; to++) {
        floats<WIDTH> joined = call.mixing.is_first ? output : times(output, weights[to]);
        UNROLL
        for (int from = 0; from < MAX_STREAMS; from++) {
            if (from >= count || call.mixing.is_first)
                continue;
            float carried = weights[(1 + from) * count + to];
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                joined.at[i] = fmaf(carried, before[from].at[i], joined.at[i]);
        }
        store(streams, DTYPE_FLOAT32, to * hidden, joined);
        store(chunk, DTYPE_FLOAT32, (int64_t)to * stride, joined);
    }
}

template <int WIDTH>
static __global__ void __launch_bounds__(STREAM_WARPS *WARP, 2) join_streams_kernel(streams_arguments call)
{
    await_earlier_kernels();
    constexpr int OWN = STREAM_CHUNK / WARP;
    auto *chunks = (float(*)[STREAM_CHUNK])shared_memory();
    int count = call.mixing.streams;
    int first_column = (int)blockIdx.y * stream_chunk_columns(count);
    int columns = MIN(stream_chunk_columns(count), call.norm.width - first_column);
    int64_t first_row = (int64_t)blockIdx.x * STREAM_ROWS;
    int rows = MIN(call.rows - (int)first_row, STREAM_ROWS);
    for (int item = thread_index() * WIDTH; item < rows * columns; item += thread_count() * WIDTH)
        join_output<WIDTH>(call, first_row + item / columns, first_column + item % columns,
                           &chunks[item / columns][item % columns], columns);
    for (int row = warp_index(); row < rows; row += STREAM_WARPS)
        for (int item = count * columns + lane_index(); item < STREAM_CHUNK; item += WARP)
            chunks[row][item] = 0;
    __syncthreads();

    int logits = stream_logits(&call.mixing);
    auto note_sum = [&](int row, int logit, float own) {
        own = warp_reduce<WARP>(own, add());
        if (lane_index() == 0)
            call.chunk_sums[((first_row + row) * (logits + 1) + logit) * gridDim.y + blockIdx.y] = own;
    };
    for (int first = warp_index() * LOGITS_AT_ONCE; first < logits; first += STREAM_WARPS * LOGITS_AT_ONCE) {
        float projection[LOGITS_AT_ONCE][OWN];
        UNROLL
        for (int i = 0; i < OWN; i++) {
            int item = MIN(i * WARP + lane_index(), count * columns - 1);
            int offset = item / columns * call.norm.width + first_column + item % columns;
            UNROLL
            for (int logit = 0; logit < LOGITS_AT_ONCE; logit++)
                projection[logit][i] =
                    call.mixing.projection[MIN(first + logit, logits - 1) * count * call.norm.width + offset];
        }
        for (int row = 0; row < rows; row++) {
            float sums[LOGITS_AT_ONCE] = {};
            UNROLL
            for (int i = 0; i < OWN * LOGITS_AT_ONCE; i++)
                sums[i % LOGITS_AT_ONCE] =
                    fmaf(projection[i % LOGITS_AT_ONCE][i / LOGITS_AT_ONCE],
                         chunks[row][i / LOGITS_AT_ONCE * WARP + lane_index()], sums[i % LOGITS_AT_ONCE]);
            UNROLL
            for (int logit = 0; logit < LOGITS_AT_ONCE; logit++)
                if (first + logit < logits)
                    note_sum(row, first + logit, sums[logit]);
        }
    }
    for (int row = warp_index(); row < rows; row += STREAM_WARPS) {
        float squares = 0;
        for (int item = lane_index() * VECTOR; item < STREAM_CHUNK; item += WARP * VECTOR)
            squares += sum_of_squares(load<VECTOR>(chunks[row], DTYPE_FLOAT32, item));
        note_sum(row, logits, squares);
    }
}

struct reading_shared {
    reduce_scratch reduce;
    float sums[MOST_STREAM_LOGITS + 1];
};

/* The matrix is padded to 8 x 8 with zeros. A lane has one column of two of its rows. */
template <typename LogitOf>
DEVICE void find_weights(const stream_mixing &mixing, LogitOf logit_of, float *weights)
{
    static_assert(MAX_STREAMS * MAX_STREAMS == 2 * WARP);
    int count = mixing.streams;
    int to = lane_index() % MAX_STREAMS;
    int from[2] = {lane_index() / MAX_STREAMS, lane_index() / MAX_STREAMS + MAX_STREAMS / 2};
    bool exists[2] = {from[0] < count && to < count, from[1] < count && to < count};
    float carry[2] = {};
    auto divide = [&](int i, float divisor) { carry[i] = exists[i] ? carry[i] / divisor : 0; };
    UNROLL
    for (int i = 0; i < 2; i++) {
        float logit = exists[i] ? logit_of((2 + from[i]) * count + to) : -INFINITY;
        carry[i] = expf(logit - warp_reduce<MAX_STREAMS>(logit, larger()));
        divide(i, warp_reduce<MAX_STREAMS>(carry[i], add()));
        carry[i] += exists[i] ? mixing.epsilon : 0;
    }
    for (int round = 0; round < mixing.rounds; round++) {
        UNROLL
        for (int i = 0; i < 2; i++)
            if (round > 0 && i * MAX_STREAMS / 2 < count)
                divide(i, warp_reduce<MAX_STREAMS>(carry[i], add()) + mixing.epsilon);
        float column = carry[0] + carry[1];
        column += __shfl_xor_sync(ALL_LANES, column, MAX_STREAMS);
        column += __shfl_xor_sync(ALL_LANES, column, 2 * MAX_STREAMS);
        divide(0, column + mixing.epsilon);
        divide(1, column + mixing.epsilon);
    }
    if (lane_index() < count)
        weights[lane_index()] = 2 * sigmoid(logit_of(count + lane_index()));
    UNROLL
    for (int i = 0; i < 2; i++)
        if (exists[i])
            weights[(1 + from[i]) * count + to] = carry[i];
}

/* A thread reads back only what it wrote. */
template <int WIDTH, typename LogitOf>
DEVICE void read_and_normalize(const streams_arguments &call, LogitOf logit_of)
{
    int count = call.mixing.streams;
    int hidden = call.norm.width;
    int64_t start = (int64_t)blockIdx.x * hidden;
    float shares[MAX_STREAMS];
    UNROLL
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        shares[stream] = stream < count ? sigmoid(logit_of(stream)) + call.mixing.epsilon : 0;
    floats<WIDTH> values = {};
    float squares = 0;
    bool spills = hidden > thread_count() * WIDTH;
    for (int column = thread_index() * WIDTH; column < hidden; column += thread_count() * WIDTH) {
        values = {};
        UNROLL
        for (int stream = 0; stream < MAX_STREAMS; stream++) {
            if (stream >= count)
                continue;
            floats<WIDTH> own =
                load<WIDTH>(call.streams, DTYPE_FLOAT32, start * count + (stream * hidden + column));
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                values.at[i] = fmaf(shares[stream], own.at[i], values.at[i]);
        }
        squares += sum_of_squares(values);
        if (spills)
            store(call.read, DTYPE_FLOAT32, start + column, values);
    }
    float factor = 1.0F / sqrtf(block_reduce(squares, add()) / (float)hidden + call.norm.epsilon);
    for (int column = thread_index() * WIDTH; column < hidden; column += thread_count() * WIDTH)
        store(call.out, call.out_dtype, start + column,
              multiplied(spills ? load<WIDTH>(call.read, DTYPE_FLOAT32, start + column) : values, factor,
                         load<WIDTH>(call.norm.scale, DTYPE_FLOAT32, column)));
    round_row<WIDTH>(call.rounded, call.out, call.out_dtype, blockIdx.x, hidden);
}

template <int WIDTH>
static __global__ void __launch_bounds__(MAX_THREADS, 1) read_streams_kernel(streams_arguments call)
{
    await_earlier_kernels();
    auto &shared = *(reading_shared *)shared_memory();
    const stream_mixing &mixing = call.mixing;
    int logits = stream_logits(&mixing);
    int chunks = stream_chunks(call);
    for (int logit = warp_index(); logit <= logits; logit += thread_count() / WARP) {
        const float *terms = call.chunk_sums + ((int64_t)blockIdx.x * (logits + 1) + logit) * chunks;
        float sum = 0;
        for (int chunk = lane_index(); chunk < chunks; chunk += WARP)
            sum += terms[chunk];
        sum = warp_reduce<WARP>(sum, add());
        if (lane_index() == 0)
            shared.sums[logit] = sum;
    }
    __syncthreads();
    float factor =
        1.0F / sqrtf(shared.sums[logits] / (float)(mixing.streams * call.norm.width) + call.norm.epsilon);
    auto logit_of = [&](int logit) {
        return shared.sums[logit] * factor * mixing.scales[MIN(logit / mixing.streams, 2)] +
               mixing.biases[logit];
    };
    if (blockIdx.y == 0)
        read_and_normalize<WIDTH>(call, logit_of);
    else if (warp_index() == 0)
        find_weights(mixing, logit_of, call.weights + (int64_t)blockIdx.x * stream_weights(mixing.streams));
}

cudaError_t launch_mix_streams(const streams_arguments *arguments, launch_queue queue)
{
    const streams_arguments &call = *arguments;
    int hidden = call.norm.width;
    bool vectors = fits_vectors(hidden, call.sum, call.streams, call.read, call.norm.scale, call.out);
    cudaError_t status = launch(
        vectors ? join_streams_kernel<VECTOR> : join_streams_kernel<1>,
        dim3(DIVIDE_UP(call.rows, STREAM_ROWS), DIVIDE_UP(hidden, stream_chunk_columns(call.mixing.streams))),
        STREAM_WARPS * WARP, sizeof(float) * STREAM_ROWS * STREAM_CHUNK, queue, call);
    if (status != cudaSuccess)
        return status;
    return launch(vectors ? read_streams_kernel<VECTOR> : read_streams_kernel<1>,
                  dim3(call.rows, call.mixing.is_last ? 1 : 2), threads_for(hidden / VECTOR),
                  sizeof(reading_shared), queue, call);
}
