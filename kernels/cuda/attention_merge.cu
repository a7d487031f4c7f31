/* Joins the partial results of rows whose keys were split over blocks. A warp takes one head of one row.
 * Where those are too few to fill the GPU, a whole block takes it, and its warps share the partial results.
 * A head of more than 256 values is taken in pieces. */
#include <float.h>

#include "kernels/cuda/kv_layout.cuh"

constexpr int MERGE_WARPS = 8;
constexpr int MERGE_COLUMNS = WARP * VECTOR;
constexpr int MERGE_LOADS = 4; /* partial results in flight in each lane */

/* One head's partial results. */
struct partial_results {
    const float *log_sums;
    const float *outputs;
    int64_t stride; /* in `log_sums` */
    int count;
};

/* The logarithm of the total over all keys. A NaN in any share reaches it. */
DEVICE float whole_log_sum(const partial_results &partials)
{
    float top = -FLT_MAX; /* a member of a team may have no key in any share */
    for (int index = lane_index(); index < partials.count; index += WARP)
        top = fmaxf(top, partials.log_sums[index * partials.stride]);
    top = warp_reduce<WARP>(top, larger());
    float total = 0;
    for (int index = lane_index(); index < partials.count; index += WARP)
        total += fast_exp2(partials.log_sums[index * partials.stride] - top);
    return top + log2f(warp_reduce<WARP>(total, add()));
}

/* Of the partial results `first`, `first + step` and so on. */
DEVICE floats<VECTOR> weighted_sum(const partial_results &partials, float log_sum, int head_size, int column,
                                   int first, int step)
{
    floats<VECTOR> sum = {};
    UNROLL_BY(MERGE_LOADS)
    for (int index = first; index < partials.count; index += step) {
        float weight = fast_exp2(partials.log_sums[index * partials.stride] - log_sum);
        floats<VECTOR> output =
            load<VECTOR>(partials.outputs, DTYPE_FLOAT32, index * partials.stride * head_size + column);
        UNROLL
        for (int i = 0; i < VECTOR; i++)
            sum.at[i] += weight * output.at[i];
    }
    return sum;
}

template <int SHARERS>
static __global__ void __launch_bounds__(MERGE_WARPS *WARP) merge_kernel(attention_arguments call)
{
    await_earlier_kernels();
    int64_t heads = call.heads.queries.count;
    int size = head_value_size(&call.heads);
    int64_t head = (int)blockIdx.y * (MERGE_WARPS / SHARERS) + warp_index() / SHARERS;
    int index = (int)blockIdx.x;
    attention_merge merge =
        call.work.even_shares > 0
            ? attention_merge{call.team.rows.first + index, call.work.even_shares, index, (int)gridDim.x}
            : call.work.merges[index];
    if (merge.count == 0 || head >= heads)
        return;
    int64_t first = merge.first_partial * heads + head;
    partial_results partials = {call.partial_log_sums + first, call.partial_outputs + first * size,
                                merge.partial_stride * heads, merge.count};
    int column = (int)blockIdx.z * MERGE_COLUMNS + lane_index() * VECTOR;
    float log_sum = whole_log_sum(partials);
    float factor = paged_result_factor(call, (int)head, log_sum, 1);
    floats<VECTOR> sum =
        weighted_sum(partials, log_sum, size, MIN(column, size - VECTOR), warp_index() % SHARERS, SHARERS);
    if constexpr (SHARERS > 1) {
        auto *sums = (float *)shared_memory();
        store(sums, DTYPE_FLOAT32, (int64_t)thread_index() * VECTOR, sum);
        __syncthreads();
        sum = add_terms<VECTOR>(sums + column % MERGE_COLUMNS, MERGE_COLUMNS, SHARERS);
    }
    UNROLL
    for (float &value : sum.at)
        value *= factor;
    if (warp_index() % SHARERS == 0 && column < size)
        store(result_of(call, merge.row, (int)head, size), call.dtype, column, sum);
    if (warp_index() % SHARERS == 0 && column == 0)
        note_log_sum(call, merge.row, (int)head, log_sum);
}

cudaError_t launch_attention_merge(const attention_arguments *arguments, launch_queue queue)
{
    const attention_arguments &call = *arguments;
    int heads = call.heads.queries.count;
    int size = head_value_size(&call.heads);
    CHECK(fits_vectors(size, call.out));
    bool are_few = call.work.counts.merges * heads <= 4 * call.multiprocessors;
    return launch(are_few ? merge_kernel<MERGE_WARPS> : merge_kernel<1>,
                  dim3(call.work.counts.merges, are_few ? heads : DIVIDE_UP(heads, MERGE_WARPS),
                       DIVIDE_UP(size, MERGE_COLUMNS)),
                  MERGE_WARPS * WARP, are_few ? sizeof(floats<VECTOR>) * MERGE_WARPS * WARP : 0, queue, call);
}
