/* The operations of kernels/ops.h that pass once over rows, each as its kernel launches. */
#include "kernels/cuda/backend.h"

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
                                        .hidden = table->matrix.shape.inputs};
    CUDA_TRY(cuda, launch_embed(&arguments, cuda_queue(cuda)));
}

static void take_supplied(struct cuda_backend *cuda, const struct batch *batch, int32_t width,
                          const float *table, int32_t first_id, float *partial, bool adds)
{
    struct select_arguments arguments = {.indexes = batch->tokens,
                                         .in = table,
                                         .out = partial,
                                         .dtype = DTYPE_FLOAT32,
                                         .rows = batch->row_count,
                                         .width = width,
                                         .first_index = first_id,
                                         .adds = adds};
    CUDA_TRY(cuda, launch_select(&arguments, cuda_queue(cuda)));
}

void cuda_embed_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                         const float *table, int32_t first_id, float *partial)
{
    take_supplied(cuda_of(backend), batch, width, table, first_id, partial, false);
}

void cuda_add_supplied(struct backend *backend, const struct batch *batch, int32_t width, const float *table,
                       int32_t first_id, float *partial)
{
    take_supplied(cuda_of(backend), batch, width, table, first_id, partial, true);
}

void cuda_embed_positions(struct backend *backend, const struct batch *batch, int32_t width,
                          const float *table, float *residual)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct select_arguments arguments = {.indexes = batch->positions,
                                         .in = table,
                                         .out = residual,
                                         .dtype = DTYPE_FLOAT32,
                                         .rows = batch->row_count,
                                         .width = width};
    CUDA_TRY(cuda, launch_select(&arguments, cuda_queue(cuda)));
}

/* Each shard sums and normalizes only its own share of the rows, and keeps only their residual. A step's
 * calls, on every stage, all have the same rows and so the same shares. NCCL needs shares of one size, so
 * where the rows do not divide evenly the results pass through `partial`, which has room for the padding. */
static void normalize_own_rows(struct cuda_backend *cuda, float *partial, struct normalize_arguments all)
{
    const struct collectives *shards = cuda->options.collectives;
    int32_t share = DIVIDE_UP(all.rows, shards->count);
    int32_t first = MIN(share * shards->rank, all.rows);
    bool is_even = all.rows % shards->count == 0;
    size_t width = (size_t)all.hidden;
    size_t row_bytes = width * dtype_size(all.out_dtype);

    struct normalize_arguments own = all;
    own.sum_dtype = cuda_scatter_sum(cuda, partial, (size_t)all.rows * width, (size_t)share * width);
    own.sum = partial;
    own.residual += (size_t)first * width;
    own.out = (char *)all.out + (is_even ? (size_t)first * row_bytes : 0);
    own.rows = MIN(share, all.rows - first);
    CUDA_TRY(cuda, launch_normalize(&own, cuda_queue(cuda)));
    cuda_gather_pieces(cuda, own.out, is_even ? all.out : partial, (size_t)share * row_bytes);
    if (!is_even)
        CUDA_TRY(cuda, cudaMemcpyAsync(all.out, partial, (size_t)all.rows * row_bytes,
                                       cudaMemcpyDeviceToDevice, cuda->stream));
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
                                            .hidden = norm->width};
    if (cuda_scatters_sums(cuda, rows)) {
        normalize_own_rows(cuda, partial, arguments);
        return;
    }
    arguments.sum =
        cuda_sum_shards(cuda, partial, (size_t)rows * (size_t)arguments.hidden, &arguments.sum_dtype);
    arguments.rounded = cuda_rounding_wanted(cuda, out, rows, norm->width);
    CUDA_TRY(cuda, launch_normalize(&arguments, cuda_queue(cuda)));
    cuda_note_rounding(cuda, out, norm->width, arguments.rounded);
}

