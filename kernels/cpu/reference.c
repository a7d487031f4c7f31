/* Every operation as the plainest loop, on one thread, with row-major weights and sums in double precision.
 * This defines the right answer for the other back ends, and serves on a CPU that has none of their
 * instructions. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cpu/host_backend.h"
#include "kernels/cpu/kv_form.h"
#include "kernels/cpu/reference_lora.h"
#include "kernels/cpu/reference_sampler.h"
#include "kernels/exact.h"

struct weight {
    struct weight_shape shape;
    enum dtype dtype; /* quantized weights are kept as the floats that they stand for */
    void *values;     /* [outputs, inputs] */
    int32_t *sources; /* NULL, or the input of each column */
    int32_t source_width;
};

struct attention_kind {
    struct attention_shape shape;
};

struct kv_pool {
    struct head_layout heads;
    int32_t layers;
    int32_t pages;
    void *values;   /* [layers, pages * KV_PAGE_TOKENS, keys then values] */
    kv_form *forms; /* one for each key and each value of a float16 pool, in the same order */
    /* 0, or in a view the elements in a page of the pool whose `values` it shares; see `stored_at`. */
    size_t viewed_page;
};

struct reference {
    struct host_backend host;
    float *expert_row; /* [experts + an expert's width + hidden] */
    double *scores;    /* [context] */
    float *lows;       /* see host_lora.h */
    struct reference_sampler sampler;
};

static void destroy(struct backend *backend)
{
    struct reference *reference = (struct reference *)backend;
    free(reference->expert_row);
    free(reference->scores);
    free(reference->lows);
    reference_sampler_free(&reference->sampler);
    host_backend_destroy(backend);
}

static const struct backend_options *options_of(const struct backend *backend)
{
    return &((const struct host_backend *)backend)->options;
}

static struct weight *weight_create(struct backend *backend, struct weight_shape shape)
{
    enum dtype dtype = shape.format == WEIGHT_FLOAT ? backend->weight_dtype : DTYPE_FLOAT32;
    struct weight *weight = host_backend_allocate(backend, sizeof *weight);
    void *values = host_backend_allocate(backend, (size_t)shape.outputs * shape.inputs * dtype_size(dtype));
    if (!weight || !values)
        return NULL;
    *weight = (struct weight){shape, dtype, values, NULL, shape.inputs};
    return weight;
}

static void weight_write(struct backend *backend, struct weight *weight, struct range rows,
                         const void *source, enum dtype source_dtype)
{
    (void)backend;
    size_t inputs = (size_t)weight->shape.inputs;
    void *target = (char *)weight->values + rows.first * inputs * dtype_size(weight->dtype);
    dtype_convert(target, weight->dtype, source, source_dtype, rows.count * inputs);
    for (int32_t row = 0; weight->shape.format != WEIGHT_FLOAT && row < rows.count; row++)
        quantize_and_restore(weight->shape.format, (float *)target + row * inputs, inputs);
}

static void weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                               const struct weight_codes *codes)
{
    (void)backend;
    struct weight_shape shape = weight->shape;
    size_t spans = (size_t)DIVIDE_UP(shape.inputs, shape.scale_span);
    for (size_t row = 0; row < (size_t)rows.count; row++) {
        const uint8_t *bytes = codes->codes + row * quantize_row_bytes(shape.format, shape.inputs);
        float *values = (float *)weight->values + (rows.first + row) * shape.inputs;
        for (int32_t i = 0; i < shape.inputs; i++) {
            size_t span = row * spans + i / shape.scale_span;
            values[i] = quantize_coded_value(shape.format, quantize_code_at(shape.format, bytes, (size_t)i),
                                             codes->scales[span], codes->zeros[span]);
        }
    }
}

static bool weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                           int32_t width)
{
    CHECK(width <= weight->shape.inputs);
    size_t bytes = weight->shape.inputs * sizeof *sources;
    weight->source_width = width;
    weight->sources = host_backend_allocate(backend, bytes);
    return weight->sources && memcpy(weight->sources, sources, bytes);
}

