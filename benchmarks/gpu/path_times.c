/* Times each fast path of the CUDA back end beside the plainer variant that would replace it, on the shapes
 * of Llama-3.1-8B and of Qwen3-30B-A3B's experts. Steps run as a server's do: tuned, and in graphs where it
 * has them. A figure is printed, as a row of a Markdown table, only if both ways gave the same results.
 *
 *     gpu_paths [--tiny]                         --tiny only shows that the program runs
 *     mpirun -np N gpu_paths --sums [--tiny]     the sum and norm of a large step */
#include <math.h>

#include "base/memory.h"
#include "benchmarks/gpu/path_model.h"
#include "comm/host/group.h"
#include "kernels/cuda/load.h"
#include "kernels/cuda/scratch.h"

enum {
    MOST_STEPS = 5
};

/* Of the difference's norm, against the results'. Inputs that are rounded to FP8 cost about half of it. */
static const double TOLERANCE = 0.1;
/* Each of a stack's FP8 products rounds otherwise once one value differs. */
static const double FP8_STACK_TOLERANCE = 0.3;

static const struct path_sizes real = {4096,
                                       14336,
                                       LAYERS,
                                       4096,
                                       256,
                                       32768,
                                       {{0, 32}, {0, 8}, 4, 128, 0},
                                       2048,
                                       {128, 8, 768, .renormalize = true}};
static const struct path_sizes tiny = {
    64, 64, 1, 12, 1, 48, {{0, 1}, {0, 1}, 1, 64, 0}, 64, {2, 1, 32, .renormalize = true}};

struct step {
    int32_t runs, rows, context;
};

static const struct step product_steps[MOST_STEPS] = {
    {1, 1, 1}, {16, 1, 1}, {64, 1, 1}, {256, 1, 1}, {1, 4096, 4096}};
static const struct step expert_steps[MOST_STEPS] = {{16, 1, 1}, {256, 1, 1}, {1, 2048, 2048}};
/* baseline.py times PyTorch's attention on the same shapes. */
static const struct step attention_steps[MOST_STEPS] = {{1, 1, 32768}, {1, 30, 32768}, {8, 4, 4096}};
static const struct step small_steps[MOST_STEPS] = {{1, 1, 128}, {1, 30, 128}};
static const struct step batch_steps[MOST_STEPS] = {{256, 1, 128}};
static const struct step sum_steps[MOST_STEPS] = {{1, 512, 512}, {1, 4095, 4095}, {1, 4096, 4096}};

#define QUANTIZED "the quantized product, the 8-bit product"

/* Quantized products and experts are compared with the 16-bit ones before them. */
static const struct comparison {
    struct path path;
    const char *without;
    const struct step *steps;
} comparisons[] = {
    {{"gate and up, 16 bits", WORK_PRODUCT, WEIGHT_FLOAT, 0}, "the thin product", product_steps},
    {{"gate and up, int4", WORK_PRODUCT, WEIGHT_INT4, 128}, QUANTIZED, product_steps},
    {{"gate and up, block FP8", WORK_PRODUCT, WEIGHT_FP8, 128}, QUANTIZED, product_steps},
    {{"gate and up, FP8", WORK_PRODUCT, WEIGHT_FP8, 0}, QUANTIZED, product_steps},
    {{"gate and up, W8A8", WORK_PRODUCT, WEIGHT_INT8, 0}, QUANTIZED, product_steps},
    {{"gate and up, MXFP4", WORK_PRODUCT, WEIGHT_MXFP4, 32}, QUANTIZED, product_steps},
    {{"gate and up, NVFP4", WORK_PRODUCT, WEIGHT_NVFP4, 16}, QUANTIZED, product_steps},
    {{"gate and up, NF4", WORK_PRODUCT, WEIGHT_NF4, 64}, QUANTIZED, product_steps},
    {{"gate and up, MXFP8", WORK_PRODUCT, WEIGHT_MXFP8, 32}, QUANTIZED, product_steps},
    {{"attention", WORK_ATTENTION, WEIGHT_FLOAT, 0}, "split attention", attention_steps},
    {{"experts, 16 bits", WORK_EXPERTS, WEIGHT_FLOAT, 0}, "the expert product", expert_steps},
    {{"experts, int4", WORK_EXPERTS, WEIGHT_INT4, 128}, "the expert product", expert_steps},
    {{"experts, block FP8", WORK_EXPERTS, WEIGHT_FP8, 128}, "the expert product", expert_steps},
    {{"experts, MXFP4", WORK_EXPERTS, WEIGHT_MXFP4, 32}, "the expert product", expert_steps},
    {{"experts, NVFP4", WORK_EXPERTS, WEIGHT_NVFP4, 16}, "the expert product", expert_steps},
    {{"a layer", WORK_LAYER, WEIGHT_FLOAT, 0}, "CUDA graphs", small_steps},
    {{"a layer", WORK_LAYER, WEIGHT_FLOAT, 0}, "overlapping launches", small_steps},
    {{"a layer, FP8", WORK_LAYER, WEIGHT_FP8, 0}, "fused kernels", batch_steps},
};

