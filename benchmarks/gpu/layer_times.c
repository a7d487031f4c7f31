/* Times the operations of hybrid and sparse models at their real sizes in bfloat16, against the copy
 * bandwidth of the same GPU. Launches are eager, as in kernel_times.c. A figure is printed only if some rows
 * of the result equal those of the scalar reference. */
#include <math.h>

#include "base/clock.h"
#include "base/memory.h"
#include "benchmarks/gpu/layer_bench.h"
#include "kernels/cpu/cpu.h"

enum {
    REPEATS = 32,
    COPIED_BYTES = 256 << 20,
};

/* Of the difference's norm, against the results': eight roundings to bfloat16. */
static const double TOLERANCE = 0x1p-5;

static const struct layer_step recurrent_steps[] = {{1, 1, 1},       {32, 1, 1},     {256, 1, 1},
                                                    {1, 8192, 8192}, {32, 256, 256}, {0}};
static const struct layer_step mixture_steps[] = {{1, 1, 1}, {64, 1, 1}, {1, 4096, 4096}, {0}};
static const struct layer_step attention_steps[] = {{1, 1, 4096}, {64, 1, 4096}, {1, 4096, 4096}, {0}};
static const struct layer_step latent_steps[] = {{1, 1, 4096},   {64, 1, 4096},   {1, 128, 4096},
                                                 {1, 256, 4096}, {1, 4096, 4096}, {0}};
static const struct layer_step sparse_steps[] = {{1, 1, 4096},   {1, 1, 65536},    {64, 1, 4096},
                                                 {64, 1, 32768}, {1, 4096, 32768}, {0}};
static const struct layer_step image_steps[] = {
    {4, 2 * INPUT_PERIOD, 2 * INPUT_PERIOD}, {1, 32 * INPUT_PERIOD, 32 * INPUT_PERIOD}, {0}};
static const struct layer_step row_steps[] = {{1, 8192, 8192}, {0}};

static const float PRESENT[1];

#define HEADS(queries, kv, size, shortfall) \
    .attention.heads = {{0, queries}, {0, kv}, (queries) / (kv), size, shortfall}
#define V3_2 .sparse = {16, 576, 512, 0, 1, 2048, 64, .index_size = 128}
#define LATENT_HEADS(heads) .latent_attention = {heads, 0, 512, 64, 128, 128, true}

