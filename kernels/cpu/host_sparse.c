#include "kernels/cpu/host_sparse.h"

#include "kernels/cpu/host_backend.h"

enum {
    NOT_GATHERED = -1,
    WANTED = -2,
};

struct candidate {
    int32_t entry; /* or -1 */
    uint32_t rank;
};

static bool prepare_team(struct backend *backend, struct sparse *sparse)
{
    const struct backend_options *options = &((struct host_backend *)backend)->options;
    const struct sparse_shape *shape = &sparse->shape;
    size_t parts = (size_t)shape->team.size + 1;
    sparse->candidates =
        host_backend_allocate(backend, parts * RANKED_ROWS * shape->most_selected * sizeof(struct candidate));
    if (!options->compute.deterministic)
        return sparse->candidates &&
               query_exchange_init(&sparse->exchange, backend, &shape->team, shape->size, shape->value_size,
                                   (size_t)team_all_heads(&shape->team).count * shape->size);
    size_t blocks = (size_t)DIVIDE_UP(options->max_context, KV_PAGE_TOKENS);
    size_t page_bytes =
        entry_page_bytes((struct entry_layout){shape->size, shape->period, 0}, backend->kv_dtype);
    sparse->gathered = host_backend_allocate(backend, parts * DIVIDE_UP(blocks, parts - 1) * page_bytes);
    sparse->table = host_backend_allocate(backend, blocks * sizeof *sparse->table);
    return sparse->candidates && sparse->gathered && sparse->table;
}

struct sparse *host_sparse_create(struct backend *backend, struct sparse_shape shape)
{
    const struct host_backend *host = (struct host_backend *)backend;
    struct sparse *sparse = host_backend_allocate(backend, sizeof *sparse);
    if (!sparse)
        return NULL;
    *sparse = (struct sparse){shape, .most_entries =
                                         shape.most_selected ? host->options.max_context / shape.period : 0};
    sparse->first_pages = host_backend_allocate(backend, 2 * sizeof(int32_t) * host->options.max_rows);
    sparse->ranks = host_backend_allocate(backend, RANKED_ROWS * sizeof(uint32_t) * sparse->most_entries);
    bool ok = sparse->first_pages && sparse->ranks &&
              (!team_divides(&shape.team) || prepare_team(backend, sparse)) &&
              (!host->hooks->prepare_sparse || host->hooks->prepare_sparse(backend, sparse));
    return ok ? sparse : NULL;
}

struct host_entry host_entry_before(const struct batch *batch, const struct entry_cache *cache, int32_t row,
                                    int32_t position)
{
    int32_t low = 0;
    for (int32_t high = batch->run_count - 1; low < high;) {
        int32_t middle = (low + high + 1) / 2;
        if (batch->runs[middle].first_row <= row)
            low = middle;
        else
            high = middle - 1;
    }
    struct batch own = batch_of_table(batch, cache->table);
    int32_t page = own.pages[batch_first_page(&own, &own.runs[low]) + position / KV_PAGE_TOKENS];
    return host_entry_in(cache, page, position);
}

/* float16 takes FP8's scale too, which leaves it room on both sides. */
float host_entry_scale(enum dtype dtype, const float *values, size_t count)
{
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = MAX(largest, float_to_bits(values[i]) & 0x7FFFFFFFU);
    return dtype == DTYPE_FLOAT32 ? 1 : kv_form_scale((kv_form)fp8_kv_exponent(largest));
}

static struct entry_tables tables_of(const struct batch *batch, const struct entry_cache *cache,
                                     int32_t *first_pages)
{
    struct batch own = batch_of_table(batch, cache->table);
    for (const struct batch_run *run = own.runs; run < own.runs + own.run_count; run++)
        for (int32_t row = run->first_row; row < run->first_row + run->row_count; row++)
            first_pages[row] = batch_first_page(&own, run);
    return (struct entry_tables){*cache, own.pages, first_pages};
}

/* Selecting */

/* selected[wanted] = the places of the highest ranks above 0, as `select_entries` lists them. The least rank
 * that is taken is found digit by digit, from the highest. */
static void select_best(const uint32_t *ranks, int32_t count, int32_t wanted, int32_t *selected)
{
    enum {
        DIGIT_BITS = 11,
        DIGITS = 1 << DIGIT_BITS,
    };
    uint64_t least = 0;
    int32_t ties = wanted; /* how many are still to be taken among those that start as `least` does */
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int32_t tallies[DIGITS] = {0};
        for (int32_t i = 0; i < count; i++)
            if ((uint64_t)ranks[i] >> (shift + DIGIT_BITS) == least)
                tallies[ranks[i] >> shift & (DIGITS - 1)]++;
        int32_t digit = DIGITS - 1;
        for (; digit > 0 && tallies[digit] < ties; digit--)
            ties -= tallies[digit];
        least = least << DIGIT_BITS | (uint64_t)digit;
    }
    int32_t taken = 0;
    for (int32_t i = 0; i < count; i++)
        if (ranks[i] > least || (ranks[i] == least && least > 0 && ties-- > 0))
            selected[taken++] = i;
    while (taken < wanted)
        selected[taken++] = -1;
}

