/* Times each operation of the CUDA back end on Llama-3.1-8B's shapes in bfloat16, against the copy bandwidth
 * and the matrix rate that it first measures on the same GPU. Inputs are random, and repeats rotate over
 * several layers so that they do not run from L2. Launches are eager, so a few microseconds is their cost.
 * A figure is printed, as a row of a Markdown table, only once its results have been checked.
 *
 *     gpu_kernels [--tiny]      --tiny only shows that the program runs
 *     gpu_kernels --layers [--tiny]     the table of layer_times.c instead
 *     gpu_kernels --count       prints how many GPUs are usable, and the name of the first */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "benchmarks/gpu/layer_bench.h"
#include "kernels/cuda/load.h"

static const struct sizes llama = {4096, 14336, 128256, 32, 8, 128, 8192, 256, 4096, LAYERS, 32};
static const struct sizes tiny = {64, 128, 256, 2, 1, 64, 32, 16, 32, 1, 1};

static void linear(const struct trial *trial, const struct batch *batch, int32_t layer)
{
    struct bench *bench = trial->bench;
    struct backend *backend = bench->backend;
    const struct weight *weight = bench->weights[trial->matrix][layer];
    if (trial->matrix == GATE_UP)
        backend->ops->gated_linear(backend, batch->row_count, bench->in, weight, bench->out);
    else
        backend->ops->linear(backend, batch->row_count, bench->in, weight, bench->out,
                             product_dtype(trial->matrix));
}

static void normalize(const struct trial *trial, const struct batch *batch, int32_t layer)
{
    (void)layer;
    struct bench *bench = trial->bench;
    bench->backend->ops->sum_and_normalize(
        bench->backend, batch->row_count, bench->partial, bench->residual,
        &(struct norm){.scale = bench->logits, .epsilon = 1e-5F, .width = bench->size.hidden}, bench->out);
}

static void rope(const struct trial *trial, const struct batch *batch, int32_t layer)
{
    struct bench *bench = trial->bench;
    const struct ops *ops = bench->backend->ops;
    if (layer == 0)
        ops->rope_rotations(bench->backend, batch, bench->size.head, bench->logits, 1, bench->rotations);
    ops->rope_and_store(bench->backend, batch, bench->attention, bench->rotations, bench->in, bench->pool,
                        layer);
}

static void attend(const struct trial *trial, const struct batch *batch, int32_t layer)
{
    struct bench *bench = trial->bench;
    bench->backend->ops->attention(bench->backend, batch, bench->attention, bench->in, bench->pool, layer,
                                   (struct attention_rule){.scale = 1 / sqrtf((float)bench->size.head)},
                                   bench->out);
}

static void sample(const struct trial *trial, const struct batch *batch, int32_t layer)
{
    (void)layer;
    trial->bench->backend->ops->sample(trial->bench->backend, batch, trial->bench->logits);
}

static void repeat_trial(void *context, const struct batch *batch)
{
    const struct trial *trial = context;
    for (int32_t i = 0; i < trial->bench->size.repeats; i++)
        trial->operation(trial, batch, i % trial->bench->size.layers);
}

/* Lets the back end time its candidates for each linear layer, as it does for a model. */
static void warm_up(void *context, const struct batch *batch)
{
    for (enum matrix matrix = 0; matrix < MATRIX_COUNT; matrix++) {
        struct batch part = {.row_count = matrix == HEAD ? batch->draw_count : batch->row_count};
        linear(&(struct trial){.bench = context, .matrix = matrix}, &part, 0);
    }
}

/* What RoPE has stored is checked by the attention that reads it. */
static void check_values(const struct trial *trial, const struct batch *batch, const struct sample *samples)
{
    if (trial->operation == linear)
        values_check_product(trial, batch);
    else if (trial->operation == normalize)
        values_check_norm(trial, batch);
    else if (trial->operation == attend)
        values_check_attention(trial, batch);
    else if (trial->operation == sample)
        values_check_draws(trial, batch, samples);
}

