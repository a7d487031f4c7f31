#include "planner/gpu_fit.h"

#include "base/log.h"
#include "kernels/cuda/load.h"
#include "shard/load/check.h"
#include "shard/memory/footprint.h"

/* Unless a flag sizes the KV cache, a model fits if the cache holds this many tokens, or the model's whole
 * context if that is shorter, beside the states of any recurrent layers. */
#define USEFUL_CONTEXT 4096

struct fit {
    const struct link_setup *setup;
    int32_t replicas;
    struct cuda_devices devices;
    enum dtype checkpoint_dtype;
};

/* A checkpoint that cannot be read is left for the shards to explain. */
static enum dtype checkpoint_dtype(const struct link_setup *setup)
{
    enum dtype dtype = setup->model.dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : setup->model.dtype;
    if (setup->options.load_format == LOAD_DUMMY)
        return dtype;
    struct checkpoint checkpoint = {0};
    struct error ignored;
    struct checkpoint_types stored;
    if (load_open(&checkpoint, setup->folder, &setup->model, &ignored) &&
        load_check(&checkpoint, &setup->model, &stored, &ignored))
        dtype = stored.matrices;
    checkpoint_close(&checkpoint);
    return dtype;
}

static struct footprint footprint_on(const struct fit *fit, const struct layout *layout, int32_t device)
{
    struct link_setup setup = *fit->setup;
    setup.options.layout = *layout;
    struct footprint footprint;
    struct error unused;
    CHECK(footprint_of(&setup, fit->checkpoint_dtype, true, device % layout_shards(layout), &footprint,
                       &unused));
    return footprint;
}

static uint64_t weight_bytes(const struct fit *fit, const struct layout *layout, int32_t device)
{
    return footprint_on(fit, layout, device).weight_bytes;
}

static uint64_t all_bytes(const struct fit *fit, const struct layout *layout, int32_t device)
{
    const struct engine_options *engine = &fit->setup->options;
    struct footprint footprint = footprint_on(fit, layout, device);
    int32_t tokens =
        engine->max_context ? engine->max_context : MIN(fit->setup->model.max_context, USEFUL_CONTEXT);
    uint64_t kv_bytes = (uint64_t)cache_groups_most_pages(&footprint.groups, tokens, CACHE_CHUNK_ROWS) *
                        footprint.units.page_bytes;
    return footprint.weight_bytes + footprint.scratch_bytes +
           (engine->kv_bytes ? (uint64_t)engine->kv_bytes
                             : pool_size_with_states(engine, &footprint.units, kv_bytes));
}

static uint64_t budget(const struct fit *fit, int32_t device)
{
    return cuda_usable_bytes(fit->devices.memory[device], fit->setup->options.compute.gpu_memory_utilization);
}

/* The first GPU that has less memory than `needs` returns, or -1. Replicas take the GPUs in order. */
static int32_t first_short(const struct fit *fit, const struct layout *layout,
                           uint64_t (*needs)(const struct fit *, const struct layout *, int32_t))
{
    for (int32_t device = 0; device < layout_shards(layout) * fit->replicas; device++) {
        if (needs(fit, layout, device) > budget(fit, device))
            return device;
    }
    return -1;
}

/* The fewest equal shards of a stage that hold the model, or 0 if `most` do not. */
static int32_t fewest_shards(const struct fit *fit, int32_t stages, int32_t most)
{
    int32_t team_shards = fit->setup->options.layout.team_shards;
    for (int32_t shards = MAX(team_shards, 1); shards <= most; shards += MAX(team_shards, 1)) {
        struct layout layout = layout_even(shards, stages);
        layout.team_shards = team_shards;
        if (first_short(fit, &layout, all_bytes) < 0)
            return shards;
    }
    return 0;
}

/* Refuses a layout only if the weights alone do not fit. The other sizes are estimates and a shorter context
 * may do, so the shards decide the rest. */
static bool check_weights(const struct fit *fit, const struct layout *layout, int32_t fewest,
                          struct error *error)
{
    int32_t device = first_short(fit, layout, weight_bytes);
    if (device < 0)
        return true;
    error_format(error, "too little memory on cuda:%d with -tp %d: a shard's weights need %s and it has %s",
                 device, layout->tensor_shards, size_text(weight_bytes(fit, layout, device)).text,
                 size_text(budget(fit, device)).text);
    if (fewest)
        return FAIL(error, "%s; the model would fit with -tp %d%s", error->message, fewest,
                    layout->shares.count ? " and no --tensor-split" : "");
    return FAIL(error,
                "%s; the %d visible GPUs are too few for it, so see `trireme plan`, free their memory, raise "
                "--gpu-memory-utilization, or use --device cpu",
                error->message, fit->devices.count);
}

bool gpu_fit_layout(const struct link_setup *setup, int32_t replicas, int32_t *tensor_shards,
                    struct error *error)
{
    /* If there is no GPU, the shards will find that too, and report why. */
    struct fit fit = {.setup = setup, .replicas = replicas};
    int32_t least = MAX(setup->options.layout.team_shards, 1);
    if (setup->options.device == DEVICE_CPU || !cuda_plugin_probe(&fit.devices, error)) {
        *tensor_shards = *tensor_shards ? *tensor_shards : least;
        return true;
    }
    struct layout layout = setup->options.layout;
    layout.tensor_shards = *tensor_shards;
    layout.stages = MAX(layout.stages, 1);
    if (!layout_check(&layout, &setup->model, error))
        return false;
    fit.checkpoint_dtype = checkpoint_dtype(setup);
    int32_t most =
        MIN(fit.devices.count / (layout.stages * replicas), model_config_most_shards(&setup->model));
    int32_t fewest = fewest_shards(&fit, layout.stages, most);
    if (*tensor_shards == 0) {
        *tensor_shards = layout.tensor_shards = fewest ? fewest : MAX(most - most % least, least);
        if (*tensor_shards > least)
            log_info("the model does not fit on fewer GPUs, so it takes %d", layout_shards(&layout));
    }
    if (layout.tensor_shards <= most)
        return check_weights(&fit, &layout, fewest, error);
    /* One replica's shards can divide a GPU's memory between them. Two replicas would race for it. */
    return replicas == 1 || FAIL(error,
                                 "-dp %d needs %d GPUs, since replicas cannot share one, and %d are visible; "
                                 "lower it, or use --device cpu",
                                 replicas, replicas * layout_shards(&layout), fit.devices.count);
}