struct selection_job {
    struct ranking ranking;
    const int32_t *positions;
    int32_t *selection;
};

static void select_in_rows(void *argument, struct range rows, int32_t thread)
{
    (void)thread;
    const struct selection_job *job = argument;
    const struct sparse *sparse = job->ranking.sparse;
    int32_t wanted = sparse->shape.most_selected;
    for (size_t i = (size_t)rows.first; i < (size_t)rows.first + rows.count; i++) {
        size_t row = job->ranking.rows.first + i;
        int32_t *selected = job->selection + row * wanted;
        int32_t seen = entries_seen(sparse->shape.period, job->positions[row]);
        if (seen > wanted)
            select_best(sparse->ranks + i * sparse->most_entries, seen, wanted, selected);
        for (int32_t place = 0; seen <= wanted && place < wanted; place++)
            selected[place] = place < seen ? place : -1;
    }
}

/* Gives every member the ranks of the entries that any has selected from its own. The best of all are among
 * those. */
static void share_ranks(const struct selection_job *job, struct collectives *members)
{
    const struct ranking *ranking = &job->ranking;
    const struct sparse *sparse = ranking->sparse;
    size_t wanted = (size_t)sparse->shape.most_selected;
    size_t count = ranking->rows.count * wanted;
    struct candidate *all = sparse->candidates + count;
    for (size_t i = 0; i < count; i++) {
        int32_t entry =
            ranking->counts[i / wanted] > 0 ? job->selection[ranking->rows.first * wanted + i] : -1;
        sparse->candidates[i] = (struct candidate){
            entry, entry < 0 ? 0 : sparse->ranks[i / wanted * sparse->most_entries + entry]};
    }
    members->all_gather(members, sparse->candidates, all, count * sizeof *all);
    for (int32_t member = 0; member < members->count; member++)
        for (size_t row = 0; row < (size_t)ranking->rows.count; row++, all += wanted)
            for (size_t i = 0; i < wanted && all[i].entry >= 0; i++)
                sparse->ranks[row * sparse->most_entries + all[i].entry] = all[i].rank;
}

void host_select_entries(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                         const struct indexer_rows *indexer, int32_t *selection)
{
    const struct host_backend *host = (struct host_backend *)backend;
    const struct sparse_shape *shape = &sparse->shape;
    struct selection_job job = {{sparse, tables_of(batch, &indexer->keys, sparse->first_pages),
                                 indexer->queries, .weights = indexer->weights},
                                batch->positions,
                                selection};
    struct range *rows = &job.ranking.rows;
    for (; rows->first < batch->row_count; rows->first += rows->count) {
        rows->count = MIN(batch->row_count - rows->first, RANKED_ROWS);
        size_t most = 0;
        for (int32_t i = 0; i < rows->count; i++) {
            int32_t seen = entries_seen(shape->period, batch->positions[rows->first + i]);
            job.ranking.counts[i] = seen > shape->most_selected ? seen : 0;
            most = MAX(most, (size_t)job.ranking.counts[i]);
        }
        if (most > 0)
            host->hooks->rank_entries(backend, &job.ranking);
        host->hooks->for_rows(backend, rows->count, most, select_in_rows, &job);
        if (most > 0 && team_divides(&shape->team)) {
            share_ranks(&job, host->options.collectives->team);
            host->hooks->for_rows(backend, rows->count, most, select_in_rows, &job);
        }
    }
}

/* Attending */

/* How many entries a row attends to. */
static int32_t listed_count(const struct entry_call *call, int32_t row)
{
    const struct sparse_shape *shape = &call->sparse->shape;
    int32_t seen = shape->period > 0 ? entries_seen(shape->period, call->positions[row]) : 0;
    return shape->most_selected > 0 ? MIN(seen, shape->most_selected) : seen;
}

static int32_t listed_entry(const struct entry_call *call, int32_t row, int32_t index)
{
    size_t most = (size_t)call->sparse->shape.most_selected;
    return most > 0 ? call->layer->selection[row * most + index] : index;
}

