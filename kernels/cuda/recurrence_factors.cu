/* All of the chunked form that does not depend on the state, for every chunk at once. A block takes one chunk
 * of one group. It convolves the group's channels, multiplies queries and keys with the keys on the tensor
 * cores, and gives each head its `chunk_factors`. */
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/recurrence.cuh"
#include "kernels/cuda/square_tile.cuh"

constexpr int FACTOR_WARPS = 8;
constexpr int KEY_LANES = CHUNKED_KEY_SIZE / VECTOR;
constexpr int ROWS_IN_FLIGHT = 8;
/* Of one token's decay, in base 2. Anything lower is 0 too, and would cost the chunk's sums their precision.
 */
constexpr float LEAST_LOG_DECAY = -128;
static_assert(2 * KEY_LANES == WARP && CHUNK_ROWS == MMA_ROWS);

/* One warp's, for one head at a time. */
struct head_scratch {
    float log_decays[CHUNK_ROWS]; /* in base 2, from the chunk's start */
    float strengths[CHUNK_ROWS];
    float overlaps[CHUNK_ROWS][CHUNK_ROWS + VECTOR]; /* how much of write s the write t takes back */
    padded_row<CHUNK_ROWS> solving[CHUNK_ROWS];
};

struct factor_shared {
    padded_row<CHUNKED_KEY_SIZE> vectors[2][CHUNK_ROWS]; /* queries, then keys; zeros past the last row */
    head_scratch warps[FACTOR_WARPS];
};

/* A thread takes one vector of channels through the chunk. The first warp has the query and the key. */
template <typename Element>
DEVICE void convolve_vector(const recurrence_arguments &call, const recurrent_run &run, range rows,
                            int vector, factor_shared &shared)
{
    const recurrence_shape &shape = call.shape;
    int group = (int)blockIdx.y;
    bool is_value = vector >= WARP;
    bool is_query = vector < KEY_LANES;
    int column = (is_value ? vector - WARP : vector % KEY_LANES) * VECTOR;
    int channel = column + (is_value   ? value_channel(shape, group * shape.group_heads)
                            : is_query ? query_channel(shape, group)
                                       : key_channel(shape, group));
    convolution<VECTOR> window(call, run, rows.first, channel);
    UNROLL_BY(1)
    for (int first = 0; first < CHUNK_ROWS; first += ROWS_IN_FLIGHT) {
        uint4 inputs[ROWS_IN_FLIGHT];
        UNROLL
        for (int i = 0; i < ROWS_IN_FLIGHT; i++)
            inputs[i] =
                *(const uint4 *)((const uint16_t *)call.rows.channels +
                                 channel_offset(call, run, rows.first + MIN(first + i, rows.count - 1),
                                                channel));
        UNROLL
        for (int i = 0; i < ROWS_IN_FLIGHT; i++) {
            floats<VECTOR> values = window.next(load<VECTOR>(&inputs[i], DTYPE_OF<Element>, 0));
            if (!is_value && shape.rule == RECURRENCE_DELTA) {
                float squares = warp_reduce<KEY_LANES>(sum_of_squares(values), add()) + LENGTH_EPSILON;
                float factor = 1 / sqrtf(is_query ? squares * CHUNKED_KEY_SIZE : squares);
                UNROLL
                for (float &value : values.at)
                    value *= factor;
            }
            uint4 bits = make_uint4(0, 0, 0, 0);
            if (first + i < rows.count) {
                store(&bits, DTYPE_OF<Element>, 0, values);
                *(uint4 *)((uint16_t *)call.convolved +
                           channel_offset(call, run, rows.first + first + i, channel)) = bits;
            }
            if (!is_value)
                *(uint4 *)&shared.vectors[is_query ? 0 : 1][first + i].at[column] = bits;
        }
    }
}

/* The inverse of 1 + the overlaps below the diagonal, times the strengths. A lane finds one column, by
 * substitution in float32. */
template <typename Element> DEVICE square_operand solve_overlaps(head_scratch &mine)
{
    int column = lane_index() % CHUNK_ROWS;
    float solved[CHUNK_ROWS];
    UNROLL
    for (int token = 0; token < CHUNK_ROWS; token++) {
        solved[token] = token == column ? mine.strengths[column] : 0;
        UNROLL
        for (int earlier = 0; earlier < token; earlier++)
            solved[token] = fmaf(-mine.overlaps[token][earlier], solved[earlier], solved[token]);
    }
    UNROLL
    for (int token = 0; token < CHUNK_ROWS; token++) {
        if (lane_index() < CHUNK_ROWS)
            mine.solving[token].at[column] = (uint16_t)pack_pair(Element(), solved[token], 0);
    }
    __syncwarp();
    return load_square(mine.solving, 0);
}

