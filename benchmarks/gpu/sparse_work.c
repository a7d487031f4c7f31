/* What layer_work.c has for other layers, for sparse attention and hyper-connections. */
#include <math.h>

#include "base/memory.h"
#include "benchmarks/gpu/layer_bench.h"

enum {
    STREAMS = 4,
    SINKHORN_ROUNDS = 20,
};

static size_t run_bytes(const struct layer_side *side, const struct entry_cache *cache)
{
    return (size_t)DIVIDE_UP(side->step.context, KV_PAGE_TOKENS) * cache->stride;
}

static struct entry_cache cache_like(const struct layer_side *side, struct entry_layout layout)
{
    enum dtype dtype = entry_dtype(layout, side->backend->kv_dtype);
    return (struct entry_cache){.stride = entry_page_bytes(layout, dtype), .layout = layout, .dtype = dtype};
}

/* Every run of every layer has the same context. */
static struct entry_cache make_cache(struct layer_side *side, struct entry_layout layout)
{
    struct entry_cache cache = cache_like(side, layout);
    size_t bytes = run_bytes(side, &cache);
    size_t count = bytes / dtype_size(cache.dtype);
    size_t copies = (size_t)side->layers * (size_t)side->step.runs;
    char *host = layer_seeded(++side->arrays, 0, count, count, cache.dtype, 1);
    for (char *page = host; page < host + bytes; page += cache.stride)
        for (int32_t i = 0; i < entries_in_a_page(layout); i++)
            dtype_store(page + entry_scales_offset(layout, cache.dtype), DTYPE_FLOAT32, (size_t)i, 1);
    cache.pages = layer_allocated(side->backend->ops->allocate(side->backend, copies * bytes));
    side->backend->ops->upload(side->backend, cache.pages, host, bytes);
    for (size_t copy = 1; copy < copies; copy++)
        side->backend->ops->copy(side->backend, cache.pages + copy * bytes, cache.pages, bytes);
    free(host);
    return cache;
}

static struct entry_cache in_layer(const struct layer_side *side, struct entry_cache cache, int32_t layer)
{
    if (cache.pages)
        cache.pages += (size_t)layer * (size_t)side->step.runs * run_bytes(side, &cache);
    return cache;
}

/* By a row, on average. */
static double entries_seen_by_a_row(const struct layer_side *side)
{
    return (side->step.context - (side->step.rows - 1) / 2.0) / side->tried.sparse.period;
}

static void prepare_selection(struct layer_side *side)
{
    const struct sparse_shape *shape = &side->tried.sparse;
    struct entry_layout layout = {shape->index_size, shape->period, false};
    struct entry_cache keys = cache_like(side, layout);
    side->bytes = (double)side->step.runs * (double)run_bytes(side, &keys);
    side->operations =
        2 * entries_seen_by_a_row(side) * layer_step_rows(side) * shape->index_heads * shape->index_size;
    side->layers = layer_copies_for(side, side->bytes);
    side->sparse = layer_allocated(side->backend->ops->sparse_create(side->backend, *shape));
    side->sparse_layer.entries = make_cache(side, layout);
    side->in = layer_activations(side, shape->index_heads * shape->index_size);
    side->floats = layer_matrix(side, shape->index_heads, DTYPE_FLOAT32);
    layer_make_output(side, shape->most_selected, DTYPE_FLOAT32); /* whose bits are compared */
}

static void select_entries(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    struct indexer_rows indexer = {in_layer(side, side->sparse_layer.entries, layer), side->in, side->floats};
    side->backend->ops->select_entries(side->backend, batch, side->sparse, &indexer, side->out);
}

const struct layer_work work_selection = {prepare_selection, select_entries, 2, .is_exact = true};

