/* Sparse attention with one eighth of DeepSeek-V3.2's heads, and the operations that DeepSeek-V4 adds. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"

enum {
    CHANNELS = 512, /* of a latent vector, and of V4's entries */
    ROTATED = 64,
    STREAMS = 4,
    PERIOD = 4,
};

static const struct sparse_shape shape = {.heads = 16,
                                          .size = CHANNELS + ROTATED,
                                          .value_size = CHANNELS,
                                          .period = 1,
                                          .most_selected = 2048,
                                          .index_heads = 64,
                                          .index_size = 128};

enum cache {
    LATENTS,
    KEYS,
    INPUTS,
    ENTRIES,
    CACHE_COUNT,
};

struct sparse_case {
    struct sparse *sparse;
    struct entry_cache caches[BENCH_LAYERS][CACHE_COUNT];
    int32_t *selection;
    struct weight *expansions[BENCH_LAYERS];
    float *streams;
};

static struct head_change change_of(const struct bench *bench, int32_t size)
{
    return (struct head_change){.size = size,
                                .normed = {0, size},
                                .scale = bench->in,
                                .epsilon = 1e-6F,
                                .rotated = {size - ROTATED, ROTATED},
                                .frequencies = bench->in,
                                .amplitude = 1,
                                .adjacent_pairs = true};
}

static struct head_rows heads_in(float *values, int32_t heads, int32_t size)
{
    return (struct head_rows){values, heads * size, size, DTYPE_FLOAT32};
}

static const struct entry_cache *caches_of(const struct bench *bench)
{
    return ((const struct sparse_case *)bench->detail)->caches[bench->layer];
}

static void select_tokens(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct sparse_case *own = bench->detail;
    bench->backend->ops->select_entries(
        bench->backend, batch, own->sparse,
        &(struct indexer_rows){caches_of(bench)[KEYS], bench->in, bench->in + 1}, own->selection);
}

static void attend(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct sparse_case *own = bench->detail;
    struct sparse_layer layer = {
        .entries = caches_of(bench)[LATENTS], .selection = own->selection, .scale = 0.01F};
    bench->backend->ops->sparse_attention(bench->backend, batch, own->sparse, &layer, bench->in, bench->out);
}

static void change(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    struct head_change wanted = change_of(bench, CHANNELS);
    bench->backend->ops->change_heads(bench->backend, batch, shape.heads, &wanted,
                                      heads_in(bench->in, shape.heads, CHANNELS),
                                      heads_in(bench->out, shape.heads, CHANNELS));
}

static void absorb(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct sparse_case *own = bench->detail;
    struct head_product product = {own->expansions[bench->layer], shape.heads, 128, {0, 128}, CHANNELS, true};
    bench->backend->ops->multiply_by_heads(bench->backend, batch->row_count, &product,
                                           heads_in(bench->in, shape.heads, 128),
                                           heads_in(bench->out, shape.heads, CHANNELS));
}

static void store(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    struct head_change wanted = change_of(bench, shape.size);
    bench->backend->ops->store_entries(bench->backend, batch, &wanted, heads_in(bench->in, 1, shape.size),
                                       &caches_of(bench)[LATENTS]);
}

static void compress(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    struct compressor compressor = {caches_of(bench)[INPUTS], caches_of(bench)[ENTRIES], bench->in,
                                    change_of(bench, CHANNELS), true};
    bench->backend->ops->compress_entries(bench->backend, batch, &compressor);
}

static void mix(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    float *streams = ((const struct sparse_case *)bench->detail)->streams;
    struct stream_mixing mixing = {STREAMS, 20, 1e-6F, bench->in, bench->in, .scales = bench->in};
    bench->backend->ops->sum_and_mix(
        bench->backend, batch->row_count, bench->in, streams,
        streams + (size_t)BENCH_MAX_ROWS * STREAMS * BENCH_HIDDEN, &mixing,
        &(struct norm){.scale = bench->in, .epsilon = 1e-6F, .width = BENCH_HIDDEN}, bench->out);
}

static struct batch rows_at(const struct bench *bench, int32_t rows, int32_t length, struct batch_run *run)
{
    struct batch batch = bench_attention_batch(bench, (struct attention_size){1, rows, length}, run);
    batch.positions = batch.kv_rows = bench->counting + length - rows;
    return batch;
}

