/* The operations with adapters: the base weight's product as ever, and then kernels that change its rows. */
#include "kernels/cuda/backend.h"
#include "kernels/cuda/lora_kernels.h"

void cuda_lora_start(struct cuda_backend *cuda)
{
    if (cuda->options.max_lora_rank > 0)
        cuda->lora_lows = cuda_buffer(cuda, SCRATCH_LORA_LOWS);
}

void cuda_adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                         const struct lora_site *site, const int32_t *slots, void *out, enum dtype out_dtype)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct weight_shape shape = weight->matrix.shape;
    struct lora_arguments arguments = {.site = *site,
                                       .slots = slots,
                                       .in = in,
                                       .lows = cuda->lora_lows,
                                       .out = shape.gated ? cuda->gate_and_up : out,
                                       .in_dtype = backend->activation_dtype,
                                       .out_dtype = out_dtype,
                                       .rows = rows,
                                       .outputs = shape.outputs,
                                       .max_rank = cuda->options.max_lora_rank};
    cuda_multiply_ungated(cuda, rows, in, weight, arguments.out, out_dtype);
    CUDA_TRY(cuda, launch_lora_shrink(&arguments, cuda_queue(cuda)));
    if (site->parts[0].whole)
        CUDA_TRY(cuda, launch_lora_replace(&arguments, cuda_queue(cuda)));
    CUDA_TRY(cuda, launch_lora_expand(&arguments, cuda_queue(cuda)));
    if (shape.gated)
        cuda_gate(cuda, rows, shape, out);
}

void cuda_adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                          float *partial)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct lora_arguments arguments = {.site = *site,
                                       .slots = batch->adapters,
                                       .out = partial,
                                       .rows = batch->row_count,
                                       .outputs = site->parts[0].outputs.count,
                                       .tokens = batch->tokens,
                                       .last_sampled = cuda->last_sampled,
                                       .first_token = cuda_own_vocabulary(cuda).first};
    CUDA_TRY(cuda, launch_lora_embed(&arguments, cuda_queue(cuda)));
}
