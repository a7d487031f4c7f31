/* Attention for float32 and for the head sizes that have no tensor-core kernel. A block takes one row and one
 * query head, and walks the context with one key to a thread. */
#include "kernels/cuda/kv_layout.cuh"

constexpr int GENERAL_THREADS = 64;

/* The query and the output follow it, with room for a key each. */
struct general_shared {
    reduce_scratch reduce;
    int64_t value_offsets[GENERAL_THREADS];
    float weights[GENERAL_THREADS];
};

template <int WIDTH> DEVICE floats<WIDTH> load_kv(const attention_arguments &call, int64_t offset)
{
    return call.fp8_kv ? load_fp8<WIDTH>((const uint8_t *)call.kv_layer + offset)
                       : load<WIDTH>(call.kv_layer, call.dtype, offset);
}

/* What the elements of a key or a value in the pool are to be multiplied by. */
DEVICE float stored_factor(const attention_arguments &call, page_head page, qkv_part part, int place)
{
    if (!call.fp8_kv)
        return 1;
    const float *scale = part == QKV_KEYS ? call.rule.stored.key : call.rule.stored.value;
    return power_from_byte(((const uint8_t *)call.kv_layer)[page.exponents(part) + place]) *
           (scale ? *scale : 1);
}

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
    int value_size = head_value_size(&heads);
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

    seen_keys seen = keys_seen_by(call, tile);
    float maximum = -INFINITY;
    float total = 0;
    for (int first_key = attention_first_seen(call.rule, tile.first_position); first_key < seen.end;
         first_key += GENERAL_THREADS) {
        int keys = MIN(seen.end - first_key, GENERAL_THREADS);
        float score = -INFINITY;
        float value_factor = 0;
        int64_t value_offset = 0;
        if (thread_index() < keys) {
            int key = first_key + thread_index();
            int place = key % KV_PAGE_TOKENS;
            page_head page = find_page_head(call, seen.page_of(call, key), kv_head, size, value_size);
            value_factor = stored_factor(call, page, QKV_VALUES, place);
            value_offset = page.vector(QKV_VALUES, place);
            score = dot<WIDTH>(query, call, page.vector(QKV_KEYS, place)) *
                    stored_factor(call, page, QKV_KEYS, place) * call.rule.scale;
            score = call.rule.cap > 0 ? soft_cap(score, call.rule.cap) : score;
        }
        float top = fmaxf(maximum, block_reduce(score, larger()));
        float decay = expf(maximum - top);
        float weight = expf(score - top);
        maximum = top;
        shared.weights[thread_index()] = weight * value_factor;
        shared.value_offsets[thread_index()] = value_offset;
        total = total * decay + block_reduce(weight, add());

        for (int column = thread_index(); column < value_size; column += GENERAL_THREADS) {
            float sum = output[column] * decay;
            for (int key = 0; key < keys; key++)
                sum += shared.weights[key] * load_kv<1>(call, shared.value_offsets[key] + column).at[0];
            output[column] = sum;
        }
    }

    void *result = result_of(call, tile.first_row, (int)head, value_size);
    float factor = result_factor(call.rule, head, maximum * LOG2_E, total);
    for (int column = thread_index(); column < value_size; column += GENERAL_THREADS)
        store<1>(result, call.dtype, column, {{output[column] * factor}});
    if (thread_index() == 0)
        note_log_sum(call, tile.first_row, (int)head, maximum * LOG2_E + log2f(total));
}

cudaError_t launch_general_attention(const attention_arguments *arguments, launch_queue queue)
{
    int size = arguments->heads.head_size;
    bool vectors = fits_vectors(size, arguments->kv_layer);
    return launch(vectors ? general_attention_kernel<VECTOR> : general_attention_kernel<1>,
                  dim3(arguments->work.counts.tiles, arguments->heads.queries.count), GENERAL_THREADS,
                  sizeof(general_shared) + 2 * sizeof(float) * size, queue, *arguments);
}
