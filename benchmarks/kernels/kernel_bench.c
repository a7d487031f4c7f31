/* The CPU kernels, mostly at SmolLM2-360M's shapes, each beside the machine's limits as measured in the same
 * run.
 *
 *   kernel_bench [WORD [avx2]]   the table, or its rows that contain WORD; with the AVX2 kernels
 *   kernel_bench limits          the limits alone, as JSON */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "benchmarks/kernels/bench.h"
#include "kernels/check/random_codes.h"
#include "kernels/cpu/cpu.h"
#include "shard/serve/cores.h"

enum {
    MLP = 2560,
    VOCABULARY = 151936, /* Qwen's, the largest in common use */
};

#define SECONDS_PER_ROW 0.5

void bench_report(struct bench *bench, const char *name, forward_function forward, double bytes,
                  double operations, double peak)
{
    if (!strstr(name, bench->filter))
        return;
    double seconds = INFINITY;
    double end = clock_seconds() + SECONDS_PER_ROW;
    for (int tries = 0; tries < 5 || clock_seconds() < end; tries++) {
        bench->layer = (bench->layer + 1) % BENCH_LAYERS;
        double start = clock_seconds();
        bench->backend->ops->submit(bench->backend, &bench->batch, forward, bench);
        seconds = fmin(seconds, clock_seconds() - start);
    }
    double gbps = bytes / seconds * 1e-9;
    double gops = operations / seconds * 1e-9;
    printf("| %-44s | %8.0f | %5.1f | %3.0f%% | %7.1f | %3.0f%% |\n", name, seconds * 1e6, gbps,
           100 * gbps / bench->limits.read_gbps, gops, peak > 0 ? 100 * gops / peak : 0);
}

static void multiply(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    struct weight *const *weights = bench->detail;
    bench->backend->ops->gated_linear(bench->backend, batch->row_count, bench->in, weights[bench->layer],
                                      bench->out);
}

static void write_codes(const struct bench *bench, struct weight *weight, struct weight_shape shape)
{
    /* Any bits serve as integer codes and zeros. */
    struct weight_codes codes = {(const uint8_t *)bench->in, bench->in, (const uint8_t *)bench->in};
    if (random_codes_cover(shape.format)) {
        size_t count = (size_t)shape.outputs * (size_t)shape.inputs;
        uint8_t *bytes = (uint8_t *)(bench->out + count / 2);
        random_codes_fill(shape.format, (size_t)shape.outputs, shape.inputs, shape.scale_span, 1, 0, bytes,
                          bench->out, bytes + count);
        codes = (struct weight_codes){bytes, bench->out, bytes + count};
    }
    bench->backend->ops->weight_write_codes(bench->backend, weight, (struct range){0, shape.outputs}, &codes);
}

struct weight *bench_weight(const struct bench *bench, struct weight_shape shape)
{
    struct weight *weight = bench->backend->ops->weight_create(bench->backend, shape);
    CHECK(weight);
    if (shape.scale_span)
        write_codes(bench, weight, shape);
    else
        bench->backend->ops->weight_write(bench->backend, weight, (struct range){0, shape.outputs}, bench->in,
                                          DTYPE_FLOAT32);
    return weight;
}

double bench_product_peak(const struct bench *bench, enum weight_format format)
{
    const struct limits *limits = &bench->limits;
    if (format == WEIGHT_FLOAT)
        return MAX(limits->float32_gflops, limits->bfloat16_gflops);
    return quantize_has_fp8_codes(format) ? limits->float32_gflops : limits->int8_gops;
}

static void bench_products(struct bench *bench, enum weight_format format, int32_t scale_span)
{
    static const char *const names[] = {"bfloat16", "int8", "int4", "fp8", "mxfp4", "nvfp4", "nf4", "mxfp8"};
    static const int32_t row_counts[] = {1, 4, 32, BENCH_MAX_ROWS};
    struct weight_shape shape = {2 * MLP, BENCH_HIDDEN, true, .format = format, .scale_span = scale_span};
    char names_of_rows[COUNT_OF(row_counts)][64];
    bool is_wanted = false;
    struct weight *weights[BENCH_LAYERS];
    bench->detail = (void *)weights;
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        snprintf(names_of_rows[i], sizeof *names_of_rows, "gate and up, %s%s, %d rows",
                 scale_span ? "coded " : "", names[format], row_counts[i]);
        is_wanted |= strstr(names_of_rows[i], bench->filter) != NULL;
    }
    for (int layer = 0; is_wanted && layer < BENCH_LAYERS; layer++)
        weights[layer] = bench_weight(bench, shape);
    double values = 2.0 * MLP * BENCH_HIDDEN;
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        bench->batch = (struct batch){.row_count = row_counts[i]};
        bench_report(bench, names_of_rows[i], multiply, (double)weight_shape_bytes(shape, DTYPE_BFLOAT16),
                     2 * values * row_counts[i], bench_product_peak(bench, format));
    }
    bench->detail = NULL;
}