/* One entry from each of equal stretches of a row's context. */
static int32_t *make_selection(const struct layer_side *side)
{
    const struct sparse_shape *shape = &side->tried.sparse;
    size_t count = (size_t)layer_step_rows(side) * (size_t)shape->most_selected;
    int32_t *host = memory_new(count, sizeof *host);
    for (size_t i = 0; i < count; i++) {
        int32_t place = (int32_t)(i % (size_t)shape->most_selected);
        int32_t position = side->step.context - side->step.rows +
                           (int32_t)(i / (size_t)shape->most_selected) % side->step.rows;
        int32_t seen = entries_seen(shape->period, position);
        int32_t stretch = MAX(seen / shape->most_selected, 1);
        host[i] = place < seen ? place * stretch + (int32_t)(random_at((uint64_t)position, (uint64_t)place) %
                                                             (uint64_t)stretch)
                               : -1;
    }
    int32_t *device = layer_allocated(side->backend->ops->allocate(side->backend, count * sizeof *host));
    side->backend->ops->upload(side->backend, device, host, count * sizeof *host);
    free(host);
    return device;
}

static void prepare_queries(struct layer_side *side)
{
    const struct sparse_shape *shape = &side->tried.sparse;
    side->sparse = layer_allocated(side->backend->ops->sparse_create(side->backend, *shape));
    side->sparse_layer.scale = 6 / sqrtf((float)shape->size);
    side->sparse_layer.sinks = layer_vector(side, shape->heads, 4);
    side->in = layer_activations(side, shape->heads * shape->size);
    layer_make_output(side, shape->heads * shape->value_size, side->backend->activation_dtype);
}

static void prepare_attention(struct layer_side *side)
{
    const struct sparse_shape *shape = &side->tried.sparse;
    struct entry_layout layout = {shape->size, shape->period, false};
    struct entry_cache entries = cache_like(side, layout);
    double listed = fmin(entries_seen_by_a_row(side), shape->most_selected) + shape->window;
    double elements = (double)layer_step_rows(side) * shape->heads * (shape->size + shape->value_size);
    double context_bytes = (double)side->step.runs * (double)run_bytes(side, &entries);
    side->bytes =
        fmin(layer_step_rows(side) * listed * (double)entry_bytes(layout, entries.dtype), context_bytes) +
        2 * elements;
    side->operations = 2 * elements * listed;
    side->layers = layer_copies_for(side, side->bytes);
    side->sparse_layer.entries = make_cache(side, layout);
    if (shape->window > 0)
        side->sparse_layer.latest = make_cache(side, (struct entry_layout){shape->size, 1, false});
    side->sparse_layer.selection = make_selection(side);
    prepare_queries(side);
}

static void attend(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    struct sparse_layer own = side->sparse_layer;
    own.latest = in_layer(side, own.latest, layer);
    own.entries = in_layer(side, own.entries, layer);
    side->backend->ops->sparse_attention(side->backend, batch, side->sparse, &own, side->in, side->out);
}

const struct layer_work work_sparse_attention = {prepare_attention, attend, .checked_rows = 2};

static struct head_change norm_and_rotation(struct layer_side *side)
{
    int32_t size = side->tried.sparse.size;
    struct head_change change = {size,
                                 {0, size},
                                 .epsilon = 1e-6F,
                                 .rotated = {size - 64, 64},
                                 .amplitude = 1,
                                 .adjacent_pairs = true};
    change.scale = layer_vector(side, size, 1);
    change.frequencies = layer_vector(side, change.rotated.count / 2, 1);
    return change;
}

static void prepare_compression(struct layer_side *side)
{
    const struct sparse_shape *shape = &side->tried.sparse;
    struct compressor *compressor = &side->compressor;
    int32_t width = 4 * shape->size;
    *compressor = (struct compressor){.change = norm_and_rotation(side), .overlaps = true};
    compressor->biases = layer_vector(side, (int64_t)shape->period * width / 2, 1);
    side->floats = layer_matrix(side, width, DTYPE_FLOAT32);
    prepare_queries(side);
    compressor->inputs = make_cache(side, (struct entry_layout){width, 1, true});
    compressor->entries = side->sparse_layer.entries =
        make_cache(side, (struct entry_layout){shape->size, shape->period, false});
    side->bytes = (double)layer_step_rows(side) * width * (sizeof(float) + 2 * sizeof(uint16_t));
}

