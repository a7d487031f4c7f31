/* Sparse attention: its caches of entries, its indexer, their scratch, and their launches. No kernel has a
 * work list, since each row finds its run by itself. */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

enum {
    LEAST_SHARE = 64, /* of a row's vectors; merging smaller shares costs more than it saves */
    MOST_SHARES = 32,
};

struct sparse *cuda_sparse_create(struct backend *backend, struct sparse_shape shape)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct sparse *sparse = memory_new(1, sizeof *sparse);
    sparse->shape = shape;
    ARRAY_PUSH(&cuda->sparses, sparse);
    for (enum sparse_buffer buffer = 0; buffer < SPARSE_BUFFER_COUNT; buffer++)
        sparse->buffers[buffer] =
            cuda_scratch(cuda, cuda_sparse_buffer_bytes(&cuda->options, &shape, buffer), 1);
    if (team_divides(&shape.team))
        cuda_team_start(cuda, &sparse->exchange, cuda_sparse_team(&cuda->options, &shape));
    return cuda->failed ? NULL : sparse;
}

void cuda_sparse_stop(struct cuda_backend *cuda)
{
    for (size_t i = 0; i < cuda->sparses.count; i++)
        free(cuda->sparses.items[i]);
    free(cuda->sparses.items);
}

static struct step_rows rows_of(const struct batch *batch)
{
    return (struct step_rows){batch->runs, batch->positions, batch->run_count};
}

/* With all its blocks. */
static struct entry_table table_of(const struct batch *batch, const struct entry_cache *cache)
{
    struct batch own = batch_of_table(batch, cache->table);
    return (struct entry_table){*cache, own.kv_rows, own.pages, own.page_shifts, .held = {1, 0}};
}

void cuda_change_heads(struct backend *backend, const struct batch *batch, int32_t heads,
                       const struct head_change *change, struct head_rows in, struct head_rows out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct change_heads_arguments arguments = {*change, batch->positions,         in,
                                               out,     .rows = batch->row_count, .heads = heads};
    CUDA_TRY(cuda, launch_change_heads(&arguments, cuda_queue(cuda)));
}

void cuda_store_entries(struct backend *backend, const struct batch *batch, const struct head_change *change,
                        struct head_rows in, const struct entry_cache *cache)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct change_heads_arguments arguments = {
        *change,   batch->positions, in, .stored = table_of(batch, cache), .rows = batch->row_count,
        .heads = 1};
    CUDA_TRY(cuda, launch_change_heads(&arguments, cuda_queue(cuda)));
}

void cuda_compress_entries(struct backend *backend, const struct batch *batch,
                           const struct compressor *compressor)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct compress_arguments arguments = {.step = rows_of(batch),
                                           .inputs = table_of(batch, &compressor->inputs),
                                           .entries = table_of(batch, &compressor->entries),
                                           .biases = compressor->biases,
                                           .change = compressor->change,
                                           .overlaps = compressor->overlaps,
                                           .rows = batch->row_count};
    CUDA_TRY(cuda, launch_compress(&arguments, cuda_queue(cuda)));
}

/* The most positions that a row of the step sees. A graph must serve any. */
static int32_t longest_context(const struct cuda_backend *cuda)
{
    if (cuda->recording || cuda_is_warming_up(cuda))
        return cuda->options.max_context;
    int32_t longest = 0;
    for (int32_t i = 0; i < cuda->step.batch.run_count; i++)
        longest = MAX(longest, cuda->step.host_runs[i].first_position + cuda->step.host_runs[i].row_count);
    return longest;
}

/* Selecting */

static int32_t rows_that_fit(const struct cuda_backend *cuda, const struct sparse *sparse,
                             enum sparse_buffer buffer, size_t row_bytes)
{
    CHECK(row_bytes > 0);
    return (int32_t)MIN(cuda_sparse_buffer_bytes(&cuda->options, &sparse->shape, buffer) / row_bytes,
                        (size_t)SPARSE_MOST_RANKED_ROWS);
}

static void select_in_rows(struct cuda_backend *cuda, const struct indexer_arguments *call)
{
    CUDA_TRY(cuda, launch_indexer_scores(call, cuda_queue(cuda)));
    CUDA_TRY(cuda, launch_select_ranks(call, cuda_queue(cuda)));
    if (!call->candidates)
        return;
    cuda_team_gather(cuda, call->candidates,
                     sizeof *call->candidates * (size_t)call->rows.count * (size_t)call->candidate_count);
    CUDA_TRY(cuda, launch_select_candidates(call, cuda_queue(cuda)));
}

