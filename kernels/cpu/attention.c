/* Cuts attention into bundles: queries of one sequence that share a KV head. A query's result is its spans'
 * results merged in position order. With many bundles a thread takes some whole ones; with few, it takes some
 * spans and the merging comes after. The arithmetic is the same either way. A thread knows its next span, and
 * fetches that while it computes.
 *
 * For a `struct held_part`, positions here count only those that the shard holds. */
#include <math.h>

#include "kernels/cpu/tuned.h"

/* Below this many bundles per thread, spans are shared out. */
#define FEW_BUNDLES 4
#define STORED_QUERIES_PER_THREAD 2048
/* Reading a span takes as long as the arithmetic of so many queries. */
#define COST_OF_READING 12
/* The first span of a work item is not fetched ahead, so an item should be worth at least this many. */
#define SPANS_PER_ITEM 24

struct bundle {
    const struct batch_run *run;
    const struct held_part *part; /* or NULL */
    int32_t kv_head;
    struct range heads;   /* of this shard's query heads */
    struct range queries; /* query q is row q / heads.count of the run, and head q % heads.count */
    int32_t start;        /* of the first page that any query sees; spans count from the one that has it */
    int32_t spans;
    int64_t cost_before;  /* of the earlier bundles */
    int32_t first_stored; /* in `stored`, which has [spans, queries] from there */
};

struct attention_thread {
    float *queries; /* these three as in `struct span` */
    float *widened;
    float *scores;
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
    const struct attention_shape *shape;
    const struct head_layout *heads;
    const struct attention_scratch *scratch;
    const float *qkv;
    const struct kv_pool *pool;
    int32_t layer;
    struct attention_rule rule;
    float *out;
    int32_t bundle_count;
    int64_t cost; /* of all bundles */
    int32_t items;
    bool by_span;
};

struct span_results tuned_allocate_results(struct tuned *tuned, size_t queries, size_t padded_size)
{
    return (struct span_results){tuned_allocate(tuned, queries * padded_size, sizeof(float)),
                                 tuned_allocate(tuned, queries, sizeof(float)),
                                 tuned_allocate(tuned, queries, sizeof(float))};
}

struct attention_kind *tuned_attention_kind_create(struct backend *backend, struct attention_shape shape)
{
    struct tuned *tuned = (struct tuned *)backend;
    if (team_divides(&shape.team)) {
        struct attention_kind *kind = tuned_allocate(tuned, 1, sizeof *kind);
        if (kind)
            *kind = (struct attention_kind){shape, .team = host_team_attention_create(backend, &shape)};
        return kind && kind->team ? kind : NULL;
    }
    const struct backend_options *options = &tuned->host.options;
    size_t key_size = (size_t)ROUND_UP(shape.heads.head_size, HEAD_ALIGNMENT);
    size_t size = (size_t)ROUND_UP(attention_result_size(&shape), HEAD_ALIGNMENT);
    size_t bundles = (size_t)options->max_slots * shape.heads.kv.count +
                     (size_t)options->max_rows * shape.heads.queries.count / SPAN_MAX_QUERIES;
    struct attention_scratch scratch = {
        .padded_size = size,
        .bundles = tuned_allocate(tuned, bundles, sizeof(struct bundle)),
        .threads = tuned_allocate(tuned, (size_t)tuned->threads, sizeof(struct attention_thread)),
        .stored = tuned_allocate_results(tuned, (size_t)tuned->threads * STORED_QUERIES_PER_THREAD, size),
    };
    for (int32_t i = 0; scratch.threads && i < tuned->threads; i++)
        scratch.threads[i] = (struct attention_thread){
            tuned_allocate(tuned, SPAN_MAX_QUERIES * key_size, sizeof(float)),
            tuned_allocate(tuned, key_size * CHUNK_TOKENS, sizeof(float)),
            tuned_allocate(tuned, (size_t)SPAN_MAX_QUERIES * SCORES_STRIDE, sizeof(float)),
            tuned_allocate_results(tuned, SPAN_MAX_QUERIES, size),
            tuned_allocate_results(tuned, SPAN_MAX_QUERIES, size)};
    struct attention_scratch *kept = tuned_allocate(tuned, 1, sizeof *kept);
    struct attention_kind *kind = tuned_allocate(tuned, 1, sizeof *kind);
    if (tuned->out_of_memory)
        return NULL;
    *kept = scratch;
    *kind = (struct attention_kind){shape, .scratch = kept};
    return kind;
}

