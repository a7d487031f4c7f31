/* Lays out the KV pool as `struct span` describes, and writes each step's keys and values into it. */
#include "kernels/cpu/tuned.h"

static struct kv_pool lay_out(const struct backend *backend, const struct head_layout *heads, int32_t pages)
{
    struct kv_pool pool = {.padded_key = ROUND_UP(heads->head_size, HEAD_ALIGNMENT),
                           .padded_size = ROUND_UP(head_value_size(heads), HEAD_ALIGNMENT),
                           .pages = pages,
                           .plane_layers = 1};
    pool.head_bytes =
        (size_t)(pool.padded_key + pool.padded_size) * KV_PAGE_TOKENS * dtype_size(backend->kv_dtype);
    pool.page_bytes = pool.own_bytes = pool.head_bytes * heads->kv.count;
    pool.layer_bytes = pool.page_bytes * pages;
    pool.page_forms = (size_t)heads->kv.count * HEAD_FORMS;
    pool.layer_forms = pool.page_forms * pages;
    return pool;
}

size_t tuned_kv_page_bytes(struct backend *backend, const struct head_layout *heads)
{
    return lay_out(backend, heads, 0).page_bytes;
}

/* Gives a pool that has its `heads` the rest of its memory. */
static struct kv_pool *complete(struct backend *backend, struct kv_pool pool)
{
    struct kv_pool *kept = host_backend_allocate(backend, sizeof *kept);
    pool.has_forms = host_backend_allocate(backend, (size_t)pool.layers * sizeof *pool.has_forms);
    pool.forms = host_backend_reserve(backend, pool.layer_forms * pool.layers);
    if (!kept || !pool.heads || !pool.has_forms || !pool.forms)
        return NULL;
    for (int32_t layer = 0; layer < pool.layers; layer++)
        atomic_init(&pool.has_forms[layer], backend->kv_dtype == DTYPE_FP8);
    *kept = pool;
    return kept;
}

struct kv_pool *tuned_kv_pool_create(struct backend *backend, const struct head_layout *heads, int32_t layers,
                                     int32_t pages)
{
    struct kv_pool pool = lay_out(backend, heads, pages);
    pool.layers = layers;
    pool.heads = host_backend_allocate(backend, pool.layer_bytes * layers);
    return complete(backend, pool);
}

struct kv_pool *tuned_kv_pool_view(struct backend *backend, const struct kv_pool *pool,
                                   const struct head_layout *heads)
{
    struct kv_pool view = lay_out(backend, heads, pool->pages);
    CHECK(pool->plane_layers == 1 && view.own_bytes <= pool->page_bytes);
    view.plane_layers = (int32_t)(pool->page_bytes / view.own_bytes);
    view.layers = pool->layers * view.plane_layers;
    view.page_bytes = pool->page_bytes;
    view.layer_bytes = pool->layer_bytes;
    view.heads = pool->heads;
    view.is_view = true;
    return complete(backend, view);
}

struct host_page tuned_find_page(struct backend *backend, const struct kv_pool *pool, int32_t layer,
                                 int32_t page, bool will_write)
{
    (void)backend;
    if (will_write)
        atomic_store_explicit(&pool->has_forms[layer], true, memory_order_relaxed);
    return (struct host_page){tuned_kv_layer(pool, layer) + page * pool->page_bytes, pool->own_bytes,
                              pool->forms + layer * pool->layer_forms + page * pool->page_forms,
                              pool->page_forms};
}

void tuned_kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                        int32_t count)
{
    (void)backend;
    host_backend_copy_pages(pool->heads, pool->page_bytes, pool->layer_bytes,
                            pool->layers / pool->plane_layers, copies, count);
    for (int32_t layer = 0; count > 0 && layer < pool->layers; layer++)
        if (atomic_load_explicit(&pool->has_forms[layer], memory_order_relaxed))
            host_backend_copy_pages((char *)pool->forms + layer * pool->layer_forms, pool->page_forms, 0, 1,
                                    copies, count);
}

size_t tuned_kv_pool_packed_bytes(struct backend *backend, const struct kv_pool *pool)
{
    return host_packed_bytes(backend, (struct moved_pool){pool, pool->layers, pool->is_view});
}

void tuned_kv_pool_move(struct backend *backend, struct kv_pool *pool, const struct page_move *moves,
                        int32_t count, enum move_direction direction)
{
    host_move_pages(backend, (struct moved_pool){pool, pool->layers, pool->is_view}, moves, count, direction);
}