/* As many rows at a time as the scratch holds the ranks of. */
void cuda_select_entries(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                         const struct indexer_rows *indexer, int32_t *selection)
{
    struct cuda_backend *cuda = cuda_of(backend);
    const struct sparse_shape *shape = &sparse->shape;
    int32_t context = longest_context(cuda);
    int32_t seen = context / shape->period;
    struct indexer_arguments call = {.step = rows_of(batch),
                                     .rows = {0, batch->row_count},
                                     .keys = table_of(batch, &indexer->keys),
                                     .queries = indexer->queries,
                                     .weights = indexer->weights,
                                     .selection = selection,
                                     .ranks = sparse->buffers[SPARSE_RANKS],
                                     .dtype = backend->activation_dtype,
                                     .heads = shape->index_heads,
                                     .wanted = shape->most_selected,
                                     .rank_stride = sparse_rank_stride(shape, context),
                                     .multiprocessors = cuda->properties.multiProcessorCount,
                                     .plain = !cuda_may_use(cuda, VARIANT_INDEXER_SCORES)};
    if (seen <= call.wanted) {
        CUDA_TRY(cuda, launch_select_ranks(&call, cuda_queue(cuda)));
        return;
    }
    int32_t at_once =
        rows_that_fit(cuda, sparse, SPARSE_RANKS, sizeof *call.ranks * (size_t)call.rank_stride);
    if (team_divides(&shape->team)) {
        int32_t ranked = sparse_ranked_entries(shape->period, shape->team.size, 0, seen);
        call.keys.held = team_held_blocks(&shape->team);
        call.candidates = sparse->buffers[SPARSE_CANDIDATES];
        call.candidate_count = ROUND_UP(MIN(ranked, call.wanted), SPARSE_RANK_MULTIPLE);
        size_t row_bytes = sizeof *call.candidates * (size_t)shape->team.size * (size_t)call.candidate_count;
        at_once = MIN(at_once, rows_that_fit(cuda, sparse, SPARSE_CANDIDATES, row_bytes));
    }
    CHECK(at_once > 0);
    int32_t end = cuda_is_warming_up(cuda) ? MIN(at_once, batch->row_count) : batch->row_count;
    for (; call.rows.first < end; call.rows.first += call.rows.count) {
        call.rows.count = MIN(end - call.rows.first, at_once);
        select_in_rows(cuda, &call);
    }
}

/* Attending */

/* Enough blocks to fill the GPU. That depends on the other rows, and so does the order of the sums then. */
static int32_t share_count(const struct cuda_backend *cuda, const struct sparse_arguments *call)
{
    if (cuda->options.compute.deterministic || !cuda_may_use(cuda, VARIANT_SPLIT_ATTENTION) ||
        call->entries.has_one_run)
        return 1;
    int32_t heads = call->attention.heads.queries.count;
    int32_t at_once = cuda->properties.multiProcessorCount * (heads <= SPARSE_TILE_HEADS / 2 ? 2 : 1);
    int32_t blocks = call->rows.count * DIVIDE_UP(heads, SPARSE_TILE_HEADS);
    int32_t entries = call->period > 0 ? cuda->options.max_context / call->period : 0;
    int32_t listed = call->window + (call->most_selected > 0 ? MIN(entries, call->most_selected) : entries);
    int32_t useful = MIN(listed / (LEAST_SHARE * call->entries.held.step), MOST_SHARES);
    return MAX(MIN(MIN(at_once, SPARSE_MOST_SPLIT_BLOCKS) / blocks, useful), 1);
}

static void attend(struct cuda_backend *cuda, const struct sparse *sparse, struct sparse_arguments call)
{
    if (call.attention.heads.queries.count == 0 || call.rows.count == 0)
        return;
    if (!cuda_sparse_is_tiled(call.attention.dtype, &sparse->shape) ||
        !cuda_may_use(cuda, VARIANT_SPARSE_ATTENTION)) {
        CUDA_TRY(cuda, launch_plain_sparse_attention(&call, cuda_queue(cuda)));
        return;
    }
    call.shares = share_count(cuda, &call);
    CUDA_TRY(cuda, launch_sparse_attention(&call, cuda_queue(cuda)));
    call.attention.work =
        (struct attention_work){.counts.merges = call.rows.count, .even_shares = call.shares};
    if (call.shares > 1)
        CUDA_TRY(cuda, launch_attention_merge(&call.attention, cuda_queue(cuda)));
}

