/* Rotary position embedding, fused with the norms of heads before it, and the write of keys and values to
 * their pages. */
#include "kernels/cuda/kv_layout.cuh"

constexpr int ROPE_THREADS = 128;

static __global__ void rotations_kernel(rotations_arguments call)
{
    await_earlier_kernels();
    int half = call.rotated / 2;
    float position = (float)call.positions[blockIdx.x];
    float *row = call.rotations + (int64_t)blockIdx.x * call.rotated;
    for (int i = thread_index(); i < half; i += thread_count()) {
        float sine;
        float cosine;
        sincosf(position * call.frequencies[i], &sine, &cosine);
        row[i] = cosine * call.amplitude;
        row[half + i] = sine * call.amplitude;
    }
}

cudaError_t launch_rotations(const rotations_arguments *arguments, launch_queue queue)
{
    return launch(rotations_kernel, arguments->rows, threads_for(arguments->rotated / 2, ROPE_THREADS), 0,
                  queue, *arguments);
}

/* The lanes of one head are a power of two, and neighbours. Every lane of the warp calls this. */
template <int WIDTH>
DEVICE float inverse_rms(const rope_arguments &call, floats<WIDTH> low, floats<WIDTH> high)
{
    float squares = 0;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        squares += low.at[i] * low.at[i] + high.at[i] * high.at[i];
    for (int distance = call.heads.head_size / 4 / WIDTH; distance > 0; distance /= 2)
        squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    return 1.0F / sqrtf(squares / (float)call.heads.head_size + call.norms.epsilon);
}

/* Rounded as a launch of its own would store them. */
template <int WIDTH>
DEVICE floats<WIDTH> scaled(floats<WIDTH> values, enum dtype dtype, float factor, const float *scales)
{
    floats<WIDTH> own = load<WIDTH>(scales, DTYPE_FLOAT32, 0);
    UNROLL
    for (int i = 0; i < WIDTH; i++) {
        float value = values.at[i] * factor * own.at[i];
        values.at[i] = dtype == DTYPE_FLOAT32 ? value : widen(dtype, pack_pair(dtype, value, 0));
    }
    return values;
}

/* A thread takes WIDTH elements from each half of one head's rotated part, or of the rest. */
template <int WIDTH> static __global__ void rope_kernel(rope_arguments call)
{
    await_earlier_kernels();
    const head_layout &heads = call.heads;
    int half = heads.head_size / 2;
    int item = (int)blockIdx.y * thread_count() + thread_index();
    int head_count = heads.queries.count + 2 * heads.kv.count;
    bool exists = item / (half / WIDTH) < head_count;
    int head = exists ? item / (half / WIDTH) : 0;
    int column = item % (half / WIDTH) * WIDTH;
    int32_t kv_row = call.kv_rows[blockIdx.x];
    if (kv_row < 0 || (!exists && !call.norms.query_scale))
        return;

    bool in_rest = column >= call.rotated / 2;
    int distance = in_rest ? half - call.rotated / 2 : call.rotated / 2;
    column += in_rest ? call.rotated / 2 : 0;
    int64_t source = qkv_row_offset(heads, (int32_t)blockIdx.x) + (int64_t)head * heads.head_size + column;
    floats<WIDTH> low = load<WIDTH>(call.qkv, call.dtype, source);
    floats<WIDTH> high = load<WIDTH>(call.qkv, call.dtype, source + distance);
    bool is_value = head >= heads.queries.count + heads.kv.count;
    if (call.norms.query_scale) {
        float factor = inverse_rms(call, low, high);
        if (!exists)
            return;
        const float *scales =
            (head < heads.queries.count ? call.norms.query_scale : call.norms.key_scale) + column;
        if (!is_value) {
            low = scaled(low, call.dtype, factor, scales);
            high = scaled(high, call.dtype, factor, scales + distance);
        }
    }
    if (!is_value && !in_rest) {
        int64_t angle = (int64_t)blockIdx.x * call.rotated + column;
        floats<WIDTH> cosine = load<WIDTH>(call.rotations, DTYPE_FLOAT32, angle);
        floats<WIDTH> sine = load<WIDTH>(call.rotations, DTYPE_FLOAT32, angle + distance);
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            float turned = low.at[i] * cosine.at[i] - high.at[i] * sine.at[i];
            high.at[i] = high.at[i] * cosine.at[i] + low.at[i] * sine.at[i];
            low.at[i] = turned;
        }
    }

    void *array = call.qkv;
    int64_t target = source;
    if (head >= heads.queries.count) {
        int kv_head = head - heads.queries.count - (is_value ? heads.kv.count : 0);
        int64_t place = kv_row % KV_PAGE_TOKENS + (is_value ? KV_PAGE_TOKENS : 0);
        array = call.kv_layer;
        target = kv_page_offset(kv_row / KV_PAGE_TOKENS, call.page_stride, kv_head, heads.head_size) +
                 place * heads.head_size + column;
    }
    if (head >= heads.queries.count && call.fp8_kv) {
        store_fp8((uint8_t *)array + target, low);
        store_fp8((uint8_t *)array + target + distance, high);
        return;
    }
    store(array, call.dtype, target, low);
    store(array, call.dtype, target + distance, high);
}

static bool rope_fits_vectors(const rope_arguments &call)
{
    return fits_vectors(call.heads.head_size / 2, call.qkv, call.kv_layer, call.rotations,
                        call.norms.query_scale, call.norms.key_scale) &&
           fits_vectors(call.rotated / 2);
}

bool rope_takes_norms(const rope_arguments *arguments)
{
    int lanes = arguments->heads.head_size / 2 / VECTOR;
    return rope_fits_vectors(*arguments) && lanes <= WARP && (lanes & (lanes - 1)) == 0;
}

cudaError_t launch_rope(const rope_arguments *arguments, launch_queue queue)
{
    const head_layout &heads = arguments->heads;
    int half = heads.head_size / 2;
    bool vectors = rope_fits_vectors(*arguments);
    CHECK(!arguments->norms.query_scale || rope_takes_norms(arguments));
    int items = (heads.queries.count + 2 * heads.kv.count) * (half / (vectors ? VECTOR : 1));
    int threads = threads_for(items, ROPE_THREADS);
    return launch(vectors ? rope_kernel<VECTOR> : rope_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}