struct store_job {
    const struct tuned *tuned;
    const struct batch *batch;
    const struct attention_shape *shape;
    const float *rotations;
    float *qkv;
    const struct kv_pool *pool;
    int32_t layer;
};

/* Stores a key or a value in a float16 pool, with its elements `stride` apart. */
static void store_halves(const struct store_job *job, uint16_t *target, size_t stride, const float *values,
                         size_t size, kv_form *form)
{
    uint16_t halves[256];
    bool fits = true;
    for (size_t first = 0; first < size; first += COUNT_OF(halves)) {
        size_t count = MIN(size - first, COUNT_OF(halves));
        uint16_t *rounded = stride == 1 ? target + first : halves;
        job->tuned->kernels->to_float16(rounded, values + first, count);
        fits &= kv_halves_fit(rounded, count);
        for (size_t i = 0; stride > 1 && i < count; i++)
            target[(first + i) * stride] = halves[i];
    }
    kv_form chosen = (kv_form)(fits ? KV_PLAIN : kv_store(target, stride, values, size));
    /* A form that is left from the page's last use was noted in an earlier step, so every thread sees that.
     */
    atomic_bool *has_forms = &job->pool->has_forms[job->layer];
    if (chosen != KV_PLAIN && !atomic_load_explicit(has_forms, memory_order_relaxed))
        atomic_store_explicit(has_forms, true, memory_order_relaxed);
    if (atomic_load_explicit(has_forms, memory_order_relaxed))
        *form = chosen;
}

static void store_head(const struct store_job *job, char *head, kv_form *forms, size_t place,
                       const float *key, const float *value)
{
    size_t size = (size_t)job->shape->heads.head_size;
    size_t value_size = (size_t)head_value_size(&job->shape->heads);
    size_t values_at = (size_t)KV_PAGE_TOKENS * job->pool->padded_key + place * job->pool->padded_size;
    if (job->tuned->host.base.kv_dtype == DTYPE_FLOAT32) {
        for (size_t i = 0; i < size; i++)
            ((float *)head)[i * KV_PAGE_TOKENS + place] = key[i];
        memcpy((float *)head + values_at, value, value_size * sizeof(float));
        return;
    }
    if (job->tuned->host.base.kv_dtype == DTYPE_FP8) {
        forms[place] = kv_store_fp8((uint8_t *)head + place, KV_PAGE_TOKENS, key, size);
        forms[KV_PAGE_TOKENS + place] = kv_store_fp8((uint8_t *)head + values_at, 1, value, value_size);
        return;
    }
    store_halves(job, (uint16_t *)head + place, KV_PAGE_TOKENS, key, size, forms + place);
    store_halves(job, (uint16_t *)head + values_at, 1, value, value_size, forms + KV_PAGE_TOKENS + place);
}

static void store_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct store_job *job = argument;
    const struct head_layout *heads = &job->shape->heads;
    const struct kv_pool *pool = job->pool;
    size_t size = (size_t)heads->head_size;
    char *layer = tuned_kv_layer(pool, job->layer);
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        float *queries = job->qkv + (size_t)row * qkv_width(heads);
        const float *keys = queries + heads->queries.count * size;
        const float *values = keys + heads->kv.count * size;
        host_rotate(job->shape, queries, job->rotations, row);
        if (job->batch->kv_rows[row] < 0)
            continue;

        size_t kv_row = (size_t)job->batch->kv_rows[row];
        char *page = layer + kv_row / KV_PAGE_TOKENS * pool->page_bytes;
        kv_form *forms =
            pool->forms + job->layer * pool->layer_forms + kv_row / KV_PAGE_TOKENS * pool->page_forms;
        for (int32_t head = 0; head < heads->kv.count; head++)
            store_head(job, page + head * pool->head_bytes, forms + (size_t)head * HEAD_FORMS,
                       kv_row % KV_PAGE_TOKENS, keys + head * size,
                       values + (size_t)head * head_value_size(heads));
    }
}

void tuned_rope_and_store(struct backend *backend, const struct batch *batch,
                          const struct attention_kind *kind, const float *rotations, void *qkv,
                          struct kv_pool *pool, int32_t layer)
{
    struct tuned *tuned = (struct tuned *)backend;
    const struct head_layout *heads = &kind->shape.heads;
    struct store_job job = {tuned, batch, &kind->shape, rotations, qkv, pool, layer};
    tuned_for_rows(tuned, batch->row_count, (size_t)qkv_width(heads), store_rows, &job);
}
