/* Attention with the heads of SmolLM2-360M, of Qwen3.5-0.8B, and of shards of MiMo-V2-Flash and Gemma 4. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"

struct attention_case {
    struct attention_kind *kind;
    struct kv_pool *pool;
};

struct batch bench_attention_batch(const struct bench *bench, struct attention_size size,
                                   struct batch_run *runs)
{
    for (int32_t run = 0; run < size.runs; run++)
        runs[run] = (struct batch_run){run * size.rows, size.rows, size.length - size.rows,
                                       run * DIVIDE_UP(size.length, KV_PAGE_TOKENS)};
    return (struct batch){
        .row_count = size.runs * size.rows, .run_count = size.runs, .runs = runs, .pages = bench->counting};
}

static void attend(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct attention_case *own = bench->detail;
    bench->backend->ops->attention(bench->backend, batch, own->kind, bench->in, own->pool, bench->layer,
                                   (struct attention_rule){.scale = 0.125F}, bench->out);
}

static struct attention_case fill_pool(const struct bench *bench, struct head_layout heads)
{
    const struct ops *ops = bench->backend->ops;
    struct attention_case own = {
        ops->attention_kind_create(bench->backend, (struct attention_shape){.heads = heads}),
        ops->kv_pool_create(bench->backend, &heads, BENCH_LAYERS, BENCH_CONTEXT / KV_PAGE_TOKENS)};
    CHECK(own.kind && own.pool);
    for (int32_t i = 0; i < BENCH_LAYERS * BENCH_CONTEXT / BENCH_MAX_ROWS; i++) {
        memcpy(bench->out, bench->in, sizeof(float) * BENCH_MAX_ROWS * qkv_width(&heads));
        struct batch batch = {.row_count = BENCH_MAX_ROWS,
                              .kv_rows = bench->counting + (size_t)(i / BENCH_LAYERS) * BENCH_MAX_ROWS};
        ops->rope_and_store(bench->backend, &batch, own.kind, bench->in, bench->out, own.pool,
                            i % BENCH_LAYERS);
    }
    return own;
}

static void bench_heads(struct bench *bench, const char *label, struct head_layout heads,
                        const struct attention_size *sizes, size_t count)
{
    struct attention_case own = {0};
    int32_t elements = heads.head_size + head_value_size(&heads);
    for (const struct attention_size *size = sizes; size < sizes + count; size++) {
        char name[64];
        snprintf(name, sizeof name, "attention%s, %d x %d rows, %d tokens", label, size->runs, size->rows,
                 size->length);
        if (!strstr(name, bench->filter))
            continue;
        own = own.kind ? own : fill_pool(bench, heads);
        struct batch_run runs[BENCH_MAX_RUNS];
        bench->batch = bench_attention_batch(bench, *size, runs);
        bench->detail = &own;
        bench_report(bench, name, attend, 2.0 * size->runs * size->length * heads.kv.count * elements,
                     2.0 * bench->batch.row_count * (size->length - (size->rows - 1) / 2.0) *
                         heads.queries.count * elements,
                     bench->limits.float32_gflops);
    }
    bench->batch = (struct batch){0};
    bench->detail = NULL;
}

void bench_attention(struct bench *bench)
{
    static const struct attention_size many[] = {
        {1, 1, 256}, {1, 1, 8000}, {32, 1, 192}, {1, 512, 512}, {1, 512, 8000}};
    static const struct attention_size few[] = {{1, 1, 8000}, {1, 512, 2000}};
    bench_heads(bench, "", (struct head_layout){{0, 15}, {0, 5}, 3, 64, 0}, many, COUNT_OF(many));
    bench_heads(bench, " 256", (struct head_layout){{0, 8}, {0, 2}, 4, 256, 0}, few, COUNT_OF(few));
    bench_heads(bench, " 192/128", (struct head_layout){{0, 16}, {0, 2}, 8, 192, 64}, few, COUNT_OF(few));
    bench_heads(bench, " 512", (struct head_layout){{0, 8}, {0, 1}, 8, 512, 0}, few, COUNT_OF(few));
}