/* For partial results, the members divide the window as if it were divided in memory too. */
void host_visit_entries(const struct entry_call *call, int32_t row,
                        void (*visit)(void *context, struct host_entry entry, enum dtype dtype),
                        void *context)
{
    const struct sparse_shape *shape = &call->sparse->shape;
    int32_t end = call->positions[row] + 1;
    for (int32_t position = MAX(end - shape->window, 0); position < end; position++)
        if (!call->log_sums || position / KV_PAGE_TOKENS % shape->team.size == shape->team.place)
            visit(context, host_entry_of(&call->latest, row, position), call->latest.cache.dtype);
    for (int32_t index = 0, count = listed_count(call, row); index < count; index++) {
        struct host_entry entry = host_entry_of(&call->entries, row, listed_entry(call, row, index));
        if (entry.elements)
            visit(context, entry, call->entries.cache.dtype);
    }
}

struct attention_job {
    struct host_backend *host;
    struct entry_call call;
};

static void attend_to_held_entries(void *argument, struct range band)
{
    const struct attention_job *job = argument;
    const struct query_exchange *exchange = &job->call.sparse->exchange;
    struct entry_call call = job->call;
    call.rows = band;
    call.heads = team_all_heads(&exchange->team).count;
    call.queries = exchange->queries;
    call.out = exchange->results;
    call.log_sums = exchange->log_sums;
    job->host->hooks->attend_to_entries(&job->host->base, &call);
}

/* Makes `call->entries` a copy of just the pages that the call's rows read, which are those of one run. */
static void gather_entries(struct entry_call *call, struct collectives *members)
{
    const struct sparse *sparse = call->sparse;
    const struct entry_cache *cache = &call->entries.cache;
    struct range rows = call->rows;
    int32_t *table = sparse->table;
    int32_t blocks = call->positions[rows.first + rows.count - 1] / KV_PAGE_TOKENS + 1;
    for (int32_t block = 0; block < blocks; block++)
        table[block] = NOT_GATHERED;
    int32_t counts[MAX_TEAM_SHARDS] = {0};
    int32_t each = 0;
    for (int32_t row = rows.first; row < rows.first + rows.count; row++) {
        for (int32_t index = 0, count = listed_count(call, row); index < count; index++) {
            int32_t block = entry_block(cache->layout, listed_entry(call, row, index));
            counts[block % members->count] += table[block] != WANTED;
            each = MAX(each, counts[block % members->count]);
            table[block] = WANTED;
        }
    }
    size_t bytes = entry_page_bytes(cache->layout, cache->dtype);
    char *sent = sparse->gathered + (size_t)members->count * each * bytes;
    const int32_t *pages = call->entries.pages + call->entries.first_pages[rows.first];
    for (int32_t block = 0; block < blocks; block++) {
        if (table[block] != WANTED)
            continue;
        int32_t index = --counts[block % members->count];
        table[block] = block % members->count * each + index;
        if (pages[block] >= 0)
            memcpy(sent + index * bytes, cache->pages + pages[block] * cache->stride, bytes);
    }
    members->all_gather(members, sent, sparse->gathered, each * bytes);
    memset(sparse->first_pages + rows.first, 0, rows.count * sizeof(int32_t));
    call->entries.cache.pages = sparse->gathered;
    call->entries.cache.stride = bytes;
    call->entries.pages = table;
}

static void attend_to_gathered_entries(const struct attention_job *job, const struct batch_run *run)
{
    const struct sparse_shape *shape = &job->call.sparse->shape;
    struct entry_call call = job->call;
    call.rows = (struct range){run->first_row, run->row_count};
    call.queries += (size_t)run->first_row * shape->heads * shape->size;
    call.out += (size_t)run->first_row * shape->heads * shape->value_size;
    gather_entries(&call, job->host->options.collectives->team);
    job->host->hooks->attend_to_entries(&job->host->base, &call);
}

void host_sparse_attention(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                           const struct sparse_layer *layer, const void *queries, void *out)
{
    const struct sparse_shape *shape = &sparse->shape;
    struct attention_job job = {
        (struct host_backend *)backend,
        {.sparse = sparse,
         .layer = layer,
         .latest = tables_of(batch, &layer->latest, sparse->first_pages + batch->row_count),
         .entries = tables_of(batch, &layer->entries, sparse->first_pages),
         .positions = batch->positions,
         .rows = {0, batch->row_count},
         .heads = shape->heads,
         .queries = queries,
         .out = out}};
    if (!team_divides(&shape->team))
        job.host->hooks->attend_to_entries(backend, &job.call);
    else if (sparse->gathered)
        for (int32_t run = 0; run < batch->run_count; run++)
            attend_to_gathered_entries(&job, &batch->runs[run]);
    else
        query_exchange_attend(&sparse->exchange, backend,
                              &(struct team_call){batch->row_count, queries,
                                                  (size_t)shape->heads * shape->size, layer->sinks, out,
                                                  attend_to_held_entries, &job});
}