static struct attention_kind *attention_kind_create(struct backend *backend, struct attention_shape shape)
{
    struct attention_kind *kind = host_backend_allocate(backend, sizeof *kind);
    if (kind)
        kind->shape = shape;
    return kind;
}

/* Keys and values of one token. */
static size_t kv_width(const struct head_layout *heads)
{
    return 2 * (size_t)heads->kv.count * heads->head_size;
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

static void embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                  float *partial, float *residual)
{
    size_t hidden = (size_t)table->shape.inputs;
    for (int32_t row = 0; row < batch->row_count; row++) {
        int32_t found = host_backend_embedding_row((struct host_backend *)backend, batch->tokens[row]);
        for (size_t i = 0; i < hidden; i++) {
            partial[row * hidden + i] =
                found < 0 ? 0 : dtype_load(table->values, table->dtype, found * hidden + i);
            residual[row * hidden + i] = 0;
        }
    }
}

/* With a bias it is a layer norm, otherwise an RMS norm. */
static void normalize(float *out, const float *in, size_t count, const float *scale, const float *bias,
                      float epsilon)
{
    double mean = 0;
    double variance = 0;
    for (size_t i = 0; bias && i < count; i++)
        mean += in[i] / (double)count;
    for (size_t i = 0; i < count; i++)
        variance += (in[i] - mean) * (in[i] - mean) / (double)count;
    for (size_t i = 0; i < count; i++)
        out[i] = (float)((in[i] - mean) / sqrt(variance + epsilon) * scale[i] + (bias ? bias[i] : 0));
}

static void sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                              const struct norm *norm, void *out)
{
    struct collectives *collectives = options_of(backend)->collectives;
    size_t hidden = (size_t)norm->width;
    collectives->all_reduce(collectives, partial, rows * hidden);
    for (size_t start = 0; start < rows * hidden; start += hidden) {
        if (norm->sum_scale)
            normalize(partial + start, partial + start, hidden, norm->sum_scale, NULL, norm->epsilon);
        for (size_t i = start; i < start + hidden; i++)
            residual[i] += partial[i];
        normalize((float *)out + start, residual + start, hidden, norm->scale, norm->bias, norm->epsilon);
    }
    if (norm->replaces_residual)
        memcpy(residual, out, rows * hidden * sizeof *residual);
}

static void normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                            const struct head_norms *norms)
{
    (void)backend;
    size_t size = (size_t)heads->head_size;
    for (int32_t row = 0; row < rows; row++) {
        float *head = (float *)qkv + (size_t)row * qkv_width(heads);
        for (int32_t i = 0; i < heads->queries.count + heads->kv.count; i++, head += size)
            normalize(head, head, size, i < heads->queries.count ? norms->query_scale : norms->key_scale,
                      NULL, norms->epsilon);
    }
}

static double activate(enum activation activation, double x)
{
    switch (activation) {
    case ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case ACTIVATION_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ACTIVATION_GELU:
        return x / 2 * erfc(-x * M_SQRT1_2);
    case ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    case ACTIVATION_TANH:
        return tanh(x);
    default:
        return 1 / (1 + exp(-x));
    }
}

static void pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                      struct pointwise change)
{
    (void)backend;
    for (size_t i = 0; i < (size_t)rows * width; i++) {
        double x = (double)dtype_load(values, dtype, i) + (change.bias ? change.bias[i % width] : 0);
        if (change.function == POINTWISE_SCALE)
            x *= change.amount;
        if (change.function == POINTWISE_CAP)
            x = change.amount * tanh(x / change.amount);
        if (change.function == POINTWISE_ACTIVATE)
            x = activate(change.activation, x);
        dtype_store(values, dtype, i, (float)x);
    }
}

