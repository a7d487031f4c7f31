/* The reference back end's KV pools and attention. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/kv_form.h"
#include "kernels/cpu/reference.h"

struct attention_kind {
    struct attention_shape shape;
    struct team_attention *team;
};

struct kv_pool {
    struct head_layout heads;
    int32_t layers;
    int32_t pages;
    void *values;   /* [layers, pages * KV_PAGE_TOKENS, keys then values] */
    kv_form *forms; /* one for each key and each value of a float16 or FP8 pool, in the same order */
    /* 0, or in a view the elements in a page of the pool whose `values` it shares; see `stored_at`. */
    size_t viewed_page;
};

static struct attention_kind *attention_kind_create(struct backend *backend, struct attention_shape shape)
{
    struct attention_kind *kind = host_backend_allocate(backend, sizeof *kind);
    if (!kind)
        return NULL;
    kind->shape = shape;
    if (!team_divides(&shape.team))
        return kind;
    kind->team = host_team_attention_create(backend, &shape);
    return kind->team ? kind : NULL;
}

/* Keys and values of one token. */
static size_t kv_width(const struct head_layout *heads)
{
    return (size_t)heads->kv.count * (heads->head_size + head_value_size(heads));
}

static size_t kv_page_bytes(struct backend *backend, const struct head_layout *heads)
{
    return KV_PAGE_TOKENS * kv_width(heads) * dtype_size(backend->kv_dtype);
}

static size_t page_forms(const struct head_layout *heads)
{
    return (size_t)KV_PAGE_TOKENS * 2 * heads->kv.count;
}

static struct kv_pool *kv_pool_create(struct backend *backend, const struct head_layout *heads,
                                      int32_t layers, int32_t pages)
{
    struct kv_pool *pool = host_backend_allocate(backend, sizeof *pool);
    void *values = host_backend_allocate(backend, (size_t)layers * pages * kv_page_bytes(backend, heads));
    kv_form *forms = host_backend_reserve(backend, (size_t)layers * pages * page_forms(heads));
    if (!pool || !values || !forms)
        return NULL;
    *pool = (struct kv_pool){*heads, layers, pages, values, .forms = forms};
    return pool;
}

static struct kv_pool *kv_pool_view(struct backend *backend, const struct kv_pool *pool,
                                    const struct head_layout *heads)
{
    int32_t layers = pool->layers * (int32_t)(kv_width(&pool->heads) / kv_width(heads));
    CHECK(!pool->viewed_page && layers > 0);
    struct kv_pool *view = host_backend_allocate(backend, sizeof *view);
    kv_form *forms = host_backend_reserve(backend, (size_t)layers * pool->pages * page_forms(heads));
    if (!view || !forms)
        return NULL;
    *view = (struct kv_pool){*heads,       layers, pool->pages,
                             pool->values, forms,  KV_PAGE_TOKENS * kv_width(&pool->heads)};
    return view;
}

/* Where `values` has the element that `kv_index` calls `index`. */
static size_t stored_at(const struct kv_pool *pool, size_t index)
{
    if (!pool->viewed_page)
        return index;
    size_t own_page = KV_PAGE_TOKENS * kv_width(&pool->heads);
    size_t side_by_side = pool->viewed_page / own_page;
    size_t layer = index / own_page / pool->pages;
    size_t page = index / own_page % pool->pages;
    return (layer / side_by_side * pool->pages + page) * pool->viewed_page + layer % side_by_side * own_page +
           index % own_page;
}

static size_t kv_index(const struct kv_pool *pool, int32_t layer, int32_t kv_row)
{
    return ((size_t)layer * pool->pages * KV_PAGE_TOKENS + kv_row) * kv_width(&pool->heads);
}

static char *page_at(const struct backend *backend, const struct kv_pool *pool, int32_t layer, int32_t page)
{
    return (char *)pool->values +
           stored_at(pool, kv_index(pool, layer, page * KV_PAGE_TOKENS)) * dtype_size(backend->kv_dtype);
}

struct host_page reference_find_page(struct backend *backend, const struct kv_pool *pool, int32_t layer,
                                     int32_t page, bool will_write)
{
    (void)will_write;
    size_t forms = page_forms(&pool->heads);
    return (struct host_page){page_at(backend, pool, layer, page), kv_page_bytes(backend, &pool->heads),
                              pool->forms + ((size_t)layer * pool->pages + page) * forms, forms};
}

static void kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                         int32_t count)
{
    for (int32_t layer = 0; layer < pool->layers; layer++)
        for (int32_t i = 0; i < count; i++)
            memcpy(page_at(backend, pool, layer, copies[i].target),
                   page_at(backend, pool, layer, copies[i].source), kv_page_bytes(backend, &pool->heads));
    size_t forms = page_forms(&pool->heads);
    host_backend_copy_pages((char *)pool->forms, forms, pool->pages * forms, pool->layers, copies, count);
}

