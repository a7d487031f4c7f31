/* Latent attention with one eighth of DeepSeek-V3's heads. The operations counted are those of the absorbed
 * form, in which every head reads whole latent vectors. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"

static const struct latent_shape shape = {16, 1536, 512, 64, 128, 128, .adjacent_pairs = true};

struct latent_case {
    struct latent *latent;
    struct latent_layer layers[BENCH_LAYERS];
    float *spoiled; /* the input that an operation may change */
};

static void store(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct latent_case *own = bench->detail;
    bench->backend->ops->latent_store(bench->backend, batch, own->latent, &own->layers[bench->layer],
                                      own->spoiled, bench->out);
}

static void attend(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct latent_case *own = bench->detail;
    bench->backend->ops->latent_attention(bench->backend, batch, own->latent, &own->layers[bench->layer],
                                          own->spoiled, bench->out);
}

static struct weight_shape expansion_shape(void)
{
    return (struct weight_shape){shape.heads * (shape.unrotated + shape.value_size), shape.rank,
                                 .read_by_heads = true};
}

/* Makes the layers and fills their cache, if the filter wants the row and that has not been done. */
static bool prepare_for(struct bench *bench, const char *name)
{
    const struct ops *ops = bench->backend->ops;
    struct latent_case *own = bench->detail;
    if (!strstr(name, bench->filter) || own->latent)
        return own->latent;
    struct head_layout heads = latent_cached_heads(&shape);
    struct kv_pool *pool =
        ops->kv_pool_create(bench->backend, &heads, BENCH_LAYERS, BENCH_CONTEXT / KV_PAGE_TOKENS);
    own->latent = ops->latent_create(bench->backend, shape);
    own->spoiled = ops->allocate(bench->backend, sizeof(float) * BENCH_VALUES);
    CHECK(pool && own->latent && own->spoiled);
    memcpy(own->spoiled, bench->in, sizeof(float) * BENCH_VALUES);
    for (int32_t layer = 0; layer < BENCH_LAYERS; layer++) {
        own->layers[layer] = (struct latent_layer){.query_scale = bench->in,
                                                   .latent_scale = bench->in,
                                                   .epsilon = 1e-6F,
                                                   .score_scale = 0.01F,
                                                   .expansion = bench_weight(bench, expansion_shape()),
                                                   .rotations = bench->in,
                                                   .pool = pool,
                                                   .layer = layer};
        for (int32_t first = 0; first < BENCH_CONTEXT; first += BENCH_MAX_ROWS) {
            struct batch batch = {.row_count = BENCH_MAX_ROWS, .kv_rows = bench->counting + first};
            ops->latent_store(bench->backend, &batch, own->latent, &own->layers[layer], own->spoiled,
                              bench->out);
        }
    }
    return true;
}

static void bench_size(struct bench *bench, struct attention_size size)
{
    char name[64];
    snprintf(name, sizeof name, "latent attention, %d x %d rows, %d tokens", size.runs, size.rows,
             size.length);
    if (!prepare_for(bench, name))
        return;
    struct batch_run runs[BENCH_MAX_RUNS];
    bench->batch = bench_attention_batch(bench, size, runs);
    struct weight_shape expansion = expansion_shape();
    double per_row = (size.length - (size.rows - 1) / 2.0) * shape.heads * (2 * shape.rank + shape.rotated) +
                     (double)expansion.outputs * expansion.inputs;
    bench_report(bench, name, attend,
                 2.0 * size.runs * size.length * (shape.rank + shape.rotated) +
                     (double)weight_shape_bytes(expansion, DTYPE_BFLOAT16),
                 2 * per_row * bench->batch.row_count, bench->limits.float32_gflops);
}

void bench_latent(struct bench *bench)
{
    static const struct attention_size sizes[] = {{1, 1, 8000}, {32, 1, 192}, {1, 512, 512}, {1, 512, 2000}};
    static const char storing[] = "latent store, 512 rows";
    struct latent_case own = {0};
    bench->detail = &own;
    if (prepare_for(bench, storing)) {
        bench->batch = (struct batch){.row_count = BENCH_MAX_ROWS, .kv_rows = bench->counting};
        bench_report(bench, storing, store,
                     (double)sizeof(float) * BENCH_MAX_ROWS * latent_compressed_width(&shape), 0, 0);
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        bench_size(bench, sizes[i]);
    bench->batch = (struct batch){0};
    bench->detail = NULL;
}
