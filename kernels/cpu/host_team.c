#include "kernels/cpu/host_team.h"

#include <math.h>

#include "kernels/cpu/host_backend.h"

static float *allocate_floats(struct backend *backend, size_t count)
{
    return host_backend_allocate(backend, count * sizeof(float));
}

bool query_exchange_init(struct query_exchange *exchange, struct backend *backend, const struct team *team,
                         int32_t query_size, int32_t result_size, size_t row_width)
{
    size_t heads = (size_t)TEAM_BAND_ROWS * team_all_heads(team).count;
    size_t parts =
        (size_t)team->size * TEAM_BAND_ROWS * team_most_heads(team) * MAX(query_size, result_size + 1);
    *exchange = (struct query_exchange){*team,
                                        query_size,
                                        result_size,
                                        row_width,
                                        .queries = allocate_floats(backend, TEAM_BAND_ROWS * row_width),
                                        .results = allocate_floats(backend, heads * result_size),
                                        .log_sums = allocate_floats(backend, heads),
                                        .sent = allocate_floats(backend, parts),
                                        .received = allocate_floats(backend, parts)};
    return exchange->queries && exchange->results && exchange->log_sums && exchange->sent &&
           exchange->received;
}

static void gather_queries(const struct query_exchange *exchange, struct collectives *members,
                           const struct team_call *call, struct range band)
{
    const struct team *team = &exchange->team;
    size_t size = (size_t)exchange->query_size;
    size_t width = team_most_heads(team) * size;
    for (size_t row = 0; row < (size_t)band.count; row++)
        memcpy(exchange->sent + row * width, call->queries + (band.first + row) * call->row_width,
               team_heads_of(team, team->place).count * size * sizeof(float));
    members->all_gather(members, exchange->sent, exchange->received, band.count * width * sizeof(float));
    const float *next = exchange->received;
    for (int32_t member = 0; member < team->size; member++) {
        struct range heads = team_heads_of(team, member);
        float *target = exchange->queries + (heads.first - team->first_heads[0]) * size;
        for (size_t row = 0; row < (size_t)band.count; row++, next += width)
            memcpy(target + row * exchange->row_width, next, heads.count * size * sizeof(float));
    }
}

/* A head's result travels with its log sum after it. */
static void return_results(const struct query_exchange *exchange, struct collectives *members, int32_t rows)
{
    const struct team *team = &exchange->team;
    size_t size = (size_t)exchange->result_size;
    size_t width = team_most_heads(team) * (size + 1);
    float *next = exchange->sent;
    for (int32_t member = 0; member < team->size; member++) {
        struct range heads = team_heads_of(team, member);
        for (size_t row = 0; row < (size_t)rows; row++, next += width) {
            size_t first = row * team_all_heads(team).count + heads.first - team->first_heads[0];
            for (size_t head = 0; head < (size_t)heads.count; head++) {
                memcpy(next + head * (size + 1), exchange->results + (first + head) * size,
                       size * sizeof(float));
                next[head * (size + 1) + size] = exchange->log_sums[first + head];
            }
        }
    }
    members->all_to_all(members, exchange->sent, exchange->received, rows * width * sizeof(float));
}

/* `parts` is the first member's result, and the others follow it at `stride`. */
static void merge_head(const float *parts, size_t stride, int32_t members, size_t size, float sink,
                       float *restrict out)
{
    float peak = sink;
    for (int32_t member = 0; member < members; member++)
        peak = fmaxf(peak, parts[member * stride + size]);
    float total = expf(sink - peak);
    for (int32_t member = 0; member < members; member++)
        total += expf(parts[member * stride + size] - peak);
    memset(out, 0, size * sizeof *out);
    for (const float *part = parts; part < parts + members * stride; part += stride) {
        if (part[size] == -INFINITY)
            continue; /* its result was never written */
        float share = expf(part[size] - peak) / total;
        for (size_t i = 0; i < size; i++)
            out[i] += share * part[i];
    }
}