static double dot_over(struct range some, const void *in, int32_t row, const struct weight *weight,
                       int32_t output)
{
    size_t inputs = (size_t)weight->shape.inputs;
    double sum = 0;
    for (int32_t i = some.first; i < some.first + some.count; i++) {
        int32_t source = weight->sources ? weight->sources[i] : i;
        if (source >= 0)
            sum += (double)((const float *)in)[(size_t)row * weight->source_width + source] *
                   dtype_load(weight->values, weight->dtype, output * inputs + i);
    }
    return sum;
}

static double dot(const void *in, int32_t row, const struct weight *weight, int32_t output)
{
    return dot_over((struct range){0, weight->shape.inputs}, in, row, weight, output);
}

static double dot_in_grid_units(const void *in, int32_t row, const struct weight *weight, int32_t output)
{
    struct weight_shape shape = weight->shape;
    double units = 0;
    for (int32_t first = 0; first < shape.inputs; first += shape.exact_block) {
        struct range block = {first, MIN(shape.exact_block, shape.inputs - first)};
        units += exact_grid_units((float)dot_over(block, in, row, weight, output));
    }
    return units;
}

static void linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                   void *out, enum dtype out_dtype)
{
    CHECK(out_dtype == backend->activation_dtype);
    struct host_backend *host = (struct host_backend *)backend;
    size_t next = 0;
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t output = 0; output < weight->shape.outputs; output++, next++) {
            if (weight->shape.exact_block)
                host->grid_units[next] = dot_in_grid_units(in, row, weight, output);
            else
                ((float *)out)[next] = (float)dot(in, row, weight, output);
        }
    }
    if (weight->shape.exact_block)
        host_backend_sum_exactly(host, next, 0, out);
}

static void gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                         void *out)
{
    (void)backend;
    int32_t width = weight->shape.outputs / 2;
    float *next = out;
    for (int32_t row = 0; row < rows; row++)
        for (int32_t output = 0; output < width; output++)
            *next++ = (float)(activate(weight->shape.activation, dot(in, row, weight, output)) *
                              dot(in, row, weight, width + output));
}

static void adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                           const struct lora_site *site, const int32_t *slots, void *out,
                           enum dtype out_dtype)
{
    CHECK(out_dtype == backend->activation_dtype);
    struct reference *reference = (struct reference *)backend;
    struct adapted_rows adapted = {&reference->host, site, slots, in, reference->lows};
    struct weight_shape shape = weight->shape;
    int32_t width = shape.gated ? shape.outputs / 2 : shape.outputs;
    for (int32_t i = 0; shape.exact_block && i < rows * width; i++)
        reference->host.grid_units[i] = dot_in_grid_units(in, i / width, weight, i % width);
    if (!shape.exact_block)
        reference_shrink(&adapted, rows);
    else if (!reference_shrink_exactly(&adapted, rows, width, out))
        return;
    float *next = out;
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t output = 0; output < width; output++, next++) {
            double x = shape.exact_block ? *next : dot(in, row, weight, output);
            x = reference_expand(&adapted, row, output, x);
            if (shape.gated)
                x = activate(weight->shape.activation, x) *
                    reference_expand(&adapted, row, width + output, dot(in, row, weight, width + output));
            *next = (float)x;
        }
    }
}

static void adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                            float *partial)
{
    struct reference *reference = (struct reference *)backend;
    struct adapted_rows adapted = {&reference->host, site, batch->adapters, NULL, reference->lows};
    int32_t hidden = site->parts[0].outputs.count;
    for (int32_t row = 0; row < batch->row_count; row++, partial += hidden)
        if (host_shrink_token(adapted.host, site, batch->adapters[row], batch->tokens[row], partial,
                              adapted.lows + host_lows_index(adapted.host, row, 0)))
            for (int32_t i = 0; i < hidden; i++)
                partial[i] = (float)reference_expand(&adapted, row, i, partial[i]);
}

