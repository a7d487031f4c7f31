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

/* The bus is the limit, so a few blocks do, and leave the other multiprocessors to the step that runs. */
constexpr int MOVE_BLOCKS = 8;
constexpr int MOVE_THREADS = 512;
constexpr int MOVES_IN_FLIGHT = 4; /* of each thread, to hide the bus's latency */

static __global__ void move_pages_kernel(move_pages_arguments call)
{
    await_earlier_kernels();
    const int plane_pieces = (int)(call.page_bytes / (int64_t)sizeof(uint4));
    const int pieces = plane_pieces * call.planes;
    for (int index = (int)blockIdx.x; index < call.count; index += MOVE_BLOCKS) {
        uint4 *packed = (uint4 *)call.moves[index].packed;
        char *page = call.pool + call.moves[index].page * call.page_bytes;
        auto in_pool = [&](int piece) {
            return (uint4 *)(page + piece / plane_pieces * call.plane_bytes) + piece % plane_pieces;
        };
        for (int first = thread_index(); first < pieces; first += MOVES_IN_FLIGHT * MOVE_THREADS) {
            uint4 held[MOVES_IN_FLIGHT] = {};
            UNROLL
            for (int i = 0; i < MOVES_IN_FLIGHT; i++) {
                const int piece = first + i * MOVE_THREADS;
                if (piece < pieces)
                    held[i] = *(call.to_host ? in_pool(piece) : packed + piece);
            }
            UNROLL
            for (int i = 0; i < MOVES_IN_FLIGHT; i++) {
                const int piece = first + i * MOVE_THREADS;
                if (piece < pieces)
                    *(call.to_host ? packed + piece : in_pool(piece)) = held[i];
            }
        }
    }
}

cudaError_t launch_move_pages(const move_pages_arguments *arguments, launch_queue queue)
{
    return launch(move_pages_kernel, dim3(MIN(arguments->count, MOVE_BLOCKS)), MOVE_THREADS, 0, queue,
                  *arguments);
}
