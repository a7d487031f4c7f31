#include "kernels/cuda/measure.h"

#include <stdio.h>

#include "comm/nccl/group.h"
#include "kernels/cuda/backend.h"

enum {
    TIMED_CALLS = 16
};

void cuda_write_versions(char *text, size_t size)
{
    int driver = 0;
    int nccl = nccl_library_version();
    cudaDriverGetVersion(&driver);
    snprintf(text, size, "driver for CUDA %d.%d, NCCL %d.%d.%d", driver / 1000, driver % 1000 / 10,
             nccl / 10000, nccl / 100 % 100, nccl % 100);
}

double cuda_copy_bandwidth(struct backend *backend, void *target, const void *source, size_t bytes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    for (int i = 0; i <= TIMED_CALLS; i++) {
        CUDA_TRY(cuda, cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, cuda->stream));
        if (i == 0)
            cuda_timer_start(cuda);
    }
    return 2.0 * TIMED_CALLS * (double)bytes / cuda_timer_stop(cuda);
}

static void enqueue_sums(struct cuda_backend *cuda, float *values, size_t count, int calls)
{
    enum dtype unused;
    for (int i = 0; i < calls; i++)
        cuda_sum_shards(cuda, values, count, &unused);
}

/* In a graph, as in a decode step. Its first launch brings the shards into step. */
static double time_graph_of_sums(struct cuda_backend *cuda, float *values, size_t count)
{
    cudaGraphExec_t graph = NULL;
    cudaGraph_t recording = NULL;
    CUDA_TRY(cuda, cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeThreadLocal));
    if (cuda->failed)
        return 0;
    enqueue_sums(cuda, values, count, TIMED_CALLS);
    cuda_check(cuda, cudaStreamEndCapture(cuda->stream, &recording), "recording a CUDA graph");
    CUDA_TRY(cuda, cudaGraphInstantiate(&graph, recording, 0));
    if (recording)
        cudaGraphDestroy(recording);
    CUDA_TRY(cuda, cudaGraphLaunch(graph, cuda->stream));
    cuda_timer_start(cuda);
    CUDA_TRY(cuda, cudaGraphLaunch(graph, cuda->stream));
    double seconds = cuda_timer_stop(cuda);
    if (graph)
        cudaGraphExecDestroy(graph);
    return seconds / TIMED_CALLS;
}

bool cuda_time_sum(struct backend *backend, size_t count, double *seconds, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    *seconds = 0;
    if (!cuda->nccl)
        return true;
    float *values = cuda_scratch(cuda, count, sizeof *values);
    if (cuda_shards_agree(cuda)) {
        enqueue_sums(cuda, values, count, 1); /* peers connect at first use */
        cuda_wait_for_stream(cuda);
        *seconds = time_graph_of_sums(cuda, values, count);
    }
    if (!cuda_shards_agree(cuda))
        *error = cuda->failure;
    return !cuda->failed;
}
