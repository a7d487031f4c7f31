/* Device memory: what is left, allocations, and the pinned slices through which data streams to the
 * device. */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

/* Graphs are recorded after the KV pool is made, and take this share of the device at most. */
static const double GRAPH_SHARE = 1.0 / 200;

void *cuda_allocate(struct backend *backend, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    void *block = NULL;
    cudaError_t status = cudaMalloc(&block, MAX(bytes, 1));
    if (status == cudaErrorMemoryAllocation || !cuda_check(cuda, status, "cudaMalloc"))
        return NULL;
    ARRAY_PUSH(&cuda->device_blocks, block);
    return block;
}

void *cuda_scratch(struct cuda_backend *cuda, size_t count, size_t size)
{
    void *block = cuda_allocate(&cuda->base, count * size);
    if (!block)
        cuda_fail(
            cuda,
            "no room for %zu bytes of scratch memory; free the GPU, or lower --max-num-batched-tokens or "
            "--max-num-seqs",
            count * size);
    CUDA_TRY(cuda, cudaMemsetAsync(block, 0, count * size, cuda->stream));
    return block;
}

size_t cuda_buffer_bytes(const struct cuda_backend *cuda, enum cuda_buffer buffer)
{
    const struct collectives *shards = cuda->options.collectives;
    return cuda_scratch_bytes(&cuda->options, shards->count, shards->rank, buffer);
}

void *cuda_buffer(struct cuda_backend *cuda, enum cuda_buffer buffer)
{
    return cuda_scratch(cuda, cuda_buffer_bytes(cuda, buffer), 1);
}

void cuda_release(struct cuda_backend *cuda, struct growing_scratch *scratch)
{
    if (scratch->data && cuda_wait_for_stream(cuda))
        CUDA_TRY(cuda, cudaFree(scratch->data));
    *scratch = (struct growing_scratch){0};
}

bool cuda_grow(struct cuda_backend *cuda, struct growing_scratch *scratch, size_t bytes)
{
    if (bytes <= scratch->bytes)
        return true;
    cuda_release(cuda, scratch);
    cudaError_t status = cudaMalloc(&scratch->data, bytes);
    if (status == cudaErrorMemoryAllocation || !cuda_check(cuda, status, "cudaMalloc"))
        return false;
    scratch->bytes = bytes;
    return true;
}

void *cuda_pinned(struct cuda_backend *cuda, size_t bytes)
{
    void *block = NULL;
    CUDA_TRY(cuda, cudaHostAlloc(&block, MAX(bytes, 1), cudaHostAllocDefault));
    if (block)
        ARRAY_PUSH(&cuda->pinned_blocks, block);
    return block;
}

/* Collective, so that shards on one GPU look at it while none of them allocates. */
static uint64_t free_bytes(struct cuda_backend *cuda)
{
    size_t free_now = 0;
    size_t total = 0;
    cuda_shards_agree(cuda);
    CUDA_TRY(cuda, cudaMemGetInfo(&free_now, &total));
    cuda_shards_agree(cuda);
    return free_now;
}

uint64_t cuda_memory_available(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    double total = (double)cuda->properties.totalGlobalMem;
    double budget = MIN(cuda->options.compute.gpu_memory_utilization * total, (double)cuda->free_at_start);
    double free_now = (double)free_bytes(cuda);
    double left = MIN(budget - ((double)cuda->free_at_start - free_now), free_now) - GRAPH_SHARE * total;
    return (uint64_t)(MAX(left, 0) / cuda->sharers);
}

void cuda_memory_start(struct cuda_backend *cuda)
{
    cuda->free_at_start = free_bytes(cuda);
    cuda->unconverted_slice = cuda_scratch(cuda, CUDA_SLICE_BYTES, 1);
    for (int i = 0; i < CUDA_TRANSFER_SLICES; i++) {
        cuda->slices[i] = cuda_pinned(cuda, CUDA_SLICE_BYTES);
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->slice_sent[i], cudaEventDisableTiming));
    }
}

void cuda_memory_stop(struct cuda_backend *cuda)
{
    for (int i = 0; i < CUDA_TRANSFER_SLICES; i++) {
        if (cuda->slice_sent[i])
            cudaEventDestroy(cuda->slice_sent[i]);
    }
    for (size_t i = 0; i < cuda->device_blocks.count; i++)
        cudaFree(cuda->device_blocks.items[i]);
    if (cuda->stretch.data)
        cudaFree(cuda->stretch.data);
    if (cuda->reordered.data)
        cudaFree(cuda->reordered.data);
    if (cuda->stream_sums.data)
        cudaFree(cuda->stream_sums.data);
    for (size_t i = 0; i < cuda->pinned_blocks.count; i++)
        cudaFreeHost(cuda->pinned_blocks.items[i]);
    for (size_t i = 0; i < cuda->weights.count; i++)
        free(cuda->weights.items[i]);
    for (size_t i = 0; i < cuda->pools.count; i++)
        free(cuda->pools.items[i]);
    free(cuda->device_blocks.items);
    free(cuda->pinned_blocks.items);
    free(cuda->weights.items);
    free(cuda->pools.items);
}

/* Enqueues the copy of at most one slice. The host fills one pinned buffer while the other is in flight. */
static void send_slice(struct cuda_backend *cuda, void *device, const void *host, size_t bytes)
{
    int32_t slice = cuda->next_slice;
    cuda->next_slice = (slice + 1) % CUDA_TRANSFER_SLICES;
    if (!cuda_wait(cuda, cuda->slice_sent[slice]))
        return;
    memcpy(cuda->slices[slice], host, bytes);
    CUDA_TRY(cuda, cudaMemcpyAsync(device, cuda->slices[slice], bytes, cudaMemcpyHostToDevice, cuda->stream));
    CUDA_TRY(cuda, cudaEventRecord(cuda->slice_sent[slice], cuda->stream));
}

void cuda_upload(struct backend *backend, void *device, const void *host, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += CUDA_SLICE_BYTES)
        send_slice(cuda_of(backend), (char *)device + done, (const char *)host + done,
                   MIN(bytes - done, CUDA_SLICE_BYTES));
}

void cuda_download(struct backend *backend, void *host, const void *device, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    for (size_t done = 0; done < bytes; done += CUDA_SLICE_BYTES) {
        size_t length = MIN(bytes - done, CUDA_SLICE_BYTES);
        CUDA_TRY(cuda, cudaMemcpyAsync(cuda->slices[0], (const char *)device + done, length,
                                       cudaMemcpyDeviceToHost, cuda->stream));
        if (!cuda_wait_for_stream(cuda))
            return;
        memcpy((char *)host + done, cuda->slices[0], length);
    }
}

void cuda_copy(struct backend *backend, void *target, const void *source, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (bytes > 0)
        CUDA_TRY(cuda, cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, cuda->stream));
}
