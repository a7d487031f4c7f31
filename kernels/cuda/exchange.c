/* How device memory reaches the other shards: by NCCL on the compute stream, or through pinned host memory
 * where shards share a GPU, which NCCL refuses. */
#include <stdlib.h>

#include "comm/nccl/group.h"
#include "common/log.h"
#include "kernels/cuda/backend.h"

/* From this many values a sum is bound by bandwidth, and a bfloat16 model sends it in bfloat16. */
static const size_t NARROW_SUM_COUNT = (size_t)1 << 18;

struct gpu_identity {
    cudaUUID_t uuid;
    uint64_t host; /* NCCL takes ranks with different NCCL_HOSTID for different hosts */
};

void cuda_find_sharers(struct cuda_backend *cuda)
{
    struct collectives *shards = cuda->options.collectives;
    struct gpu_identity mine = {.uuid = cuda->properties.uuid};
    for (const char *letter = getenv("NCCL_HOSTID"); letter && *letter; letter++)
        mine.host = random_at(mine.host, (uint8_t)*letter);
    struct gpu_identity *all = memory_new((size_t)shards->count, sizeof *all);
    shards->all_gather(shards, &mine, all, sizeof mine);
    for (int32_t rank = 0; rank < shards->count; rank++) {
        cuda->sharers += memcmp(&all[rank].uuid, &mine.uuid, sizeof mine.uuid) == 0;
        for (int32_t other = 0; other < rank; other++)
            cuda->through_host |= memcmp(&all[rank], &all[other], sizeof mine) == 0;
    }
    free(all);
}

void cuda_exchange_start(struct cuda_backend *cuda, size_t largest_gather)
{
    struct collectives *shards = cuda->options.collectives;
    if (shards->count == 1)
        return;
    size_t largest_sum = (size_t)cuda->options.max_rows * (size_t)cuda->options.hidden_size * sizeof(float);
    if (cuda->through_host) {
        if (shards->rank == 0)
            log_warning(
                "some shards share a GPU, so all exchange through host memory and use no CUDA graphs; for "
                "speed, start no more shards on a host than it has GPUs");
        cuda->host_exchange =
            cuda_pinned(cuda, MAX(largest_sum, largest_gather * (size_t)(shards->count + 1)));
        return;
    }
    struct error reason;
    cuda->nccl = nccl_group_create(shards, largest_sum, cuda_deadline_seconds(cuda), &reason);
    if (!cuda->nccl)
        cuda_fail(cuda, "%s", reason.message);
}

static void copy(struct cuda_backend *cuda, void *target, const void *source, size_t bytes,
                 enum cudaMemcpyKind kind)
{
    CUDA_TRY(cuda, cudaMemcpyAsync(target, source, bytes, kind, cuda->stream));
}

const void *cuda_sum_shards(struct cuda_backend *cuda, float *values, size_t count, enum dtype *sum_dtype)
{
    struct collectives *shards = cuda->options.collectives;
    *sum_dtype = DTYPE_FLOAT32;
    if (shards->count == 1 || count == 0)
        return values;
    if (cuda->through_host) {
        /* A shard that has failed still takes part, so that the others reach the end of the step. */
        copy(cuda, cuda->host_exchange, values, count * sizeof *values, cudaMemcpyDeviceToHost);
        cuda_wait_for_stream(cuda);
        shards->all_reduce(shards, (float *)cuda->host_exchange, count);
        copy(cuda, values, cuda->host_exchange, count * sizeof *values, cudaMemcpyHostToDevice);
        return values;
    }

    if (count >= NARROW_SUM_COUNT && cuda->base.activation_dtype == DTYPE_BFLOAT16)
        *sum_dtype = DTYPE_BFLOAT16;
    struct convert_arguments arguments = {.target = nccl_group_buffer(cuda->nccl),
                                          .source = values,
                                          .target_dtype = *sum_dtype,
                                          .source_dtype = DTYPE_FLOAT32,
                                          .count = (int64_t)count};
    CUDA_TRY(cuda, launch_convert(&arguments, cuda->stream));
    struct error reason;
    if (!cuda->failed && !nccl_group_sum(cuda->nccl, count, *sum_dtype, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
    return arguments.target;
}

void cuda_gather_shards(struct cuda_backend *cuda, void *all, size_t bytes)
{
    struct collectives *shards = cuda->options.collectives;
    if (shards->count == 1)
        return;
    if (cuda->through_host) {
        size_t total = bytes * (size_t)shards->count;
        copy(cuda, cuda->host_exchange + total, (char *)all + bytes * (size_t)shards->rank, bytes,
             cudaMemcpyDeviceToHost);
        cuda_wait_for_stream(cuda);
        shards->all_gather(shards, cuda->host_exchange + total, cuda->host_exchange, bytes);
        copy(cuda, all, cuda->host_exchange, total, cudaMemcpyHostToDevice);
        return;
    }
    struct error reason;
    if (!cuda->failed && !nccl_group_gather(cuda->nccl, all, bytes, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
}
