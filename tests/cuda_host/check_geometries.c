/* Runs the kernels' part of the start-up check on the shapes of real models, and on odd ones. A sound back
 * end must pass it with every variant, since a false alarm would cost users speed. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/load.h"

static const float PRESENT[1]; /* the check reads no vector of a model */

static const struct geometry {
    const char *name;
    enum dtype dtype;
    int32_t hidden;
    struct head_layout heads;
    struct expert_routing routing;
    enum weight_format format;
    int32_t scale_span;
    int32_t unrotated;
    int32_t lora_rank;
    bool fp8_kv, slides, is_reordered;
    bool has_sinks, has_chunks; /* the second comes with adjacent pairs */
    int32_t lacked_experts;
    int32_t tower_head_size;
    struct recurrence_shape recurrence;
} geometries[] = {
    {"Llama-3.1-405B in FP8",
     DTYPE_BFLOAT16,
     16384,
     {{16, 16}, {1, 1}, 16, 128, 0},
     .format = WEIGHT_FP8,
     16384,
     .fp8_kv = true},
    {"Qwen3-235B in FP8 blocks",
     DTYPE_BFLOAT16,
     4096,
     {{0, 8}, {0, 1}, 16, 128, 0},
     {128, 8, 192, .renormalize = true},
     WEIGHT_FP8,
     .scale_span = 128},
    {"Mixtral in GPTQ",
     DTYPE_FLOAT16,
     6144,
     {{0, 12}, {0, 2}, 6, 128, 0},
     {8, 2, 4096, .renormalize = true},
     WEIGHT_INT4,
     128,
     .is_reordered = true},
    {"Gemma 2", DTYPE_BFLOAT16, 3584, {{0, 16}, {0, 8}, 2, 256, 0}, .format = WEIGHT_INT8, .slides = true},
    {"Phi-4-mini, split unevenly",
     DTYPE_BFLOAT16,
     3072,
     {{5, 5}, {1, 3}, 3, 128, 0},
     .unrotated = 32,
     .lora_rank = 32},
    {"Qwen3.5-397B",
     DTYPE_BFLOAT16,
     4096,
     {{0, 4}, {0, 1}, 16, 256, 0},
     .unrotated = 192,
     .tower_head_size = 72,
     .recurrence = {RECURRENCE_DELTA, 2, 4, 128, 128, 4}},
    {"Nemotron 3 Super",
     DTYPE_BFLOAT16,
     1024,
     {{0, 4}, {0, 1}, 16, 128, 0},
     {512, 22, 2688, true, SCORING_SIGMOID, .factor = 5,
      .function = {EXPERT_PLAIN, .activation = ACTIVATION_RELU_SQUARED}, .rank_biases = PRESENT},
     .unrotated = 128,
     .lacked_experts = 384,
     .recurrence = {RECURRENCE_MAMBA, 2, 16, 128, 64, 4}},
    {"MiMo's heads with DeepSeek's router",
     DTYPE_BFLOAT16,
     4096,
     {{0, 8}, {0, 1}, 8, 192, 64},
     {256, 8, 256, true, SCORING_SIGMOID, 8, 4, .rank_biases = PRESENT},
     .unrotated = 128,
     .fp8_kv = true,
     .slides = true,
     .has_sinks = true},
    {"Gemma 4's heads with gpt-oss's experts",
     DTYPE_BFLOAT16,
     2880,
     {{0, 4}, {0, 1}, 8, 512, 0},
     {128, 4, 2880, true, .function = {EXPERT_CLAMPED_PAIRS, .limit = 7, .steepness = 1.702F},
      .logit_biases = PRESENT, .up_biases = PRESENT, .down_biases = PRESENT},
     .tower_head_size = 64},
    {"Llama 4",
     DTYPE_BFLOAT16,
     5120,
     {{0, 5}, {0, 1}, 5, 128, 0},
     {16, 1, 1024, false, SCORING_SIGMOID, .scales_input = true},
     .slides = true,
     .has_chunks = true},
    {"the largest state",
     DTYPE_FLOAT16,
     64,
     {{0, 1}, {0, 1}, 1, 36, 10},
     .fp8_kv = true,
     .recurrence = {RECURRENCE_DELTA, 1, 1, 255, 256, 3}},
    {"odd sizes",
     DTYPE_FLOAT32,
     101,
     {{0, 5}, {0, 5}, 1, 20, 0},
     {3, 3, 13, .renormalize = false},
     .format = WEIGHT_INT4},
};

static bool passes(const struct cuda_plugin *plugin, const struct geometry *geometry, struct error *error)
{
    struct collectives alone = collectives_alone();
    struct backend_options options = {
        .collectives = &alone,
        .checkpoint_dtype = geometry->dtype,
        .quantized = geometry->format != WEIGHT_FLOAT,
        .compute.kv_cache_dtype = geometry->fp8_kv ? KV_CACHE_FP8 : KV_CACHE_AUTO,
        .max_rows = 1,
        .max_slots = 1,
        .max_context = 1,
        .max_hidden_size = geometry->hidden,
        .mixtures = mixture_limits_with((struct mixture_limits){0}, geometry->routing),
        .vocabulary = &(struct range){0, geometry->hidden + 3},
        .max_lora_rank = geometry->lora_rank,
        .whole_runs = {geometry->tower_head_size > 0, geometry->tower_head_size},
        .has_states = geometry->recurrence.groups > 0};
    struct backend *backend = plugin->create(&options, error);
    if (!backend)
        return false;
    struct weight_shape shape = {2, geometry->hidden, .format = geometry->format,
                                 .scale_span = geometry->scale_span, .experts = geometry->routing.experts};
    struct weight *weight = backend->ops->weight_create(backend, shape);
    int32_t *sources = memory_new((size_t)shape.inputs, sizeof *sources);
    CHECK(weight &&
          (!geometry->is_reordered || backend->ops->weight_reorder(backend, weight, sources, shape.inputs)));
    free(sources);
    CHECK(backend->ops->attention_kind_create(
        backend, (struct attention_shape){geometry->heads, geometry->unrotated, geometry->slides,
                                          .caps_scores = geometry->slides, geometry->has_sinks,
                                          geometry->has_chunks, .adjacent_pairs = geometry->has_chunks}));
    CHECK(!options.has_states || backend->ops->recurrence_create(backend, geometry->recurrence));
    /* The check reads only shapes, so one weight stands for the router and all the experts. */
    struct expert *experts = memory_new((size_t)shape.experts, sizeof *experts);
    for (int32_t i = geometry->lacked_experts; i < shape.experts; i++)
        experts[i] = (struct expert){weight, weight};
    CHECK(shape.experts == 0 || backend->ops->mixture_create(backend, geometry->routing, weight, experts));
    free(experts);
    bool ok = backend->ops->check(backend, error) &&
              (plugin->list_checks(backend)->count > 0 || FAIL(error, "nothing was checked")) &&
              (backend->replaced.count == 0 || FAIL(error, "%s", backend->replaced.items[0].reason));
    backend->ops->destroy(backend);
    return ok;
}

int main(void)
{
    struct error error;
    const struct cuda_plugin *plugin = cuda_plugin_load(&error);
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(geometries); i++) {
        bool ok = plugin && passes(plugin, &geometries[i], &error);
        printf("%s: %s\n", geometries[i].name, ok ? "right" : error.message);
        failures += !ok;
    }
    return failures > 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