static void compress(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    int32_t width = side->compressor.inputs.layout.width;
    side->backend->ops->store_entries(side->backend, batch, &(struct head_change){.size = width},
                                      (struct head_rows){side->floats, width, 0, DTYPE_FLOAT32},
                                      &side->compressor.inputs);
    side->backend->ops->compress_entries(side->backend, batch, &side->compressor);
}

const struct layer_work work_compression = {prepare_compression, compress, 64, .builds_up = true,
                                            .read_back = attend};

static struct head_rows dense_heads(const struct layer_side *side, void *values, int32_t heads, int32_t size)
{
    return (struct head_rows){values, heads * size, size, side->backend->activation_dtype};
}

static void prepare_heads(struct layer_side *side)
{
    side->compressor.change = norm_and_rotation(side);
    layer_make_output(side, side->tried.sparse.heads * side->tried.sparse.size,
                      side->backend->activation_dtype);
    side->bytes = 4.0 * layer_step_rows(side) * side->out_width;
}

static void change_heads(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    const struct sparse_shape *shape = &side->tried.sparse;
    struct head_rows heads = dense_heads(side, side->out, shape->heads, shape->size);
    side->backend->ops->change_heads(side->backend, batch, shape->heads, &side->compressor.change, heads,
                                     heads);
}

const struct layer_work work_change_heads = {prepare_heads, change_heads, .checked_rows = 4};

static int32_t product_inputs(const struct head_product *product)
{
    return product->to_columns ? product->lines.count : product->columns;
}

static void prepare_product(struct layer_side *side)
{
    struct head_product *product = &side->tried.product;
    struct weight *weight = NULL;
    int32_t both = product->lines.count + product->columns;
    double weights = (double)product->heads * product->lines.count * product->columns;
    layer_make_weights(
        side,
        (struct weight_shape){product->heads * product->head_lines, product->columns, .read_by_heads = true},
        1, &weight);
    product->weight = weight;
    side->in = layer_activations(side, product->heads * product_inputs(product));
    layer_make_output(side, product->heads * (both - product_inputs(product)),
                      side->backend->activation_dtype);
    side->bytes = 2 * weights + 2.0 * layer_step_rows(side) * product->heads * both;
    side->operations = 2 * weights * layer_step_rows(side);
}

static void multiply(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    const struct head_product *product = &side->tried.product;
    side->backend->ops->multiply_by_heads(
        side->backend, batch->row_count, product,
        dense_heads(side, side->in, product->heads, product_inputs(product)),
        dense_heads(side, side->out, product->heads, side->out_width / product->heads));
}

const struct layer_work work_head_product = {prepare_product, multiply, .checked_rows = 4};

static void prepare_streams(struct layer_side *side)
{
    int32_t hidden = side->tried.hidden;
    struct stream_mixing *mixing = &side->mixing;
    *mixing = (struct stream_mixing){STREAMS, SINKHORN_ROUNDS, .epsilon = 1e-6F};
    int64_t projected = (int64_t)stream_logits(mixing) * STREAMS * hidden;
    mixing->projection = layer_vector(side, projected, 0x1p-6F);
    mixing->biases = mixing->scales = layer_vector(side, stream_logits(mixing), 1);
    side->scales = layer_vector(side, hidden, 1);
    side->in = layer_matrix(side, hidden, DTYPE_FLOAT32);
    side->other = layer_matrix(side, STREAMS * hidden, DTYPE_FLOAT32);
    side->floats = layer_matrix(side, stream_weights(STREAMS), DTYPE_FLOAT32);
    layer_make_output(side, hidden, side->backend->activation_dtype);
    side->bytes = 4.0 * (double)projected + (double)layer_step_rows(side) * hidden * (8 * STREAMS + 6);
    side->operations = 2.0 * (double)projected * layer_step_rows(side);
}

static void mix_streams(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->sum_and_mix(
        side->backend, batch->row_count, side->in, side->other, side->floats, &side->mixing,
        &(struct norm){side->scales, .epsilon = 1e-6F, .width = side->out_width}, side->out);
}

const struct layer_work work_streams = {prepare_streams, mix_streams, .checked_rows = 4};
