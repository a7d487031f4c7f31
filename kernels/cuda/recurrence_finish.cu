/* The last launch of a recurrent layer. Its first blocks give the outputs their norm and gate, in place. The
 * others keep each run's latest inputs for the convolution, now that no block needs the earlier ones. */
#include "kernels/cuda/lanes.cuh"
#include "kernels/cuda/recurrence.cuh"

constexpr int MOST_FINISH_THREADS = 256;

struct finish_arguments {
    recurrence_arguments layer;
    int span;  /* the outputs that share a norm */
    int lanes; /* that share a span: a power of two up to a warp, or the whole block */
    int64_t spans;
    int norm_blocks;
    int run_blocks; /* for each run */
};

template <int WIDTH> DEVICE void gate_and_normalize(const finish_arguments &call)
{
    const recurrence_arguments &layer = call.layer;
    bool gates_first = layer.shape.rule == RECURRENCE_MAMBA;
    int64_t index = (int64_t)blockIdx.x * (thread_count() / call.lanes) + thread_index() / call.lanes;
    int first = index < call.spans ? thread_index() % call.lanes * WIDTH : call.span;
    int stride = call.lanes * WIDTH;
    const float *scales = layer.weights.norm_scale +
                          (gates_first ? (int64_t)((uint32_t)index % layer.shape.groups) * call.span : 0);

    /* At real sizes a thread has one vector, which stays in registers across the reduction. */
    floats<WIDTH> gated = {};
    auto read = [&](int column) {
        floats<WIDTH> outputs = load<WIDTH>(layer.rows.out, layer.dtype, index * call.span + column);
        gated = load<WIDTH>(layer.rows.gates, layer.dtype, index * call.span + column);
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            gated.at[i] = outputs.at[i] * fast_silu(gated.at[i]);
        return gates_first ? sum_of_squares(gated) : sum_of_squares(outputs);
    };
    float squares = 0;
    for (int column = first; column < call.span; column += stride)
        squares += read(column);
    squares = call.lanes > WARP ? block_reduce(squares, add()) : lanes_reduce(call.lanes, squares, add());
    float factor = 1 / sqrtf(squares / call.span + layer.weights.epsilon);
    for (int column = first; column < call.span; column += stride) {
        if (call.span > stride)
            read(column);
        store(layer.rows.out, layer.dtype, index * call.span + column,
              multiplied(gated, factor, load<WIDTH>(scales, DTYPE_FLOAT32, column)));
    }
}

template <int WIDTH>
DEVICE void keep_inputs(const recurrence_arguments &call, const recurrent_run &run, int32_t slot, int rows,
                        int channel)
{
    float *kept = state_of(call, slot, recurrence_heads(&call.shape));
    if (!kept)
        return;
    earlier_inputs<WIDTH> inputs(call, run, rows, channel);
    UNROLL
    for (int tap = 0; tap < EARLIER_TAPS; tap++) {
        int64_t place = tap - (RECURRENCE_MAX_TAPS - call.shape.taps);
        if (place >= 0)
            store(kept, DTYPE_FLOAT32, place * recurrence_channels(&call.shape) + channel, inputs.at[tap]);
    }
}

template <int WIDTH>
static __global__ void __launch_bounds__(MOST_FINISH_THREADS) finish_recurrence_kernel(finish_arguments call)
{
    await_earlier_kernels();
    int block = (int)blockIdx.x - call.norm_blocks;
    if (block < 0) {
        gate_and_normalize<WIDTH>(call);
        return;
    }
    recurrent_run run = call.layer.runs[block / call.run_blocks];
    int channel = (block % call.run_blocks * thread_count() + thread_index()) * WIDTH;
    if (run.rows.count == 0 || channel >= recurrence_channels(&call.layer.shape))
        return;
    /* The target comes last, since it may be the source. */
    keep_inputs<WIDTH>(call.layer, run, run.slots.snapshot, run.slots.snapshot_rows, channel);
    keep_inputs<WIDTH>(call.layer, run, run.slots.target, run.rows.count, channel);
}

cudaError_t launch_finish_recurrence(const recurrence_arguments *arguments, launch_queue queue)
{
    const recurrence_shape &shape = arguments->shape;
    const recurrence_rows &rows = arguments->rows;
    int channels = recurrence_channels(&shape);
    int span_heads = shape.rule == RECURRENCE_MAMBA ? shape.group_heads : 1;
    int span = span_heads * shape.value_size;
    bool vectors = fits_vectors(span, rows.out, rows.gates, arguments->weights.norm_scale) &&
                   fits_vectors(channels, rows.channels);
    int width = vectors ? VECTOR : 1;
    bool is_long = span / width > WARP;
    int threads = is_long ? threads_for(span / width, MOST_FINISH_THREADS) : MOST_FINISH_THREADS / 2;
    int lanes = is_long ? threads : lanes_for(span / width);
    int64_t spans = (int64_t)arguments->row_count * (recurrence_heads(&shape) / span_heads);
    finish_arguments call = {*arguments,
                             span,
                             lanes,
                             spans,
                             (int)DIVIDE_UP(spans, threads / lanes),
                             DIVIDE_UP(channels / width, threads)};
    return launch(vectors ? finish_recurrence_kernel<VECTOR> : finish_recurrence_kernel<1>,
                  call.norm_blocks + call.run_blocks * arguments->run_count, threads, sizeof(reduce_scratch),
                  queue, call);
}
