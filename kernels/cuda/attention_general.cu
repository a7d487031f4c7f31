/* Attention for float32 and for the head sizes that have no tensor-core kernel. A block takes one row and one
 * query head, and walks the context with one key to a thread. */
#include "kernels/cuda/kv_layout.cuh"

constexpr int GENERAL_THREADS = 64;

/* The query and the output follow it, head_size floats each. */
struct general_shared {
    reduce_scratch reduce;
    int64_t value_offsets[GENERAL_THREADS];
    float weights[GENERAL_THREADS];
};

template <int WIDTH> DEVICE float dot(const float *query, const attention_arguments &call, int64_t key_offset)
{
    float sum = 0;
    for (int column = 0; column < call.heads.head_size; column += WIDTH) {
        floats<WIDTH> key = load_kv<WIDTH>(call, key_offset + column);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            sum += query[column + i] * key.at[i];
    }
    return sum;
}

template <int WIDTH> static __global__ void general_attention_kernel(attention_arguments call)
{
    await_earlier_kernels();
    const head_layout &heads = call.heads;
    int size = heads.head_size;
    auto &shared = *(general_shared *)shared_memory();
    float *query = (float *)(&shared + 1);
    float *output = query + size;

    batch_run tile = call.work.tiles[blockIdx.x].run;
    if (tile.row_count == 0)
        return;
    int64_t head = blockIdx.y;
    int kv_head = (int)(heads.queries.first + head) / heads.group_size - heads.kv.first;
    for (int column = thread_index(); column < size; column += GENERAL_THREADS) {
        int64_t source = qkv_row_offset(heads, tile.first_row) + head * size + column;
        query[column] = load<1>(call.qkv, call.dtype, source).at[0];
        output[column] = 0;
    }
    __syncthreads();

    int32_t first_page = first_page_of(call, tile.first_page, tile.first_row);
    float maximum = -INFINITY;
    float total = 0;
    for (int first_key = attention_first_seen(call.rule, tile.first_position);
         first_key <= tile.first_position; first_key += GENERAL_THREADS) {
        int keys = MIN(tile.first_position + 1 - first_key, GENERAL_THREADS);
        float score = -INFINITY;
        int64_t offset = 0;
        if (thread_index() < keys) {
            int key = first_key + thread_index();
            int32_t page = call.pages[first_page + key / KV_PAGE_TOKENS];
            offset = kv_page_offset(page, call.page_stride, kv_head, size) +
                     (int64_t)(key % KV_PAGE_TOKENS) * size;
            score = dot<WIDTH>(query, call, offset) * call.rule.scale;
            score = call.rule.cap > 0 ? soft_cap(score, call.rule.cap) : score;
        }
        float top = fmaxf(maximum, block_reduce(score, larger()));
        float decay = expf(maximum - top);
        float weight = expf(score - top);
        maximum = top;
        shared.weights[thread_index()] = weight;
        shared.value_offsets[thread_index()] = offset + (int64_t)KV_PAGE_TOKENS * size;
        total = total * decay + block_reduce(weight, add());

        for (int column = thread_index(); column < size; column += GENERAL_THREADS) {
            float sum = output[column] * decay;
            for (int key = 0; key < keys; key++)
                sum += shared.weights[key] * load_kv<1>(call, shared.value_offsets[key] + column).at[0];
            output[column] = sum;
        }
    }

    int64_t target = ((int64_t)tile.first_row * heads.queries.count + head) * size;
    for (int column = thread_index(); column < size; column += GENERAL_THREADS)
        store<1>(call.out, call.dtype, target + column, {{output[column] / total}});
}

cudaError_t launch_general_attention(const attention_arguments *arguments, launch_queue queue)
{
    int size = arguments->heads.head_size;
    bool vectors = fits_vectors(size, arguments->kv_layer);
    return launch(vectors ? general_attention_kernel<VECTOR> : general_attention_kernel<1>,
                  dim3(arguments->work.counts.tiles, arguments->heads.queries.count), GENERAL_THREADS,
                  sizeof(general_shared) + 2 * sizeof(float) * size, queue, *arguments);
}