static bool is_chosen(struct expert_routing routing, const float *logits, int32_t expert)
{
    int32_t better = 0;
    for (int32_t other = 0; other < routing.experts; other++)
        better += logits[other] > logits[expert] || (logits[other] == logits[expert] && other < expert);
    return better < routing.per_token;
}

static double share_of(struct expert_routing routing, const float *logits, int32_t expert)
{
    double total = 0;
    for (int32_t other = 0; other < routing.experts; other++)
        if (!routing.renormalize || is_chosen(routing, logits, other))
            total += exp((double)logits[other] - logits[expert]);
    return 1 / total;
}

static void mix_experts(struct backend *backend, int32_t rows, const void *in, const struct mixture *mixture,
                        float *out)
{
    struct expert_routing routing = mixture->routing;
    size_t hidden = (size_t)mixture->router->shape.inputs;
    float *logits = ((struct reference *)backend)->expert_row;
    float *gated = logits + routing.experts;
    float *output = gated + routing.width;
    memset(out, 0, rows * hidden * sizeof *out);
    for (size_t start = 0; start < rows * hidden; start += hidden) {
        linear(backend, 1, (const float *)in + start, mixture->router, logits, DTYPE_FLOAT32);
        for (int32_t expert = 0; expert < routing.experts; expert++) {
            if (!is_chosen(routing, logits, expert))
                continue;
            gated_linear(backend, 1, (const float *)in + start, mixture->experts[expert].gate_up, gated);
            linear(backend, 1, gated, mixture->experts[expert].down, output, DTYPE_FLOAT32);
            double share = share_of(routing, logits, expert);
            for (size_t i = 0; i < hidden; i++)
                out[start + i] += (float)(share * output[i]);
        }
    }
}

/* `start` is the index in the pool of a key's or a value's first element, here and in the next. */
static void store_vector(const struct backend *backend, struct kv_pool *pool, size_t start,
                         const float *values)
{
    size_t size = (size_t)pool->heads.head_size;
    if (backend->kv_dtype == DTYPE_FLOAT16)
        pool->forms[start / size] =
            kv_store((uint16_t *)pool->values + stored_at(pool, start), 1, values, size);
    else
        for (size_t i = 0; i < size; i++)
            dtype_store(pool->values, backend->kv_dtype, stored_at(pool, start + i), values[i]);
}

static float load_element(const struct backend *backend, const struct kv_pool *pool, size_t start, size_t i)
{
    size_t size = (size_t)pool->heads.head_size;
    size_t at = stored_at(pool, start + i);
    return backend->kv_dtype == DTYPE_FLOAT16 ? kv_load(pool->values, at, pool->forms[start / size])
                                              : dtype_load(pool->values, backend->kv_dtype, at);
}

static void rope_and_store(struct backend *backend, const struct batch *batch,
                           const struct attention_kind *kind, const float *rotations, void *qkv,
                           struct kv_pool *pool, int32_t layer)
{
    const struct head_layout *heads = &kind->shape.heads;
    size_t size = (size_t)heads->head_size;
    size_t query_width = heads->queries.count * size;
    for (int32_t row = 0; row < batch->row_count; row++) {
        float *values = (float *)qkv + row * (query_width + kv_width(&pool->heads));
        host_backend_rotate(&kind->shape, values, rotations, row);
        size_t start = kv_index(pool, layer, batch->kv_rows[row]);
        for (size_t i = 0; i < kv_width(&pool->heads); i += size)
            store_vector(backend, pool, start + i, values + query_width + i);
    }
}

/* Where the run's sequence keeps `position`. */
static int32_t kv_row_of(const struct batch *batch, const struct batch_run *run, int32_t position)
{
    return batch->pages[batch_first_page(batch, run) + position / KV_PAGE_TOKENS] * KV_PAGE_TOKENS +
           position % KV_PAGE_TOKENS;
}

