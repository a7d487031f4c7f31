/* The operations that change attention heads in place, and RoPE's rotations, each as its kernel launches. */
#include "kernels/cuda/backend.h"

void cuda_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                          const struct head_norms *norms)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct normalize_heads_arguments arguments = {qkv, *norms, *heads, backend->activation_dtype, rows};
    CUDA_TRY(cuda, launch_normalize_heads(&arguments, cuda_queue(cuda)));
}

void cuda_normalize_across_heads(struct backend *backend, int32_t rows, void *qkv,
                                 const struct head_layout *heads, int32_t query_heads,
                                 const struct head_norms *norms, float *squares)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct across_heads_arguments arguments = {.qkv = qkv,
                                               .squares = squares,
                                               .norms = *norms,
                                               .heads = *heads,
                                               .dtype = backend->activation_dtype,
                                               .query_heads = query_heads,
                                               .rows = rows};
    CUDA_TRY(cuda, launch_head_squares(&arguments, cuda_queue(cuda)));
    arguments.sums = cuda_sum_shards(cuda, squares, (size_t)rows * (size_t)across_heads_width(&arguments),
                                     &arguments.sum_dtype);
    CUDA_TRY(cuda, launch_normalize_across_heads(&arguments, cuda_queue(cuda)));
}

void cuda_scale_queries(struct backend *backend, const struct batch *batch, void *qkv,
                        const struct head_layout *heads, struct query_temperature temperature)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct scale_queries_arguments arguments = {qkv,    batch->positions,          temperature,
                                                *heads, backend->activation_dtype, batch->row_count};
    CUDA_TRY(cuda, launch_scale_queries(&arguments, cuda_queue(cuda)));
}

void cuda_rope_rotations(struct backend *backend, const struct batch *batch, int32_t rotated,
                         const float *frequencies, float amplitude, float *rotations)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rotations_arguments arguments = {batch->positions, 1,      {0}, frequencies, rotations, amplitude,
                                            batch->row_count, rotated};
    CUDA_TRY(cuda, launch_rotations(&arguments, cuda_queue(cuda)));
}

void cuda_rope_rotations_by_axis(struct backend *backend, const struct batch *batch, int32_t rotated,
                                 const float *frequencies, float amplitude, struct rope_sections sections,
                                 float *rotations)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rotations_arguments arguments = {batch->coordinates, CUDA_AXES, sections,         frequencies,
                                            rotations,          amplitude, batch->row_count, rotated};
    CUDA_TRY(cuda, launch_rotations(&arguments, cuda_queue(cuda)));
}

void cuda_rotate_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                       const float *rotations)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rope_arguments arguments = {.rotations = rotations,
                                       .qkv = qkv,
                                       .heads = *heads,
                                       .rotated = heads->head_size,
                                       .dtype = backend->activation_dtype,
                                       .rows = rows};
    CUDA_TRY(cuda, launch_rope(&arguments, cuda_queue(cuda)));
}