static const struct layer_case cases[] = {
    {"DeltaNet of Qwen3-Next", &work_recurrence, recurrent_steps,
     .recurrence = {RECURRENCE_DELTA, 16, 2, 128, 128, 4}},
    {"Mamba-2 of Nemotron 3 Super", &work_recurrence, recurrent_steps,
     .recurrence = {RECURRENCE_MAMBA, 8, 16, 128, 64, 4}},
    {"latent experts of Nemotron 3 Super, a quarter", &work_mixture, mixture_steps,
     .routing = {512, 22, 672, true, SCORING_SIGMOID,
                 .function = {EXPERT_PLAIN, .activation = ACTIVATION_RELU_SQUARED}, .rank_biases = PRESENT},
     512, 4096, 1024},
    {"experts of gpt-oss-120b, a quarter", &work_mixture, mixture_steps,
     .routing = {128, 4, 704, true, .function = {EXPERT_CLAMPED_PAIRS, .limit = 7, .steepness = 1.702F},
                 .up_biases = PRESENT, .down_biases = PRESENT},
     128, 2880, 2880},
    {"80 whole experts of 160, in groups", &work_mixture, mixture_steps,
     .routing = {160, 8, 768, true, SCORING_SIGMOID, 8, 4, .rank_biases = PRESENT}, 80, 2048, 2048},
    {"experts of Llama 4 Scout, an eighth", &work_mixture, mixture_steps,
     .routing = {16, 1, 1024, false, SCORING_SIGMOID, .scales_input = true}, 16, 5120, 5120},
    {"attention, 192 with 128", &work_attention, attention_steps, HEADS(64, 4, 192, 64)},
    {"attention, 192 with 128, sinks, a window of 128", &work_attention, attention_steps,
     HEADS(64, 8, 192, 64), .attention.has_sinks = true, .attention.has_windows = true, .window = 128},
    {"attention, 512", &work_attention, attention_steps, HEADS(32, 4, 512, 0)},
    {"attention, 128 in FP8", &work_attention, attention_steps, HEADS(32, 8, 128, 0), .fp8_kv = true},
    {"latent attention, 16 heads", &work_latent, latent_steps, LATENT_HEADS(16)},
    {"latent attention, 16 heads in FP8", &work_latent, attention_steps, LATENT_HEADS(16), .fp8_kv = true},
    {"latent attention, 64 heads", &work_latent, attention_steps, LATENT_HEADS(64)},
    {"the indexer of DeepSeek-V3.2", &work_selection, sparse_steps, V3_2},
    {"the indexer of DeepSeek-V3.2 in FP8", &work_selection, attention_steps, V3_2, .fp8_kv = true},
    {"sparse attention of DeepSeek-V3.2, 16 heads", &work_sparse_attention, sparse_steps, V3_2},
    {"sparse attention of DeepSeek-V3.2 in FP8", &work_sparse_attention, attention_steps, V3_2,
     .fp8_kv = true},
    {"compressed attention of DeepSeek-V4, 32 heads", &work_sparse_attention, attention_steps,
     .sparse = {32, 512, 512, 128, 4, .most_selected = 512}},
    {"compression of four tokens", &work_compression, row_steps, .sparse = {1, 512, 512, .period = 4}},
    {"norms and RoPE of 16 heads of 512", &work_change_heads, row_steps, .sparse = {16, .size = 512}},
    {"GLM-5's products by head, into the latent vector", &work_head_product, mixture_steps,
     .product = {NULL, 8, 448, {0, 192}, 512, true}},
    {"GLM-5's products by head, out of it", &work_head_product, mixture_steps,
     .product = {NULL, 8, 448, {192, 256}, 512, false}},
    {"hyper-connections", &work_streams, mixture_steps, .hidden = 4096},
    {"a tower's attention, 64", &work_whole_attention, image_steps, HEADS(16, 16, 64, 0)},
    {"a tower's attention, 72", &work_whole_attention, image_steps, HEADS(16, 16, 72, 0)},
    {"a tower's RoPE", &work_rotate_heads, row_steps, HEADS(16, 16, 72, 0)},
    {"norms across heads", &work_across_heads, row_steps, HEADS(48, 8, 128, 0)},
    {"query temperature", &work_scale_queries, row_steps, HEADS(40, 8, 128, 0)},
    {"sigmoid gate", &work_gate_rows, row_steps, .hidden = 8192},
    {"norm into a sum", &work_normalize_rows, row_steps, .hidden = 2816},
    {"added image rows", &work_add_supplied, row_steps, .hidden = 4096},
    {"copied states or image rows", &work_copy, row_steps, .hidden = 4096},
};

/* Keeps what selects a kernel. */
static struct layer_case shrunk(struct layer_case tried)
{
    struct head_layout *heads = &tried.attention.heads;
    heads->kv.count = MIN(heads->kv.count, 1);
    heads->queries.count = heads->group_size = MIN(heads->group_size, 2);
    tried.latent_attention.heads = MIN(tried.latent_attention.heads, 2);
    tried.sparse.heads = MIN(tried.sparse.heads, 2);
    tried.sparse.most_selected = MIN(tried.sparse.most_selected, 4);
    tried.product.heads = MIN(tried.product.heads, 1);
    tried.recurrence.groups = MIN(tried.recurrence.groups, 1);
    tried.recurrence.group_heads = MIN(tried.recurrence.group_heads, 2);
    tried.held_experts = tried.held_experts * 16 / MAX(tried.routing.experts, 1);
    tried.routing.experts = MIN(tried.routing.experts, 16);
    tried.routing.per_token = MIN(tried.routing.per_token, 2);
    tried.routing.width = 32;
    tried.hidden = tried.latent = 64;
    return tried;
}

