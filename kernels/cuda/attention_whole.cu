/* An encoder's attention, straight from `qkv`. A block takes one head and one tile of a run's rows, and walks
 * the whole run's keys from its first, so a row's bits do not depend on the other runs. */
#include "kernels/cuda/attention_tile.cuh"
#include "kernels/run_tiles.h"

constexpr int WHOLE_WARPS = 4;
constexpr int WHOLE_THREADS = WHOLE_WARPS * WARP;

enum qkv_part {
    QKV_QUERIES,
    QKV_KEYS,
    QKV_VALUES,
};

/* Where the block's head starts in a row. */
DEVICE int64_t head_offset(const whole_attention_arguments &call, int32_t row, qkv_part part)
{
    return (((int64_t)row * 3 + part) * call.heads + blockIdx.y) * call.head_size;
}

DEVICE int64_t output_offset(const whole_attention_arguments &call, int32_t row)
{
    return ((int64_t)row * call.heads + blockIdx.y) * call.head_size;
}

/* On tensor cores, with heads padded to HEAD. */

constexpr int TENSOR_ROWS = WHOLE_WARPS * MMA_ROWS;
constexpr int TENSOR_KEYS = 32;

template <int HEAD> struct whole_shared {
    padded_row<HEAD> queries[TENSOR_ROWS]; /* and at the end, the output */
    padded_row<HEAD> keys[TENSOR_KEYS];
    padded_row<HEAD> values[TENSOR_KEYS];
};

/* Starts copying ROWS rows. What lies past `rows` or past the head becomes zeros. */
template <int ROWS, int HEAD>
DEVICE void fetch_rows(padded_row<HEAD> *target, const whole_attention_arguments &call, range rows,
                       qkv_part part)
{
    for (int item = thread_index(); item < ROWS * HEAD / VECTOR; item += WHOLE_THREADS) {
        int row = item / (HEAD / VECTOR);
        int column = item % (HEAD / VECTOR) * VECTOR;
        bool exists = row < rows.count && column < call.head_size;
        copy_async(&target[row].at[column],
                   (const uint16_t *)call.qkv +
                       (exists ? head_offset(call, rows.first + row, part) + column : 0),
                   exists);
    }
    copy_async_commit();
}

template <typename Element, int HEAD>
static __global__ void __launch_bounds__(WHOLE_THREADS) whole_attention_kernel(whole_attention_arguments call)
{
    await_earlier_kernels();
    auto &shared = *(whole_shared<HEAD> *)shared_memory();
    run_tile tile = run_tile_at(call.runs, call.run_count, TENSOR_ROWS, (int32_t)blockIdx.x);
    if (tile.rows.count <= 0)
        return;
    fetch_rows<TENSOR_ROWS>(shared.queries, call, tile.rows, QKV_QUERIES);
    fetch_rows<TENSOR_KEYS>(shared.keys, call, tile.run, QKV_KEYS);

    int first_row = warp_index() * MMA_ROWS;
    warp_attention<Element, HEAD, 1, TENSOR_KEYS> state;
    for (range left = tile.run; left.count > 0; left = {left.first + TENSOR_KEYS, left.count - TENSOR_KEYS}) {
        copy_async_wait<0>();
        __syncthreads(); /* the keys are there, and the last values are done with */
        fetch_rows<TENSOR_KEYS>(shared.values, call, left, QKV_VALUES);
        state.score(shared.queries + first_row, shared.keys);

        copy_async_wait<0>();
        __syncthreads(); /* the values are there, and the keys are done with */
        if (left.count > TENSOR_KEYS)
            fetch_rows<TENSOR_KEYS>(shared.keys, call, {left.first + TENSOR_KEYS, left.count - TENSOR_KEYS},
                                    QKV_KEYS);
        else
            state.mask([&](int, int key) { return key >= left.count; });
        state.weigh(call.scale * LOG2_E);
        state.accumulate(shared.values);
    }

    write_normalized(state, shared.queries + first_row);
    __syncwarp();
    for (int item = lane_index(); item < MMA_ROWS * HEAD / VECTOR; item += WARP) {
        int row = first_row + item / (HEAD / VECTOR);
        int column = item % (HEAD / VECTOR) * VECTOR;
        if (row < tile.rows.count && column < call.head_size)
            *(uint4 *)((uint16_t *)call.out + output_offset(call, tile.rows.first + row) + column) =
                *(const uint4 *)&shared.queries[row].at[column];
    }
}

template <typename Element, int HEAD> struct whole_launcher {
    static cudaError_t run(const whole_attention_arguments &call, launch_queue queue)
    {
        return launch(whole_attention_kernel<Element, HEAD>,
                      dim3(run_tile_count(call.rows, call.run_count, TENSOR_ROWS), call.heads), WHOLE_THREADS,
                      sizeof(whole_shared<HEAD>), queue, call);
    }
};

/* In float32, for any dtype and head size. A warp has WARP_QUERIES queries; a lane scores one key, and then
 * sums its own columns of the values. */

constexpr int WARP_QUERIES = 4;
constexpr int PLAIN_ROWS = WHOLE_WARPS * WARP_QUERIES;

/* Parts of the shared memory. Rows are one longer than a head, which puts the lanes' keys in different banks.
 */
struct plain_tiles {
    int stride;
    float *queries; /* [PLAIN_ROWS, stride] */
    float *outputs; /* [PLAIN_ROWS, stride] */
    float *keys;    /* [WARP, stride] */
    float *values;  /* [WARP, stride] */
    float *weights; /* [PLAIN_ROWS, WARP] */
};

static size_t plain_tiles_bytes(int32_t head_size)
{
    return sizeof(float) * (2 * (PLAIN_ROWS + WARP) * (head_size + 1) + PLAIN_ROWS * WARP);
}

