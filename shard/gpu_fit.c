#include "shard/gpu_fit.h"

#include "common/log.h"
#include "kernels/cuda/load.h"
#include "shard/device.h"
#include "shard/load.h"

/* Unless a flag sizes the KV cache, a model fits when this many tokens do, or its whole context if shorter.
 */
#define USEFUL_CONTEXT 4096

struct fit {
    const struct link_setup *setup;
    struct cuda_devices devices;
    enum dtype dtype;
};

/* A checkpoint that cannot be read is left for the shards to explain. */
static enum dtype compute_dtype(const struct link_setup *setup)
{
    if (setup->options.dtype != DTYPE_AUTO)
        return (enum dtype)setup->options.dtype;
    enum dtype dtype = setup->model.dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : setup->model.dtype;
    if (setup->options.load_format == LOAD_DUMMY)
        return dtype;
    struct checkpoint checkpoint = {0};
    struct error ignored;
    enum dtype stored;
    if (checkpoint_open(&checkpoint, setup->folder, &ignored) &&
        load_check(&checkpoint, &setup->model, &stored, &ignored))
        dtype = stored;
    checkpoint_close(&checkpoint);
    return dtype;
}

/* The activations of the largest step, in the model and in the back end. */
static uint64_t step_bytes(const struct fit *fit, const struct partition *part, int32_t shards)
{
    const struct model_config *model = &fit->setup->model;
    uint64_t hidden = (uint64_t)model->hidden_size;
    uint64_t heads = 2 * (uint64_t)(part->heads.queries.count + part->heads.kv.count) * model->head_size;
    uint64_t floats = (shards > 1 ? 3 : 2) * hidden + model->head_size;
    uint64_t others = hidden + heads + 3 * (uint64_t)part->mlp.count;
    uint64_t logits = (uint64_t)part->vocabulary.count + (shards > 1 ? model->vocabulary_size : 0);
    return (floats * sizeof(float) + others * dtype_size(fit->dtype)) *
               device_max_rows(&fit->setup->options, true) +
           logits * sizeof(float) * fit->setup->options.max_sequences;
}

static uint64_t kv_bytes(const struct fit *fit, const struct partition *part)
{
    const struct engine_options *engine = &fit->setup->options;
    const struct model_config *model = &fit->setup->model;
    if (engine->kv_bytes)
        return (uint64_t)engine->kv_bytes;
    uint64_t tokens = engine->max_context ? engine->max_context : MIN(model->max_context, USEFUL_CONTEXT);
    return ROUND_UP(tokens, KV_PAGE_TOKENS) * 2 * dtype_size(fit->dtype) * model->layers *
           part->heads.kv.count * model->head_size;
}

static uint64_t budget(const struct fit *fit, int32_t device)
{
    struct cuda_device_memory memory = fit->devices.memory[device];
    uint64_t share = (uint64_t)(fit->setup->options.gpu_memory_utilization * (double)memory.total_bytes);
    uint64_t usable = MIN(share, memory.free_bytes);
    return usable - MIN(usable, memory.reserved_bytes);
}

static uint64_t weight_bytes(const struct fit *fit, int32_t shards, int32_t rank)
{
    struct layout layout = layout_even(shards, 1);
    struct partition part = partition_model(&fit->setup->model, &layout, rank);
    return load_weight_bytes(&fit->setup->model, &part, fit->dtype,
                             (enum weight_format)fit->setup->options.quantization);
}

static uint64_t all_bytes(const struct fit *fit, int32_t shards, int32_t rank)
{
    struct layout layout = layout_even(shards, 1);
    struct partition part = partition_model(&fit->setup->model, &layout, rank);
    return weight_bytes(fit, shards, rank) + step_bytes(fit, &part, shards) + kv_bytes(fit, &part);
}

/* The first rank whose GPU lacks what `needs` gives, or -1. */
static int32_t first_short(const struct fit *fit, int32_t shards,
                           uint64_t (*needs)(const struct fit *, int32_t, int32_t))
{
    for (int32_t rank = 0; rank < shards; rank++) {
        if (needs(fit, shards, rank) > budget(fit, rank))
            return rank;
    }
    return -1;
}

bool gpu_fit_shards(const struct link_setup *setup, int32_t *shards, struct error *error)
{
    /* Where there is no GPU, the shards find the same and say why. */
    struct fit fit = {.setup = setup};
    if (setup->options.device == DEVICE_CPU || !cuda_plugin_probe(&fit.devices, error)) {
        *shards = MAX(*shards, 1);
        return true;
    }
    fit.dtype = compute_dtype(setup);
    int32_t most = MIN(fit.devices.count, setup->model.query_heads);
    int32_t fewest = 1;
    while (fewest <= most && first_short(&fit, fewest, all_bytes) >= 0)
        fewest++;
    if (*shards == 0) {
        *shards = MIN(fewest, most);
        if (*shards > 1)
            log_info("the model does not fit on fewer GPUs, so it takes %d", *shards);
    }

    /* Beyond the weights the sizes are estimates, and a shorter context may do: the shards have the last
     * word. */
    int32_t rank = *shards <= most ? first_short(&fit, *shards, weight_bytes) : -1;
    if (rank < 0)
        return true;
    error_format(error, "too little memory on cuda:%d with -tp %d: a shard's weights need %s and it has %s",
                 rank, *shards, size_text(weight_bytes(&fit, *shards, rank)).text,
                 size_text(budget(&fit, rank)).text);
    if (fewest <= most)
        return FAIL(error, "%s; the model would fit with -tp %d", error->message, fewest);
    return FAIL(
        error,
        "%s; the %d visible GPUs are too few, so free their memory, raise --gpu-memory-utilization, or use "
        "--device cpu",
        error->message, fit.devices.count);
}
