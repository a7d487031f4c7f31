/* The operations of kernels/ops.h other than linear layers and sampling, each as its kernel launches, and
 * their scratch.
 */
#include "kernels/cuda/backend.h"

void cuda_operations_start(struct cuda_backend *cuda)
{
    const struct backend_options *options = &cuda->options;
    size_t partials = 2 * (size_t)cuda_part_target(cuda);
    size_t partial_heads = partials * (size_t)options->heads.queries.count;
    cuda->spare_page = cuda_scratch(cuda, cuda_kv_page_bytes(&cuda->base), 1);
    cuda->partial_outputs =
        cuda_scratch(cuda, partial_heads * (size_t)options->heads.head_size, sizeof(float));
    cuda->partial_log_sums = cuda_scratch(cuda, partial_heads, sizeof(float));
    cuda->arrivals =
        cuda_scratch(cuda, partials * (size_t)attention_slices(options->heads), sizeof(uint32_t));
}

void cuda_embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                float *partial, float *residual)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct embed_arguments arguments = {.tokens = batch->tokens,
                                        .last_sampled = cuda->last_sampled,
                                        .table = table->matrix,
                                        .partial = partial,
                                        .residual = residual,
                                        .vocabulary = cuda_own_vocabulary(cuda),
                                        .rows = batch->row_count,
                                        .hidden = cuda->options.hidden_size};
    CUDA_TRY(cuda, launch_embed(&arguments, cuda->stream));
}

void cuda_embed_supplied(struct backend *backend, const struct batch *batch, const float *table,
                         int32_t first_id, float *partial)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct select_arguments arguments = {.indexes = batch->tokens,
                                         .in = table,
                                         .out = partial,
                                         .dtype = DTYPE_FLOAT32,
                                         .rows = batch->row_count,
                                         .width = cuda->options.hidden_size,
                                         .first_index = first_id};
    CUDA_TRY(cuda, launch_select(&arguments, cuda->stream));
}

void cuda_embed_positions(struct backend *backend, const struct batch *batch, const float *table,
                          float *residual)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct select_arguments arguments = {.indexes = batch->positions,
                                         .in = table,
                                         .out = residual,
                                         .dtype = DTYPE_FLOAT32,
                                         .rows = batch->row_count,
                                         .width = cuda->options.hidden_size};
    CUDA_TRY(cuda, launch_select(&arguments, cuda->stream));
}

void cuda_sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                            const struct norm *norm, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct normalize_arguments arguments = {.residual = residual,
                                            .norm = *norm,
                                            .out = out,
                                            .out_dtype = backend->activation_dtype,
                                            .rows = rows,
                                            .hidden = norm->width ? norm->width : cuda->options.hidden_size};
    arguments.sum =
        cuda_sum_shards(cuda, partial, (size_t)rows * (size_t)arguments.hidden, &arguments.sum_dtype);
    CUDA_TRY(cuda, launch_normalize(&arguments, cuda->stream));
}

void cuda_pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                    struct pointwise change)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct pointwise_arguments arguments = {values, change, dtype, rows, width};
    CUDA_TRY(cuda, launch_pointwise(&arguments, cuda->stream));
}

void cuda_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_norms *norms)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct normalize_heads_arguments arguments = {qkv, *norms, cuda->options.heads, backend->activation_dtype,
                                                  rows};
    CUDA_TRY(cuda, launch_normalize_heads(&arguments, cuda->stream));
}

static int32_t rotated_elements(const struct cuda_backend *cuda)
{
    return cuda->options.heads.head_size - cuda->options.unrotated;
}

void cuda_rope_rotations(struct backend *backend, const struct batch *batch, const float *frequencies,
                         float amplitude, float *rotations)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rotations_arguments arguments = {.positions = batch->positions,
                                            .frequencies = frequencies,
                                            .rotations = rotations,
                                            .rows = batch->row_count,
                                            .amplitude = amplitude,
                                            .rotated = rotated_elements(cuda)};
    CUDA_TRY(cuda, launch_rotations(&arguments, cuda->stream));
}

static void *kv_layer(const struct cuda_backend *cuda, const struct kv_pool *pool, int32_t layer)
{
    return pool ? pool->data + pool->layer_bytes * (size_t)layer : cuda->spare_page;
}