static size_t kv_pool_packed_bytes(struct backend *backend, const struct kv_pool *pool)
{
    return host_packed_bytes(backend, (struct moved_pool){pool, pool->layers, pool->viewed_page > 0});
}

static void kv_pool_move(struct backend *backend, struct kv_pool *pool, const struct page_move *moves,
                         int32_t count, enum move_direction direction)
{
    host_move_pages(backend, (struct moved_pool){pool, pool->layers, pool->viewed_page > 0}, moves, count,
                    direction);
}

/* A key or a value of one token. */
struct stored_vector {
    size_t start; /* in `values` */
    size_t size;
    kv_form *form;
};

/* `number` counts through a token's keys and then its values. */
static struct stored_vector vector_at(const struct kv_pool *pool, int32_t layer, int32_t kv_row,
                                      int32_t number)
{
    const struct head_layout *heads = &pool->heads;
    size_t keys_before = (size_t)MIN(number, heads->kv.count);
    size_t offset = keys_before * heads->head_size + (number - keys_before) * head_value_size(heads);
    size_t token = kv_index(pool, layer, kv_row);
    return (struct stored_vector){
        stored_at(pool, token + offset),
        (size_t)(number < heads->kv.count ? heads->head_size : head_value_size(heads)),
        pool->forms + token / kv_width(heads) * 2 * heads->kv.count + number};
}

static void store_vector(const struct backend *backend, struct kv_pool *pool, struct stored_vector vector,
                         const float *values)
{
    if (backend->kv_dtype == DTYPE_FLOAT16)
        *vector.form = kv_store((uint16_t *)pool->values + vector.start, 1, values, vector.size);
    else if (backend->kv_dtype == DTYPE_FP8)
        *vector.form = kv_store_fp8((uint8_t *)pool->values + vector.start, 1, values, vector.size);
    else
        for (size_t i = 0; i < vector.size; i++)
            dtype_store(pool->values, backend->kv_dtype, vector.start + i, values[i]);
}

static float load_element(const struct backend *backend, const struct kv_pool *pool,
                          struct stored_vector vector, size_t i)
{
    if (backend->kv_dtype == DTYPE_FLOAT16)
        return kv_load(pool->values, vector.start + i, *vector.form);
    return dtype_load(pool->values, backend->kv_dtype, vector.start + i) * kv_form_scale(*vector.form);
}

static void rope_and_store(struct backend *backend, const struct batch *batch,
                           const struct attention_kind *kind, const float *rotations, void *qkv,
                           struct kv_pool *pool, int32_t layer)
{
    const struct head_layout *heads = &kind->shape.heads;
    for (int32_t row = 0; row < batch->row_count; row++) {
        float *values = (float *)qkv + (size_t)row * qkv_width(heads);
        host_rotate(&kind->shape, values, rotations, row);
        values += (size_t)heads->queries.count * heads->head_size;
        for (int32_t number = 0; batch->kv_rows[row] >= 0 && number < 2 * heads->kv.count; number++) {
            struct stored_vector vector = vector_at(pool, layer, batch->kv_rows[row], number);
            store_vector(backend, pool, vector, values);
            values += vector.size;
        }
    }
}

