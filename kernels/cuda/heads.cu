/* The kernels that scale attention heads in place: the norms that RoPE does not take, and the queries'
 * temperature. */
#include "kernels/cuda/kv_layout.cuh"
#include "kernels/cuda/lanes.cuh"

constexpr int HEAD_THREADS = 256;
constexpr int SQUARE_LANES = 8; /* that sum one head's squares */

/* A warp takes one head. */
static __global__ void normalize_heads_kernel(normalize_heads_arguments call)
{
    await_earlier_kernels();
    int number = (int)blockIdx.y * (HEAD_THREADS / WARP) + warp_index();
    if (number >= heads_in_row(call.heads, call.norms.value_scale))
        return;
    qkv_head head = head_in_row(call.heads, (int32_t)blockIdx.x, number);
    float squares = 0;
    for (int column = lane_index(); column < head.size; column += WARP)
        squares += sum_of_squares(load<1>(call.qkv, call.dtype, head.start + column));
    float factor = 1.0F / sqrtf(warp_reduce<WARP>(squares, add()) / head.size + call.norms.epsilon);
    const float *scale = norm_scale_of(call.norms, head.part);
    for (int column = lane_index(); column < head.size; column += WARP)
        store<1>(call.qkv, call.dtype, head.start + column,
                 {{load<1>(call.qkv, call.dtype, head.start + column).at[0] * factor * scale[column]}});
}

cudaError_t launch_normalize_heads(const normalize_heads_arguments *arguments, launch_queue queue)
{
    int heads = heads_in_row(arguments->heads, arguments->norms.value_scale);
    return launch(normalize_heads_kernel, dim3(arguments->rows, DIVIDE_UP(heads * WARP, HEAD_THREADS)),
                  HEAD_THREADS, 0, queue, *arguments);
}

/* Which of this shard's heads counts for one of the model's, or -1. Of the shards that have a KV head, it is
 * that with the group's first query. */
DEVICE int counted_head(const across_heads_arguments &call, int place)
{
    const head_layout &heads = call.heads;
    bool is_query = place < call.query_heads;
    int kv_head = place - call.query_heads;
    int query = (is_query ? place : kv_head * heads.group_size) - heads.queries.first;
    if (query < 0 || query >= heads.queries.count)
        return -1;
    return is_query ? query : heads.queries.count + kv_head - heads.kv.first;
}

template <int WIDTH> static __global__ void head_squares_kernel(across_heads_arguments call)
{
    await_earlier_kernels();
    int places = across_heads_width(&call);
    int place = ((int)blockIdx.y * thread_count() + thread_index()) / SQUARE_LANES;
    int number = place < places ? counted_head(call, place) : -1;
    qkv_head head = head_in_row(call.heads, (int32_t)blockIdx.x, number);
    float squares = 0;
    for (int column = lane_index() % SQUARE_LANES * WIDTH; number >= 0 && column < head.size;
         column += SQUARE_LANES * WIDTH)
        squares += sum_of_squares(load<WIDTH>(call.qkv, call.dtype, head.start + column));
    squares = warp_reduce<SQUARE_LANES>(squares, add());
    if (place < places && lane_index() % SQUARE_LANES == 0)
        call.squares[(int64_t)blockIdx.x * places + place] = squares;
}

static bool heads_fit_vectors(const across_heads_arguments &call)
{
    return fits_vectors(call.heads.head_size, call.qkv, call.norms.query_scale, call.norms.key_scale) &&
           fits_vectors(call.heads.value_shortfall);
}

cudaError_t launch_head_squares(const across_heads_arguments *arguments, launch_queue queue)
{
    int items = across_heads_width(arguments) * SQUARE_LANES;
    int threads = threads_for(items, HEAD_THREADS);
    return launch(heads_fit_vectors(*arguments) ? head_squares_kernel<VECTOR> : head_squares_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}

/* Every warp adds the row's squares for itself. */
template <int WIDTH> static __global__ void across_heads_kernel(across_heads_arguments call)
{
    await_earlier_kernels();
    const head_layout &heads = call.heads;
    int places = across_heads_width(&call);
    auto inverse_rms = [&](int first, int count) {
        float sum = 0;
        for (int i = lane_index(); i < count; i += WARP)
            sum += load<1>(call.sums, call.sum_dtype, (int64_t)blockIdx.x * places + first + i).at[0];
        return 1.0F /
               sqrtf(warp_reduce<WARP>(sum, add()) / (float)(count * heads.head_size) + call.norms.epsilon);
    };
    float of_queries = inverse_rms(0, call.query_heads);
    float of_keys = inverse_rms(call.query_heads, places - call.query_heads);
    int column = ((int)blockIdx.y * thread_count() + thread_index()) * WIDTH;
    int key_column = column - heads.queries.count * heads.head_size;
    if (key_column >= heads.kv.count * heads.head_size)
        return;
    const float *scales =
        key_column < 0 ? call.norms.query_scale + column : call.norms.key_scale + key_column;
    int64_t index = qkv_row_offset(heads, (int32_t)blockIdx.x) + column;
    store(call.qkv, call.dtype, index,
          multiplied(load<WIDTH>(call.qkv, call.dtype, index), key_column < 0 ? of_queries : of_keys,
                     load<WIDTH>(scales, DTYPE_FLOAT32, 0)));
}

cudaError_t launch_normalize_across_heads(const across_heads_arguments *arguments, launch_queue queue)
{
    bool vectors = heads_fit_vectors(*arguments);
    int items = heads_in_row(arguments->heads, false) * arguments->heads.head_size / (vectors ? VECTOR : 1);
    int threads = threads_for(items, HEAD_THREADS);
    return launch(vectors ? across_heads_kernel<VECTOR> : across_heads_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}

template <int WIDTH> static __global__ void scale_queries_kernel(scale_queries_arguments call)
{
    await_earlier_kernels();
    int periods = (call.positions[blockIdx.x] + call.temperature.offset) / call.temperature.period;
    float factor = 1 + call.temperature.slope * log1pf((float)periods);
    int64_t start = qkv_row_offset(call.heads, (int32_t)blockIdx.x);
    for (int column = thread_index() * WIDTH;
         periods > 0 && column < call.heads.queries.count * call.heads.head_size;
         column += thread_count() * WIDTH) {
        floats<WIDTH> values = load<WIDTH>(call.qkv, call.dtype, start + column);
        UNROLL
        for (float &value : values.at)
            value *= factor;
        store(call.qkv, call.dtype, start + column, values);
    }
}

cudaError_t launch_scale_queries(const scale_queries_arguments *arguments, launch_queue queue)
{
    const head_layout &heads = arguments->heads;
    bool vectors = fits_vectors(heads.head_size, arguments->qkv) && fits_vectors(heads.value_shortfall);
    return launch(vectors ? scale_queries_kernel<VECTOR> : scale_queries_kernel<1>, arguments->rows,
                  threads_for(heads.queries.count * heads.head_size / VECTOR, HEAD_THREADS), 0, queue,
                  *arguments);
}
