/* The arithmetic of sparse attention; host_sparse.h says what a row reads. Entries are widened to float32 a
 * chunk at a time, and all of a work item's heads then pass that chunk. */
#include <math.h>

#include "kernels/cpu/tuned.h"

enum {
    CHUNK_ENTRIES = 8 * TILE_ROWS, /* a multiple of every vector's lanes too */
    MOST_ITEM_HEADS = 64,
    LEAST_ITEM_HEADS = 8,   /* fewer would spend more time on widening than on multiplying */
    RANKED_PER_ITEM = 1024, /* entries */
};

struct sparse_thread {
    float *widened; /* [CHUNK_ENTRIES, a padded entry or key] */
    float *scores;  /* [MOST_ITEM_HEADS, CHUNK_ENTRIES] */
    struct span_results merged;
    struct span_results latest;
    float *index_queries; /* these two as in `struct key_scoring` */
    float *index_weights;
};

static size_t padded(int32_t width)
{
    return ROUND_UP((size_t)width, ENTRY_ALIGNMENT);
}

bool tuned_prepare_sparse(struct backend *backend, struct sparse *sparse)
{
    struct tuned *tuned = (struct tuned *)backend;
    const struct sparse_shape *shape = &sparse->shape;
    size_t index_heads = ROUND_UP((size_t)shape->index_heads, MAX_PANEL_WIDTH);
    struct sparse_thread *threads = tuned_allocate(tuned, (size_t)tuned->threads, sizeof *threads);
    for (int32_t i = 0; threads && i < tuned->threads; i++)
        threads[i] = (struct sparse_thread){
            tuned_allocate(tuned, CHUNK_ENTRIES * padded(MAX(shape->size, shape->index_size)), sizeof(float)),
            tuned_allocate(tuned, (size_t)MOST_ITEM_HEADS * CHUNK_ENTRIES, sizeof(float)),
            tuned_allocate_results(tuned, MOST_ITEM_HEADS, padded(shape->value_size)),
            tuned_allocate_results(tuned, MOST_ITEM_HEADS, padded(shape->value_size)),
            tuned_allocate(tuned, index_heads * shape->index_size, sizeof(float)),
            tuned_allocate(tuned, index_heads, sizeof(float))};
    sparse->scratch = threads;
    return !tuned->out_of_memory;
}

/* Ranking */

struct ranking_job {
    const struct cpu_kernels *kernels;
    const struct ranking *ranking;
    int32_t row_items;
};

static struct key_scoring prepare_scoring(const struct ranking *ranking, size_t row,
                                          const struct sparse_thread *mine)
{
    size_t heads = (size_t)ranking->sparse->shape.index_heads;
    size_t size = (size_t)ranking->sparse->shape.index_size;
    size_t padded_heads = ROUND_UP(heads, MAX_PANEL_WIDTH);
    const float *queries = ranking->queries + row * heads * size;
    for (size_t head = 0; head < heads; head++)
        for (size_t i = 0; i < size; i++)
            mine->index_queries[i * padded_heads + head] = queries[head * size + i];
    memcpy(mine->index_weights, ranking->weights + row * heads, heads * sizeof(float));
    return (struct key_scoring){.keys = mine->widened,
                                .key_stride = padded((int32_t)size),
                                .size = size,
                                .queries = mine->index_queries,
                                .weights = mine->index_weights,
                                .heads = padded_heads,
                                .scores = mine->scores};
}

static void rank_item(void *argument, int32_t item, int32_t thread)
{
    const struct ranking_job *job = argument;
    const struct ranking *ranking = job->ranking;
    const struct sparse_thread *mine = (const struct sparse_thread *)ranking->sparse->scratch + thread;
    int32_t index = item / job->row_items;
    int32_t row = ranking->rows.first + index;
    int32_t entry = item % job->row_items * RANKED_PER_ITEM;
    int32_t end = MIN(entry + RANKED_PER_ITEM, ranking->counts[index]);
    if (entry >= end)
        return;
    uint32_t *ranks = ranking->sparse->ranks + (size_t)index * ranking->sparse->most_entries;
    struct key_scoring scoring = prepare_scoring(ranking, (size_t)row, mine);
    while (entry < end) {
        int32_t held[CHUNK_ENTRIES] = {0};
        for (scoring.count = 0; entry < end && scoring.count < CHUNK_ENTRIES; entry++) {
            struct host_entry key = host_entry_of(&ranking->keys, row, entry);
            ranks[entry] = 0;
            if (!key.elements)
                continue;
            job->kernels->widen(mine->widened + scoring.count * scoring.key_stride, key.elements,
                                ranking->keys.cache.dtype, scoring.key_stride, *key.scale);
            held[scoring.count++] = entry;
        }
        job->kernels->score_keys(&scoring);
        for (int32_t i = 0; i < scoring.count; i++)
            ranks[held[i]] = host_rank_of(scoring.scores[i]);
    }
}