/* Its scratch is made while warming up, since the options do not tell of streams. */
void cuda_sum_and_mix(struct backend *backend, int32_t rows, float *partial, float *streams, float *weights,
                      const struct stream_mixing *mixing, const struct norm *norm, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_check_streams(cuda, mixing);
    if (!cuda_grow(cuda, &cuda->stream_sums,
                   cuda_stream_sum_bytes(&cuda->options, mixing->streams, norm->width)))
        cuda_fail(
            cuda,
            "no room for the sums of hyper-connections; free the GPU, or lower --max-num-batched-tokens");
    struct streams_arguments arguments = {.streams = streams,
                                          .weights = weights,
                                          .chunk_sums = cuda->stream_sums.data,
                                          .read = partial,
                                          .mixing = *mixing,
                                          .norm = *norm,
                                          .out = out,
                                          .out_dtype = backend->activation_dtype,
                                          .rows = rows};
    arguments.sum = cuda_sum_shards(cuda, partial, (size_t)rows * (size_t)norm->width, &arguments.sum_dtype);
    arguments.rounded = cuda_rounding_wanted(cuda, out, rows, norm->width);
    CUDA_TRY(cuda, launch_mix_streams(&arguments, cuda_queue(cuda)));
    cuda_note_rounding(cuda, out, norm->width, arguments.rounded);
}

void cuda_sum_over_shards(struct backend *backend, int32_t rows, int32_t width, float *values)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct convert_arguments back = {values, .target_dtype = DTYPE_FLOAT32, .count = (int64_t)rows * width};
    back.source = cuda_sum_shards(cuda, values, (size_t)back.count, &back.source_dtype);
    if (back.source != values)
        CUDA_TRY(cuda, launch_convert(&back, cuda_queue(cuda)));
}

void cuda_normalize_rows(struct backend *backend, int32_t rows, const void *in, const struct row_norm *norm,
                         void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct normalize_rows_arguments arguments = {in, out, *norm, rows};
    CUDA_TRY(cuda, launch_normalize_rows(&arguments, cuda_queue(cuda)));
}

void cuda_gate_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *gates,
                    int32_t gate_width)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct gate_rows_arguments arguments = {values, gates, backend->activation_dtype,
                                            rows,   width, gate_width};
    CUDA_TRY(cuda, launch_gate_rows(&arguments, cuda_queue(cuda)));
}

void cuda_pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                    struct pointwise change)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct pointwise_arguments arguments = {values, change, dtype, rows, width};
    CUDA_TRY(cuda, launch_pointwise(&arguments, cuda_queue(cuda)));
}

void cuda_add_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                   enum dtype dtype, const int32_t *indexes)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct add_rows_arguments arguments = {values, table, indexes, dtype, rows, width};
    CUDA_TRY(cuda, launch_add_rows(&arguments, cuda_queue(cuda)));
}

void cuda_move_rows(struct backend *backend, int32_t rows, const struct row_move *move)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct move_arguments arguments = {*move, rows};
    CUDA_TRY(cuda, launch_move(&arguments, cuda_queue(cuda)));
}

void cuda_pool(struct backend *backend, const struct batch *batch, enum pooling pooling, int32_t width,
               const void *in, float *totals, struct pooled_columns out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct pool_arguments arguments = {.pools = batch->pools,
                                       .in = in,
                                       .totals = totals,
                                       .out = out,
                                       .pooling = pooling,
                                       .dtype = backend->activation_dtype,
                                       .pool_count = batch->pool_count,
                                       .hidden = width};
    CUDA_TRY(cuda, launch_pool(&arguments, cuda_queue(cuda)));
}

void cuda_select_draw_rows(struct backend *backend, const struct batch *batch, int32_t width, const void *in,
                           void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct select_arguments arguments = {.indexes = batch->draw_rows,
                                         .in = in,
                                         .out = out,
                                         .dtype = backend->activation_dtype,
                                         .rows = batch->draw_count,
                                         .width = width};
    CUDA_TRY(cuda, launch_select(&arguments, cuda_queue(cuda)));
}
