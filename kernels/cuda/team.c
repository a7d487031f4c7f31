#include "kernels/cuda/team.h"

#include <stdlib.h>

#include "kernels/cuda/backend.h"

void cuda_team_start(struct cuda_backend *cuda, struct team_exchange *exchange, struct team_shape shape)
{
    CHECK(shape.team.size == cuda->options.team_shards);
    *exchange = (struct team_exchange){shape, .band_rows = cuda_team_band_rows(&cuda->options, &shape)};
    for (enum team_buffer buffer = 0; buffer < TEAM_BUFFER_COUNT; buffer++)
        exchange->buffers[buffer] =
            cuda_scratch(cuda, cuda_team_buffer_bytes(&cuda->options, &shape, buffer), 1);
}

static int32_t context_blocks(struct batch_run run)
{
    return DIVIDE_UP(run.first_position + run.row_count, KV_PAGE_TOKENS);
}

/* A context that does not fit is so long that attending to it takes longer than exchanging the queries. */
bool cuda_gathers_run(const struct cuda_backend *cuda, const struct team_exchange *exchange,
                      struct batch_run run, int32_t *places)
{
    const struct team_shape *shape = &exchange->shape;
    if (exchange->latent)
        return cuda_expands_run(cuda, exchange->latent, run);
    if (run.row_count < TEAM_LEAST_GATHERED_ROWS)
        return false;
    int32_t pages = ROUND_UP(context_blocks(run), shape->team.size);
    size_t queries_and_results = 2 * (size_t)run.row_count * cuda_team_row_bytes(&cuda->options, shape);
    if (*places + pages > shape->gathered_pages || (size_t)pages * shape->page_bytes > queries_and_results)
        return false;
    *places += pages;
    return true;
}

/* Without the rows of gathered runs at its two ends. Padding stays, since a graph must serve any step. */
static struct range rows_to_exchange(const struct cuda_backend *cuda, const struct team_exchange *exchange,
                                     int32_t first)
{
    int32_t end = MIN(first + exchange->band_rows, cuda->step.batch.row_count);
    struct range latest = {0}; /* gathered rows that follow each other, and start before `end` */
    int32_t places = 0;
    for (int32_t i = 0; i < cuda->step.batch.run_count; i++) {
        struct batch_run run = cuda->step.host_runs[i];
        if (!cuda_gathers_run(cuda, exchange, run, &places) || run.first_row >= end)
            continue;
        if (run.first_row != latest.first + latest.count)
            latest.first = run.first_row;
        latest.count = run.first_row + run.row_count - latest.first;
        if (latest.first <= first)
            first = MAX(first, latest.first + latest.count);
    }
    if (latest.first + latest.count >= end)
        end = latest.first;
    return (struct range){first, MAX(end - first, 0)};
}

static void gather_queries(struct cuda_backend *cuda, const struct team_exchange *exchange,
                           const struct team_call *call, const struct team_band *band)
{
    const struct team *team = &exchange->shape.team;
    struct range rows = band->results.rows;
    struct move_queries_arguments move = {.gathered = exchange->buffers[TEAM_GATHERED_QUERIES],
                                          .team = *team,
                                          .rows = {band->first_row + rows.first, rows.count},
                                          .most_heads = team_most_heads(team),
                                          .packs = true};
    memcpy(move.pieces, call->own, sizeof move.pieces);
    CUDA_TRY(cuda, launch_move_queries(&move, cuda_queue(cuda)));
    cuda_team_gather(cuda, move.gathered,
                     (size_t)rows.count * cuda_team_row_bytes(&cuda->options, &exchange->shape) /
                         (size_t)team->size);
    move.packs = false;
    move.rows = rows;
    for (int i = 0; i < QUERY_PIECES; i++)
        move.pieces[i].heads = call->all[i];
    CUDA_TRY(cuda, launch_move_queries(&move, cuda_queue(cuda)));
}

