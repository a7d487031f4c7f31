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
    CHECK(cuda->kind_count < CUDA_MAX_KINDS);
    struct latent *latent = &cuda->latents[cuda->kind_count];
    int32_t tokens = cuda_stretch_tokens(&cuda->options, &shape);
    *latent = (struct latent){shape, .stretch_tokens =
                                         cuda->is_for_check ? MIN(tokens, CHECKED_STRETCH_TOKENS) : tokens};
    latent->absorbed = cuda_scratch(cuda, cuda_absorbed_bytes(&cuda->options, &shape), 1);
    latent->stretch = cuda_scratch(cuda, (size_t)latent->stretch_tokens, cuda_expanded_token_bytes(&shape));
    struct attention_shape absorbed = {latent_cached_heads(&shape), .values_in_keys = shape.rank,
                                       .team = shape.team};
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

static void multiply_rows(struct cuda_backend *cuda, const struct head_product *product, struct head_rows in,
                          struct head_rows out, struct range rows)
{
    struct head_product_arguments arguments = {*product, product->weight->matrix.data,
                                               in,       out,
                                               rows,     .plain = !cuda_may_use(cuda, VARIANT_HEAD_PRODUCT)};
    CUDA_TRY(cuda, launch_head_product(&arguments, cuda_queue(cuda)));
}

void cuda_multiply_by_heads(struct backend *backend, int32_t rows, const struct head_product *product,
                            struct head_rows in, struct head_rows out)
{
    cuda_check_head_product(cuda_of(backend), product);
    multiply_rows(cuda_of(backend), product, in, out, (struct range){0, rows});
}

/* Of all rows but those of expanded runs. */
static void multiply_absorbed_rows(struct cuda_backend *cuda, const struct latent *latent,
                                   struct head_product product, struct head_rows in, struct head_rows out)
{
    int32_t first = 0;
    for (int32_t i = 0; i < cuda->step.batch.run_count; i++) {
        struct batch_run run = cuda->step.host_runs[i];
        if (!cuda_expands_run(cuda, latent, run))
            continue;
        multiply_rows(cuda, &product, in, out, (struct range){first, run.first_row - first});
        first = run.first_row + run.row_count;
    }
    multiply_rows(cuda, &product, in, out, (struct range){first, cuda->step.batch.row_count - first});
}

static void attend_to_latents(struct cuda_backend *cuda, const struct latent *latent,
                              struct attention_arguments call)
{
    struct absorbed_arguments absorbed = {call, latent->shape};
    absorbed.shape.heads = call.heads.queries.count;
    absorbed.attention.heads.value_shortfall =
        latent->shape.rotated; /* a partial result is a latent vector */
    if (cuda_uses_latent_tiles(cuda, latent)) {
        CUDA_TRY(cuda, launch_absorbed_attention(&absorbed, cuda_queue(cuda)));
        CUDA_TRY(cuda, launch_attention_merge(&absorbed.attention, cuda_queue(cuda)));
    } else {
        CUDA_TRY(cuda, launch_plain_absorbed_attention(&absorbed, cuda_queue(cuda)));
    }
}

static struct head_rows dense_heads(const void *values, int32_t heads, int32_t size, enum dtype dtype)
{
    return (struct head_rows){(void *)values, heads * size, size, dtype};
}

static struct head_rows rotated_parts(const struct latent_shape *shape, const void *queries, int32_t heads,
                                      enum dtype dtype)
{
    return dense_heads((const char *)queries + shape->unrotated * dtype_size(dtype), heads,
                       shape->unrotated + shape->rotated, dtype);
}

struct latent_job {
    const struct latent *latent;
    struct attention_arguments call;
    void *team_absorbed;
    void *team_queries;
};

static void attend_in_band(struct cuda_backend *cuda, const struct team_band *band, const void *argument)
{
    const struct latent_job *job = argument;
    struct attention_arguments call = cuda_attention_of_band(cuda, job->latent->kind, job->call, band);
    call.out = job->team_absorbed;
    call.qkv = job->team_queries;
    attend_to_latents(cuda, job->latent, call);
}

