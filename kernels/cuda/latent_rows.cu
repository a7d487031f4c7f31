/* What latent attention does to each row on its own: the two norms, RoPE, and the write to the pool. */
#include "kernels/cuda/kv_layout.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/rounding.cuh"

constexpr int LATENT_ROW_THREADS = 256;

struct rotated_pair {
    int columns[2];
    float values[2];
};

/* Pair number `pair` of the vector at `start`. `rotations` is its row's. */
DEVICE rotated_pair rotate_pair(const latent_shape &shape, const void *array, enum dtype dtype, int64_t start,
                                const float *rotations, int pair)
{
    int half = shape.rotated / 2;
    int low = shape.adjacent_pairs ? 2 * pair : pair;
    int high = low + (shape.adjacent_pairs ? 1 : half);
    float first = load<1>(array, dtype, start + low).at[0];
    float second = load<1>(array, dtype, start + high).at[0];
    float cosine = rotations[pair];
    float sine = rotations[half + pair];
    return {{low, high}, {first * cosine - second * sine, second * cosine + first * sine}};
}

/* The block normalizes `width` elements of `compressed`, from `start` on, to `target`. */
template <int WIDTH>
DEVICE void normalize_vector(const latent_store_arguments &call, int64_t start, int width, const float *scale,
                             void *target, enum dtype target_dtype, int64_t target_start)
{
    float squares = 0;
    for (int column = thread_index() * WIDTH; column < width; column += thread_count() * WIDTH)
        squares += sum_of_squares(load<WIDTH>(call.compressed, call.dtype, start + column));
    float factor = 1.0F / sqrtf(block_reduce(squares, add()) / (float)width + call.layer.epsilon);
    for (int column = thread_index() * WIDTH; column < width; column += thread_count() * WIDTH)
        store(target, target_dtype, target_start + column,
              multiplied(load<WIDTH>(call.compressed, call.dtype, start + column), factor,
                         load<WIDTH>(scale, DTYPE_FLOAT32, column)));
}

template <int WIDTH>
DEVICE void write_token(const latent_store_arguments &call, const float *token, int32_t kv_row)
{
    int size = call.shape.rank + call.shape.rotated;
    int first = thread_index() * WIDTH;
    int stride = thread_count() * WIDTH;
    page_head page = find_page_head(call, kv_row / KV_PAGE_TOKENS, 0, size, 0);
    int64_t target = page.vector(QKV_KEYS, kv_row % KV_PAGE_TOKENS);
    if (!call.fp8_kv) {
        for (int column = first; column < size; column += stride)
            store(call.kv_layer, call.dtype, target + column, load<WIDTH>(token, DTYPE_FLOAT32, column));
        return;
    }
    uint32_t peak = 0;
    for (int column = first; column < size; column += stride)
        peak = larger()(peak, peak_bits(load<WIDTH>(token, DTYPE_FLOAT32, column)));
    int exponent = fp8_kv_exponent(block_reduce(peak, larger()));
    auto *codes = (uint8_t *)call.kv_layer;
    for (int column = first; column < size; column += stride)
        store_fp8(codes + target + column,
                  times(load<WIDTH>(token, DTYPE_FLOAT32, column), power_from_byte(127 - exponent)));
    if (thread_index() == 0)
        codes[page.exponents(QKV_KEYS) + kv_row % KV_PAGE_TOKENS] = (uint8_t)(127 + exponent);
}

/* A row's first block makes what is cached, in shared memory, and its second takes the query's vector. */
template <int WIDTH>
static __global__ void __launch_bounds__(LATENT_ROW_THREADS) latent_store_kernel(latent_store_arguments call)
{
    await_earlier_kernels();
    const latent_shape &shape = call.shape;
    int64_t row = blockIdx.x;
    int64_t start = row * latent_compressed_width(&shape);
    if (blockIdx.y == 1) {
        normalize_vector<WIDTH>(call, start, shape.query_rank, call.layer.query_scale, call.query_in,
                                call.dtype, row * shape.query_rank);
        return;
    }
    int32_t kv_row = call.kv_rows[row];
    if (kv_row < 0)
        return;
    auto *token = (float *)((reduce_scratch *)shared_memory() + 1);
    start += shape.query_rank;
    normalize_vector<WIDTH>(call, start, shape.rank, call.layer.latent_scale, token, DTYPE_FLOAT32, 0);
    for (int pair = thread_index(); pair < shape.rotated / 2; pair += thread_count()) {
        rotated_pair turned = rotate_pair(shape, call.compressed, call.dtype, start + shape.rank,
                                          call.layer.rotations + row * shape.rotated, pair);
        token[shape.rank + turned.columns[0]] = turned.values[0];
        token[shape.rank + turned.columns[1]] = turned.values[1];
    }
    __syncthreads();
    write_token<WIDTH>(call, token, kv_row);
}

cudaError_t launch_latent_store(const latent_store_arguments *arguments, launch_queue queue)
{
    const latent_store_arguments &call = *arguments;
    const latent_shape &shape = call.shape;
    bool vectors = fits_vectors(shape.rank, call.compressed, call.kv_layer, call.layer.latent_scale) &&
                   fits_vectors(shape.query_rank, call.query_in, call.layer.query_scale) &&
                   fits_vectors(shape.rotated);
    int size = shape.rank + shape.rotated;
    return launch(vectors ? latent_store_kernel<VECTOR> : latent_store_kernel<1>,
                  dim3(call.rows, shape.query_rank > 0 ? 2 : 1),
                  threads_for(MAX(size, shape.query_rank) / VECTOR, LATENT_ROW_THREADS),
                  sizeof(reduce_scratch) + size * sizeof(float), queue, call);
}

/* A thread takes one pair of one head. */
static __global__ void __launch_bounds__(LATENT_ROW_THREADS)
    latent_rotate_kernel(latent_rotate_arguments call)
{
    await_earlier_kernels();
    const latent_shape &shape = call.shape;
    int64_t row = blockIdx.x;
    int item = (int)blockIdx.y * thread_count() + thread_index();
    int head = item / (shape.rotated / 2);
    if (head >= shape.heads)
        return;
    int64_t start = (row * shape.heads + head) * (shape.unrotated + shape.rotated) + shape.unrotated;
    rotated_pair turned = rotate_pair(shape, call.queries, call.dtype, start,
                                      call.rotations + row * shape.rotated, item % (shape.rotated / 2));
    store<1>(call.queries, call.dtype, start + turned.columns[0], {{turned.values[0]}});
    store<1>(call.queries, call.dtype, start + turned.columns[1], {{turned.values[1]}});
}

cudaError_t launch_latent_rotate(const latent_rotate_arguments *arguments, launch_queue queue)
{
    int pairs = arguments->shape.heads * (arguments->shape.rotated / 2);
    int threads = threads_for(pairs, LATENT_ROW_THREADS);
    return launch(latent_rotate_kernel, dim3(arguments->rows, DIVIDE_UP(pairs, threads)), threads, 0, queue,
                  *arguments);
}
