/* The kernels of forward-only tasks that pass once over rows. A thread takes one column. */
#include "kernels/cuda/device.cuh"
#include "kernels/pooling.h"

constexpr int COLUMN_THREADS = 128;

DEVICE int own_column()
{
    return (int)blockIdx.y * COLUMN_THREADS + thread_index();
}

static __global__ void add_rows_kernel(add_rows_arguments call)
{
    await_earlier_kernels();
    if (own_column() >= call.width)
        return;
    int64_t row = blockIdx.x;
    int64_t target = row * call.width + own_column();
    int64_t source = (call.indexes ? call.indexes[row] : row) * call.width + own_column();
    store<1>(
        call.values, call.dtype, target,
        {{load<1>(call.values, call.dtype, target).at[0] + load<1>(call.table, call.dtype, source).at[0]}});
}

cudaError_t launch_add_rows(const add_rows_arguments *arguments, launch_queue queue)
{
    return launch(add_rows_kernel, dim3(arguments->rows, DIVIDE_UP(arguments->width, COLUMN_THREADS)),
                  COLUMN_THREADS, 0, queue, *arguments);
}

static __global__ void pool_kernel(pool_arguments call)
{
    await_earlier_kernels();
    batch_pool pool = call.pools[blockIdx.x];
    if (pool.row_count == 0 || own_column() >= call.hidden)
        return;
    float &kept = call.totals[(int64_t)pool.slot * call.hidden + own_column()];
    float total = pool.earlier > 0 ? kept : 0;
    for (int row = 0; row < pool.row_count; row++) {
        float value =
            load<1>(call.in, call.dtype, (int64_t)(pool.first_row + row) * call.hidden + own_column()).at[0];
        int32_t position = pool.first_position + row;
        total = pool.earlier + row == 0 ? pooling_start(call.pooling, value, position)
                                        : pooling_add(call.pooling, total, value, position);
    }
    if (pool.vector < 0)
        kept = total;
    else
        store<1>(call.out.values, call.out.dtype,
                 (int64_t)pool.vector * call.out.width + call.out.first + own_column(),
                 {{total / pooling_divisor(call.pooling, pool)}});
}

cudaError_t launch_pool(const pool_arguments *arguments, launch_queue queue)
{
    return launch(pool_kernel, dim3(arguments->pool_count, DIVIDE_UP(arguments->hidden, COLUMN_THREADS)),
                  COLUMN_THREADS, 0, queue, *arguments);
}