void cuda_rope_and_store(struct backend *backend, const struct batch *batch, const float *rotations,
                         void *qkv, struct kv_pool *pool, int32_t layer)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rope_arguments arguments = {.kv_rows = batch->kv_rows,
                                       .rotations = rotations,
                                       .rotated = rotated_elements(cuda),
                                       .qkv = qkv,
                                       .kv_layer = kv_layer(cuda, pool, layer),
                                       .fp8_kv = cuda->options.fp8_kv,
                                       .heads = cuda->options.heads,
                                       .dtype = backend->activation_dtype,
                                       .rows = batch->row_count};
    CUDA_TRY(cuda, launch_rope(&arguments, cuda->stream));
}

void cuda_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                    const struct kv_pool *pool, int32_t layer, struct attention_rule rule, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct attention_arguments arguments = {.tiles = cuda->step.tiles,
                                            .parts = cuda->step.parts,
                                            .pages = batch->pages,
                                            .positions = batch->positions,
                                            .qkv = qkv,
                                            .kv_layer = kv_layer(cuda, pool, layer),
                                            .fp8_kv = cuda->options.fp8_kv,
                                            .out = out,
                                            .partial_outputs = cuda->partial_outputs,
                                            .partial_log_sums = cuda->partial_log_sums,
                                            .arrivals = cuda->arrivals,
                                            .heads = cuda->options.heads,
                                            .dtype = backend->activation_dtype,
                                            .rule = rule,
                                            .tile_count = cuda->step.tile_count,
                                            .part_count = cuda->step.part_count};
    if (cuda_uses_prefill_kernel(cuda))
        CUDA_TRY(cuda, launch_prefill_attention(&arguments, cuda->stream));
    else
        CUDA_TRY(cuda, launch_general_attention(&arguments, cuda->stream));
    if (cuda_uses_decode_kernel(cuda))
        CUDA_TRY(cuda, launch_decode_attention(&arguments, cuda->stream));
}

void cuda_whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                          const struct head_layout *heads, float scale, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(heads->kv.count == heads->queries.count);
    struct whole_attention_arguments arguments = {.runs = batch->runs,
                                                  .qkv = qkv,
                                                  .out = out,
                                                  .dtype = backend->activation_dtype,
                                                  .scale = scale,
                                                  .rows = batch->row_count,
                                                  .run_count = batch->run_count,
                                                  .heads = heads->queries.count,
                                                  .head_size = heads->head_size,
                                                  .plain = !cuda_may_use(cuda, VARIANT_WHOLE_ATTENTION)};
    CUDA_TRY(cuda, launch_whole_attention(&arguments, cuda->stream));
}

void cuda_add_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                   enum dtype dtype, const int32_t *indexes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct add_rows_arguments arguments = {values, table, indexes, dtype, rows, width};
    CUDA_TRY(cuda, launch_add_rows(&arguments, cuda->stream));
}

void cuda_pool(struct backend *backend, const struct batch *batch, enum pooling pooling, const void *in,
               float *totals, struct pooled_columns out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct pool_arguments arguments = {.pools = batch->pools,
                                       .in = in,
                                       .totals = totals,
                                       .out = out,
                                       .pooling = pooling,
                                       .dtype = backend->activation_dtype,
                                       .pool_count = batch->pool_count,
                                       .hidden = cuda->options.hidden_size};
    CUDA_TRY(cuda, launch_pool(&arguments, cuda->stream));
}

void cuda_select_draw_rows(struct backend *backend, const struct batch *batch, const void *in, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct select_arguments arguments = {.indexes = batch->draw_rows,
                                         .in = in,
                                         .out = out,
                                         .dtype = backend->activation_dtype,
                                         .rows = batch->draw_count,
                                         .width = cuda->options.hidden_size};
    CUDA_TRY(cuda, launch_select(&arguments, cuda->stream));
}

void cuda_kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                       int32_t count)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct copy_pages_arguments arguments = {.pool = pool->data,
                                             .page_bytes = (int64_t)cuda_kv_page_bytes(backend),
                                             .layer_bytes = (int64_t)pool->layer_bytes,
                                             .layers = pool->layers};
    for (int32_t done = 0; done < count; done += arguments.count) {
        arguments.count = MIN(count - done, COPIES_PER_LAUNCH);
        memcpy(arguments.copies, copies + done, (size_t)arguments.count * sizeof *copies);
        CUDA_TRY(cuda, launch_copy_pages(&arguments, cuda->stream));
    }
}
