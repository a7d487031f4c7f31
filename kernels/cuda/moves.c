/* Moves between the device and pinned host memory, on a stream of their own. */
#include <string.h>

#include "base/clock.h"
#include "kernels/cuda/backend.h"

void *cuda_allocate_host(struct backend *backend, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct cuda_moves *moves = &cuda->moves;
    if (!moves->stream) {
        CUDA_TRY(cuda, cudaStreamCreateWithFlags(&moves->stream, cudaStreamNonBlocking));
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&moves->order, cudaEventDisableTiming));
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&moves->mark, cudaEventDisableTiming));
    }
    void *block = NULL;
    cudaError_t status = cudaHostAlloc(&block, MAX(bytes, 1), cudaHostAllocDefault);
    if (status == cudaErrorMemoryAllocation || !cuda_check(cuda, status, "cudaHostAlloc"))
        return NULL;
    ARRAY_PUSH(&cuda->pinned_blocks, block);
    return block;
}

void cuda_moves_stop(struct cuda_backend *cuda)
{
    const struct cuda_moves *moves = &cuda->moves;
    if (moves->order)
        cudaEventDestroy(moves->order);
    if (moves->mark)
        cudaEventDestroy(moves->mark);
    if (moves->stream)
        cudaStreamDestroy(moves->stream);
}

/* A wait is for the event as it was recorded at the call, so one event serves all. */
static void order(struct cuda_backend *cuda, cudaStream_t first, cudaStream_t second)
{
    CUDA_TRY(cuda, cudaEventRecord(cuda->moves.order, first));
    CUDA_TRY(cuda, cudaStreamWaitEvent(second, cuda->moves.order, 0));
}

size_t cuda_kv_pool_packed_bytes(struct backend *backend, const struct kv_pool *pool)
{
    (void)backend;
    return pool->is_view ? 0 : pool->page_bytes * (size_t)pool->planes;
}

void cuda_kv_pool_move(struct backend *backend, struct kv_pool *pool, const struct page_move *moves,
                       int32_t count, enum move_direction direction)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (count == 0 || cuda_kv_pool_packed_bytes(backend, pool) == 0)
        return;
    order(cuda, cuda->stream, cuda->moves.stream);
    struct move_pages_arguments arguments = {.pool = pool->data,
                                             .page_bytes = (int64_t)pool->page_bytes,
                                             .plane_bytes = (int64_t)pool->plane_bytes,
                                             .planes = pool->planes,
                                             .to_host = direction == MOVE_TO_HOST};
    for (int32_t done = 0; done < count; done += arguments.count) {
        arguments.count = MIN(count - done, COPIES_PER_LAUNCH);
        memcpy(arguments.moves, moves + done, (size_t)arguments.count * sizeof *moves);
        CUDA_TRY(cuda, launch_move_pages(&arguments, (struct launch_queue){cuda->moves.stream, false}));
    }
}

void cuda_move(struct backend *backend, void *device, void *host, size_t bytes, enum move_direction direction)
{
    struct cuda_backend *cuda = cuda_of(backend);
    order(cuda, cuda->stream, cuda->moves.stream);
    if (direction == MOVE_TO_HOST)
        CUDA_TRY(cuda, cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, cuda->moves.stream));
    else
        CUDA_TRY(cuda, cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, cuda->moves.stream));
}

void cuda_await_moves(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (cuda->moves.stream)
        order(cuda, cuda->moves.stream, cuda->stream);
}

void cuda_mark_moves(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CUDA_TRY(cuda, cudaEventRecord(cuda->moves.mark, cuda->moves.stream));
}

/* Polling also asks NCCL, so what a broken collective has left in the pages never counts as moved. */
bool cuda_moves_have_ended(struct backend *backend, bool wait)
{
    struct cuda_backend *cuda = cuda_of(backend);
    return wait ? cuda_wait(cuda, cuda->moves.mark)
                : cuda_poll(cuda, cuda->moves.mark, clock_seconds()) == STEP_DONE;
}