static struct span_results results_from(struct span_results results, size_t first, size_t padded_size)
{
    return (struct span_results){results.sums + first * padded_size, results.peaks + first,
                                 results.totals + first};
}

/* The last position that the query sees. */
static int32_t position_of(const struct bundle *bundle, int32_t query)
{
    int32_t own = bundle->run->first_position + (bundle->queries.first + query) / bundle->heads.count;
    return bundle->part ? team_positions_held(bundle->part->team_size, bundle->part->place, own + 1) - 1
                        : own;
}

/* How many of the run's rows lie before `position`. It may be negative. */
static int32_t rows_before(const struct batch_run *run, const struct held_part *part, int32_t position)
{
    return (part ? team_held_position(part->team_size, part->place, position) : position) -
           run->first_position;
}

static size_t row_of(const struct bundle *bundle, int32_t query)
{
    return (size_t)bundle->run->first_row + (bundle->queries.first + query) / bundle->heads.count;
}

/* Among this shard's query heads. */
static size_t head_of(const struct bundle *bundle, int32_t query)
{
    return (size_t)bundle->heads.first + (bundle->queries.first + query) % bundle->heads.count;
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
    int64_t first = (int64_t)rows_before(bundle->run, bundle->part, span_positions(bundle, span).first) *
                        bundle->heads.count -
                    bundle->queries.first;
    return (int32_t)MAX(first, 0);
}

static void gather_queries(const struct attention_job *job, const struct bundle *bundle, float *queries)
{
    const struct head_layout *heads = job->heads;
    for (int32_t query = 0; query < bundle->queries.count; query++) {
        const float *source =
            job->qkv + row_of(bundle, query) * qkv_width(heads) + head_of(bundle, query) * heads->head_size;
        memcpy(queries + (size_t)query * heads->head_size, source, heads->head_size * sizeof *source);
    }
}

/* A span of a bundle. */
struct place {
    const struct bundle *bundle;
    int32_t span;
};

static struct span_pages pages_of(const struct attention_job *job, struct place place)
{
    const struct bundle *bundle = place.bundle;
    struct range positions = span_positions(bundle, place.span);
    int32_t seen = MIN(position_of(bundle, bundle->queries.count - 1) + 1 - positions.first, positions.count);
    return (struct span_pages){
        tuned_kv_layer(job->pool, job->layer) + bundle->kv_head * job->pool->head_bytes,
        job->batch->pages + (batch_first_page(job->batch, bundle->run) + positions.first / KV_PAGE_TOKENS),
        DIVIDE_UP(seen, KV_PAGE_TOKENS)};
}

/* NULL if these pages hold only plain keys and values of the head. */
static const kv_form *forms_of(const struct attention_job *job, const struct bundle *bundle,
                               struct span_pages pages)
{
    static const kv_form plain[HEAD_FORMS];
    const struct kv_pool *pool = job->pool;
    if (!atomic_load_explicit(&pool->has_forms[job->layer], memory_order_relaxed))
        return NULL;
    const kv_form *forms =
        pool->forms + job->layer * pool->layer_forms + (size_t)bundle->kv_head * HEAD_FORMS;
    if (job->tuned->host.base.kv_dtype == DTYPE_FP8)
        return forms;
    for (int32_t page = 0; page < pages.count; page++)
        if (memcmp(forms + pages.pages[page] * pool->page_forms, plain, sizeof plain) != 0)
            return forms;
    return NULL;
}

static void attend_span(const struct attention_job *job, struct place place, struct span_pages next,
                        const struct attention_thread *mine, struct span_results results)
{
    const struct kv_pool *pool = job->pool;
    const struct bundle *bundle = place.bundle;
    int32_t first = first_query_in(bundle, place.span);
    struct range positions = span_positions(bundle, place.span);
    int32_t lengths[SPAN_MAX_QUERIES];
    int32_t expired[SPAN_MAX_QUERIES];
    for (int32_t query = first; query < bundle->queries.count; query++) {
        int32_t position = position_of(bundle, query);
        lengths[query] = MIN(position + 1 - positions.first, positions.count);
        expired[query] = MIN(attention_first_seen(job->rule, position) - positions.first, lengths[query]);
    }
    struct span_pages own = pages_of(job, place);
    job->tuned->kernels->attend[job->tuned->host.base.kv_dtype](&(struct span){
        .queries = mine->queries + (size_t)first * job->heads->head_size,
        .lengths = lengths + first,
        .expired = expired + first,
        .count = bundle->queries.count - first,
        .head_size = job->heads->head_size,
        .padded_size = (int32_t)job->scratch->padded_size,
        .values_in_keys = job->shape->values_in_keys,
        .scale = job->rule.scale,
        .cap = job->rule.cap,
        .own = own,
        .next = next,
        .page_bytes = pool->page_bytes,
        .forms = forms_of(job, bundle, own),
        .page_forms = pool->page_forms,
        .widened = mine->widened,
        .scores = mine->scores,
        .results = results_from(results, (size_t)first, job->scratch->padded_size),
    });
}

