/* What experts need besides the pipelined product: reordered inputs for it, and a plain product for what it
 * cannot take. */
#include "kernels/cuda/expert_kernels.h"
#include "kernels/cuda/integer_weights.cuh"

constexpr int EXPERT_THREADS = 128;

static __global__ void gather_kernel(gather_arguments call)
{
    await_earlier_kernels();
    int64_t pair = blockIdx.x;
    device_weight weight = call.experts[call.chosen[pair]];
    int64_t start = pair / call.pairs_per_input * call.in_width;
    for (int column = thread_index(); column < call.out_width; column += EXPERT_THREADS)
        store<1>(call.out, weight.dtype, pair * call.out_width + column,
                 {{column < weight.shape.inputs ? load_input_for(weight, call.in, start, column) : 0}});
}

cudaError_t launch_gather(const gather_arguments *arguments, launch_queue queue)
{
    return launch(gather_kernel, arguments->pairs, EXPERT_THREADS, 0, queue, *arguments);
}

/* A thread takes one output of a tile. */
static __global__ void plain_experts_kernel(product_arguments call)
{
    await_earlier_kernels();
    int width = call.weight.shape.outputs / (call.activates ? 2 : 1);
    int output = (int)blockIdx.y * EXPERT_THREADS + thread_index();
    int first_row = (int)blockIdx.x * call.tile_rows;
    expert_tile tile = call.experts ? call.tiles[blockIdx.x]
                                    : expert_tile{0, {first_row, MIN(call.rows - first_row, call.tile_rows)}};
    device_weight weight = call.experts ? call.experts[tile.expert] : call.weight;
    for (int place = tile.places.first; output < width && place < tile.places.first + tile.places.count;
         place++) {
        int64_t row = call.experts ? call.order[place] : place;
        auto dot = [&](int line) {
            float sum = 0;
            for (int column = 0; column < weight.shape.inputs; column++)
                sum += load_input_for(weight, call.in, row / call.rows_per_input * call.in_stride, column) *
                       load_weights<1>(weight, line, column).at[0];
            return floats<1>{{sum}};
        };
        floats<1> sum = dot(output);
        store(call.out, call.out_dtype, row * width + output,
              call.activates ? gate(call.weight.shape, sum, dot(width + output)) : sum);
    }
}

cudaError_t launch_plain_experts(const product_arguments *arguments, launch_queue queue)
{
    dim3 grid(arguments->tile_count, DIVIDE_UP(weight_width(arguments->weight.shape), EXPERT_THREADS));
    return launch(plain_experts_kernel, grid, EXPERT_THREADS, 0, queue, *arguments);
}