static struct entry_cache filled_cache(const struct bench *bench, struct entry_layout layout, int32_t length)
{
    struct backend *backend = bench->backend;
    enum dtype dtype = entry_dtype(layout, backend->kv_dtype);
    size_t bytes = entry_page_bytes(layout, dtype);
    struct entry_cache cache = {backend->ops->allocate(backend, bytes * length / KV_PAGE_TOKENS), bytes,
                                layout, .dtype = dtype};
    CHECK(cache.pages);
    for (int32_t end = BENCH_MAX_ROWS; layout.period == 1 && end <= length; end += BENCH_MAX_ROWS) {
        struct batch_run run;
        struct batch batch = rows_at(bench, BENCH_MAX_ROWS, end, &run);
        backend->ops->store_entries(backend, &batch, &(struct head_change){.size = layout.width},
                                    heads_in(bench->in + end, 1, layout.width), &cache);
    }
    return cache;
}

/* Makes the layers and fills their caches, if the filter wants the row and that has not been done. */
static bool prepare_for(struct bench *bench, const char *name)
{
    struct backend *backend = bench->backend;
    struct sparse_case *own = bench->detail;
    if (!strstr(name, bench->filter) || own->sparse)
        return strstr(name, bench->filter);
    own->sparse = backend->ops->sparse_create(backend, shape);
    own->selection = backend->ops->allocate(backend, sizeof(int32_t) * BENCH_MAX_ROWS * shape.most_selected);
    own->streams = backend->ops->allocate(backend, sizeof(float) * BENCH_MAX_ROWS *
                                                       (STREAMS * BENCH_HIDDEN + stream_weights(STREAMS)));
    CHECK(own->sparse && own->selection && own->streams);
    for (int32_t layer = 0; layer < BENCH_LAYERS; layer++) {
        struct entry_cache *caches = own->caches[layer];
        caches[LATENTS] = filled_cache(bench, (struct entry_layout){shape.size, .period = 1}, BENCH_CONTEXT);
        caches[KEYS] =
            filled_cache(bench, (struct entry_layout){shape.index_size, .period = 1}, BENCH_CONTEXT);
        caches[INPUTS] = filled_cache(bench, (struct entry_layout){4 * CHANNELS, 1, true}, BENCH_MAX_ROWS);
        caches[ENTRIES] =
            filled_cache(bench, (struct entry_layout){CHANNELS, .period = PERIOD}, BENCH_MAX_ROWS);
        own->expansions[layer] =
            bench_weight(bench, (struct weight_shape){shape.heads * 128, CHANNELS, .read_by_heads = true});
    }
    return true;
}

static void bench_size(struct bench *bench, int32_t rows, int32_t length)
{
    char selecting[64];
    char attending[64];
    snprintf(selecting, sizeof selecting, "sparse selection, %d rows, %d tokens", rows, length);
    snprintf(attending, sizeof attending, "sparse attention, %d rows, %d tokens", rows, length);
    if (!prepare_for(bench, selecting) && !prepare_for(bench, attending))
        return;
    struct batch_run run;
    bench->batch = rows_at(bench, rows, length, &run);
    double peak = bench->limits.float32_gflops;
    bench_report(bench, selecting, select_tokens, 2.0 * length * shape.index_size,
                 2.0 * rows * (length - (rows - 1) / 2.0) * shape.index_heads * shape.index_size, peak);
    select_tokens(bench, &bench->batch);
    bench_report(bench, attending, attend, 2.0 * MIN(rows * shape.most_selected, length) * shape.size,
                 2.0 * rows * shape.most_selected * shape.heads * (shape.size + shape.value_size), peak);
    bench->batch = (struct batch){0};
}

void bench_sparse(struct bench *bench)
{
    static const struct {
        const char *name;
        forward_function forward;
        double row_bytes; /* that are read */
        double row_operations;
    } others[] = {
        {"sparse: products by heads, 512 rows", absorb, 16 * 128 * 4, 2 * 16 * 128 * CHANNELS},
        {"sparse: change heads, 512 rows", change, 16 * CHANNELS * 4, 0},
        {"sparse: store entries, 512 rows", store, (CHANNELS + ROTATED) * 4, 0},
        {"sparse: compress entries, 512 rows", compress, 4 * CHANNELS * 2, 0},
        {"sparse: mix 4 streams, 512 rows", mix, (1 + STREAMS) * BENCH_HIDDEN * 4,
         2 * 30 * STREAMS * BENCH_HIDDEN},
    };
    struct sparse_case own = {0};
    bench->detail = &own;
    bench_size(bench, 1, 2064);
    bench_size(bench, 1, 8000);
    bench_size(bench, 64, 8000);
    struct batch_run run;
    bench->batch = rows_at(bench, BENCH_MAX_ROWS, BENCH_MAX_ROWS, &run);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (prepare_for(bench, others[i].name))
            bench_report(bench, others[i].name, others[i].forward, others[i].row_bytes * BENCH_MAX_ROWS,
                         others[i].row_operations * BENCH_MAX_ROWS, bench->limits.float32_gflops);
    bench->batch = (struct batch){0};
    bench->detail = NULL;
}