static void merge_span(const struct attention_job *job, struct place place, struct span_results merged,
                       struct span_results latest)
{
    size_t size = job->scratch->padded_size;
    size_t first = (size_t)first_query_in(place.bundle, place.span);
    job->tuned->kernels->merge_span(results_from(merged, first, size), results_from(latest, first, size),
                                    place.bundle->queries.count - first, size, job->rule.scale);
}

static void write_bundle(const struct attention_job *job, const struct bundle *bundle,
                         struct span_results merged)
{
    const struct head_layout *heads = job->heads;
    const struct attention_rule *rule = &job->rule;
    int32_t size = attention_result_size(job->shape);
    float scale =
        (rule->output_scale > 0 ? rule->output_scale : 1) * (rule->stored.value ? *rule->stored.value : 1);
    for (int32_t query = 0; query < bundle->queries.count; query++) {
        size_t head = head_of(bundle, query);
        float *restrict out = job->out + (row_of(bundle, query) * heads->queries.count + head) * size;
        const float *restrict sums = merged.sums + (size_t)query * job->scratch->padded_size;
        float sink = rule->sinks ? expf(rule->sinks[head] - merged.peaks[query] * rule->scale) : 0;
        float factor = scale / (merged.totals[query] + sink);
        for (int32_t i = 0; i < size; i++)
            out[i] = sums[i] * factor;
        if (bundle->part)
            bundle->part->log_sums[row_of(bundle, query) * heads->queries.count + head] =
                merged.peaks[query] * rule->scale + logf(merged.totals[query]);
    }
}

static struct span_results stored_span(const struct attention_scratch *scratch, const struct bundle *bundle,
                                       int32_t span)
{
    return results_from(scratch->stored, (size_t)bundle->first_stored + (size_t)span * bundle->queries.count,
                        scratch->padded_size);
}

static int64_t span_cost(const struct bundle *bundle)
{
    return COST_OF_READING + bundle->queries.count;
}

/* Items divide the cost evenly. Item `items` starts past the last bundle. */
static struct place start_of_item(const struct attention_job *job, int32_t item)
{
    const struct bundle *bundles = job->scratch->bundles;
    int64_t cost = job->cost * item / job->items;
    int32_t low = 0;
    for (int32_t high = job->bundle_count; low < high;) {
        int32_t middle = (low + high) / 2;
        if (bundles[middle].cost_before + bundles[middle].spans * span_cost(&bundles[middle]) <= cost)
            low = middle + 1;
        else
            high = middle;
    }
    bool splits = job->by_span && low < job->bundle_count;
    return (struct place){
        &bundles[low], splits ? (int32_t)((cost - bundles[low].cost_before) / span_cost(&bundles[low])) : 0};
}

static bool same_place(struct place one, struct place other)
{
    return one.bundle == other.bundle && one.span == other.span;
}

static void fetch_keys_now(const struct kv_pool *pool, struct span_pages pages)
{
    size_t bytes = pool->head_bytes / (size_t)(pool->padded_key + pool->padded_size) * pool->padded_key;
    for (int32_t page = 0; page < pages.count; page++)
        for (size_t at = 0; at < bytes; at += 64)
            __builtin_prefetch(pages.head + pages.pages[page] * pool->page_bytes + at, 0, 2);
}

static void run_item(void *argument, int32_t item, int32_t thread)
{
    const struct attention_job *job = argument;
    const struct attention_thread *mine = &job->scratch->threads[thread];
    /* A prompt's last rows cost the most, so they go first. */
    struct place start = start_of_item(job, job->items - 1 - item);
    struct place end = start_of_item(job, job->items - item);
    if (!same_place(start, end))
        fetch_keys_now(job->pool, pages_of(job, start));
    for (struct place place = start, next; !same_place(place, end); place = next) {
        bool is_last = place.span + 1 == place.bundle->spans;
        next = is_last ? (struct place){place.bundle + 1, 0} : (struct place){place.bundle, place.span + 1};
        struct span_pages coming = same_place(next, end) ? (struct span_pages){0} : pages_of(job, next);
        if (place.span == 0 || same_place(place, start))
            gather_queries(job, place.bundle, mine->queries);
        if (job->by_span) {
            attend_span(job, place, coming, mine, stored_span(job->scratch, place.bundle, place.span));
            continue;
        }
        attend_span(job, place, coming, mine, place.span == 0 ? mine->merged : mine->latest);
        if (place.span > 0)
            merge_span(job, place, mine->merged, mine->latest);
        if (is_last)
            write_bundle(job, place.bundle, mine->merged);
    }
}