/* Seconds for one operation: the best of three steps, after one that loads the kernels. */
static double run_trial(struct trial trial, int32_t first_page)
{
    struct backend *backend = trial.bench->backend;
    int32_t run_pages = DIVIDE_UP(trial.context, KV_PAGE_TOKENS);
    size_t rows = (size_t)trial.runs * (size_t)trial.rows;
    int32_t *positions = memory_new(rows, sizeof *positions);
    int32_t *kv_rows = memory_new(rows, sizeof *kv_rows);
    int32_t *pages = memory_new((size_t)trial.runs * (size_t)run_pages, sizeof *pages);
    struct batch_run *runs = memory_new((size_t)trial.runs, sizeof *runs);
    struct batch_draw *draws = memory_new((size_t)trial.runs, sizeof *draws);
    struct sample *samples = memory_new((size_t)trial.runs, sizeof *samples);
    for (int32_t i = 0; i < trial.runs * run_pages; i++)
        pages[i] = first_page + i;
    for (int32_t i = 0; i < trial.runs; i++) {
        runs[i] = (struct batch_run){i * trial.rows, trial.rows, trial.context - trial.rows, i * run_pages};
        draws[i] = (struct batch_draw){.sampling = trial.sampling, .slot = i, .position = i};
    }
    for (int32_t row = 0; row < (int32_t)rows; row++) {
        const struct batch_run *run = &runs[row / trial.rows];
        positions[row] = run->first_position + row % trial.rows;
        kv_rows[row] = (first_page + run->first_page) * KV_PAGE_TOKENS + positions[row];
    }
    struct batch batch = {
        (int32_t)rows, trial.runs, trial.runs * run_pages, trial.runs, positions, positions, kv_rows, runs,
        pages,         positions,  .draws = draws};

    double best = INFINITY;
    for (int step = 0; step < 4; step++) {
        struct error error;
        double started = clock_seconds();
        backend->ops->submit(backend, &batch, repeat_trial, &trial);
        require(backend->ops->collect(backend, true, samples, &error) == STEP_DONE, error.message);
        best = step == 0 ? best : fmin(best, clock_seconds() - started);
    }
    check_values(&trial, &batch, samples);
    free(positions), free(kv_rows), free(pages), free(runs), free(draws), free(samples);
    return best / trial.bench->size.repeats;
}

/* `bytes` and `operations` are the fewest that the work needs. */
static void report(const char *name, struct trial trial, double bytes, double operations)
{
    double seconds = run_trial(trial, 0);
    printf("| %-17s | %4d | %4d | %4d | %8.1f | %5.0f | %3.0f%% | %5.1f | %3.0f%% |\n", name, trial.runs,
           trial.rows, trial.context, seconds * 1e6, bytes / seconds * 1e-9,
           100 * bytes / seconds / trial.bench->bandwidth, operations / seconds * 1e-12,
           100 * operations / seconds / trial.bench->rate);
}

static void *random_array(struct bench *bench, size_t count, enum dtype dtype)
{
    struct backend *backend = bench->backend;
    size_t size = dtype_size(dtype);
    char *device = backend->ops->allocate(backend, count * size);
    require(device, "the GPU has too little free memory");
    size_t piece = MIN(count, (size_t)RANDOM_VALUES);
    void *values = memory_new(piece, size);
    dtype_convert(values, dtype, bench->random, DTYPE_FLOAT32, piece);
    for (size_t done = 0; done < count; done += piece)
        backend->ops->upload(backend, device + done * size, values, MIN(count - done, piece) * size);
    free(values);
    return device;
}

static struct weight *random_weight(struct bench *bench, struct weight_shape shape)
{
    struct weight *weight = bench->backend->ops->weight_create(bench->backend, shape);
    require(weight, "the GPU has too little free memory");
    int32_t piece = RANDOM_VALUES / shape.inputs;
    for (int32_t first = 0; first < shape.outputs; first += piece)
        bench->backend->ops->weight_write(bench->backend, weight,
                                          (struct range){first, MIN(piece, shape.outputs - first)},
                                          bench->random, DTYPE_FLOAT32);
    return weight;
}

static int32_t qkv_outputs(struct sizes size)
{
    return (size.queries + 2 * size.kv) * size.head;
}