/* Where the run's sequence keeps `position`. */
static int32_t kv_row_of(const struct batch *batch, const struct batch_run *run, int32_t position)
{
    return batch->pages[batch_first_page(batch, run) + position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS +
           position % KV_PAGE_TOKENS;
}

/* One query of one head. */
struct query {
    const float *values;
    const struct batch_run *run;
    int32_t position;
    int32_t kv_head;
    double sink;
    int32_t values_in_keys;
};

/* Returns the logarithm of the sum of the scores' exponentials. */
static double attend_head(struct backend *backend, const struct batch *batch, struct query query,
                          const struct kv_pool *pool, int32_t layer, struct attention_rule rule, float *out)
{
    double *scores = ((struct reference *)backend)->scores;
    double scale = (double)rule.scale * (rule.stored.key ? *rule.stored.key : 1);
    int32_t first = rule.window > 0 && query.position >= rule.window ? query.position + 1 - rule.window : 0;
    if (rule.chunked)
        first = query.position / rule.window * rule.window;
    double largest = query.sink;
    for (int32_t at = first; at <= query.position; at++) {
        struct stored_vector key = vector_at(pool, layer, kv_row_of(batch, query.run, at), query.kv_head);
        scores[at] = 0;
        for (size_t i = 0; i < key.size; i++)
            scores[at] += (double)query.values[i] * load_element(backend, pool, key, i) * scale;
        if (rule.cap > 0)
            scores[at] = rule.cap * tanh(scores[at] / rule.cap);
        largest = fmax(largest, scores[at]);
    }
    double total = exp(query.sink - largest);
    for (int32_t at = first; at <= query.position; at++)
        total += scores[at] = exp(scores[at] - largest);

    size_t size = (size_t)(query.values_in_keys ? query.values_in_keys : head_value_size(&pool->heads));
    double *sums = memory_new(size, sizeof *sums);
    for (int32_t at = first; at <= query.position; at++) {
        struct stored_vector value =
            vector_at(pool, layer, kv_row_of(batch, query.run, at),
                      (query.values_in_keys ? 0 : pool->heads.kv.count) + query.kv_head);
        for (size_t i = 0; i < size; i++)
            sums[i] += scores[at] * load_element(backend, pool, value, value.size - size + i);
    }
    double factor = (double)(rule.output_scale > 0 ? rule.output_scale : 1) *
                    (rule.stored.value ? *rule.stored.value : 1);
    for (size_t i = 0; i < size; i++)
        out[i] = (float)(sums[i] / total * factor);
    free(sums);
    return largest + log(total);
}

/* The last position that a query at `position` sees, counted among those that the shard holds; -1 if none. */
static int32_t last_held(const struct held_part *part, int32_t position)
{
    int32_t held = 0;
    for (int32_t at = 0; at <= position; at++)
        held += !part || at / KV_PAGE_TOKENS % part->team_size == part->place;
    return held - 1;
}

void reference_attend_to_pages(struct backend *backend, const struct batch *batch,
                               const struct attention_kind *kind, const struct page_call *call,
                               const struct held_part *part)
{
    const struct head_layout *heads = &kind->shape.heads;
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        for (size_t row = (size_t)run->first_row; row < (size_t)run->first_row + run->row_count; row++) {
            int32_t position = last_held(part, batch->positions[row]);
            for (int32_t head = 0; position >= 0 && head < heads->queries.count; head++) {
                struct query query = {
                    .values = call->qkv + row * qkv_width(heads) + (size_t)head * heads->head_size,
                    .run = run,
                    .position = position,
                    .kv_head = (heads->queries.first + head) / heads->group_size - heads->kv.first,
                    .sink = call->rule.sinks ? call->rule.sinks[head] : -INFINITY,
                    .values_in_keys = kind->shape.values_in_keys};
                size_t index = row * heads->queries.count + head;
                double log_sum = attend_head(backend, batch, query, call->pool, call->layer, call->rule,
                                             call->out + index * attention_result_size(&kind->shape));
                if (part)
                    part->log_sums[index] = (float)log_sum;
            }
        }
    }
}

static void attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                      const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                      void *out)
{
    struct page_call call = {qkv, pool, layer, rule, out};
    if (kind->team)
        host_team_attention(backend, batch, kind->team, call);
    else
        reference_attend_to_pages(backend, batch, kind, &call, NULL);
}

/* `keys` is the head's first key in the run. */
static void attend_to_run(const float *query, const float *keys, int32_t length,
                          const struct head_layout *heads, float scale, double *scores, float *out)
{
    size_t width = (size_t)qkv_width(heads);
    const float *values = keys + (size_t)heads->kv.count * heads->head_size;
    double peak = -INFINITY;
    for (int32_t key = 0; key < length; key++) {
        scores[key] = 0;
        for (int32_t i = 0; i < heads->head_size; i++)
            scores[key] += (double)query[i] * keys[key * width + i] * scale;
        peak = fmax(peak, scores[key]);
    }
    double total = 0;
    for (int32_t key = 0; key < length; key++) {
        scores[key] = exp(scores[key] - peak);
        total += scores[key];
    }
    for (int32_t i = 0; i < heads->head_size; i++) {
        double sum = 0;
        for (int32_t key = 0; key < length; key++)
            sum += scores[key] * values[key * width + i];
        out[i] = (float)(sum / total);
    }
}

static void whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                            const struct head_layout *heads, float scale, void *out)
{
    size_t width = (size_t)qkv_width(heads);
    size_t queries = (size_t)heads->queries.count * heads->head_size;
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        const float *keys = (const float *)qkv + run->first_row * width + queries;
        for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++)
            for (size_t head = 0; head < queries; head += (size_t)heads->head_size)
                attend_to_run((const float *)qkv + row * width + head, keys + head, run->row_count, heads,
                              scale, ((struct reference *)backend)->scores,
                              (float *)out + row * queries + head);
    }
}

void reference_add_attention(struct ops *ops)
{
    ops->attention_kind_create = attention_kind_create;
    ops->kv_page_bytes = kv_page_bytes;
    ops->kv_pool_create = kv_pool_create;
    ops->kv_pool_view = kv_pool_view;
    ops->kv_pool_copy = kv_pool_copy;
    ops->kv_pool_packed_bytes = kv_pool_packed_bytes;
    ops->kv_pool_move = kv_pool_move;
    ops->rope_and_store = rope_and_store;
    ops->attention = attention;
    ops->whole_attention = whole_attention;
}
