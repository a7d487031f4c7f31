/* Copies KV pages: one block for each page and layer. */
#include "kernels/cuda/device.cuh"

constexpr int COPY_THREADS = 256;

static __global__ void copy_pages_kernel(copy_pages_arguments call)
{
    await_earlier_kernels();
    char *layer = call.pool + blockIdx.y * call.layer_bytes;
    const uint4 *source = (const uint4 *)(layer + call.copies[blockIdx.x].source * call.page_bytes);
    uint4 *target = (uint4 *)(layer + call.copies[blockIdx.x].target * call.page_bytes);
    for (int i = thread_index(); i < call.page_bytes / (int)sizeof(uint4); i += COPY_THREADS)
        target[i] = source[i];
}

cudaError_t launch_copy_pages(const copy_pages_arguments *arguments, launch_queue queue)
{
    return launch(copy_pages_kernel, dim3(arguments->count, arguments->layers), COPY_THREADS, 0, queue,
                  *arguments);
}