static void merge_stored(void *argument, struct range bundles, int32_t thread)
{
    (void)thread;
    const struct attention_job *job = argument;
    const struct attention_scratch *scratch = job->scratch;
    for (int32_t i = bundles.first; i < bundles.first + bundles.count; i++) {
        const struct bundle *bundle = &scratch->bundles[i];
        for (int32_t span = 1; span < bundle->spans; span++)
            merge_span(job, (struct place){bundle, span}, stored_span(scratch, bundle, 0),
                       stored_span(scratch, bundle, span));
        write_bundle(job, bundle, stored_span(scratch, bundle, 0));
    }
}

static int32_t list_bundles(const struct head_layout *heads, const struct batch *batch,
                            struct attention_rule rule, const struct held_part *part, struct bundle *bundles)
{
    int32_t count = 0;
    for (const struct batch_run *run = batch->runs; run < batch->runs + batch->run_count; run++) {
        for (int32_t kv_head = 0; kv_head < heads->kv.count; kv_head++) {
            int32_t group_start = (heads->kv.first + kv_head) * heads->group_size - heads->queries.first;
            int32_t first_head = MAX(group_start, 0);
            struct range group = {first_head,
                                  MIN(group_start + heads->group_size, heads->queries.count) - first_head};
            int32_t queries = run->row_count * group.count;
            int32_t seeing_nothing = MAX(rows_before(run, part, 0), 0) * group.count;
            for (int32_t first = seeing_nothing; group.count > 0 && first < queries;
                 first += SPAN_MAX_QUERIES) {
                struct bundle *bundle = &bundles[count++];
                *bundle = (struct bundle){.run = run,
                                          .part = part,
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

void tuned_attend_to_pages(struct backend *backend, const struct batch *batch,
                           const struct attention_kind *kind, const struct page_call *call,
                           const struct held_part *part)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct bundle *bundles = kind->scratch->bundles;
    struct attention_rule rule = call->rule;
    if (rule.stored.key)
        rule.scale *= *rule.stored.key;
    struct attention_job job = {tuned,
                                batch,
                                &kind->shape,
                                &kind->shape.heads,
                                kind->scratch,
                                call->qkv,
                                call->pool,
                                call->layer,
                                rule,
                                call->out,
                                .bundle_count = list_bundles(&kind->shape.heads, batch, rule, part, bundles)};
    int64_t spans = 0;
    int64_t stored = 0;
    int64_t most_stored = (int64_t)tuned->threads * STORED_QUERIES_PER_THREAD;
    for (int32_t i = 0; i < job.bundle_count; i++) {
        bundles[i].cost_before = job.cost;
        bundles[i].first_stored = (int32_t)MIN(stored, most_stored);
        job.cost += bundles[i].spans * span_cost(&bundles[i]);
        spans += bundles[i].spans;
        stored += (int64_t)bundles[i].spans * bundles[i].queries.count;
    }
    job.by_span = tuned->threads > 1 && job.bundle_count < FEW_BUNDLES * tuned->threads &&
                  spans > job.bundle_count && stored <= most_stored;
    int64_t rounds = MAX(job.cost / ((int64_t)SPANS_PER_ITEM * COST_OF_READING * tuned->threads), 1);
    job.items = (int32_t)MIN(rounds * tuned->threads, job.by_span ? spans : job.bundle_count);
    pool_run(tuned->pool, job.items, run_item, &job);
    if (job.by_span)
        tuned_for_rows(tuned, job.bundle_count,
                       (size_t)stored * kind->scratch->padded_size / job.bundle_count, merge_stored, &job);
}

void tuned_attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                     const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                     void *out)
{
    struct page_call call = {qkv, pool, layer, rule, out};
    if (kind->team)
        host_team_attention(backend, batch, kind->team, call);
    else
        tuned_attend_to_pages(backend, batch, kind, &call, NULL);
}