void tuned_rank_entries(struct backend *backend, const struct ranking *ranking)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct ranking_job job = {tuned->kernels, ranking, 0};
    for (int32_t i = 0; i < ranking->rows.count; i++)
        job.row_items = MAX(job.row_items, DIVIDE_UP(ranking->counts[i], RANKED_PER_ITEM));
    pool_run(tuned->pool, ranking->rows.count * job.row_items, rank_item, &job);
}

/* Attending */

struct attention_job {
    const struct cpu_kernels *kernels;
    const struct entry_call *call;
    int32_t row_items; /* which divide a row's heads */
};

/* Some heads of one row. */
struct item {
    const struct attention_job *job;
    const struct sparse_thread *mine;
    const float *queries;
    int32_t heads;
    int32_t count; /* of the entries that wait here */
    struct {
        struct host_entry entry;
        enum dtype dtype;
    } waiting[CHUNK_ENTRIES];
    bool has_results;
};

static void attend_to_chunk(struct item *item)
{
    const struct cpu_kernels *kernels = item->job->kernels;
    const struct sparse_shape *shape = &item->job->call->sparse->shape;
    const struct sparse_thread *mine = item->mine;
    float scale = item->job->call->layer->scale;
    struct span_results results = item->has_results ? mine->latest : mine->merged;
    size_t stride = padded(shape->size);
    for (int32_t i = 0; i < item->count; i++)
        kernels->widen(mine->widened + i * stride, item->waiting[i].entry.elements, item->waiting[i].dtype,
                       stride, *item->waiting[i].entry.scale);
    struct thin_product product = {.in = item->queries,
                                   .in_stride = (size_t)shape->size,
                                   .rows = item->heads,
                                   .matrix = (const char *)mine->widened,
                                   .dtype = DTYPE_FLOAT32,
                                   .stride = stride,
                                   .lines = item->count,
                                   .columns = (size_t)shape->size,
                                   .scale = 1,
                                   .out = mine->scores,
                                   .out_stride = CHUNK_ENTRIES};
    kernels->shrink(&product);
    kernels->weigh(results, mine->scores, item->heads, CHUNK_ENTRIES, (size_t)item->count, scale);

    product.in = mine->scores;
    product.in_stride = CHUNK_ENTRIES;
    product.columns = product.out_stride = padded(shape->value_size);
    product.out = memset(results.sums, 0, item->heads * product.out_stride * sizeof(float));
    kernels->expand(&product);
    if (item->has_results)
        kernels->merge_span(mine->merged, results, (size_t)item->heads, product.out_stride, scale);
    item->has_results = true;
    item->count = 0;
}

/* Selected entries lie anywhere, so a chunk's are all asked for before the first is read. */
static void take_entry(void *context, struct host_entry entry, enum dtype dtype)
{
    struct item *item = context;
    __builtin_prefetch(entry.elements, 0, 2);
    __builtin_prefetch(entry.scale, 0, 2);
    item->waiting[item->count].entry = entry;
    item->waiting[item->count].dtype = dtype;
    if (++item->count == CHUNK_ENTRIES)
        attend_to_chunk(item);
}

static void attend_item(void *argument, int32_t number, int32_t thread)
{
    const struct attention_job *job = argument;
    const struct entry_call *call = job->call;
    const struct sparse_shape *shape = &call->sparse->shape;
    int32_t row = call->rows.count - 1 - number / job->row_items; /* a prompt's last rows cost the most */
    struct range heads = range_split(call->heads, job->row_items, number % job->row_items);
    size_t first = (size_t)row * call->heads + heads.first;
    struct item item = {job, (const struct sparse_thread *)call->sparse->scratch + thread,
                        call->queries + first * shape->size, .heads = heads.count};
    host_visit_entries(call, call->rows.first + row, take_entry, &item);
    if (item.count > 0)
        attend_to_chunk(&item);

    struct span_results merged = item.mine->merged;
    const float *sinks = call->log_sums ? NULL : call->layer->sinks;
    for (size_t head = 0; item.has_results && head < (size_t)heads.count; head++) {
        float peak = merged.peaks[head] * call->layer->scale;
        float factor = 1 / (merged.totals[head] + (sinks ? expf(sinks[heads.first + head] - peak) : 0));
        job->kernels->combine(call->out + (first + head) * shape->value_size,
                              merged.sums + head * padded(shape->value_size), 0, &factor, 1,
                              (size_t)shape->value_size);
        if (call->log_sums)
            call->log_sums[first + head] = peak + logf(merged.totals[head]);
    }
}

void tuned_attend_to_entries(struct backend *backend, const struct entry_call *call)
{
    struct tuned *tuned = (struct tuned *)backend;
    int32_t to_fill_threads =
        MIN(DIVIDE_UP(tuned->threads, call->rows.count), call->heads / LEAST_ITEM_HEADS);
    struct attention_job job = {tuned->kernels, call,
                                MAX(DIVIDE_UP(call->heads, MOST_ITEM_HEADS), to_fill_threads)};
    pool_run(tuned->pool, call->rows.count * job.row_items, attend_item, &job);
}