static void allocate(struct bench *bench)
{
    struct sizes size = bench->size;
    bench->random = memory_new(RANDOM_VALUES, sizeof *bench->random);
    for (size_t i = 0; i < RANDOM_VALUES; i++)
        bench->random[i] = (float)(random_at(0, i) >> 40) * 0x1p-22F - 2;
    const struct weight_shape shapes[MATRIX_COUNT] = {
        [QKV] = {.outputs = qkv_outputs(size), .inputs = size.hidden},
        [OUTPUT] = {.outputs = size.hidden, .inputs = size.queries * size.head},
        [GATE_UP] = {.outputs = 2 * size.mlp, .inputs = size.hidden, .gated = true},
        [DOWN] = {.outputs = size.hidden, .inputs = size.mlp},
        [HEAD] = {.outputs = size.vocabulary, .inputs = size.hidden},
        [SQUARE] = {.outputs = size.rows, .inputs = size.rows},
    };
    memcpy(bench->shapes, shapes, sizeof shapes);
    for (enum matrix matrix = 0; matrix < MATRIX_COUNT; matrix++) {
        for (int32_t layer = 0; layer < size.layers; layer++)
            bench->weights[matrix][layer] = layer > 0 && matrix >= HEAD
                                                ? bench->weights[matrix][0]
                                                : random_weight(bench, shapes[matrix]);
    }
    size_t rows = (size_t)size.rows;
    size_t widest = (size_t)MAX(size.mlp, qkv_outputs(size));
    size_t logits = (size_t)size.slots * (size_t)size.vocabulary;
    bench->in = random_array(bench, rows * widest, DTYPE_BFLOAT16);
    bench->out = random_array(bench, MAX(rows * widest, 2 * logits), DTYPE_BFLOAT16);
    bench->partial = random_array(bench, rows * size.hidden, DTYPE_FLOAT32);
    bench->residual = random_array(bench, rows * size.hidden, DTYPE_FLOAT32);
    bench->rotations = random_array(bench, rows * size.head, DTYPE_FLOAT32);
    bench->logits = random_array(bench, logits, DTYPE_FLOAT32);
}

static void fill_pool(struct bench *bench)
{
    struct sizes size = bench->size;
    int32_t run_pages = size.context / KV_PAGE_TOKENS;
    int32_t pages = size.slots / 4 * run_pages;
    bench->pool =
        bench->backend->ops->kv_pool_create(bench->backend, &bench->shape.heads, size.layers, pages);
    require(bench->pool, "the GPU has too little free memory");
    for (int32_t page = 0; page < pages; page += run_pages)
        run_trial((struct trial){bench, rope, 1, size.context, .context = size.context}, page);
}

static void report_linears(struct bench *bench)
{
    static const char *const names[] = {"qkv", "attention output", "gate and up", "down", "output head"};
    const int32_t counts[] = {1, 8, bench->size.slots, bench->size.rows};
    for (enum matrix matrix = 0; matrix < SQUARE; matrix++) {
        double weights = (double)bench->shapes[matrix].outputs * bench->shapes[matrix].inputs;
        for (size_t i = 0; i < COUNT_OF(counts) - (matrix == HEAD); i++)
            report(names[matrix], (struct trial){bench, linear, 1, counts[i], counts[i], .matrix = matrix},
                   2 * weights, 2 * weights * counts[i]);
    }
}

/* baseline.py times PyTorch's attention on the same shapes. */
static void report_attention(struct bench *bench)
{
    struct sizes size = bench->size;
    int32_t brief = MAX(size.context / 32, KV_PAGE_TOKENS / 2);
    const struct trial trials[] = {{bench, attend, 1, 1, .context = size.context},
                                   {bench, attend, size.slots / 4, 1, .context = size.context},
                                   {bench, attend,
                                    MIN(size.slots, size.slots / 4 * size.context / (2 * brief)), 1,
                                    .context = 2 * brief},
                                   {bench, attend, 1, size.context, .context = size.context},
                                   {bench, attend, size.rows / brief, brief, .context = brief}};
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        struct trial trial = trials[i];
        double pairs = (double)trial.runs * trial.rows * (trial.context - (trial.rows - 1) / 2.0);
        double vectors = (double)trial.runs * (trial.context * size.kv + trial.rows * size.queries);
        report(trial.rows == 1 ? "decode attention" : "prefill attention", trial, 4 * vectors * size.head,
               4 * pairs * size.queries * size.head);
    }
}