/* `scores` are queries x keys^T, and `likeness` keys x keys^T. A row past the last has no decay and no
 * strength. */
template <typename Element>
DEVICE void write_factors(const recurrence_arguments &call, range rows, int head, square_sums scores,
                          square_sums likeness, head_scratch &mine)
{
    chunk_factors &factors = call.factors[(int64_t)blockIdx.x * recurrence_heads(&call.shape) + head];
    bool is_delta = call.shape.rule == RECURRENCE_DELTA;
    int token = lane_index() % CHUNK_ROWS;
    token_rates rates = token < rows.count ? rates_of(call, rows.first + token, head) : token_rates{};
    float own = rates.log_decay * LOG2_E < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : rates.log_decay * LOG2_E;
    prefix_sum<float> sums = warp_prefix<CHUNK_ROWS>(own);
    if (lane_index() < CHUNK_ROWS) {
        mine.log_decays[token] = sums.before + own;
        mine.strengths[token] = rates.strength;
        factors.decays[token] = fast_exp2(sums.before + own);
        factors.carries[token] =
            fast_exp2(sums.total - (sums.before + own)) * (is_delta ? 1 : rates.strength);
    }
    __syncwarp();

    float skip = is_delta ? 0 : call.weights.skips[head];
    UNROLL
    for (int i = 0; i < 8; i++) {
        int later = square_row(i);
        int earlier = square_column(i);
        float decay = earlier <= later ? fast_exp2(mine.log_decays[later] - mine.log_decays[earlier]) : 0;
        scores[i] =
            scores[i] * decay * (is_delta ? 1 : mine.strengths[earlier]) + (earlier == later ? skip : 0);
        mine.overlaps[later][earlier] = likeness[i] * decay * mine.strengths[later];
    }
    factors.mixing[lane_index()] = bits_of_square(narrow_square<Element>(scores));
    __syncwarp();
    if (is_delta)
        factors.solving[lane_index()] = bits_of_square(solve_overlaps<Element>(mine));
    __syncwarp();
}

static __host__ __device__ int group_vectors(const recurrence_shape &shape)
{
    return WARP + shape.group_heads * shape.value_size / VECTOR;
}

template <typename Element>
static __global__ void __launch_bounds__(FACTOR_WARPS *WARP, 2)
    chunk_factors_kernel(recurrence_arguments call)
{
    await_earlier_kernels();
    auto &shared = *(factor_shared *)shared_memory();
    recurrent_run run = call.runs[call.chunk_runs[blockIdx.x]];
    range rows = chunk_rows(run, (int)blockIdx.x - run.first_chunk);
    if (rows.count <= 0)
        return;
    for (int vector = thread_index(); vector < group_vectors(call.shape); vector += thread_count())
        convolve_vector<Element>(call, run, rows, vector, shared);
    __syncthreads();

    square_sums scores = {};
    square_sums likeness = {};
    UNROLL
    for (int column = 0; column < CHUNKED_KEY_SIZE; column += MMA_ROWS) {
        square_operand keys = load_square(shared.vectors[1], column);
        add_product<Element>(scores, load_square(shared.vectors[0], column), keys);
        add_product<Element>(likeness, keys, keys);
    }
    for (int own = warp_index(); own < call.shape.group_heads; own += thread_count() / WARP)
        write_factors<Element>(call, {run.rows.first + rows.first, rows.count},
                               (int)blockIdx.y * call.shape.group_heads + own, scores, likeness,
                               shared.warps[warp_index()]);
}

cudaError_t launch_chunk_factors(const recurrence_arguments *arguments, launch_queue queue)
{
    const recurrence_arguments &call = *arguments;
    CHECK(recurrence_has_chunked_form(call.shape, call.dtype) &&
          fits_vectors(0, call.rows.channels, call.convolved, call.weights.taps, call.weights.tap_biases));
    int threads = threads_for(group_vectors(call.shape), FACTOR_WARPS * WARP);
    return launch(call.dtype == DTYPE_BFLOAT16 ? chunk_factors_kernel<__nv_bfloat16>
                                               : chunk_factors_kernel<__half>,
                  dim3(call.chunk_count, call.shape.groups), threads,
                  offsetof(factor_shared, warps) + threads / WARP * sizeof(head_scratch), queue, call);
}
