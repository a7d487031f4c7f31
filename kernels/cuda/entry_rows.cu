/* Norms and rotations of single heads, and the making of a cache's entries. A warp changes a head in shared
 * memory. */
#include "kernels/cuda/entries.cuh"
#include "kernels/cuda/rounding.cuh"

constexpr int CHANGE_WARPS = 8;
constexpr int COMPRESS_THREADS = 512;

/* Zeros fill the rest. */
static __host__ __device__ int room_for(const head_change &change)
{
    return ROUND_UP(change.size, ENTRY_ALIGNMENT);
}

DEVICE void normalize_in_place(const head_change &change, float *values)
{
    int count = change.normed.count;
    auto mean_of = [&](auto term) {
        float total = 0;
        for (int i = lane_index(); i < count; i += WARP)
            total += term(values[i]);
        return warp_reduce<WARP>(total, add()) / (float)count;
    };
    float mean = change.bias ? mean_of([](float x) { return x; }) : 0;
    float factor = 1.0F / sqrtf(mean_of([=](float x) { return (x - mean) * (x - mean); }) + change.epsilon);
    UNROLL_BY(8)
    for (int i = lane_index(); i < count; i += WARP)
        values[i] = (values[i] - mean) * factor * (change.scale ? change.scale[i] : 1) +
                    (change.bias ? change.bias[i] : 0);
}

DEVICE void rotate_in_place(const head_change &change, int position, float *values)
{
    int half = change.rotated.count / 2;
    for (int pair = lane_index(); pair < half; pair += WARP) {
        float sine;
        float cosine;
        sincosf((float)position * change.frequencies[pair], &sine, &cosine);
        sine *= change.turns_back ? -change.amplitude : change.amplitude;
        cosine *= change.amplitude;
        float *low = values + (change.adjacent_pairs ? 2 * pair : pair);
        float *high = low + (change.adjacent_pairs ? 1 : half);
        float turned = *low * cosine - *high * sine;
        *high = *high * cosine + *low * sine;
        *low = turned;
    }
}

DEVICE void change_in_place(const head_change &change, int position, float *values)
{
    for (int i = change.size + lane_index(); i < room_for(change); i += WARP)
        values[i] = 0;
    __syncwarp();
    if (change.normed.count > 0)
        normalize_in_place(change, values + change.normed.first);
    __syncwarp();
    rotate_in_place(change, position, values + change.rotated.first);
    __syncwarp();
}

/* A fine cache in float16 takes FP8's scale, which leaves it room on both sides. */
DEVICE void store_entry(const entry_cache &cache, int32_t kv_row, int entry, const float *values)
{
    stored_entry target = entry_at(cache, slot_in_page(cache.layout, kv_row / KV_PAGE_TOKENS, entry));
    int width = ROUND_UP(cache.layout.width, ENTRY_ALIGNMENT);
    int exponent = 0;
    if (cache.dtype == DTYPE_FP8 || (cache.layout.is_fine && cache.dtype != DTYPE_FLOAT32)) {
        uint32_t peak = 0;
        for (int column = lane_index() * VECTOR; column < width; column += WARP * VECTOR)
            peak = larger()(peak, peak_bits(load<VECTOR>(values, DTYPE_FLOAT32, column)));
        exponent = fp8_kv_exponent(warp_reduce<WARP>(peak, larger()));
    }
    for (int column = lane_index() * VECTOR; column < width; column += WARP * VECTOR) {
        floats<VECTOR> scaled =
            times(load<VECTOR>(values, DTYPE_FLOAT32, column), power_from_byte(127 - exponent));
        if (cache.dtype == DTYPE_FP8)
            store_fp8((uint8_t *)target.elements + column, scaled);
        else
            store(target.elements, cache.dtype, column, scaled);
    }
    if (lane_index() == 0)
        *target.scale = power_from_byte(127 + exponent);
}

