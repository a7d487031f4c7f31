/* Latent attention: which kernels take a run, their scratch, and their launches.
 *
 * Most rows absorb each head's key matrix into their queries, attend to the cached latent vectors, and apply
 * the value matrix to the result. A long run instead expands its context to keys and values, a stretch of
 * tokens at a time, which saves two thirds of the arithmetic. */
#include "kernels/cuda/backend.h"

/* So that the start-up check reaches the expanded form, and a second stretch, with few rows. */
enum {
    LEAST_CHECKED_EXPANDED_ROWS = 32,
    CHECKED_STRETCH_TOKENS = 64,
};

bool cuda_uses_latent_tiles(const struct cuda_backend *cuda, const struct latent *latent)
{
    return cuda_latent_is_tiled(cuda->base.activation_dtype, &latent->shape) &&
           cuda_may_use(cuda, VARIANT_LATENT_ATTENTION);
}

bool cuda_expands_run(const struct cuda_backend *cuda, const struct latent *latent, struct batch_run run)
{
    return latent->stretch_tokens > 0 && cuda_may_use(cuda, VARIANT_EXPANDED_LATENTS) &&
           run.row_count >= (cuda->is_for_check ? LEAST_CHECKED_EXPANDED_ROWS : CUDA_LEAST_EXPANDED_ROWS);
}

struct latent *cuda_latent_create(struct backend *backend, struct latent_shape shape)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(cuda->kind_count < MAX_ATTENTION_KINDS);
    struct latent *latent = &cuda->latents[cuda->kind_count];
    int32_t tokens = cuda_stretch_tokens(&cuda->options, &shape);
    *latent = (struct latent){shape, .stretch_tokens =
                                         cuda->is_for_check ? MIN(tokens, CHECKED_STRETCH_TOKENS) : tokens};
    latent->absorbed = cuda_scratch(cuda, cuda_absorbed_bytes(&cuda->options, &shape), 1);
    latent->stretch = cuda_scratch(cuda, (size_t)latent->stretch_tokens, cuda_expanded_token_bytes(&shape));
    struct attention_shape absorbed = {latent_cached_heads(&shape), .values_in_keys = shape.rank};
    latent->kind = cuda_add_attention_kind(cuda, absorbed, latent);
    return latent->kind ? latent : NULL;
}

void cuda_latent_store(struct backend *backend, const struct batch *batch, const struct latent *latent,
                       const struct latent_layer *layer, void *compressed, void *query_in)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct latent_store_arguments arguments = {.shape = latent->shape,
                                               .layer = *layer,
                                               .kv_rows = batch->kv_rows,
                                               .compressed = compressed,
                                               .query_in = query_in,
                                               .kv_layer =
                                                   cuda_kv_layer(latent->kind, layer->pool, layer->layer),
                                               .page_stride = cuda_page_stride(backend, layer->pool),
                                               .fp8_kv = backend->kv_dtype == DTYPE_FP8,
                                               .dtype = backend->activation_dtype,
                                               .rows = batch->row_count};
    CUDA_TRY(cuda, launch_latent_store(&arguments, cuda_queue(cuda)));
}

/* Of all rows but those of expanded runs. */
static void multiply_by_heads(struct cuda_backend *cuda, const struct latent *latent,
                              struct head_product_arguments product)
{
    int32_t end = product.rows.count;
    for (int32_t i = 0; i < cuda->step.batch.run_count; i++) {
        struct batch_run run = cuda->step.host_runs[i];
        if (!cuda_expands_run(cuda, latent, run))
            continue;
        product.rows.count = run.first_row - product.rows.first;
        CUDA_TRY(cuda, launch_head_product(&product, cuda_queue(cuda)));
        product.rows.first = run.first_row + run.row_count;
    }
    product.rows.count = end - product.rows.first;
    CUDA_TRY(cuda, launch_head_product(&product, cuda_queue(cuda)));
}

