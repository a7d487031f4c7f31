/* Attention, RoPE and the KV pool: which kernels serve a kind of attention, its scratch, and their launches.
 */
#include "kernels/cuda/backend.h"

enum {
    /* Of an encoder's runs, on average. From so many rows on, larger tiles still fill a GPU. */
    LEAST_LONG_RUN = 1536,
    LEAST_CHECKED_LONG_RUN = 128, /* so that the start-up check reaches those tiles */
};

static bool uses_tensor_cores(const struct cuda_backend *cuda, const struct attention_kind *kind)
{
    return attention_uses_tensor_cores(cuda->base.activation_dtype, &kind->shape.heads);
}

bool cuda_uses_prefill_kernel(const struct cuda_backend *cuda, const struct attention_kind *kind)
{
    if (kind->latent)
        return cuda_uses_latent_tiles(cuda, kind->latent);
    return uses_tensor_cores(cuda, kind) && cuda_may_use(cuda, VARIANT_PREFILL_ATTENTION);
}

/* It sums in another order than the prefill kernel does, and in one that depends on the other runs. */
bool cuda_uses_decode_kernel(const struct cuda_backend *cuda, const struct attention_kind *kind)
{
    if (cuda->options.compute.deterministic)
        return false;
    if (kind->latent)
        return cuda_uses_latent_tiles(cuda, kind->latent);
    return uses_tensor_cores(cuda, kind) && cuda_may_use(cuda, VARIANT_DECODE_ATTENTION);
}

static struct attention_kind *add_kind(struct cuda_backend *cuda, struct attention_shape shape,
                                       const struct latent *latent, bool has_lists)
{
    /* One more kind moves a step's arrays, whose addresses a graph has recorded. */
    CHECK(cuda->kind_count < (cuda->options.team_shards > 1 ? CUDA_MAX_KINDS : MAX_ATTENTION_KINDS) &&
          !cuda->graphs.recorded);
    struct attention_kind *kind = &cuda->kinds[cuda->kind_count];
    *kind = (struct attention_kind){shape, .index = cuda->kind_count++, .latent = latent};
    size_t partial_heads = has_lists ? cuda_most_partials(cuda, kind) * (size_t)shape.heads.queries.count : 0;
    kind->spare_page = cuda_scratch(cuda, cuda_page_bytes(&cuda->options, &shape.heads), 1);
    kind->partial_outputs =
        cuda_scratch(cuda, partial_heads * (size_t)attention_result_size(&shape), sizeof(float));
    kind->partial_log_sums = cuda_scratch(cuda, partial_heads, sizeof(float));
    return kind;
}

struct attention_kind *cuda_add_attention_kind(struct cuda_backend *cuda, struct attention_shape shape,
                                               const struct latent *latent)
{
    bool has_team = team_divides(&shape.team);
    struct attention_kind *kind = add_kind(cuda, shape, latent, !(has_team && latent));
    if (has_team) {
        cuda_team_start(cuda, &kind->exchange,
                        latent ? cuda_latent_team(&cuda->options, &latent->shape)
                               : cuda_attention_team(&cuda->options, shape.heads, &shape.team));
        kind->exchange.latent = latent;
        shape.heads.queries = team_all_heads(&shape.team);
        struct attention_kind *of_team = add_kind(cuda, shape, latent, true);
        of_team->exchange = kind->exchange;
        of_team->is_of_team = true;
        kind->of_team = of_team;
    }
    return cuda->failed ? NULL : kind;
}

struct attention_kind *cuda_attention_kind_create(struct backend *backend, struct attention_shape shape)
{
    return cuda_add_attention_kind(cuda_of(backend), shape, NULL);
}

size_t cuda_kv_page_bytes(struct backend *backend, const struct head_layout *heads)
{
    return cuda_page_bytes(&cuda_of(backend)->options, heads);
}

struct kv_pool *cuda_kv_pool_create(struct backend *backend, const struct head_layout *heads, int32_t layers,
                                    int32_t pages)
{
    size_t page_bytes = cuda_kv_page_bytes(backend, heads);
    size_t layer_bytes = page_bytes * (size_t)pages;
    char *data = cuda_allocate(backend, layer_bytes * (size_t)layers);
    if (!data)
        return NULL;
    struct kv_pool *pool = memory_new(1, sizeof *pool);
    *pool = (struct kv_pool){data, page_bytes, layer_bytes, layers, pages, 1, .own_bytes = page_bytes};
    ARRAY_PUSH(&cuda_of(backend)->pools, pool);
    return pool;
}