template <int WIDTH>
static __global__ void __launch_bounds__(CHANGE_WARPS *WARP) change_heads_kernel(change_heads_arguments call)
{
    await_earlier_kernels();
    int row = (int)blockIdx.x;
    int head = (int)blockIdx.y * (thread_count() / WARP) + warp_index();
    int32_t kv_row = call.stored.kv_rows ? call.stored.kv_rows[row] : 0;
    if (head >= call.heads || kv_row < 0)
        return;
    float *values = (float *)shared_memory() + (ptrdiff_t)warp_index() * room_for(call.change);
    int position = call.positions[row];
    int64_t in = head_offset(call.in, row, head);
    UNROLL_BY(4)
    for (int column = lane_index() * WIDTH; column < call.change.size; column += WARP * WIDTH)
        store(values, DTYPE_FLOAT32, column, load<WIDTH>(call.in.values, call.in.dtype, in + column));
    change_in_place(call.change, position, values);
    if (call.stored.kv_rows) {
        store_entry(call.stored.cache, kv_row, position, values);
        return;
    }
    int64_t out = head_offset(call.out, row, head);
    for (int column = lane_index() * WIDTH; column < call.change.size; column += WARP * WIDTH)
        store(call.out.values, call.out.dtype, out + column, load<WIDTH>(values, DTYPE_FLOAT32, column));
}

cudaError_t launch_change_heads(const change_heads_arguments *arguments, launch_queue queue)
{
    const change_heads_arguments &call = *arguments;
    bool vectors = fits_vectors(call.change.size) && rows_fit_vectors(call.in) && rows_fit_vectors(call.out);
    int room = MAX(room_for(call.change), 1);
    int warps = MAX(MIN(MIN(call.heads, CHANGE_WARPS), 2 * ENTRY_MAX_WIDTH / room), 1);
    return launch(vectors ? change_heads_kernel<VECTOR> : change_heads_kernel<1>,
                  dim3(call.rows, DIVIDE_UP(call.heads, warps)), warps * WARP, sizeof(float) * warps * room,
                  queue, call);
}

/* One position of those that an entry is made from. */
struct pooled_input {
    const char *elements;
    float scale;
    int first_column;
};

/* A block takes a row, and a thread one element of its entry. The pooled vector and then the list of inputs
 * lie in shared memory. */
static __global__ void __launch_bounds__(COMPRESS_THREADS) compress_kernel(compress_arguments call)
{
    await_earlier_kernels();
    int row = (int)blockIdx.x;
    int period = call.entries.cache.layout.period;
    int end = call.step.positions[row] + 1;
    int32_t kv_row = call.entries.kv_rows[row];
    if (kv_row < 0 || end % period != 0)
        return;
    auto *pooled = (float *)shared_memory();
    auto *inputs = (pooled_input *)(pooled + room_for(call.change));
    const entry_cache &cache = call.inputs.cache;
    int values = cache.layout.width / 2;
    int first = MAX(end - period * (call.overlaps ? 2 : 1), 0);
    const int32_t *pages = pages_of_run(call.inputs, run_of_row(call.step, row));
    for (int position = first + thread_index(); position < end; position += thread_count()) {
        stored_entry input = entry_at(cache, slot_of(call.inputs, pages, position));
        inputs[position - first] = {input.elements, *input.scale,
                                    call.overlaps && position >= end - period ? values / 2 : 0};
    }
    __syncthreads();

    for (int element = thread_index(); element < call.change.size; element += thread_count()) {
        float peak = -INFINITY;
        float total = 0;
        float sum = 0;
        UNROLL_BY(8)
        for (int i = 0; i < end - first; i++) {
            pooled_input input = inputs[i];
            int column = input.first_column + element;
            float value = load<1>(input.elements, cache.dtype, column).at[0] * input.scale;
            float logit = load<1>(input.elements, cache.dtype, values + column).at[0] * input.scale +
                          call.biases[(i & (period - 1)) * values + column];
            float top = fmaxf(peak, logit);
            float decay = expf(peak - top);
            float weight = expf(logit - top);
            total = total * decay + weight;
            sum = sum * decay + weight * value;
            peak = top;
        }
        pooled[element] = sum / total;
    }
    __syncthreads();
    if (warp_index() > 0)
        return;
    change_in_place(call.change, end - period, pooled);
    store_entry(call.entries.cache, kv_row, end / period - 1, pooled);
}

cudaError_t launch_compress(const compress_arguments *arguments, launch_queue queue)
{
    const compress_arguments &call = *arguments;
    CHECK(call.inputs.cache.dtype != DTYPE_FP8);
    int inputs = call.entries.cache.layout.period * (call.overlaps ? 2 : 1);
    return launch(compress_kernel, call.rows, threads_for(call.change.size, COMPRESS_THREADS),
                  sizeof(float) * room_for(call.change) + sizeof(pooled_input) * inputs, queue, call);
}
