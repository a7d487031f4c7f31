/* Rotary position embedding, fused with the norms of heads before it, and the write of keys and values to
 * their pages. */
#include "kernels/cuda/kv_layout.cuh"
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/rounding.cuh"

constexpr int ROPE_THREADS = 128;

static __global__ void rotations_kernel(rotations_arguments call)
{
    await_earlier_kernels();
    int half = call.rotated / 2;
    const int32_t *coordinates = call.positions + (int64_t)blockIdx.x * call.axes;
    float *row = call.rotations + (int64_t)blockIdx.x * call.rotated;
    for (int i = thread_index(); i < half; i += thread_count()) {
        float sine;
        float cosine;
        sincosf((float)coordinates[rope_axis_of(call.sections, i)] * call.frequencies[i], &sine, &cosine);
        row[i] = cosine * call.amplitude;
        row[half + i] = sine * call.amplitude;
    }
}

cudaError_t launch_rotations(const rotations_arguments *arguments, launch_queue queue)
{
    return launch(rotations_kernel, arguments->rows, threads_for(arguments->rotated / 2, ROPE_THREADS), 0,
                  queue, *arguments);
}

/* A thread takes WIDTH pairs of one head at a time. What RoPE leaves alone is cut into pairs too. */
template <int WIDTH> struct head_piece {
    floats<WIDTH> low, high;
    int pair; /* the first */
    int column;
    int distance; /* from `low` to `high` */
};

DEVICE int rotated_pairs(const rope_arguments &call, const qkv_head &head)
{
    return head.part == QKV_VALUES ? 0 : call.rotated / 2;
}

template <int WIDTH>
DEVICE head_piece<WIDTH> load_piece(const rope_arguments &call, const qkv_head &head, int pair)
{
    int rotated = rotated_pairs(call, head);
    int column = call.adjacent_pairs ? 2 * pair : pair < rotated ? pair : pair + rotated;
    int distance = call.adjacent_pairs ? WIDTH : pair < rotated ? rotated : head.size / 2 - rotated;
    return {load<WIDTH>(call.qkv, call.dtype, head.start + column),
            load<WIDTH>(call.qkv, call.dtype, head.start + column + distance), pair, column, distance};
}

/* Rounded as a launch of its own would store them. */
template <int WIDTH>
DEVICE floats<WIDTH> scaled(floats<WIDTH> values, enum dtype dtype, float factor, const float *scales)
{
    values = multiplied(values, factor, load<WIDTH>(scales, DTYPE_FLOAT32, 0));
    UNROLL
    for (float &value : values.at)
        value = dtype == DTYPE_FLOAT32 ? value : widen(dtype, pack_pair(dtype, value, 0));
    return values;
}

DEVICE void turn(float &first, float &second, float cosine, float sine)
{
    float turned = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = turned;
}

/* Rotates a piece, and divides it by the checkpoint's scale for an FP8 pool. */
template <int WIDTH>
DEVICE head_piece<WIDTH> prepared(const rope_arguments &call, const qkv_head &head, head_piece<WIDTH> piece)
{
    auto element = [&](int i) -> float & {
        return i < WIDTH ? piece.low.at[i % WIDTH] : piece.high.at[i % WIDTH];
    };
    if (piece.pair < rotated_pairs(call, head)) {
        int64_t angle = (int64_t)blockIdx.x * call.rotated + piece.pair;
        floats<WIDTH> cosine = load<WIDTH>(call.rotations, DTYPE_FLOAT32, angle);
        floats<WIDTH> sine = load<WIDTH>(call.rotations, DTYPE_FLOAT32, angle + call.rotated / 2);
        if (call.adjacent_pairs) {
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                turn(element(2 * i), element(2 * i + 1), cosine.at[i], sine.at[i]);
        } else {
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                turn(piece.low.at[i], piece.high.at[i], cosine.at[i], sine.at[i]);
        }
    }
    const float *scale = head.part == QKV_KEYS ? call.norms.stored.key : call.norms.stored.value;
    if (scale && head.part != QKV_QUERIES) {
        float divisor = *scale;
        UNROLL
        for (int i = 0; i < 2 * WIDTH; i++)
            element(i) /= divisor;
    }
    return piece;
}

struct rope_launch {
    rope_arguments call;
    /* Of one head. Where they reduce over it, they are a power of two, and with WIDTH 1 may be too few for
     * it. */
    int lanes;
};