struct merge_job {
    const struct query_exchange *exchange;
    const struct team_call *call;
    struct range band;
};

static void merge_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct merge_job *job = argument;
    const struct team *team = &job->exchange->team;
    size_t size = (size_t)job->exchange->result_size;
    size_t width = team_most_heads(team) * (size + 1);
    size_t heads = (size_t)team_heads_of(team, team->place).count;
    for (size_t row = (size_t)rows.first; row < (size_t)rows.first + rows.count; row++)
        for (size_t head = 0; head < heads; head++)
            merge_head(job->exchange->received + row * width + head * (size + 1), job->band.count * width,
                       team->size, size, job->call->sinks ? job->call->sinks[head] : -INFINITY,
                       job->call->out + ((job->band.first + row) * heads + head) * size);
}

void query_exchange_attend(const struct query_exchange *exchange, struct backend *backend,
                           const struct team_call *call)
{
    const struct host_backend *host = (struct host_backend *)backend;
    struct collectives *members = host->options.collectives->team;
    int32_t heads = team_all_heads(&exchange->team).count;
    for (struct range band = {0}; band.first < call->rows; band.first += band.count) {
        band.count = MIN(call->rows - band.first, TEAM_BAND_ROWS);
        gather_queries(exchange, members, call, band);
        for (int32_t i = 0; i < band.count * heads; i++)
            exchange->log_sums[i] = -INFINITY;
        call->attend(call->job, band);
        return_results(exchange, members, band.count);
        host->hooks->for_rows(backend, band.count, (size_t)heads * exchange->result_size, merge_rows,
                              &(struct merge_job){exchange, call, band});
    }
}

/* Attention over a KV pool */

struct team_attention {
    struct team team;
    size_t qkv_width;
    const struct attention_kind *inner; /* without a team: of all its heads, unless pages are exchanged */
    int32_t *table;                     /* the page tables that `inner` is given */
    struct query_exchange exchange;
    /* NULL unless pages are exchanged. It has one layer: [members + 1, `held_pages`], where the last part is
     * what this shard sends. */
    struct kv_pool *gathered;
    int32_t held_pages; /* the most of one sequence on one member */
};

struct team_attention *host_team_attention_create(struct backend *backend,
                                                  const struct attention_shape *shape)
{
    const struct backend_options *options = &((struct host_backend *)backend)->options;
    struct team_attention *made = host_backend_allocate(backend, sizeof *made);
    if (!made)
        return NULL;
    int32_t members = shape->team.size;
    *made = (struct team_attention){shape->team, (size_t)qkv_width(&shape->heads),
                                    .held_pages = DIVIDE_UP(options->max_context, members * KV_PAGE_TOKENS)};
    struct attention_shape inner = *shape;
    inner.team = (struct team){0};
    size_t tables = (size_t)members;
    bool ok;
    if (options->compute.deterministic) {
        made->gathered =
            backend->ops->kv_pool_create(backend, &shape->heads, 1, (members + 1) * made->held_pages);
        ok = made->gathered;
    } else {
        inner.heads.queries = team_all_heads(&shape->team);
        tables = (size_t)MIN(options->max_slots, TEAM_BAND_ROWS);
        ok = query_exchange_init(&made->exchange, backend, &shape->team, shape->heads.head_size,
                                 attention_result_size(shape), (size_t)qkv_width(&inner.heads));
    }
    made->inner = backend->ops->attention_kind_create(backend, inner);
    made->table = host_backend_allocate(backend, tables * made->held_pages * sizeof *made->table);
    return ok && made->inner && made->table ? made : NULL;
}

struct page_job {
    struct host_backend *host;
    const struct batch *batch;
    const struct team_attention *attention;
    struct page_call call;
};

