/* Packs the queries and the pages that the members of a team exchange, and joins their results. */
#include <float.h>

#include "kernels/cuda/kv_layout.cuh"
#include "kernels/cuda/team_kernels.h"

constexpr int TEAM_THREADS = 256;

/* A block takes some of one member's queries of one row. */
template <int WIDTH>
static __global__ void __launch_bounds__(TEAM_THREADS) move_queries_kernel(move_queries_arguments call)
{
    await_earlier_kernels();
    int member = call.packs ? call.team.place : (int)blockIdx.z;
    int first_head = call.team.first_heads[member];
    int size = call.pieces[0].size + call.pieces[1].size;
    int item = ((int)blockIdx.y * TEAM_THREADS + thread_index()) * WIDTH;
    if (item / size >= call.team.first_heads[member + 1] - first_head)
        return;
    bool is_first = item % size < call.pieces[0].size;
    head_rows heads = is_first ? call.pieces[0].heads : call.pieces[1].heads;
    int head = item / size + (call.packs ? 0 : first_head - call.team.first_heads[0]);
    int64_t apart = head_offset(heads, call.rows.first + (int)blockIdx.x, head) + item % size -
                    (is_first ? 0 : call.pieces[0].size);
    int64_t packed = ((int64_t)member * call.rows.count + blockIdx.x) * call.most_heads * size + item;
    if (call.packs)
        store(call.gathered, heads.dtype, packed, load<WIDTH>(heads.values, heads.dtype, apart));
    else
        store(heads.values, heads.dtype, apart, load<WIDTH>(call.gathered, heads.dtype, packed));
}

cudaError_t launch_move_queries(const move_queries_arguments *arguments, launch_queue queue)
{
    const move_queries_arguments &call = *arguments;
    bool vectors = true;
    int size = 0;
    for (const query_piece &piece : call.pieces) {
        vectors = vectors && fits_vectors(piece.size) && rows_fit_vectors(piece.heads);
        size += piece.size;
    }
    int items = call.most_heads * size / (vectors ? VECTOR : 1);
    return launch(vectors ? move_queries_kernel<VECTOR> : move_queries_kernel<1>,
                  dim3(call.rows.count, DIVIDE_UP(items, TEAM_THREADS), call.packs ? 1 : call.team.size),
                  TEAM_THREADS, 0, queue, call);
}

/* A warp takes one head of one row, and adds the members' results in the order of their places. */
template <int WIDTH>
static __global__ void __launch_bounds__(TEAM_THREADS) join_members_kernel(join_members_arguments call)
{
    await_earlier_kernels();
    static_assert(MAX_TEAM_SHARDS <= WARP);
    int row = call.received.rows.first + (int)blockIdx.x;
    int head = (int)blockIdx.y * (TEAM_THREADS / WARP) + warp_index();
    if (head >= call.heads)
        return;
    auto record = [&](int member) { return record_of(call.received, row, member * call.heads + head); };
    float own = lane_index() < call.members ? *(const float *)record(lane_index()) : -INFINITY;
    float sink = call.sinks ? call.sinks[head] * LOG2_E : -FLT_MAX;
    float top = fmaxf(warp_reduce<WARP>(own, larger()), sink);
    float inverse = 1.0F / (warp_reduce<WARP>(fast_exp2(own - top), add()) + fast_exp2(sink - top));
    for (int column = lane_index() * WIDTH; column < call.size; column += WARP * WIDTH) {
        floats<WIDTH> sum = {};
        UNROLL_BY(4)
        for (int member = 0; member < call.members; member++) {
            float log_sum = *(const float *)record(member);
            floats<WIDTH> result = load<WIDTH>(record(member) + TEAM_RECORD_HEADER, call.dtype, column);
            float share = fast_exp2(log_sum - top) * inverse;
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                sum.at[i] += log_sum == -INFINITY ? 0 : share * result.at[i];
        }
        store(call.out, call.dtype, ((int64_t)row * call.heads + head) * call.size + column, sum);
    }
}

cudaError_t launch_join_members(const join_members_arguments *arguments, launch_queue queue)
{
    return launch(fits_vectors(arguments->size, arguments->out) ? join_members_kernel<VECTOR>
                                                                : join_members_kernel<1>,
                  dim3(arguments->received.rows.count, DIVIDE_UP(arguments->heads * WARP, TEAM_THREADS)),
                  TEAM_THREADS, 0, queue, *arguments);
}

/* A block takes one round of a run's blocks, of which each member holds one. */
static __global__ void __launch_bounds__(TEAM_THREADS) pack_pages_kernel(pack_pages_arguments call)
{
    await_earlier_kernels();
    gathered_run own = call.runs[blockIdx.y];
    int first = (int)blockIdx.x * call.held.step;
    int round = own.first_place / call.held.step + (int)blockIdx.x;
    if (first >= own.blocks.count)
        return;
    if (thread_index() < call.held.step)
        call.table[own.first_place + first + thread_index()] = thread_index() * call.each + round;
    if (first + call.held.first >= own.blocks.count)
        return;
    const page_source &source = call.source;
    int32_t first_page =
        own.run.first_page + (source.page_shifts ? source.page_shifts[own.run.first_row] : 0);
    int32_t page = source.pages[first_page + own.blocks.first + first + call.held.first];
    const auto *from = (const uint4 *)(source.first + page * source.stride);
    auto *to = (uint4 *)(call.gathered + (call.held.first * call.each + round) * call.page_bytes);
    for (int i = thread_index(); i < call.page_bytes / (int)sizeof(uint4); i += TEAM_THREADS)
        to[i] = from[i];
}

cudaError_t launch_pack_pages(const pack_pages_arguments *arguments, launch_queue queue)
{
    int most_blocks = 0;
    for (int i = 0; i < arguments->run_count; i++)
        most_blocks = MAX(most_blocks, arguments->runs[i].blocks.count);
    return launch(pack_pages_kernel, dim3(DIVIDE_UP(most_blocks, arguments->held.step), arguments->run_count),
                  TEAM_THREADS, 0, queue, *arguments);
}
