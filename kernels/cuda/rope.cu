/* Rotary position embedding, fused with the write of keys and values to their pages. */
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

/* A thread takes WIDTH elements from each half of one head's rotated part, or of the rest. */
template <int WIDTH> static __global__ void rope_kernel(rope_arguments call)
{
    await_earlier_kernels();
    const head_layout &heads = call.heads;
    int half = heads.head_size / 2;
    int item = (int)blockIdx.y * thread_count() + thread_index();
    int head = item / (half / WIDTH);
    int column = item % (half / WIDTH) * WIDTH;
    int32_t kv_row = call.kv_rows[blockIdx.x];
    if (head >= heads.queries.count + 2 * heads.kv.count || kv_row < 0)
        return;

    bool in_rest = column >= call.rotated / 2;
    int distance = in_rest ? half - call.rotated / 2 : call.rotated / 2;
    column += in_rest ? call.rotated / 2 : 0;
    int64_t source = qkv_row_offset(heads, (int32_t)blockIdx.x) + (int64_t)head * heads.head_size + column;
    floats<WIDTH> low = load<WIDTH>(call.qkv, call.dtype, source);
    floats<WIDTH> high = load<WIDTH>(call.qkv, call.dtype, source + distance);
    bool is_value = head >= heads.queries.count + heads.kv.count;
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

cudaError_t launch_rope(const rope_arguments *arguments, launch_queue queue)
{
    const head_layout &heads = arguments->heads;
    int half = heads.head_size / 2;
    bool vectors = fits_vectors(half, arguments->qkv, arguments->kv_layer, arguments->rotations) &&
                   fits_vectors(arguments->rotated / 2);
    int items = (heads.queries.count + 2 * heads.kv.count) * (half / (vectors ? VECTOR : 1));
    int threads = threads_for(items, ROPE_THREADS);
    return launch(vectors ? rope_kernel<VECTOR> : rope_kernel<1>,
                  dim3(arguments->rows, DIVIDE_UP(items, threads)), threads, 0, queue, *arguments);
}