static void attend_to_held_pages(void *argument, struct range band)
{
    const struct page_job *job = argument;
    const struct batch *whole = job->batch;
    const struct team_attention *attention = job->attention;
    const struct team *team = &attention->team;
    struct batch_run runs[TEAM_BAND_ROWS];
    struct batch batch = {.row_count = band.count,
                          .positions = whole->positions + band.first,
                          .runs = runs,
                          .pages = attention->table};
    for (const struct batch_run *run = whole->runs; run < whole->runs + whole->run_count; run++) {
        int32_t first = MAX(run->first_row, band.first);
        int32_t end = MIN(run->first_row + run->row_count, band.first + band.count);
        if (first >= end)
            continue;
        runs[batch.run_count++] =
            (struct batch_run){first - band.first, end - first, whole->positions[first], batch.page_count};
        for (int32_t block = team->place; block <= whole->positions[end - 1] / KV_PAGE_TOKENS;
             block += team->size)
            attention->table[batch.page_count++] = whole->pages[batch_first_page(whole, run) + block];
    }
    struct page_call call = job->call;
    call.qkv = attention->exchange.queries;
    call.out = attention->exchange.results;
    call.rule.sinks = NULL;
    job->host->hooks->attend_to_pages(
        &job->host->base, &batch, attention->inner, &call,
        &(struct held_part){team->size, team->place, attention->exchange.log_sums});
}

/* Fills `gathered` and `table` with a run's first `blocks` pages. */
static void gather_pages(const struct page_job *job, const int32_t *pages, int32_t blocks)
{
    struct backend *backend = &job->host->base;
    const struct host_hooks *hooks = job->host->hooks;
    const struct team_attention *attention = job->attention;
    struct collectives *members = job->host->options.collectives->team;
    int32_t size = attention->team.size;
    size_t each = (size_t)DIVIDE_UP(blocks, size);
    struct host_page all = hooks->find_page(backend, attention->gathered, 0, 0, true);
    struct host_page sent = hooks->find_page(backend, attention->gathered, 0, size * (int32_t)each, true);
    for (int32_t block = 0; block < blocks; block++) {
        size_t index = (size_t)(block / size);
        attention->table[block] = (int32_t)(block % size * each + index);
        if (block % size != attention->team.place)
            continue;
        struct host_page own =
            hooks->find_page(backend, job->call.pool, job->call.layer, pages[block], false);
        memcpy(sent.bytes + index * own.byte_count, own.bytes, own.byte_count);
        memcpy(sent.forms + index * own.form_count, own.forms, own.form_count);
    }
    members->all_gather(members, sent.bytes, all.bytes, each * all.byte_count);
    members->all_gather(members, sent.forms, all.forms, each * all.form_count);
}

static void attend_to_gathered_pages(const struct page_job *job)
{
    const struct batch *whole = job->batch;
    struct page_call call = job->call;
    call.pool = job->attention->gathered;
    call.layer = 0;
    for (const struct batch_run *run = whole->runs; run < whole->runs + whole->run_count; run++) {
        gather_pages(job, whole->pages + batch_first_page(whole, run),
                     DIVIDE_UP(run->first_position + run->row_count, KV_PAGE_TOKENS));
        struct batch_run alone = {run->first_row, run->row_count, run->first_position, 0};
        struct batch batch = {.row_count = whole->row_count,
                              .run_count = 1,
                              .positions = whole->positions,
                              .runs = &alone,
                              .pages = job->attention->table};
        job->host->hooks->attend_to_pages(&job->host->base, &batch, job->attention->inner, &call, NULL);
    }
}

void host_team_attention(struct backend *backend, const struct batch *batch,
                         const struct team_attention *team, struct page_call call)
{
    CHECK(call.rule.window == 0);
    struct page_job job = {(struct host_backend *)backend, batch, team, call};
    if (team->gathered)
        attend_to_gathered_pages(&job);
    else
        query_exchange_attend(&team->exchange, backend,
                              &(struct team_call){batch->row_count, call.qkv, team->qkv_width,
                                                  call.rule.sinks, call.out, attend_to_held_pages, &job});
}