struct kv_pool *cuda_kv_pool_view(struct backend *backend, const struct kv_pool *pool,
                                  const struct head_layout *heads)
{
    struct kv_pool *view = memory_duplicate(pool, 1, sizeof *pool);
    view->own_bytes = cuda_kv_page_bytes(backend, heads);
    view->plane_layers = (int32_t)(pool->page_bytes / view->own_bytes);
    view->is_view = true;
    CHECK(view->plane_layers > 0);
    ARRAY_PUSH(&cuda_of(backend)->pools, view);
    return view;
}

void cuda_kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                       int32_t count)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct copy_pages_arguments arguments = {.pool = pool->data,
                                             .page_bytes = (int64_t)pool->page_bytes,
                                             .layer_bytes = (int64_t)pool->plane_bytes,
                                             .layers = pool->planes};
    for (int32_t done = 0; done < count; done += arguments.count) {
        arguments.count = MIN(count - done, COPIES_PER_LAUNCH);
        memcpy(arguments.copies, copies + done, (size_t)arguments.count * sizeof *copies);
        CUDA_TRY(cuda, launch_copy_pages(&arguments, cuda_queue(cuda)));
    }
}

void *cuda_kv_layer(const struct attention_kind *kind, const struct kv_pool *pool, int32_t layer)
{
    if (!pool)
        return kind->spare_page;
    return pool->data + pool->plane_bytes * (size_t)(layer / pool->plane_layers) +
           pool->own_bytes * (size_t)(layer % pool->plane_layers);
}

int32_t cuda_page_stride(const struct backend *backend, const struct kv_pool *pool)
{
    return pool ? (int32_t)(pool->page_bytes / dtype_size(backend->kv_dtype)) : 0;
}

void cuda_normalize_and_store(struct backend *backend, const struct batch *batch,
                              const struct attention_kind *kind, const struct head_layout *heads,
                              const struct head_norms *norms, const float *rotations, void *qkv,
                              struct kv_pool *pool, int32_t layer)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct rope_arguments arguments = {.kv_rows = batch->kv_rows,
                                       .rotations = rotations,
                                       .norms = *norms,
                                       .rotated = attention_rotated(&kind->shape),
                                       .adjacent_pairs = kind->shape.adjacent_pairs,
                                       .qkv = qkv,
                                       .kv_layer = cuda_kv_layer(kind, pool, layer),
                                       .page_stride = cuda_page_stride(backend, pool),
                                       .fp8_kv = cuda->base.kv_dtype == DTYPE_FP8,
                                       .heads = kind->shape.heads,
                                       .dtype = backend->activation_dtype,
                                       .rows = batch->row_count};
    if (norms->query_scale && !(cuda_may_use(cuda, VARIANT_FUSION) && rope_takes_norms(&arguments))) {
        cuda_normalize_heads(backend, batch->row_count, qkv, heads, norms);
        arguments.norms = (struct head_norms){.stored = norms->stored};
    }
    CUDA_TRY(cuda, launch_rope(&arguments, cuda_queue(cuda)));
}

void cuda_rope_and_store(struct backend *backend, const struct batch *batch,
                         const struct attention_kind *kind, const float *rotations, void *qkv,
                         struct kv_pool *pool, int32_t layer)
{
    cuda_normalize_and_store(backend, batch, kind, &kind->shape.heads, &(struct head_norms){0}, rotations,
                             qkv, pool, layer);
}

struct attention_arguments cuda_attention_arguments(const struct cuda_backend *cuda,
                                                    const struct batch *batch,
                                                    const struct attention_kind *kind,
                                                    const struct kv_pool *pool, int32_t layer)
{
    return (struct attention_arguments){.work = cuda->step.attention[kind->index],
                                        .pages = batch->pages,
                                        .page_shifts = batch->page_shifts,
                                        .held = {1, 0},
                                        .kv_layer = cuda_kv_layer(kind, pool, layer),
                                        .page_stride = cuda_page_stride(&cuda->base, pool),
                                        .fp8_kv = cuda->base.kv_dtype == DTYPE_FP8,
                                        .partial_outputs = kind->partial_outputs,
                                        .partial_log_sums = kind->partial_log_sums,
                                        .heads = kind->shape.heads,
                                        .dtype = cuda->base.activation_dtype,
                                        .multiprocessors = cuda->properties.multiProcessorCount};
}