static void exchange_queries(struct cuda_backend *cuda, const struct latent *latent,
                             struct attention_arguments call)
{
    const struct latent_shape *shape = &latent->shape;
    const struct team_exchange *exchange = &latent->kind->exchange;
    int32_t heads = team_all_heads(&shape->team).count;
    char *absorbed = exchange->buffers[TEAM_QUERIES];
    char *queries = absorbed + (size_t)exchange->band_rows * heads * shape->rank * dtype_size(call.dtype);
    struct team_call team = {
        .own = {{dense_heads(call.out, shape->heads, shape->rank, call.dtype), shape->rank},
                {rotated_parts(shape, call.qkv, shape->heads, call.dtype), shape->rotated}},
        .all = {dense_heads(absorbed, heads, shape->rank, call.dtype),
                rotated_parts(shape, queries, heads, call.dtype)},
        .out = call.out,
        .attend = attend_in_band,
        .job = &(struct latent_job){latent, call, absorbed, queries}};
    cuda_exchange_queries(cuda, exchange, &team);
}

static void attend_absorbed(struct cuda_backend *cuda, const struct latent *latent,
                            const struct weight *expansion, struct attention_arguments call)
{
    const struct latent_shape *shape = &latent->shape;
    struct head_rows absorbed = dense_heads(latent->absorbed, shape->heads, shape->rank, call.dtype);
    struct head_rows out = dense_heads(call.out, shape->heads, shape->value_size, call.dtype);
    multiply_absorbed_rows(cuda, latent, latent_key_product(shape, expansion),
                           dense_heads(call.qkv, shape->heads, shape->unrotated + shape->rotated, call.dtype),
                           absorbed);
    call.out = latent->absorbed;
    (latent->kind->of_team ? exchange_queries : attend_to_latents)(cuda, latent, call);
    multiply_absorbed_rows(cuda, latent, latent_value_product(shape, expansion), absorbed, out);
}

static int32_t tokens_in(const struct stretch_arguments *stretch)
{
    if (stretch->piece_count == 0)
        return 0;
    const struct stretch_piece *last = &stretch->pieces[stretch->piece_count - 1];
    return last->first_token + last->keys.count;
}

/* Gathers the team's pages of the stretch, and makes it read those. */
static void gather_stretch(struct cuda_backend *cuda, const struct team_exchange *exchange,
                           struct stretch_arguments *stretch)
{
    int32_t members = exchange->shape.team.size;
    struct gathered_run runs[STRETCH_PIECES];
    for (int32_t i = 0, places = 0; i < stretch->piece_count; i++) {
        struct stretch_piece *piece = &stretch->pieces[i];
        int32_t first = piece->keys.first / (members * KV_PAGE_TOKENS) * members;
        int32_t end = DIVIDE_UP(piece->keys.first + piece->keys.count, KV_PAGE_TOKENS);
        runs[i] = (struct gathered_run){piece->run, {first, end - first}, places};
        piece->run.first_page = places - first;
        places += ROUND_UP(end - first, members);
    }
    cuda_gather_pages(cuda, exchange, cuda_page_source(cuda, &stretch->attention), runs,
                      stretch->piece_count);
    cuda_read_gathered_pages(cuda, exchange, &stretch->attention);
}

/* Leaves the stretch empty. A product takes at most a step's rows. */
static void attend_to_stretch(struct cuda_backend *cuda, const struct latent *latent,
                              const struct weight *expansion, struct stretch_arguments *stretch)
{
    struct weight_shape shape = expansion->matrix.shape;
    int32_t tokens = tokens_in(stretch);
    struct stretch_arguments cached = *stretch;
    if (latent->kind->of_team)
        gather_stretch(cuda, &latent->kind->exchange, &cached);
    CUDA_TRY(cuda, launch_gather_latents(&cached, cuda_queue(cuda)));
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
                attend_to_stretch(cuda, latent, expansion, &stretch);
        }
    }
    if (stretch.piece_count > 0)
        attend_to_stretch(cuda, latent, expansion, &stretch);
}

void cuda_latent_attention(struct backend *backend, const struct batch *batch, const struct latent *latent,
                           const struct latent_layer *layer, void *queries, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (latent->shape.heads == 0 && !latent->kind->of_team)
        return;
    struct latent_rotate_arguments rotation = {latent->shape, layer->rotations, queries,
                                               backend->activation_dtype, batch->row_count};
    CUDA_TRY(cuda, launch_latent_rotate(&rotation, cuda_queue(cuda)));
    struct attention_arguments call =
        cuda_attention_arguments(cuda, batch, latent->kind, layer->pool, layer->layer);
    call.qkv = queries;
    call.out = out;
    call.rule.scale = layer->score_scale;
    attend_absorbed(cuda, latent, layer->expansion, call);
    if (latent->stretch_tokens > 0)
        attend_expanded(cuda, latent, layer->expansion, call);
}
