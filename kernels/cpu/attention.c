/* Cuts attention into bundles: queries of one sequence that share a KV head. A query's result is its spans'
 * results merged in position order. With many bundles a thread takes a whole one; with few, threads take
 * single spans and the merging comes after. The arithmetic is the same either way. */
#include <math.h>

#include "kernels/cpu/tuned.h"

/* Below this many bundles per thread, spans are shared out. */
#define FEW_BUNDLES 4
#define STORED_QUERIES_PER_THREAD 2048

struct bundle {
    const struct batch_run *run;
    int32_t kv_head;
    struct range heads;   /* of this shard's query heads */
    struct range queries; /* query q is row q / heads.count of the run, and head q % heads.count */
    int32_t start;        /* of the first page that any query sees; spans count from the one that has it */
    int32_t spans;
    int32_t first_span;   /* among all bundles' */
    int32_t first_stored; /* in `stored`, which has [spans, queries] from there */
};

/* One span's outputs for some queries; see `struct span`. */
struct span_results {
    float *sums;
    float *peaks;
    float *totals;
};

struct attention_thread {
    float *queries; /* these two as in `struct span` */
    float *widened;
    struct span_results merged;
    struct span_results latest;
};

struct attention_scratch {
    size_t padded_size;
    struct bundle *bundles;
    struct attention_thread *threads;
    struct span_results stored;
};

struct attention_job {
    const struct tuned *tuned;
    const struct batch *batch;
    const struct head_layout *heads;
    const struct attention_scratch *scratch;
    const float *qkv;
    const struct kv_pool *pool;
    int32_t layer;
    struct attention_rule rule;
    float *out;
    int32_t bundle_count;
};

static struct span_results allocate_results(struct tuned *tuned, size_t queries, size_t padded_size)
{
    return (struct span_results){tuned_allocate(tuned, queries * padded_size, sizeof(float)),
                                 tuned_allocate(tuned, queries, sizeof(float)),
                                 tuned_allocate(tuned, queries, sizeof(float))};
}

struct attention_kind *tuned_attention_kind_create(struct backend *backend, struct attention_shape shape)
{
    struct tuned *tuned = (struct tuned *)backend;
    const struct backend_options *options = &tuned->host.options;
    size_t size = (size_t)ROUND_UP(shape.heads.head_size, HEAD_ALIGNMENT);
    size_t bundles = (size_t)options->max_slots * shape.heads.kv.count +
                     (size_t)options->max_rows * shape.heads.queries.count / SPAN_MAX_QUERIES;
    struct attention_scratch scratch = {
        .padded_size = size,
        .bundles = tuned_allocate(tuned, bundles, sizeof(struct bundle)),
        .threads = tuned_allocate(tuned, (size_t)tuned->threads, sizeof(struct attention_thread)),
        .stored = allocate_results(tuned, (size_t)tuned->threads * STORED_QUERIES_PER_THREAD, size),
    };
    for (int32_t i = 0; scratch.threads && i < tuned->threads; i++)
        scratch.threads[i] = (struct attention_thread){
            tuned_allocate(tuned, SPAN_MAX_QUERIES * size, sizeof(float)),
            tuned_allocate(tuned, 2 * size * SPAN_TOKENS, sizeof(float)),
            allocate_results(tuned, SPAN_MAX_QUERIES, size), allocate_results(tuned, SPAN_MAX_QUERIES, size)};
    struct attention_scratch *kept = tuned_allocate(tuned, 1, sizeof *kept);
    struct attention_kind *kind = tuned_allocate(tuned, 1, sizeof *kind);
    if (tuned->out_of_memory)
        return NULL;
    *kept = scratch;
    *kind = (struct attention_kind){shape, kept};
    return kind;
}

static struct span_results results_from(struct span_results results, size_t first, size_t padded_size)
{
    return (struct span_results){results.sums + first * padded_size, results.peaks + first,
                                 results.totals + first};
}

static int32_t position_of(const struct bundle *bundle, int32_t query)
{
    return bundle->run->first_position + (bundle->queries.first + query) / bundle->heads.count;
}

/* The index of a query's first element in a matrix with `row_heads` heads a row. */
static size_t index_of(const struct attention_job *job, const struct bundle *bundle, int32_t query,
                       int32_t row_heads)
{
    query += bundle->queries.first;
    size_t row = (size_t)bundle->run->first_row + query / bundle->heads.count;
    return (row * row_heads + bundle->heads.first + query % bundle->heads.count) * job->heads->head_size;
}

/* What lies before the bundle's start would only add zeros, so leaving it out changes no bit. */
static struct range span_positions(const struct bundle *bundle, int32_t span)
{
    int32_t end = (bundle->start / SPAN_TOKENS + span + 1) * SPAN_TOKENS;
    int32_t first = MAX(end - SPAN_TOKENS, bundle->start);
    return (struct range){first, end - first};
}