static void sample(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    bench->backend->ops->sample(bench->backend, batch, bench->in);
}

static void bench_sampling(struct bench *bench)
{
    static const struct {
        const char *name;
        struct batch_draw draw;
    } cases[] = {
        {"sample 151,936, greedy", {{.key = 1, .top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS}, .position = 1}},
        {"sample 151,936, temperature 1",
         {{.key = 1, .temperature = 1, .top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS}, .position = 1}},
        {"sample 151,936, top-k 50",
         {{.key = 1, .temperature = 1, .top_p = 1, .top_k = 50, .logprobs = SAMPLING_NO_LOGPROBS},
          .position = 1}},
        {"sample 151,936, top-p 0.9",
         {{.key = 1, .temperature = 1, .top_p = 0.9F, .logprobs = SAMPLING_NO_LOGPROBS}, .position = 1}},
        {"sample 151,936, greedy, 20 logprobs", {{.key = 1, .top_p = 1, .logprobs = 20}, .position = 1}},
    };
    /* A bell curve with a few large outliers, like a model's logits. */
    for (size_t i = 0; i < VOCABULARY; i++)
        bench->in[i] =
            3 * (bench->in[i] + bench->in[VOCABULARY + i] + bench->in[(size_t)2 * VOCABULARY + i]) +
            (i % 9973 == 0 ? 15.0F : 0);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        bench->batch = (struct batch){.draw_count = 1, .draws = &cases[i].draw};
        bench_report(bench, cases[i].name, sample, sizeof(float) * VOCABULARY, 0, 0);
    }
}

int main(int count, char **arguments)
{
    struct collectives alone = collectives_alone();
    int32_t threads = cores_claim(&alone, 0);
    struct bench bench = {.limits = limits_measure(threads), .filter = count > 1 ? arguments[1] : ""};
    const struct limits *limits = &bench.limits;
    printf("{\"threads\": %d, \"read_gbps\": %.1f, \"float32_gflops\": %.1f, \"bfloat16_gflops\": %.1f, "
           "\"int16_gops\": %.1f, \"int8_gops\": %.1f}\n",
           threads, limits->read_gbps, limits->float32_gflops, limits->bfloat16_gflops, limits->int16_gops,
           limits->int8_gops);
    if (strcmp(bench.filter, "limits") == 0)
        return EXIT_SUCCESS;

    struct error error;
    bench.backend = cpu_backend_create(
        &(struct backend_options){.collectives = &alone,
                                  .checkpoint_dtype = DTYPE_BFLOAT16,
                                  .quantized = true,
                                  .threads = threads,
                                  .max_rows = BENCH_MAX_ROWS,
                                  .max_slots = BENCH_MAX_RUNS,
                                  .max_context = BENCH_CONTEXT,
                                  .max_hidden_size = BENCH_HIDDEN,
                                  .max_linear_inputs = MLP,
                                  .max_linear_outputs = 2 * MLP,
                                  .mixtures = bench_mixture_limits,
                                  .vocabulary = &(struct range){0, VOCABULARY}},
        count > 2 && strcmp(arguments[2], "avx2") == 0 ? CPU_KERNELS_AVX2 : CPU_KERNELS_AUTO, &error);
    CHECK(bench.backend);
    size_t values = BENCH_VALUES;
    bench.in = bench.backend->ops->allocate(bench.backend, values * sizeof(float));
    bench.out = bench.backend->ops->allocate(bench.backend, values * sizeof(float));
    CHECK(bench.in && bench.out);
    for (size_t i = 0; i < values; i++)
        bench.in[i] = (float)(random_at(0, i) >> 40) * 0x1p-23F - 1;
    for (int32_t i = 0; i < BENCH_CONTEXT; i++)
        bench.counting[i] = i;

    printf("\n| Kernel (%s) | us | GB/s | of limit | GFLOP/s | of limit |\n|---|--:|--:|--:|--:|--:|\n",
           bench.backend->description);
    bench_products(&bench, WEIGHT_FLOAT, 0);
    if (bench.backend->takes_integer_weights) {
        bench_products(&bench, WEIGHT_INT8, 0);
        bench_products(&bench, WEIGHT_INT4, 0);
    }
    bench_products(&bench, WEIGHT_INT4, 128);
    bench_products(&bench, WEIGHT_FP8, BENCH_HIDDEN);
    bench_products(&bench, WEIGHT_MXFP4, 32);
    bench_products(&bench, WEIGHT_NVFP4, 16);
    bench_products(&bench, WEIGHT_NF4, 64);
    bench_products(&bench, WEIGHT_MXFP8, 32);
    bench_mixtures(&bench);
    bench_attention(&bench);
    bench_latent(&bench);
    bench_sparse(&bench);
    bench_recurrence(&bench);
    bench_rows(&bench);
    bench_sampling(&bench);
    bench.backend->ops->destroy(bench.backend);
    return EXIT_SUCCESS;
}