static void report_the_rest(struct bench *bench)
{
    static const struct {
        const char *name;
        struct sampling sampling;
    } draws[] = {
        {"greedy draw", {.key = 1, .top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS}},
        {"top-p draw", {.key = 1, .temperature = 0.6F, .top_p = 0.9F, .logprobs = SAMPLING_NO_LOGPROBS}},
        {"top-k, 5 logprobs", {.key = 1, .temperature = 1, .top_p = 1, .top_k = 50, .logprobs = 5}}};
    struct sizes size = bench->size;
    double rows = size.context;
    report("residual and norm", (struct trial){bench, normalize, 1, size.context, .context = size.context},
           14 * rows * size.hidden, 0);
    report("RoPE and KV write", (struct trial){bench, rope, 1, size.context, .context = size.context},
           4 * rows * qkv_outputs(size), 0);
    for (size_t i = 0; i < 2 * COUNT_OF(draws); i++) {
        int32_t runs = i % 2 ? size.slots : 1;
        report(draws[i / 2].name,
               (struct trial){bench, sample, runs, 1, 1, .sampling = draws[i / 2].sampling},
               4.0 * runs * size.vocabulary, 0);
    }
}

static void report_all(const struct cuda_plugin *plugin, struct sizes size)
{
    struct bench bench = {.size = size};
    struct collectives alone = collectives_alone();
    bench.options =
        (struct backend_options){.collectives = &alone,
                                 .checkpoint_dtype = DTYPE_BFLOAT16,
                                 .compute = {.enforce_eager = true, .gpu_memory_utilization = 0.9},
                                 .max_rows = size.rows,
                                 .max_slots = size.slots,
                                 .max_context = size.context,
                                 .max_hidden_size = size.hidden,
                                 .max_linear_inputs = size.mlp,
                                 .max_linear_outputs = 2 * size.mlp,
                                 .vocabulary = &(struct range){0, size.vocabulary}};
    struct error error;
    bench.backend = plugin->create(&bench.options, &error);
    require(bench.backend, error.message);
    bench.shape.heads =
        (struct head_layout){{0, size.queries}, {0, size.kv}, size.queries / size.kv, size.head, 0};
    bench.attention = bench.backend->ops->attention_kind_create(bench.backend, bench.shape);
    require(bench.attention, "the GPU has too little free memory");
    allocate(&bench);
    require(bench.backend->ops->prepare(bench.backend, warm_up, &bench, &error), error.message);
    fill_pool(&bench);
    values_start(&bench);

    bench.bandwidth =
        plugin->copy_bandwidth(bench.backend, bench.out, bench.in, (size_t)2 * size.rows * size.mlp);
    bench.rate = 2 * pow(size.rows, 3) /
                 run_trial((struct trial){&bench, linear, 1, size.rows, size.rows, .matrix = SQUARE}, 0);
    printf("A copy moves %.0f GB/s, and a square product runs at %.0f TFLOP/s.\n\n", bench.bandwidth * 1e-9,
           bench.rate * 1e-12);
    puts("| Kernel | Runs | Rows | Context | Microseconds | GB/s | Of a copy | TFLOP/s | Of that product |\n"
         "|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    report_linears(&bench);
    report_the_rest(&bench);
    report_attention(&bench);
    bench.backend->ops->destroy(bench.backend);
    bench.reference->ops->destroy(bench.reference);
    free(bench.random);
}

int main(int count, char **arguments)
{
    bool only_count = count == 2 && strcmp(arguments[1], "--count") == 0;
    bool times_layers = count > 1 && strcmp(arguments[1], "--layers") == 0;
    bool is_tiny = strcmp(arguments[count - 1], "--tiny") == 0;
    require(count == 1 + only_count + times_layers + is_tiny, "the options are --layers, --tiny and --count");
    struct error error;
    const struct cuda_plugin *plugin = cuda_plugin_load(&error);
    struct cuda_devices gpus;
    require(plugin && (only_count ? plugin->probe(&gpus, &error) : plugin->count(&error) > 0), error.message);
    if (only_count)
        printf("%d x %s\n", gpus.count, gpus.names[0]);
    else if (times_layers)
        layer_report_all(plugin, is_tiny);
    else
        report_all(plugin, is_tiny ? tiny : llama);
    return EXIT_SUCCESS;
}