/* Earlier queries lie wholly before the span. */
static int32_t first_query_in(const struct bundle *bundle, int32_t span)
{
    int64_t first =
        (int64_t)(span_positions(bundle, span).first - bundle->run->first_position) * bundle->heads.count -
        bundle->queries.first;
    return (int32_t)MAX(first, 0);
}

static void gather_queries(const struct attention_job *job, const struct bundle *bundle, float *queries)
{
    const struct head_layout *heads = job->heads;
    for (int32_t query = 0; query < bundle->queries.count; query++) {
        const float *source =
            job->qkv + index_of(job, bundle, query, heads->queries.count + 2 * heads->kv.count);
        for (size_t i = 0; i < (size_t)heads->head_size; i++)
            queries[i * SPAN_MAX_QUERIES + query] = source[i];
    }
}

/* NULL if the pages of these positions hold only plain keys and values of the head. */
static const kv_form *forms_of(const struct attention_job *job, const struct bundle *bundle,
                               const int32_t *pages, int32_t positions)
{
    static const kv_form plain[HEAD_FORMS];
    const struct kv_pool *pool = job->pool;
    if (!atomic_load_explicit(&pool->has_forms[job->layer], memory_order_relaxed))
        return NULL;
    const kv_form *forms =
        pool->forms + job->layer * pool->layer_forms + (size_t)bundle->kv_head * HEAD_FORMS;
    for (int32_t page = 0; page * KV_PAGE_TOKENS < positions; page++)
        if (memcmp(forms + pages[page] * pool->page_forms, plain, sizeof plain) != 0)
            return forms;
    return NULL;
}

static void attend_span(const struct attention_job *job, const struct bundle *bundle, int32_t span,
                        const struct attention_thread *mine, struct span_results results)
{
    const struct kv_pool *pool = job->pool;
    int32_t first = first_query_in(bundle, span);
    struct range positions = span_positions(bundle, span);
    int32_t lengths[SPAN_MAX_QUERIES];
    int32_t expired[SPAN_MAX_QUERIES];
    for (int32_t query = first; query < bundle->queries.count; query++) {
        int32_t position = position_of(bundle, query);
        lengths[query] = MIN(position + 1 - positions.first, positions.count);
        expired[query] = MIN(attention_first_seen(job->rule, position) - positions.first, lengths[query]);
    }
    const int32_t *pages =
        job->batch->pages + (batch_first_page(job->batch, bundle->run) + positions.first / KV_PAGE_TOKENS);
    int32_t seen = MIN(position_of(bundle, bundle->queries.count - 1) + 1 - positions.first, positions.count);
    results = results_from(results, (size_t)first, (size_t)pool->padded_size);
    job->tuned->kernels->attend[job->tuned->host.base.kv_dtype](&(struct span){
        .queries = mine->queries + first,
        .lengths = lengths + first,
        .expired = expired + first,
        .count = bundle->queries.count - first,
        .head_size = job->heads->head_size,
        .padded_size = pool->padded_size,
        .scale = job->rule.scale,
        .cap = job->rule.cap,
        .head = tuned_kv_layer(pool, job->layer) + bundle->kv_head * pool->head_bytes,
        .page_bytes = pool->page_bytes,
        .pages = pages,
        .forms = forms_of(job, bundle, pages, seen),
        .page_forms = pool->page_forms,
        .widened = mine->widened,
        .sums = results.sums,
        .peaks = results.peaks,
        .totals = results.totals,
    });
}

static void merge_span(const struct attention_job *job, const struct bundle *bundle, int32_t span,
                       struct span_results merged, struct span_results latest)
{
    size_t size = (size_t)job->pool->padded_size;
    for (int32_t query = first_query_in(bundle, span); query < bundle->queries.count; query++) {
        float rise = latest.peaks[query] - merged.peaks[query];
        float fade = expf(-fabsf(rise) * job->rule.scale);
        float old_share = rise > 0 ? fade : 1;
        float new_share = rise > 0 ? 1 : fade;
        float *restrict sums = merged.sums + query * size;
        const float *restrict added = latest.sums + query * size;
        for (size_t i = 0; i < size; i++)
            sums[i] = sums[i] * old_share + added[i] * new_share;
        merged.totals[query] = merged.totals[query] * old_share + latest.totals[query] * new_share;
        merged.peaks[query] = MAX(merged.peaks[query], latest.peaks[query]);
    }
}

static void write_bundle(const struct attention_job *job, const struct bundle *bundle,
                         struct span_results merged)
{
    const struct head_layout *heads = job->heads;
    for (int32_t query = 0; query < bundle->queries.count; query++) {
        float *restrict out = job->out + index_of(job, bundle, query, heads->queries.count);
        const float *restrict sums = merged.sums + (size_t)query * job->pool->padded_size;
        float factor = 1 / merged.totals[query];
        for (int32_t i = 0; i < heads->head_size; i++)
            out[i] = sums[i] * factor;
    }
}