static void attend_head(struct backend *backend, const float *query, const struct kv_pool *pool,
                        int32_t layer, const struct batch *batch, const struct batch_run *run, int32_t length,
                        int32_t kv_head, struct attention_rule rule, float *out)
{
    double *scores = ((struct reference *)backend)->scores;
    size_t size = (size_t)pool->heads.head_size;
    int32_t first = rule.window > 0 && length > rule.window ? length - rule.window : 0;
    double largest = -INFINITY;
    for (int32_t at = first; at < length; at++) {
        size_t key = kv_index(pool, layer, kv_row_of(batch, run, at)) + kv_head * size;
        scores[at] = 0;
        for (size_t i = 0; i < size; i++)
            scores[at] += (double)query[i] * load_element(backend, pool, key, i) * rule.scale;
        if (rule.cap > 0)
            scores[at] = rule.cap * tanh(scores[at] / rule.cap);
        largest = fmax(largest, scores[at]);
    }
    double total = 0;
    for (int32_t at = first; at < length; at++)
        total += scores[at] = exp(scores[at] - largest);
    for (size_t i = 0; i < size; i++) {
        size_t value = kv_width(&pool->heads) / 2 + kv_head * size;
        double sum = 0;
        for (int32_t at = first; at < length; at++)
            sum += scores[at] *
                   load_element(backend, pool, kv_index(pool, layer, kv_row_of(batch, run, at)) + value, i);
        out[i] = (float)(sum / total);
    }
}

static void attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                      const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                      void *out)
{
    const struct head_layout *heads = &kind->shape.heads;
    size_t size = (size_t)heads->head_size;
    size_t query_width = heads->queries.count * size;
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++) {
            for (int32_t head = 0; head < heads->queries.count; head++) {
                const float *query =
                    (const float *)qkv + row * (query_width + kv_width(&pool->heads)) + head * size;
                int32_t kv_head = (heads->queries.first + head) / heads->group_size - heads->kv.first;
                attend_head(backend, query, pool, layer, batch, run, batch->positions[row] + 1, kv_head, rule,
                            (float *)out + row * query_width + head * size);
            }
        }
    }
}

static void sample(struct backend *backend, const struct batch *batch, const float *logits)
{
    reference_sampler_draw(&((struct reference *)backend)->sampler, batch, logits);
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

static const struct ops reference_ops = {
    HOST_BACKEND_OPS,
    .destroy = destroy,
    .weight_create = weight_create,
    .weight_write = weight_write,
    .weight_write_codes = weight_write_codes,
    .weight_reorder = weight_reorder,
    .attention_kind_create = attention_kind_create,
    .kv_page_bytes = kv_page_bytes,
    .kv_pool_create = kv_pool_create,
    .kv_pool_view = kv_pool_view,
    .kv_pool_copy = kv_pool_copy,
    .embed = embed,
    .sum_and_normalize = sum_and_normalize,
    .linear = linear,
    .gated_linear = gated_linear,
    .adapted_linear = adapted_linear,
    .adapt_embedding = adapt_embedding,
    .mix_experts = mix_experts,
    .pointwise = pointwise,
    .normalize_heads = normalize_heads,
    .rope_and_store = rope_and_store,
    .attention = attention,
    .whole_attention = whole_attention,
    .sample = sample,
};

struct backend *reference_backend_create(const struct backend_options *options)
{
    struct reference *reference = memory_new(1, sizeof *reference);
    host_backend_init(&reference->host, options);
    reference->expert_row =
        memory_new((size_t)options->mixtures.experts + options->mixtures.width + options->max_hidden_size,
                   sizeof(float));
    reference->scores =
        memory_new((size_t)MAX(options->max_context, options->whole_runs.rows), sizeof *reference->scores);
    reference->lows = memory_new(options->max_rows * host_lows_stride(&reference->host), sizeof(float));
    reference_sampler_init(&reference->sampler, &reference->host);

    struct backend *backend = &reference->host.base;
    backend->ops = &reference_ops;
    snprintf(backend->description, sizeof backend->description, "scalar");
    return backend;
}