template <int WIDTH>
static __global__ void __launch_bounds__(ROPE_THREADS, 8) rope_kernel(rope_launch launched)
{
    await_earlier_kernels();
    const rope_arguments &call = launched.call;
    int lanes = launched.lanes;
    int item = (int)blockIdx.y * thread_count() + thread_index();
    int32_t kv_row = call.kv_rows ? call.kv_rows[blockIdx.x] : 0;
    int heads = kv_row < 0 ? call.heads.queries.count : heads_in_row(call.heads, call.kv_rows);
    qkv_head head = head_in_row(call.heads, (int32_t)blockIdx.x, item / lanes);
    int pair = item % lanes * WIDTH;
    bool exists = item / lanes < heads && pair < head.size / 2;
    head_piece<WIDTH> own = exists ? load_piece<WIDTH>(call, head, pair) : head_piece<WIDTH>{};

    if (call.norms.query_scale) {
        float squares = lanes_reduce(lanes, sum_of_squares(own.low) + sum_of_squares(own.high), add());
        float factor = 1.0F / sqrtf(squares / (float)head.size + call.norms.epsilon);
        const float *scales = norm_scale_of(call.norms, head.part);
        if (exists && scales) {
            own.low = scaled(own.low, call.dtype, factor, scales + own.column);
            own.high = scaled(own.high, call.dtype, factor, scales + own.column + own.distance);
        }
    }
    if (exists)
        own = prepared(call, head, own);
    auto for_own_pieces = [&](auto visit) {
        if (!exists)
            return;
        visit(own);
        for (int later = pair + lanes; WIDTH == 1 && later < head.size / 2; later += lanes)
            visit(prepared(call, head, load_piece<WIDTH>(call, head, later)));
    };

    bool stays = head.part == QKV_QUERIES || !call.kv_rows;
    page_head page = find_page_head(call, kv_row / KV_PAGE_TOKENS, head.index, call.heads.head_size,
                                    head_value_size(&call.heads));
    int64_t target = stays ? head.start : page.vector(head.part, kv_row % KV_PAGE_TOKENS);
    uint32_t peak = 0;
    if (call.fp8_kv) {
        for_own_pieces([&](const head_piece<WIDTH> &piece) {
            peak = larger()(peak, larger()(peak_bits(piece.low), peak_bits(piece.high)));
        });
        peak = lanes_reduce(lanes, peak, larger());
    }
    if (stays || !call.fp8_kv) {
        for_own_pieces([&](const head_piece<WIDTH> &piece) {
            store(stays ? call.qkv : call.kv_layer, call.dtype, target + piece.column, piece.low);
            store(stays ? call.qkv : call.kv_layer, call.dtype, target + piece.column + piece.distance,
                  piece.high);
        });
        return;
    }
    auto *codes = (uint8_t *)call.kv_layer;
    int exponent = fp8_kv_exponent(peak);
    float factor = power_from_byte(127 - exponent);
    for_own_pieces([&](const head_piece<WIDTH> &piece) {
        store_fp8(codes + target + piece.column, times(piece.low, factor));
        store_fp8(codes + target + piece.column + piece.distance, times(piece.high, factor));
    });
    if (exists && pair == 0)
        codes[page.exponents(head.part) + kv_row % KV_PAGE_TOKENS] = (uint8_t)(127 + exponent);
}

static bool rope_fits_vectors(const rope_arguments &call)
{
    const head_norms &norms = call.norms;
    int half = call.heads.head_size / 2;
    return fits_vectors(half, call.qkv, call.kv_layer, call.rotations, norms.query_scale, norms.key_scale,
                        norms.value_scale) &&
           fits_vectors(call.rotated / 2) && fits_vectors(call.heads.value_shortfall / 2) &&
           half <= WARP * VECTOR;
}

bool rope_takes_norms(const rope_arguments *arguments)
{
    return rope_fits_vectors(*arguments);
}

cudaError_t launch_rope(const rope_arguments *arguments, launch_queue queue)
{
    const rope_arguments &call = *arguments;
    bool vectors = rope_fits_vectors(call);
    CHECK(!call.norms.query_scale || vectors);
    int pieces = call.heads.head_size / 2 / (vectors ? VECTOR : 1);
    int lanes = call.norms.query_scale || call.fp8_kv ? lanes_for(pieces) : pieces;
    int items = heads_in_row(call.heads, call.kv_rows) * lanes;
    int threads = threads_for(items, ROPE_THREADS);
    return launch(vectors ? rope_kernel<VECTOR> : rope_kernel<1>, dim3(call.rows, DIVIDE_UP(items, threads)),
                  threads, 0, queue, rope_launch{call, lanes});
}