static void run_bundle(void *argument, int32_t item, int32_t thread)
{
    const struct attention_job *job = argument;
    const struct attention_thread *mine = &job->scratch->threads[thread];
    /* A prompt's last rows cost the most, so they go first. */
    const struct bundle *bundle = &job->scratch->bundles[job->bundle_count - 1 - item];
    gather_queries(job, bundle, mine->queries);
    attend_span(job, bundle, 0, mine, mine->merged);
    for (int32_t span = 1; span < bundle->spans; span++) {
        attend_span(job, bundle, span, mine, mine->latest);
        merge_span(job, bundle, span, mine->merged, mine->latest);
    }
    write_bundle(job, bundle, mine->merged);
}

static struct span_results stored_span(const struct attention_scratch *scratch, const struct bundle *bundle,
                                       int32_t span)
{
    return results_from(scratch->stored, (size_t)bundle->first_stored + (size_t)span * bundle->queries.count,
                        scratch->padded_size);
}

static void run_span(void *argument, int32_t item, int32_t thread)
{
    const struct attention_job *job = argument;
    const struct attention_scratch *scratch = job->scratch;
    const struct bundle *bundle = scratch->bundles;
    while (item >= bundle->first_span + bundle->spans)
        bundle++;
    int32_t span = item - bundle->first_span;
    gather_queries(job, bundle, scratch->threads[thread].queries);
    attend_span(job, bundle, span, &scratch->threads[thread], stored_span(scratch, bundle, span));
}

static void merge_stored(void *argument, struct range bundles, int32_t thread)
{
    (void)thread;
    const struct attention_job *job = argument;
    const struct attention_scratch *scratch = job->scratch;
    for (int32_t i = bundles.first; i < bundles.first + bundles.count; i++) {
        const struct bundle *bundle = &scratch->bundles[i];
        for (int32_t span = 1; span < bundle->spans; span++)
            merge_span(job, bundle, span, stored_span(scratch, bundle, 0),
                       stored_span(scratch, bundle, span));
        write_bundle(job, bundle, stored_span(scratch, bundle, 0));
    }
}

static int32_t list_bundles(const struct head_layout *heads, const struct batch *batch,
                            struct attention_rule rule, struct bundle *bundles)
{
    int32_t count = 0;
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        for (int32_t kv_head = 0; kv_head < heads->kv.count; kv_head++) {
            int32_t group_start = (heads->kv.first + kv_head) * heads->group_size - heads->queries.first;
            int32_t first_head = MAX(group_start, 0);
            struct range group = {first_head,
                                  MIN(group_start + heads->group_size, heads->queries.count) - first_head};
            int32_t queries = run->row_count * group.count;
            for (int32_t first = 0; first < queries; first += SPAN_MAX_QUERIES) {
                struct bundle *bundle = &bundles[count++];
                *bundle = (struct bundle){.run = run,
                                          .kv_head = kv_head,
                                          .heads = group,
                                          .queries = {first, MIN(queries - first, SPAN_MAX_QUERIES)}};
                bundle->start =
                    attention_first_seen(rule, position_of(bundle, 0)) / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
                bundle->spans = position_of(bundle, bundle->queries.count - 1) / SPAN_TOKENS -
                                bundle->start / SPAN_TOKENS + 1;
            }
        }
    }
    return count;
}

void tuned_attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                     const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                     void *out)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct bundle *bundles = kind->scratch->bundles;
    struct attention_job job = {tuned,
                                batch,
                                &kind->shape.heads,
                                kind->scratch,
                                qkv,
                                pool,
                                layer,
                                rule,
                                out,
                                list_bundles(&kind->shape.heads, batch, rule, bundles)};

    int32_t spans = 0;
    int32_t stored = 0;
    bool by_span = tuned->threads > 1 && job.bundle_count < FEW_BUNDLES * tuned->threads;
    for (int32_t i = 0; by_span && i < job.bundle_count; i++) {
        bundles[i].first_span = spans;
        bundles[i].first_stored = stored;
        spans += bundles[i].spans;
        stored += bundles[i].spans * bundles[i].queries.count;
        by_span = stored <= tuned->threads * STORED_QUERIES_PER_THREAD;
    }
    if (by_span && spans > job.bundle_count) {
        pool_run(tuned->pool, spans, run_span, &job);
        tuned_for_rows(tuned, job.bundle_count, (size_t)stored * pool->padded_size / job.bundle_count,
                       merge_stored, &job);
    } else {
        pool_run(tuned->pool, job.bundle_count, run_bundle, &job);
    }
}