struct attention_arguments cuda_attention_of_band(const struct cuda_backend *cuda,
                                                  const struct attention_kind *kind,
                                                  struct attention_arguments call,
                                                  const struct team_band *band)
{
    const struct attention_kind *of_team = kind->of_team;
    call.work = cuda_attention_work_of_band(cuda->step.attention[of_team->index], band->index);
    if (call.page_shifts)
        call.page_shifts += band->first_row;
    call.held = team_held_blocks(&kind->shape.team);
    call.qkv = kind->exchange.buffers[TEAM_QUERIES];
    call.team = band->results;
    call.partial_outputs = of_team->partial_outputs;
    call.partial_log_sums = of_team->partial_log_sums;
    call.heads = of_team->shape.heads;
    call.rule.sinks = NULL;
    return call;
}

struct page_source cuda_page_source(const struct cuda_backend *cuda, const struct attention_arguments *call)
{
    return (struct page_source){call->kv_layer, call->page_stride * (int64_t)dtype_size(cuda->base.kv_dtype),
                                call->pages, call->page_shifts};
}

void cuda_read_gathered_pages(const struct cuda_backend *cuda, const struct team_exchange *exchange,
                              struct attention_arguments *call)
{
    call->kv_layer = exchange->buffers[TEAM_PAGES];
    call->page_stride = (int32_t)(exchange->shape.page_bytes / dtype_size(cuda->base.kv_dtype));
    call->pages = exchange->buffers[TEAM_PAGE_TABLE];
    call->page_shifts = NULL;
}

struct attention_job {
    const struct attention_kind *kind;
    struct attention_arguments call;
};

static void attend(struct cuda_backend *cuda, const struct attention_kind *kind,
                   struct attention_arguments call)
{
    if (cuda_uses_prefill_kernel(cuda, kind))
        CUDA_TRY(cuda, launch_prefill_attention(&call, cuda_queue(cuda)));
    else
        CUDA_TRY(cuda, launch_general_attention(&call, cuda_queue(cuda)));
    if (cuda_uses_decode_kernel(cuda, kind))
        CUDA_TRY(cuda, launch_decode_attention(&call, cuda_queue(cuda)));
    if (uses_tensor_cores(cuda, kind))
        CUDA_TRY(cuda, launch_attention_merge(&call, cuda_queue(cuda)));
}

static void attend_in_band(struct cuda_backend *cuda, const struct team_band *band, const void *argument)
{
    const struct attention_job *job = argument;
    attend(cuda, job->kind->of_team, cuda_attention_of_band(cuda, job->kind, job->call, band));
}

static void exchange_queries(struct cuda_backend *cuda, const struct attention_job *job)
{
    const struct team_exchange *exchange = &job->kind->exchange;
    const struct attention_arguments *call = &job->call;
    int32_t size = call->heads.head_size;
    struct team_call team = {
        .own = {{{(void *)call->qkv, qkv_width(&call->heads), size, call->dtype}, size}},
        .all = {{exchange->buffers[TEAM_QUERIES], exchange->shape.row_width, size, call->dtype}},
        .sinks = call->rule.sinks,
        .out = call->out,
        .attend = attend_in_band,
        .job = job};
    cuda_exchange_queries(cuda, exchange, &team);
}

void cuda_attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                    const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                    void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct attention_arguments call = cuda_attention_arguments(cuda, batch, kind, pool, layer);
    call.qkv = qkv;
    call.out = out;
    call.rule = rule;
    if (kind->of_team) {
        CHECK(rule.window == 0);
        exchange_queries(cuda, &(struct attention_job){kind, call});
        cuda_gather_contexts(cuda, &kind->exchange, cuda_page_source(cuda, &call));
        cuda_read_gathered_pages(cuda, &kind->exchange, &call);
    }
    attend(cuda, kind, call);
}

void cuda_whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                          const struct head_layout *heads, float scale, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(heads->kv.count == heads->queries.count && heads->value_shortfall == 0);
    int32_t long_run = cuda->is_for_check ? LEAST_CHECKED_LONG_RUN : LEAST_LONG_RUN;
    struct whole_attention_arguments arguments = {.runs = batch->runs,
                                                  .qkv = qkv,
                                                  .out = out,
                                                  .dtype = backend->activation_dtype,
                                                  .scale = scale,
                                                  .rows = batch->row_count,
                                                  .run_count = batch->run_count,
                                                  .heads = heads->queries.count,
                                                  .head_size = heads->head_size,
                                                  .has_long_runs =
                                                      batch->row_count / long_run >= batch->run_count,
                                                  .plain = !cuda_may_use(cuda, VARIANT_WHOLE_ATTENTION)};
    CUDA_TRY(cuda, launch_whole_attention(&arguments, cuda_queue(cuda)));
}
