#include "kernels/cuda/measure.h"

#include <stdio.h>

#include "base/log.h"
#include "comm/nccl/group.h"
#include "kernels/cuda/backend.h"

enum {
    TIMED_CALLS = 16
};

struct backend *cuda_create_without(const struct backend_options *options, const char *names,
                                    struct error *error)
{
    unsigned replaced = 0;
    for (enum variant variant = 0; variant < VARIANT_COUNT; variant++)
        replaced |= strstr(names, cuda_variant_name(variant)) ? VARIANT_BIT(variant) : 0;
    return cuda_create_for_check(options, replaced, error);
}

void cuda_write_versions(char *text, size_t size)
{
    int driver = 0;
    int nccl = nccl_library_version();
    int blas = (int)cublasLtGetVersion();
    cudaDriverGetVersion(&driver);
    snprintf(text, size, "built with CUDA %d.%d, driver for CUDA %d.%d, cuBLASLt %d.%d.%d, NCCL %d.%d.%d",
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, driver / 1000, driver % 1000 / 10,
             blas / 10000, blas / 100 % 100, blas % 100, nccl / 10000, nccl / 100 % 100, nccl % 100);
}

void cuda_write_topology(struct backend *backend, char *text, size_t size)
{
    const struct cuda_backend *cuda = cuda_of(backend);
    const struct cudaDeviceProp *gpu = &cuda->properties;
    struct error ignored;
    int32_t count = cuda_count_devices(&ignored);
    int own = cuda->options.collectives->seat % MAX(count, 1);
    int peers = 0;
    for (int other = 0; other < count; other++) {
        int reaches = 0;
        peers += other != own && cudaDeviceCanAccessPeer(&reaches, own, other) == cudaSuccess && reaches;
    }
    snprintf(text, size,
             "compute capability %d.%d, %d multiprocessors, %s, at PCI %04x:%02x:%02x; peer access to %d of "
             "%d other "
             "GPUs; sums %s",
             gpu->major, gpu->minor, gpu->multiProcessorCount, size_text(gpu->totalGlobalMem).text,
             gpu->pciDomainID, gpu->pciBusID, gpu->pciDeviceID, peers, count - 1,
             cuda->through_host ? "through host memory"
             : cuda->has_window ? "by NCCL, in a symmetric window"
             : cuda->nccl       ? "by NCCL"
                                : "with no other");
}

const struct cuda_checks *cuda_list_checks(struct backend *backend)
{
    return &cuda_of(backend)->checks;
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

struct timed_sums {
    float *values;
    size_t count;
};

static void enqueue_sums(struct cuda_backend *cuda, void *context)
{
    const struct timed_sums *sums = context;
    enum dtype unused;
    for (int i = 0; i < TIMED_CALLS; i++)
        cuda_sum_shards(cuda, sums->values, sums->count, &unused);
}

/* In a graph, as in a decode step. Its first launch brings the shards into step. */
static double time_graph_of_sums(struct cuda_backend *cuda, struct timed_sums *sums)
{
    struct error refusal;
    cudaGraphExec_t graph = cuda_capture(cuda, enqueue_sums, sums, &refusal);
    if (!graph)
        cuda_fail(cuda, "the all-reduce cannot be timed: %s", refusal.message);
    cuda_shards_agree(cuda);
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
    struct timed_sums sums = {cuda_scratch(cuda, count, sizeof(float)), count};
    if (cuda_shards_agree(cuda)) {
        enqueue_sums(cuda, &sums); /* peers connect at first use */
        cuda_wait_for_stream(cuda);
        *seconds = time_graph_of_sums(cuda, &sums);
    }
    return cuda_report(cuda, error);
}