void layer_run_step(const struct layer_side *side, struct layer_step step, int32_t first_page,
                    forward_function forward, void *context)
{
    int32_t run_pages = DIVIDE_UP(step.context, KV_PAGE_TOKENS);
    struct batch batch = {step.runs * step.rows, step.runs, .page_count = step.runs * run_pages};
    size_t rows = (size_t)batch.row_count;
    int32_t *positions = memory_new(rows, sizeof *positions);
    int32_t *kv_rows = memory_new(rows, sizeof *kv_rows);
    int32_t *coordinates = memory_new(3 * rows, sizeof *coordinates);
    int32_t *pages = memory_new((size_t)batch.page_count, sizeof *pages);
    struct batch_run *runs = memory_new((size_t)step.runs, sizeof *runs);
    struct batch_state *states = memory_new((size_t)step.runs, sizeof *states);
    for (int32_t page = 0; page < batch.page_count; page++)
        pages[page] = first_page + page;
    for (int32_t run = 0, row = 0; run < step.runs; run++) {
        runs[run] = (struct batch_run){row, step.rows, step.context - step.rows, run * run_pages};
        states[run] = (struct batch_state){run, run, -1, 0};
        for (int32_t position = step.context - step.rows; position < step.context; position++, row++) {
            positions[row] = position;
            kv_rows[row] = (first_page + run * run_pages) * KV_PAGE_TOKENS + position;
            coordinates[3 * row + 1] = position / 64;
            coordinates[3 * row + 2] = position % 64;
        }
    }
    batch.tokens = batch.positions = positions;
    batch.kv_rows = kv_rows, batch.coordinates = coordinates, batch.pages = pages;
    batch.runs = runs, batch.states = states;
    struct error error;
    side->backend->ops->submit(side->backend, &batch, forward, context);
    require(side->backend->ops->collect(side->backend, true, NULL, &error) == STEP_DONE, error.message);
    free(positions), free(kv_rows), free(coordinates), free(pages), free(runs), free(states);
}

static void call_for_check(void *context, const struct batch *batch)
{
    const struct layer_side *side = context;
    for (int32_t i = 0; i < side->checked_calls; i++)
        side->tried.work->enqueue(side, batch, 0);
    if (side->tried.work->read_back)
        side->tried.work->read_back(side, batch, 0);
}

static void call_repeatedly(void *context, const struct batch *batch)
{
    const struct layer_side *side = context;
    for (int32_t i = 0; i < side->repeats; i++)
        side->tried.work->enqueue(side, batch, i % side->layers);
}

/* Makes the side's back end and inputs, and returns `rows` rows of its results from `first_row` on, as floats
 * that the caller frees. */
static float *start_side(struct layer_side *side, const struct cuda_plugin *plugin, struct collectives *alone,
                         struct range rows)
{
    static const struct range vocabulary = {0, 8};
    const struct layer_case *tried = &side->tried;
    struct backend_options options = {
        .collectives = alone,
        .checkpoint_dtype = DTYPE_BFLOAT16,
        .compute = {.enforce_eager = true,
                    .gpu_memory_utilization = 0.9,
                    .kv_cache_dtype = tried->fp8_kv ? KV_CACHE_FP8 : KV_CACHE_AUTO},
        .threads = 1,
        .max_rows = MAX(side->step.runs * side->step.rows, side->step.context),
        .max_slots = side->step.runs,
        .max_context = side->step.context,
        .max_hidden_size = MAX(tried->hidden, 64),
        .max_linear_inputs = MAX(tried->hidden, tried->routing.width),
        .max_linear_outputs = MAX(tried->hidden, 2 * tried->routing.width),
        .mixtures = mixture_limits_with((struct mixture_limits){0}, tried->routing),
        .vocabulary = &vocabulary,
        .whole_runs = {side->step.context, tried->attention.heads.head_size},
        .has_states = true,
        .has_coordinates = true};
    struct error error;
    side->backend = side->is_reference ? cpu_backend_create(&options, CPU_KERNELS_SCALAR, &error)
                                       : plugin->create(&options, &error);
    require(side->backend, error.message);
    side->layers = side->checked_calls = 1;
    tried->work->prepare(side);
    layer_run_step(side, side->step, 0, call_for_check, side);