static const struct comparison sums = {
    {"sum and norm", WORK_SUM, WEIGHT_FLOAT, 0}, "the reduce-scatter", sum_steps};

struct table {
    const struct cuda_plugin *plugin;
    struct collectives *shards;
    struct path_sizes size;
    double float_seconds[MOST_STEPS]; /* of the last 16-bit work */
};

static void require_alike(const struct path_model models[2], int32_t rows)
{
    size_t count = 0;
    float *found = path_model_results(&models[0], rows, &count);
    float *expected = path_model_results(&models[1], rows, &count);
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        errors += pow(found[i] - expected[i], 2);
        squares += pow(expected[i], 2);
    }
    char message[160];
    snprintf(message, sizeof message,
             "%s is wrong with %d rows: it differs from the plainer variant by %.2g of its norm",
             models->path.name, rows, sqrt(errors / squares));
    bool is_fp8_stack = models->path.work == WORK_LAYER && models->path.format == WEIGHT_FP8;
    require(sqrt(errors / squares) <= (is_fp8_stack ? FP8_STACK_TOLERANCE : TOLERANCE), message);
    free(found), free(expected);
}

static void compare(struct table *table, const struct comparison *compared, int step_count)
{
    struct path_model models[2] = {{compared->path, .size = table->size},
                                   {compared->path, .size = table->size}};
    path_model_start(&models[0], table->plugin, table->shards, "");
    path_model_start(&models[1], table->plugin, table->shards, compared->without);
    for (int i = 0; i < step_count && compared->steps[i].runs > 0; i++) {
        struct step step = compared->steps[i];
        if (step_count == 1)
            step = (struct step){1, table->size.rows, table->size.context};
        double seconds = path_model_time(&models[0], step.runs, step.rows, step.context);
        double plainer = path_model_time(&models[1], step.runs, step.rows, step.context);
        require_alike(models, step.runs * step.rows);
        char against[16] = "";
        if (compared->path.format == WEIGHT_FLOAT)
            table->float_seconds[i] = seconds;
        else if (compared->path.work != WORK_LAYER)
            snprintf(against, sizeof against, "%.2fx", table->float_seconds[i] / seconds);
        if (table->shards->rank == 0)
            printf("| %s | %d | %d | %d | %.1f | %s | %s | %.1f |\n", compared->path.name, step.runs,
                   step.rows, step.context, seconds * 1e6, against, compared->without, plainer * 1e6);
    }
    for (int i = 0; i < 2; i++)
        models[i].backend->ops->destroy(models[i].backend);
}

int main(int count, char **arguments)
{
    bool times_sums = count > 1 && strcmp(arguments[1], "--sums") == 0;
    bool is_tiny = strcmp(arguments[count - 1], "--tiny") == 0;
    require(count == 1 + times_sums + is_tiny, "the options are --sums and --tiny");
    struct collectives alone = collectives_alone();
    struct error error;
    struct table table = {.shards = times_sums ? group_join() : &alone, .size = is_tiny ? tiny : real};
    table.plugin = cuda_plugin_load(&error);
    require(table.plugin, error.message);
    if (table.shards->rank == 0)
        puts("| Work | Runs | Rows | Context | Microseconds | Against 16 bits | Without | Microseconds "
             "without |\n"
             "|---|--:|--:|--:|--:|--:|---|--:|");
    int step_count = is_tiny ? 1 : MOST_STEPS;
    if (!times_sums) {
        for (size_t i = 0; i < COUNT_OF(comparisons); i++)
            compare(&table, &comparisons[i], step_count);
        return EXIT_SUCCESS;
    }
    if (is_tiny)
        table.size.rows = table.size.context = CUDA_LEAST_SCATTERED_ROWS;
    compare(&table, &sums, step_count);
    group_leave(table.shards);
    return EXIT_SUCCESS;
}