static void attend_absorbed(struct cuda_backend *cuda, const struct latent *latent,
                            const struct weight *expansion, int32_t rows, struct attention_arguments call)
{
    struct head_product_arguments product = {.shape = latent->shape,
                                             .expansion = expansion->matrix.data,
                                             .in = call.qkv,
                                             .out = latent->absorbed,
                                             .rows = {0, rows},
                                             .dtype = call.dtype,
                                             .absorbs = true,
                                             .plain = !cuda_may_use(cuda, VARIANT_HEAD_PRODUCT)};
    multiply_by_heads(cuda, latent, product);

    struct absorbed_arguments absorbed = {call, latent->shape};
    absorbed.attention.out = latent->absorbed;
    absorbed.attention.heads.value_shortfall =
        latent->shape.rotated; /* a partial result is a latent vector */
    if (cuda_uses_latent_tiles(cuda, latent)) {
        CUDA_TRY(cuda, launch_absorbed_attention(&absorbed, cuda_queue(cuda)));
        CUDA_TRY(cuda, launch_attention_merge(&absorbed.attention, cuda_queue(cuda)));
    } else {
        CUDA_TRY(cuda, launch_plain_absorbed_attention(&absorbed, cuda_queue(cuda)));
    }

    product.in = latent->absorbed;
    product.out = call.out;
    product.absorbs = false;
    multiply_by_heads(cuda, latent, product);
}

static int32_t tokens_in(const struct stretch_arguments *stretch)
{
    if (stretch->piece_count == 0)
        return 0;
    const struct stretch_piece *last = &stretch->pieces[stretch->piece_count - 1];
    return last->first_token + last->keys.count;
}

/* Leaves the stretch empty. A product takes at most a step's rows. */
static void attend_to_stretch(struct cuda_backend *cuda, const struct weight *expansion,
                              struct stretch_arguments *stretch)
{
    struct weight_shape shape = expansion->matrix.shape;
    int32_t tokens = tokens_in(stretch);
    CUDA_TRY(cuda, launch_gather_latents(stretch, cuda_queue(cuda)));
    for (int32_t done = 0; done < tokens; done += cuda->options.max_rows)
        cuda_linear(&cuda->base, MIN(tokens - done, cuda->options.max_rows),
                    (uint16_t *)stretch->latents + (size_t)done * (size_t)shape.inputs, expansion,
                    (uint16_t *)stretch->expanded + (size_t)done * (size_t)shape.outputs,
                    cuda->base.activation_dtype);
    CUDA_TRY(cuda, launch_expanded_attention(stretch, cuda_queue(cuda)));
    stretch->piece_count = 0;
}

/* Several runs share a stretch, so that short prompts together fill the GPU. Their rows have no absorbed
 * queries, and carry their softmaxes in that place. */
static void attend_expanded(struct cuda_backend *cuda, const struct latent *latent,
                            const struct weight *expansion, struct attention_arguments call)
{
    size_t room = (size_t)latent->stretch_tokens;
    struct stretch_arguments stretch = {.attention = call,
                                        .latents = latent->stretch,
                                        .rotated_keys = latent->stretch + room * LATENT_RANK,
                                        .expanded = latent->stretch + room * (LATENT_RANK + LATENT_ROTATED),
                                        .carried = latent->absorbed};
    for (int32_t i = 0; i < cuda->step.batch.run_count; i++) {
        struct batch_run run = cuda->step.host_runs[i];
        int32_t end = cuda_expands_run(cuda, latent, run) ? run.first_position + run.row_count : 0;
        for (struct range keys = {0}; keys.first < end; keys.first += keys.count) {
            int32_t used = tokens_in(&stretch);
            keys.count = MIN(end - keys.first, latent->stretch_tokens - used);
            stretch.pieces[stretch.piece_count++] = (struct stretch_piece){run, keys, used};
            if (used + keys.count == latent->stretch_tokens || stretch.piece_count == STRETCH_PIECES)
                attend_to_stretch(cuda, expansion, &stretch);
        }
    }
    if (stretch.piece_count > 0)
        attend_to_stretch(cuda, expansion, &stretch);
}

void cuda_latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                           const struct latent_layer *layer, void *queries, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (latent->shape.heads == 0)
        return;
    struct latent_rotate_arguments rotation = {latent->shape, layer->rotations, queries,
                                               backend->activation_dtype, batch->row_count};
    CUDA_TRY(cuda, launch_latent_rotate(&rotation, cuda_queue(cuda)));
    struct attention_arguments call =
        cuda_attention_arguments(cuda, batch, latent->kind, layer->pool, layer->layer);
    call.qkv = queries;
    call.out = out;
    call.rule.scale = layer->score_scale;
    attend_absorbed(cuda, latent, layer->expansion, batch->row_count, call);
    if (latent->stretch_tokens > 0)
        attend_expanded(cuda, latent, layer->expansion, call);
}
