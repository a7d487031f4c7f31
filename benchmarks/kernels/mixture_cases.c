/* Mixtures of 128 experts, of which a row takes 8: with DeepSeek's routing in 16 bits, and with gpt-oss's
 * experts in MXFP4. Each turn has other inputs, and so reads other experts. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"

enum {
    EXPERTS = 128,
    PER_TOKEN = 8,
    WIDTH = 512,
};

const struct mixture_limits bench_mixture_limits = {EXPERTS, PER_TOKEN, 3 * WIDTH, 0};

static void mix(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    /* The router's own rows come first in `in`. */
    const float *in = bench->in + (size_t)(EXPERTS + bench->layer * BENCH_MAX_RUNS) * BENCH_HIDDEN;
    bench->backend->ops->run_mixture(
        bench->backend, batch->row_count, bench->detail,
        (struct mixture_rows){in, in, bench->out, BENCH_HIDDEN, .out_dtype = DTYPE_FLOAT32});
}

/* Scaled so that its logits saturate no sigmoid, which would make ties that favour the first experts. */
static struct weight *create_router(const struct bench *bench)
{
    struct weight *router = bench->backend->ops->weight_create(
        bench->backend, (struct weight_shape){.outputs = EXPERTS, .inputs = BENCH_HIDDEN});
    CHECK(router);
    for (size_t i = 0; i < (size_t)EXPERTS * BENCH_HIDDEN; i++)
        bench->out[i] = bench->in[i] / 16;
    bench->backend->ops->weight_write(bench->backend, router, (struct range){0, EXPERTS}, bench->out,
                                      DTYPE_FLOAT32);
    return router;
}

static void bench_kind(struct bench *bench, const char *label, struct expert_routing routing,
                       enum weight_format format)
{
    static const int32_t row_counts[] = {1, BENCH_MAX_RUNS, BENCH_MAX_ROWS};
    int32_t span = quantize_byte_scale_span(format);
    struct weight_shape up = {2 * WIDTH,        BENCH_HIDDEN,       routing.function.form == EXPERT_GATED,
                              .format = format, .scale_span = span, .experts = EXPERTS};
    struct weight_shape down = {BENCH_HIDDEN, WIDTH, .format = format, .scale_span = span,
                                .experts = EXPERTS};
    double expert_bytes =
        (double)(weight_shape_bytes(up, DTYPE_BFLOAT16) + weight_shape_bytes(down, DTYPE_BFLOAT16));
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        int32_t rows = row_counts[i];
        char name[64];
        snprintf(name, sizeof name, "experts, %s, %d row%s", label, rows, rows > 1 ? "s" : "");
        if (!strstr(name, bench->filter))
            continue;
        if (!bench->detail) {
            struct expert experts[EXPERTS];
            for (int expert = 0; expert < EXPERTS; expert++)
                experts[expert] = (struct expert){bench_weight(bench, up), bench_weight(bench, down)};
            bench->detail =
                bench->backend->ops->mixture_create(bench->backend, routing, create_router(bench), experts);
            CHECK(bench->detail);
        }
        /* As if every expert were as likely. */
        double experts_read = EXPERTS * (1 - pow(1 - (double)PER_TOKEN / EXPERTS, rows));
        bench->batch = (struct batch){.row_count = rows};
        bench_report(bench, name, mix, experts_read * expert_bytes,
                     2.0 * rows * PER_TOKEN * 3 * WIDTH * BENCH_HIDDEN, bench_product_peak(bench, format));
    }
    bench->batch = (struct batch){0};
    bench->detail = NULL;
}

void bench_mixtures(struct bench *bench)
{
    static const float even_biases[EXPERTS];
    bench_kind(bench, "bfloat16",
               (struct expert_routing){EXPERTS, PER_TOKEN, WIDTH, true, SCORING_SIGMOID, 8, 4,
                                       .rank_biases = even_biases},
               WEIGHT_FLOAT);
    bench_kind(bench, "coded mxfp4",
               (struct expert_routing){EXPERTS, PER_TOKEN, WIDTH, true,
                                       .function = {EXPERT_CLAMPED_PAIRS, .limit = 7, .steepness = 1.702F},
                                       .up_biases = bench->in, .down_biases = bench->in},
               WEIGHT_MXFP4);
}