    size_t row_bytes = (size_t)side->out_width * dtype_size(side->out_dtype);
    size_t count = (size_t)rows.count * (size_t)side->out_width;
    void *stored = memory_new((size_t)rows.count, row_bytes);
    float *results = memory_new(count, sizeof *results);
    side->backend->ops->download(side->backend, stored, (char *)side->out + rows.first * row_bytes,
                                 rows.count * row_bytes);
    dtype_convert(results, DTYPE_FLOAT32, stored, side->out_dtype, count);
    free(stored);
    return results;
}

static void require_right(const struct layer_case *tried, const float *found, const float *expected,
                          size_t count)
{
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        errors += pow(found[i] - expected[i], 2);
        squares += pow(expected[i], 2);
    }
    char message[200];
    snprintf(message, sizeof message, "%s is wrong: it differs from the scalar reference by %.2g of its norm",
             tried->name, sqrt(errors / squares));
    require(sqrt(errors) <= (tried->work->is_exact ? 0 : TOLERANCE) * sqrt(squares), message);
}

/* Seconds for one call: the best of three steps. The step that was checked has loaded the kernels. */
static double time_calls(struct layer_side *side)
{
    double best = INFINITY;
    for (int step = 0; step < MIN(side->repeats, 3); step++) {
        double started = clock_seconds();
        layer_run_step(side, side->step, 0, call_repeatedly, side);
        best = fmin(best, clock_seconds() - started);
    }
    return best / side->repeats;
}

static double copy_bandwidth(const struct cuda_plugin *plugin, struct backend *backend, size_t bytes)
{
    char *both = backend->ops->allocate(backend, 2 * bytes);
    require(both, "the GPU has too little free memory");
    return plugin->copy_bandwidth(backend, both, both + bytes, bytes);
}

static void report(const struct cuda_plugin *plugin, struct layer_side gpu)
{
    struct collectives alone = collectives_alone();
    struct layer_step step = gpu.step;
    int32_t rows = MIN(gpu.tried.work->checked_rows, step.rows);
    int32_t after = gpu.tried.work->builds_up ? step.rows - rows : 0;
    struct range checked = {step.runs * step.rows - after - rows, rows};
    struct layer_side reference = {
        gpu.tried, {1, rows, step.context - after}, .is_reference = true, .first_row = checked.first};
    float *found = start_side(&gpu, plugin, &alone, checked);
    float *expected = start_side(&reference, plugin, &alone, (struct range){0, rows});
    require_right(&gpu.tried, found, expected, (size_t)rows * (size_t)gpu.out_width);
    free(found), free(expected);
    reference.backend->ops->destroy(reference.backend);

    double seconds = time_calls(&gpu);
    double bandwidth = copy_bandwidth(plugin, gpu.backend, gpu.repeats > 1 ? COPIED_BYTES : KIB);
    printf("| %s | %d | %d | %d | %.1f | %.0f | %.0f%% | %.1f |\n", gpu.tried.name, step.runs, step.rows,
           step.context, seconds * 1e6, gpu.bytes / seconds * 1e-9, 100 * gpu.bytes / seconds / bandwidth,
           gpu.operations / seconds * 1e-12);
    gpu.backend->ops->destroy(gpu.backend);
}

void layer_report_all(const struct cuda_plugin *plugin, bool is_tiny)
{
    static const struct layer_step tiny_steps[] = {{2, 1, 20}, {1, 20, 20}, {0}};
    puts("| Work | Runs | Rows | Context | Microseconds | GB/s | Of a copy | TFLOP/s |\n"
         "|---|--:|--:|--:|--:|--:|--:|--:|");
    for (const struct layer_case *tried = cases; tried < cases + COUNT_OF(cases); tried++)
        for (const struct layer_step *step = is_tiny ? tiny_steps : tried->steps; step->runs > 0; step++)
            report(plugin, (struct layer_side){is_tiny ? shrunk(*tried) : *tried, *step,
                                               .repeats = is_tiny ? 1 : REPEATS});
}
