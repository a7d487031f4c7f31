/* An encoder's attention, straight from `qkv`. A block takes one head and one tile of a run's rows, and walks
 * the whole run's keys from its first, so a row's bits do not depend on the other runs. */
#include "kernels/cuda/attention_tile.cuh"
#include "kernels/run_tiles.h"

constexpr int WHOLE_WARPS = 4;
constexpr int WHOLE_THREADS = WHOLE_WARPS * WARP;

/* Where the block's head starts in a row. */
DEVICE int64_t head_offset(const whole_attention_arguments &call, int32_t row, qkv_part part)
{
    return (((int64_t)row * 3 + part) * call.heads + blockIdx.y) * call.head_size;
}

DEVICE int64_t output_offset(const whole_attention_arguments &call, int32_t row)
{
    return ((int64_t)row * call.heads + blockIdx.y) * call.head_size;
}

/* On tensor cores, with heads padded to HEAD. A warp keeps TILES tiles of queries in registers. Two of them
 * halve the reads of shared memory, and leave half as many blocks. */

constexpr int TENSOR_KEYS = 32; /* at a time, whatever the tiles, so that these change no bit */

template <int HEAD, int TILES> struct whole_shared {
    static constexpr int ROWS = WHOLE_WARPS * TILES * MMA_ROWS;
    static constexpr int STAGE_KEYS = TILES * TENSOR_KEYS;
    padded_row<HEAD> queries[ROWS]; /* and at the end, the output */
    struct {
        padded_row<HEAD> keys[STAGE_KEYS];
        padded_row<HEAD> values[STAGE_KEYS];
    } stages[2];
};

/* Starts copying ROWS rows, from column FIRST on. What lies past `rows` or past the head becomes zeros. */
template <int ROWS, int FIRST = 0, int HEAD>
DEVICE void fetch_rows(padded_row<HEAD> *target, const whole_attention_arguments &call, range rows,
                       qkv_part part)
{
    constexpr int LANES = MIN(HEAD - FIRST, 64) / VECTOR; /* of one row */
    constexpr int AT_ONCE = WHOLE_THREADS / LANES;
    int own_row = thread_index() / LANES;
    int column = FIRST + thread_index() % LANES * VECTOR;
    int64_t stride = (int64_t)3 * call.heads * call.head_size;
    const uint16_t *source =
        (const uint16_t *)call.qkv + head_offset(call, rows.first + own_row, part) + column;
    UNROLL
    for (int row = 0; row < ROWS; row += AT_ONCE) {
        bool exists = row + own_row < rows.count && column < call.head_size;
        if (AT_ONCE <= ROWS || own_row < ROWS)
            copy_async(&target[row + own_row].at[column], exists ? source + row * stride : call.qkv, exists);
    }
    if constexpr (FIRST + LANES * VECTOR < HEAD)
        fetch_rows<ROWS, FIRST + LANES * VECTOR>(target, call, rows, part);
}

template <typename Element, int HEAD, int TILES>
static __global__ void __launch_bounds__(WHOLE_THREADS) whole_attention_kernel(whole_attention_arguments call)
{
    constexpr int ROWS = whole_shared<HEAD, TILES>::ROWS, STAGE_KEYS = whole_shared<HEAD, TILES>::STAGE_KEYS;
    await_earlier_kernels();
    auto &shared = *(whole_shared<HEAD, TILES> *)shared_memory();
    run_tile tile = run_tile_at(call.runs, call.run_count, ROWS, (int32_t)blockIdx.x);
    if (tile.rows.count <= 0)
        return;
    auto fetch = [&](int stage, int done) {
        range left = {tile.run.first + done, tile.run.count - done};
        if (left.count > 0) {
            fetch_rows<STAGE_KEYS>(shared.stages[stage].keys, call, left, QKV_KEYS);
            fetch_rows<STAGE_KEYS>(shared.stages[stage].values, call, left, QKV_VALUES);
        }
        copy_async_commit();
    };
    fetch_rows<ROWS>(shared.queries, call, tile.rows, QKV_QUERIES);
    fetch(0, 0);
    copy_async_wait<0>();
    __syncthreads();
    int first_row = warp_index() * TILES * MMA_ROWS;
    square_operand queries[TILES][HEAD / 16];
    UNROLL
    for (int i = 0; i < TILES * HEAD / 16; i++)
        queries[i % TILES][i / TILES] =
            load_square(&shared.queries[first_row + i % TILES * MMA_ROWS], i / TILES * 16);

    warp_attention<Element, HEAD, TILES, TENSOR_KEYS> state;
    for (int done = 0, stage = 0; done < tile.run.count; done += STAGE_KEYS, stage ^= 1) {
        fetch(stage ^ 1, done + STAGE_KEYS);
        UNROLL_BY(1)
        for (int first = 0; first < MIN(STAGE_KEYS, tile.run.count - done); first += TENSOR_KEYS) {
            int left = tile.run.count - done - first;
            state.template score<HEAD>([&](int own, int column) { return queries[own][column / 16]; },
                                       shared.stages[stage].keys + first);
            if (left < TENSOR_KEYS)
                state.mask([&](int, int key) { return key >= left; });
            state.weigh(call.scale * LOG2_E);
            state.accumulate(shared.stages[stage].values + first);
        }
        copy_async_wait<0>();
        __syncthreads(); /* the next stage is there, and this one is done with */
    }

    write_normalized(state, shared.queries + first_row, [](int, float, float total) { return 1.0F / total; });
    __syncwarp();
    for (int item = lane_index(); item < TILES * MMA_ROWS * HEAD / VECTOR; item += WARP) {
        int row = first_row + item / (HEAD / VECTOR);
        int column = item % (HEAD / VECTOR) * VECTOR;
        if (row < tile.rows.count && column < call.head_size)
            *(uint4 *)((uint16_t *)call.out + output_offset(call, tile.rows.first + row) + column) =
                *(const uint4 *)&shared.queries[row].at[column];
    }
}

template <typename Element, int HEAD> struct whole_launcher {
    template <int TILES>
    static cudaError_t run_tiles(const whole_attention_arguments &call, launch_queue queue)
    {
        return launch(
            whole_attention_kernel<Element, HEAD, TILES>,
            dim3(run_tile_count(call.rows, call.run_count, whole_shared<HEAD, TILES>::ROWS), call.heads),
            WHOLE_THREADS, sizeof(whole_shared<HEAD, TILES>), queue, call);
    }

    static cudaError_t run(const whole_attention_arguments &call, launch_queue queue)
    {
        constexpr int LONG_TILES = HEAD >= 64 ? 2 : 1; /* no vision tower has smaller heads */
        return call.has_long_runs ? run_tiles<LONG_TILES>(call, queue) : run_tiles<1>(call, queue);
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