struct sparse_job {
    const struct sparse *sparse;
    struct sparse_arguments call;
};

/* The members divide the window as if it were divided in memory too. */
static void attend_in_band(struct cuda_backend *cuda, const struct team_band *band, const void *argument)
{
    const struct sparse_job *job = argument;
    const struct team *team = &job->sparse->shape.team;
    struct sparse_arguments call = job->call;
    call.attention.qkv = job->sparse->exchange.buffers[TEAM_QUERIES];
    call.attention.team = band->results;
    call.attention.heads.queries = team_all_heads(team);
    call.attention.rule.sinks = NULL;
    call.latest.held = call.entries.held = team_held_blocks(team);
    call.rows = band->results.rows;
    call.first_row = band->first_row;
    attend(cuda, job->sparse, call);
}

static void exchange_queries(struct cuda_backend *cuda, const struct sparse_job *job)
{
    const struct team_exchange *exchange = &job->sparse->exchange;
    const struct attention_arguments *call = &job->call.attention;
    int32_t size = job->sparse->shape.size;
    struct team_call team = {
        .own = {{{(void *)call->qkv, job->sparse->shape.heads * size, size, call->dtype}, size}},
        .all = {{exchange->buffers[TEAM_QUERIES], exchange->shape.row_width, size, call->dtype}},
        .sinks = call->rule.sinks,
        .out = call->out,
        .attend = attend_in_band,
        .job = job};
    cuda_exchange_queries(cuda, exchange, &team);
}

/* Each such run has rows enough for a launch of its own. */
static void attend_to_gathered_entries(struct cuda_backend *cuda, const struct sparse *sparse,
                                       struct sparse_arguments call)
{
    const struct team_exchange *exchange = &sparse->exchange;
    struct entry_table *entries = &call.entries;
    cuda_gather_contexts(cuda, exchange,
                         (struct page_source){entries->cache.pages, (int64_t)entries->cache.stride,
                                              entries->pages, entries->page_shifts});
    entries->cache.pages = exchange->buffers[TEAM_PAGES];
    entries->cache.stride = exchange->shape.page_bytes;
    entries->has_one_run = true;
    for (int32_t i = 0, places = 0; i < cuda->step.batch.run_count; i++) {
        struct batch_run run = cuda->step.host_runs[i];
        entries->pages = (const int32_t *)exchange->buffers[TEAM_PAGE_TABLE] + places;
        call.rows = (struct range){run.first_row, run.row_count};
        if (cuda_gathers_run(cuda, exchange, run, &places))
            attend(cuda, sparse, call);
    }
}

void cuda_sparse_attention(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                           const struct sparse_layer *layer, const void *queries, void *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    const struct sparse_shape *shape = &sparse->shape;
    struct sparse_arguments call = {
        .attention = {.qkv = queries,
                      .fp8_kv = backend->kv_dtype == DTYPE_FP8,
                      .out = out,
                      .partial_outputs = sparse->buffers[SPARSE_PARTIAL_OUTPUTS],
                      .partial_log_sums = sparse->buffers[SPARSE_PARTIAL_LOG_SUMS],
                      .heads = {{0, shape->heads},
                                .head_size = shape->size,
                                .value_shortfall = shape->size - shape->value_size},
                      .dtype = backend->activation_dtype,
                      .rule = {layer->scale, .sinks = layer->sinks},
                      .multiprocessors = cuda->properties.multiProcessorCount},
        .step = rows_of(batch),
        .latest = table_of(batch, &layer->latest),
        .entries = table_of(batch, &layer->entries),
        .selection = layer->selection,
        .rows = {0, batch->row_count},
        .window = shape->window,
        .period = shape->period,
        .most_selected = shape->most_selected};
    if (!team_divides(&shape->team)) {
        attend(cuda, sparse, call);
        return;
    }
    exchange_queries(cuda, &(struct sparse_job){sparse, call});
    attend_to_gathered_entries(cuda, sparse, call);
}
