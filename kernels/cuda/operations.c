/* The operations of kernels/ops.h other than linear layers, each as its kernel launches, and their scratch.
 */
#include "kernels/cuda/backend.h"

static int32_t sampling_chunks(const struct cuda_backend *cuda)
{
    return DIVIDE_UP(cuda->widest_vocabulary, SAMPLING_CHUNK);
}

size_t cuda_operations_start(struct cuda_backend *cuda)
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

    size_t shards = (size_t)options->collectives->count;
    size_t draws = (size_t)options->max_slots;
    for (size_t i = 0; i < shards; i++)
        cuda->widest_vocabulary = MAX(cuda->widest_vocabulary, ROUND_UP(options->vocabulary[i].count, 8));
    size_t summary_bytes = draws * (size_t)sampling_chunks(cuda) * sizeof(struct chunk_summary);
    size_t logit_bytes = draws * (size_t)cuda->widest_vocabulary * sizeof(float);
    cuda->summaries = cuda_scratch(cuda, shards, summary_bytes);
    if (shards > 1)
        cuda->gathered_logits = cuda_scratch(cuda, shards, logit_bytes);
    cuda->samples = cuda_scratch(cuda, draws, sizeof(struct sample));
    cuda->last_sampled = cuda_scratch(cuda, draws, sizeof(int32_t));
    cuda->vocabulary = cuda_scratch(cuda, shards, sizeof(struct range));
    if (!cuda->failed)
        cuda_upload(&cuda->base, cuda->vocabulary, options->vocabulary, shards * sizeof(struct range));
    return MAX(summary_bytes, logit_bytes);
}

static struct range own_vocabulary(const struct cuda_backend *cuda)
{
    return cuda->options.vocabulary[cuda->options.collectives->rank];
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
                                        .vocabulary = own_vocabulary(cuda),
                                        .rows = batch->row_count,
                                        .hidden = cuda->options.hidden_size};
    CUDA_TRY(cuda, launch_embed(&arguments, cuda->stream));
}

void cuda_sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                            const float *scale, float epsilon, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct normalize_arguments arguments = {.residual = residual,
                                            .scale = scale,
                                            .out = out,
                                            .out_dtype = backend->activation_dtype,
                                            .epsilon = epsilon,
                                            .rows = rows,
                                            .hidden = cuda->options.hidden_size};
    arguments.sum =
        cuda_sum_shards(cuda, partial, (size_t)rows * (size_t)arguments.hidden, &arguments.sum_dtype);
    CUDA_TRY(cuda, launch_normalize(&arguments, cuda->stream));
}

void cuda_rope_rotations(struct backend *backend, const struct batch *batch, const float *frequencies,
                         float *rotations)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rotations_arguments arguments = {.positions = batch->positions,
                                            .frequencies = frequencies,
                                            .rotations = rotations,
                                            .rows = batch->row_count,
                                            .head_size = cuda->options.heads.head_size};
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
                                       .qkv = qkv,
                                       .kv_layer = kv_layer(cuda, pool, layer),
                                       .heads = cuda->options.heads,
                                       .dtype = backend->activation_dtype,
                                       .rows = batch->row_count};
    CUDA_TRY(cuda, launch_rope(&arguments, cuda->stream));
}

void cuda_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                    const struct kv_pool *pool, int32_t layer, float scale, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct attention_arguments arguments = {.tiles = cuda->step.tiles,
                                            .parts = cuda->step.parts,
                                            .pages = batch->pages,
                                            .qkv = qkv,
                                            .kv_layer = kv_layer(cuda, pool, layer),
                                            .out = out,
                                            .partial_outputs = cuda->partial_outputs,
                                            .partial_log_sums = cuda->partial_log_sums,
                                            .arrivals = cuda->arrivals,
                                            .heads = cuda->options.heads,
                                            .dtype = backend->activation_dtype,
                                            .scale = scale,
                                            .tile_count = cuda->step.tile_count,
                                            .part_count = cuda->step.part_count};
    if (attention_uses_tensor_cores(arguments.dtype, arguments.heads.head_size)) {
        CUDA_TRY(cuda, launch_prefill_attention(&arguments, cuda->stream));
        CUDA_TRY(cuda, launch_decode_attention(&arguments, cuda->stream));
    } else {
        CUDA_TRY(cuda, launch_general_attention(&arguments, cuda->stream));
    }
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

/* Shards exchange a few bytes for each chunk of the vocabulary, and the logits only if a draw needs them. */
void cuda_sample(struct backend *backend, const struct batch *batch, const float *logits)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (batch->draw_count == 0)
        return;
    const struct collectives *shards = cuda->options.collectives;
    size_t summary_count = (size_t)batch->draw_count * (size_t)sampling_chunks(cuda);
    size_t logit_count = (size_t)batch->draw_count * (size_t)cuda->widest_vocabulary;
    bool gathers_logits = cuda->step.whole_logits && shards->count > 1;

    struct summarize_arguments summarize = {
        .draws = batch->draws,
        .logits = logits,
        .summaries = cuda->summaries + summary_count * (size_t)shards->rank,
        .copy = gathers_logits ? cuda->gathered_logits + logit_count * (size_t)shards->rank : NULL,
        .vocabulary = own_vocabulary(cuda),
        .draw_count = batch->draw_count,
        .chunks = sampling_chunks(cuda),
        .copy_width = cuda->widest_vocabulary};
    CUDA_TRY(cuda, launch_summarize(&summarize, cuda->stream));
    cuda_gather_shards(cuda, cuda->summaries, summary_count * sizeof(struct chunk_summary));

    struct choose_arguments choose = {.draws = batch->draws,
                                      .summaries = cuda->summaries,
                                      .logits = cuda->step.whole_logits ? logits : NULL,
                                      .vocabulary = cuda->vocabulary,
                                      .samples = cuda->samples,
                                      .last_sampled = cuda->last_sampled,
                                      .draw_count = batch->draw_count,
                                      .chunks = summarize.chunks,
                                      .shards = shards->count,
                                      .width = summarize.vocabulary.count};
    if (gathers_logits) {
        cuda_gather_shards(cuda, cuda->gathered_logits, logit_count * sizeof(float));
        choose.logits = cuda->gathered_logits;
        choose.width = cuda->widest_vocabulary;
    }
    CUDA_TRY(cuda, launch_choose(&choose, cuda->stream));
}
