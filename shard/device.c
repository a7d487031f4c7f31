#include "shard/device.h"

#include <stdlib.h>

#include "common/log.h"
#include "common/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/load.h"

/* Enough rows to reach the arithmetic's peak, and few enough that streams keep moving during a long prompt.
 */
#define CPU_MAX_ROWS 512
#define GPU_MAX_ROWS 8192

int32_t device_max_rows(const struct engine_options *engine, bool on_gpu)
{
    return engine->max_rows ? engine->max_rows
                            : MAX(on_gpu ? GPU_MAX_ROWS : CPU_MAX_ROWS, engine->max_sequences);
}

void device_size_steps(const struct engine_options *engine, bool on_gpu, struct backend_options *options)
{
    options->max_rows = MAX(device_max_rows(engine, on_gpu), options->whole_runs.rows);
    options->max_vectors = MIN(options->max_vectors, options->max_rows);
}

/* The plug-in if every shard has a GPU. Otherwise NULL, with the reason of the first that has none. */
static const struct cuda_plugin *find_gpus(struct collectives *collectives, struct error *error)
{
    struct error mine = {""};
    const struct cuda_plugin *plugin = cuda_plugin_load(&mine);
    if (plugin)
        plugin->count(&mine);
    struct error *reasons = memory_new((size_t)collectives->count, sizeof *reasons);
    collectives->all_gather(collectives, &mine, reasons, sizeof mine);
    for (int32_t rank = collectives->count - 1; rank >= 0; rank--) {
        if (!reasons[rank].message[0])
            continue;
        plugin = NULL;
        *error = reasons[rank];
        if (rank > 0)
            error_prefix(error, "shard %d", rank);
    }
    free(reasons);
    return plugin;
}

/* The scalar back end samples with other collectives than the vector ones, so a stage cannot mix the two. It
 * goes at the pace of its slowest shard anyway. */
static enum cpu_kernel_choice agree_on_kernels(struct collectives *stage, enum cpu_kernel_choice choice)
{
    if (choice != CPU_KERNELS_AUTO)
        return choice;
    bool mine = cpu_find_kernels(choice).floats;
    bool *has_vectors = memory_new((size_t)stage->count, sizeof *has_vectors);
    stage->all_gather(stage, &mine, has_vectors, sizeof mine);
    int32_t rank = 0;
    while (rank < stage->count && has_vectors[rank])
        rank++;
    free(has_vectors);
    if (rank == stage->rank)
        log_warning(
            "the CPU of shard %d has neither AVX2 nor NEON, or may not use them under --deterministic; "
            "its stage takes the scalar kernels, which are very slow",
            collectives_job(stage)->rank);
    return rank < stage->count ? CPU_KERNELS_SCALAR : choice;
}

struct backend *device_open(const struct engine_options *engine, struct backend_options *options,
                            struct error *error)
{
    if (engine->device != DEVICE_CPU) {
        const struct cuda_plugin *plugin = find_gpus(collectives_job(options->collectives), error);
        if (plugin) {
            device_size_steps(engine, true, options);
            return plugin->create(options, error);
        }
        if (engine->device == DEVICE_CUDA) {
            error_format(error, "--device cuda needs a GPU: %s; or use --device cpu", error->message);
            return NULL;
        }
        if (collectives_job(options->collectives)->rank == 0)
            log_info("using the CPU: %s", error->message);
    }
    device_size_steps(engine, false, options);
    return cpu_backend_create(
        options, agree_on_kernels(options->collectives, (enum cpu_kernel_choice)engine->cpu_kernels), error);
}
