/* Cuts an encoder's attention into work items: one head, for a stretch of one run's queries. */
#include "base/activity.h"
#include "kernels/cpu/tuned.h"
#include "kernels/cpu/whole_span.h"
#include "kernels/run_tiles.h"

/* Each item copies its run's keys and values, which so many queries repay. */
#define ITEM_QUERIES (32 * TILE_ROWS)

struct whole_job {
    const struct tuned *tuned;
    const struct batch *batch;
    const float *qkv;
    const struct head_layout *heads;
    float scale;
    float *out;
};

static size_t thread_scratch(const struct tuned *tuned)
{
    struct whole_run_limits limits = tuned->host.options.whole_runs;
    return limits.rows > 0 ? whole_span_scratch(ITEM_QUERIES, limits.head_size) : 0;
}

void tuned_whole_attention_init(struct tuned *tuned)
{
    tuned->whole_heads = tuned_allocate(tuned, tuned->threads * thread_scratch(tuned), sizeof(float));
}

static void attend_head(void *argument, int32_t item, int32_t thread)
{
    const struct whole_job *job = argument;
    const struct head_layout *heads = job->heads;
    struct run_tile tile =
        run_tile_at(job->batch->runs, job->batch->run_count, ITEM_QUERIES, item / heads->queries.count);
    if (tile.rows.count <= 0)
        return;
    CHECK(tile.run.count <= job->tuned->host.options.whole_runs.rows);
    size_t width = (size_t)heads->queries.count * heads->head_size;
    size_t column = (size_t)(item % heads->queries.count) * heads->head_size;
    const float *keys = job->qkv + 3 * width * tile.run.first + width + column;
    job->tuned->kernels->attend_whole(&(struct whole_head){
        .queries = job->qkv + 3 * width * tile.rows.first + column,
        .keys = keys,
        .values = keys + width,
        .stride = 3 * width,
        .out = job->out + width * tile.rows.first + column,
        .out_stride = width,
        .count = tile.rows.count,
        .length = tile.run.count,
        .head_size = heads->head_size,
        .scale = job->scale,
        .scratch = job->tuned->whole_heads + thread * thread_scratch(job->tuned),
    });
    /* One call on a large image can outlast the step timeout. */
    if (tile.run.count > WHOLE_SPAN)
        activity_note();
}

void tuned_whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                           const struct head_layout *heads, float scale, void *out)
{
    struct tuned *tuned = (struct tuned *)backend;
    CHECK(heads->kv.count == heads->queries.count &&
          heads->head_size <= tuned->host.options.whole_runs.head_size);
    struct whole_job job = {tuned, batch, qkv, heads, scale, out};
    pool_run(tuned->pool,
             run_tile_count(batch->row_count, batch->run_count, ITEM_QUERIES) * heads->queries.count,
             attend_head, &job);
}