DEVICE plain_tiles place_plain_tiles(int32_t head_size)
{
    auto *start = (float *)shared_memory();
    ptrdiff_t stride = head_size + 1;
    float *keys = start + stride * 2 * PLAIN_ROWS;
    return {(int)stride,
            start,
            start + stride * PLAIN_ROWS,
            keys,
            keys + stride * WARP,
            keys + stride * 2 * WARP};
}

/* Fills `count` rows: with zeros past `rows`. */
DEVICE void widen_rows(float *target, int count, const whole_attention_arguments &call, range rows,
                       qkv_part part)
{
    for (int row = warp_index(); row < count; row += WHOLE_WARPS) {
        for (int column = lane_index(); column < call.head_size; column += WARP)
            target[row * (call.head_size + 1) + column] =
                row < rows.count
                    ? load<1>(call.qkv, call.dtype, head_offset(call, rows.first + row, part) + column).at[0]
                    : 0;
    }
}

struct plain_softmax {
    float maximum[WARP_QUERIES];
    float total[WARP_QUERIES]; /* this lane's keys only */
    float decay[WARP_QUERIES]; /* of what was summed before the last keys */
};

DEVICE void weigh_keys(const plain_tiles &tiles, const whole_attention_arguments &call, int keys,
                       plain_softmax &softmax)
{
    int first = warp_index() * WARP_QUERIES;
    float scores[WARP_QUERIES] = {};
    for (int column = 0; column < call.head_size; column++) {
        float key = tiles.keys[lane_index() * tiles.stride + column];
        UNROLL
        for (int i = 0; i < WARP_QUERIES; i++)
            scores[i] += tiles.queries[(first + i) * tiles.stride + column] * key;
    }
    UNROLL
    for (int i = 0; i < WARP_QUERIES; i++) {
        float score = lane_index() < keys ? scores[i] * call.scale : -INFINITY;
        float top = fmaxf(softmax.maximum[i], warp_reduce<WARP>(score, larger()));
        float weight = expf(score - top);
        softmax.decay[i] = expf(softmax.maximum[i] - top);
        softmax.maximum[i] = top;
        softmax.total[i] = softmax.total[i] * softmax.decay[i] + weight;
        tiles.weights[(first + i) * WARP + lane_index()] = weight;
    }
    __syncwarp();
}

DEVICE void add_values(const plain_tiles &tiles, int head_size, int keys, bool starts,
                       const plain_softmax &softmax)
{
    int first = warp_index() * WARP_QUERIES;
    for (int column = lane_index(); column < head_size; column += WARP) {
        float sums[WARP_QUERIES];
        UNROLL
        for (int i = 0; i < WARP_QUERIES; i++)
            sums[i] = starts ? 0 : tiles.outputs[(first + i) * tiles.stride + column] * softmax.decay[i];
        for (int key = 0; key < keys; key++) {
            float value = tiles.values[key * tiles.stride + column];
            UNROLL
            for (int i = 0; i < WARP_QUERIES; i++)
                sums[i] += tiles.weights[(first + i) * WARP + key] * value;
        }
        UNROLL
        for (int i = 0; i < WARP_QUERIES; i++)
            tiles.outputs[(first + i) * tiles.stride + column] = sums[i];
    }
}

static __global__ void __launch_bounds__(WHOLE_THREADS)
    plain_whole_attention_kernel(whole_attention_arguments call)
{
    await_earlier_kernels();
    plain_tiles tiles = place_plain_tiles(call.head_size);
    run_tile tile = run_tile_at(call.runs, call.run_count, PLAIN_ROWS, (int32_t)blockIdx.x);
    if (tile.rows.count <= 0)
        return;
    widen_rows(tiles.queries, PLAIN_ROWS, call, tile.rows, QKV_QUERIES);

    plain_softmax softmax = {{NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE}, {}, {}};
    for (range left = tile.run; left.count > 0; left = {left.first + WARP, left.count - WARP}) {
        widen_rows(tiles.keys, WARP, call, left, QKV_KEYS);
        widen_rows(tiles.values, WARP, call, left, QKV_VALUES);
        __syncthreads();
        weigh_keys(tiles, call, left.count, softmax);
        add_values(tiles, call.head_size, MIN(left.count, WARP), left.first == tile.run.first, softmax);
        __syncthreads();
    }

    UNROLL
    for (int i = 0; i < WARP_QUERIES; i++) {
        int row = warp_index() * WARP_QUERIES + i;
        float total = warp_reduce<WARP>(softmax.total[i], add());
        for (int column = lane_index(); row < tile.rows.count && column < call.head_size; column += WARP)
            store<1>(call.out, call.dtype, output_offset(call, tile.rows.first + row) + column,
                     {{tiles.outputs[row * tiles.stride + column] / total}});
    }
}

cudaError_t launch_whole_attention(const whole_attention_arguments *arguments, launch_queue queue)
{
    const whole_attention_arguments &call = *arguments;
    if (call.plain || call.dtype == DTYPE_FLOAT32 || call.head_size > 80 ||
        !fits_vectors(call.head_size, call.qkv, call.out))
        return launch(plain_whole_attention_kernel,
                      dim3(run_tile_count(call.rows, call.run_count, PLAIN_ROWS), call.heads), WHOLE_THREADS,
                      plain_tiles_bytes(call.head_size), queue, call);
    return call.head_size <= 32   ? launch_for_dtype<whole_launcher, 32>(call, queue)
           : call.head_size <= 64 ? launch_for_dtype<whole_launcher, 64>(call, queue)
                                  : launch_for_dtype<whole_launcher, 80>(call, queue);
}
