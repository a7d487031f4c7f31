/* Runs the kernels' part of the start-up check on the shapes of real models, and on odd ones. A sound back
 * end must pass it with every variant, since a false alarm would cost users speed. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/load.h"

static const struct geometry {
    const char *name;
    enum dtype dtype;
    int32_t hidden;
    struct head_layout heads;
    struct expert_routing routing;
    enum weight_format format;
    int32_t scale_span;
    int32_t unrotated;
    bool fp8_kv, slides, is_reordered;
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
    {"Phi-4-mini, split unevenly", DTYPE_BFLOAT16, 3072, {{5, 5}, {1, 3}, 3, 128, 0}, .unrotated = 32},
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
        .max_lora_rank = geometry->unrotated};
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
                                          .caps_scores = geometry->slides}));
    /* The check reads only shapes, so one weight stands for the router and all the experts. */
    struct expert *experts = memory_new((size_t)shape.experts, sizeof *experts);
    for (int32_t i = 0; i < shape.experts; i++)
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