static void return_results(struct cuda_backend *cuda, const struct team_exchange *exchange,
                           const struct team_call *call, const struct team_band *band)
{
    const struct team *team = &exchange->shape.team;
    struct join_members_arguments join = {.received = band->results,
                                          .sinks = call->sinks,
                                          .out = call->out,
                                          .dtype = cuda->base.activation_dtype,
                                          .members = team->size,
                                          .heads = team_heads_of(team, team->place).count,
                                          .size = exchange->shape.result_size};
    join.received.records = exchange->buffers[TEAM_RECEIVED_RESULTS];
    join.received.rows.first += band->first_row;
    size_t starts[MAX_TEAM_SHARDS + 1];
    for (int32_t member = 0; member <= team->size; member++)
        starts[member] = (size_t)(team->first_heads[member] - team->first_heads[0]) *
                         (size_t)band->results.rows.count * (size_t)band->results.record_bytes;
    cuda_team_deal(cuda, band->results.records, starts, join.received.records);
    CUDA_TRY(cuda, launch_join_members(&join, cuda_queue(cuda)));
}

void cuda_exchange_queries(struct cuda_backend *cuda, const struct team_exchange *exchange,
                           const struct team_call *call)
{
    if (team_all_heads(&exchange->shape.team).count == 0)
        return;
    int32_t bands = cuda_is_warming_up(cuda) ? 1 : DIVIDE_UP(cuda->step.batch.row_count, exchange->band_rows);
    for (int32_t index = 0; index < bands; index++) {
        int32_t first_row = index * exchange->band_rows;
        struct range rows = rows_to_exchange(cuda, exchange, first_row);
        if (rows.count == 0)
            continue;
        struct team_band band = {index,
                                 first_row,
                                 {exchange->buffers[TEAM_SENT_RESULTS],
                                  cuda_team_record_bytes(&cuda->options, &exchange->shape),
                                  {rows.first - first_row, rows.count}}};
        gather_queries(cuda, exchange, call, &band);
        call->attend(cuda, &band, call->job);
        return_results(cuda, exchange, call, &band);
    }
}

void cuda_gather_pages(struct cuda_backend *cuda, const struct team_exchange *exchange,
                       struct page_source source, const struct gathered_run *runs, int32_t count)
{
    if (count == 0)
        return;
    const struct team_shape *shape = &exchange->shape;
    int32_t places = runs[count - 1].first_place + runs[count - 1].blocks.count;
    CHECK(places <= shape->gathered_pages);
    struct pack_pages_arguments pack = {.source = source,
                                        .gathered = exchange->buffers[TEAM_PAGES],
                                        .table = exchange->buffers[TEAM_PAGE_TABLE],
                                        .page_bytes = (int64_t)shape->page_bytes,
                                        .held = team_held_blocks(&shape->team),
                                        .each = DIVIDE_UP(places, shape->team.size)};
    for (int32_t done = 0; done < count; done += pack.run_count) {
        pack.run_count = MIN(count - done, GATHERED_RUNS_PER_LAUNCH);
        memcpy(pack.runs, runs + done, (size_t)pack.run_count * sizeof *runs);
        CUDA_TRY(cuda, launch_pack_pages(&pack, cuda_queue(cuda)));
    }
    cuda_team_gather(cuda, pack.gathered, (size_t)pack.each * shape->page_bytes);
}

void cuda_gather_contexts(struct cuda_backend *cuda, const struct team_exchange *exchange,
                          struct page_source source)
{
    ARRAY(struct gathered_run) runs = {0};
    for (int32_t i = 0, places = 0; i < cuda->step.batch.run_count; i++) {
        struct batch_run run = cuda->step.host_runs[i];
        struct gathered_run whole = {run, {0, context_blocks(run)}, places};
        if (cuda_gathers_run(cuda, exchange, run, &places))
            ARRAY_PUSH(&runs, whole);
    }
    cuda_gather_pages(cuda, exchange, source, runs.items, (int32_t)runs.count);
    free(runs.items);
}
