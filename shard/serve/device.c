#include "shard/serve/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/load.h"
#include "shard/memory/limits.h"

/* What one shard finds when it looks for a GPU. */
struct gpu_search {
    char host[LINK_HOST_BYTES];
    struct error obstacle; /* empty if it has a usable one */
    bool is_installed;     /* the shard has no usable GPU, although its host has one installed */
};

/* What all shards of a replica found. */
struct gpu_census {
    const struct cuda_plugin *plugin; /* NULL unless every shard has a usable GPU */
    int32_t usable;                   /* shards that have one */
    /* The rank to name in a message: the first shard without a usable GPU whose host has one installed, or
     * else the first shard without one. */
    int32_t lacking_rank;
    struct gpu_search lacking;
};

static struct gpu_census count_gpus(struct collectives *job)
{
    struct gpu_search mine = {.host = ""};
    gethostname(mine.host, sizeof mine.host - 1);
    const struct cuda_plugin *plugin = cuda_plugin_load(&mine.obstacle);
    if (!plugin || plugin->count(&mine.obstacle) == 0)
        mine.is_installed = (plugin && plugin->sees_any()) || cuda_host_has_gpu();
    struct gpu_search *all = memory_new((size_t)job->count, sizeof *all);
    job->all_gather(job, &mine, all, sizeof mine);

    struct gpu_census census = {0};
    for (int32_t rank = job->count - 1; rank >= 0; rank--) {
        census.usable += !all[rank].obstacle.message[0];
        if (all[rank].obstacle.message[0] && all[rank].is_installed >= census.lacking.is_installed) {
            census.lacking_rank = rank;
            census.lacking = all[rank];
        }
    }
    census.plugin = census.usable == job->count ? plugin : NULL;
    free(all);
    return census;
}

bool device_all_have_gpus(struct collectives *job)
{
    return count_gpus(job).plugin;
}

/* The CPU is far slower, so it never takes the place of GPUs that were meant to work. */
static bool may_take_cpu(const struct engine_options *engine, const struct collectives *job,
                         const struct gpu_census *census, struct error *error)
{
    const struct gpu_search *lacking = &census->lacking;
    const char *obstacle = lacking->obstacle.message;
    if (census->usable > 0 || engine->had_gpus)
        return FAIL(error, "shard %d on %s has no usable GPU, though %s: %s; mend that, or use --device cpu",
                    census->lacking_rank, lacking->host,
                    census->usable > 0 ? "other shards have one" : "the server has run on GPUs", obstacle);
    if (engine->device == DEVICE_CUDA)
        return FAIL(error, "--device cuda needs a GPU: %s (shard %d on %s); or use --device cpu", obstacle,
                    census->lacking_rank, lacking->host);
    if (job->rank == 0 && lacking->is_installed)
        log_warning("using the CPU, because the GPU on %s cannot be used: %s", lacking->host, obstacle);
    else if (job->rank == 0)
        log_info("using the CPU: %s", obstacle);
    return true;
}

/* The scalar back end samples with other collectives than the vector back ends do, so a stage cannot mix the
 * two. A stage goes at the pace of its slowest shard anyway. */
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

static struct backend *create_backend(const struct engine_options *engine, struct backend_options *options,
                                      struct link_shard *report, struct error *error)
{
    if (engine->device != DEVICE_CPU) {
        struct collectives *job = collectives_job(options->collectives);
        struct gpu_census census = count_gpus(job);
        if (census.plugin) {
            limits_size_steps(engine, true, options);
            return census.plugin->create(options, error);
        }
        if (!may_take_cpu(engine, job, &census, error))
            return NULL;
        snprintf(report->why_no_gpu, sizeof report->why_no_gpu, "%.255s", census.lacking.obstacle.message);
    }
    limits_size_steps(engine, false, options);
    return cpu_backend_create(
        options, agree_on_kernels(options->collectives, (enum cpu_kernel_choice)engine->cpu_kernels), error);
}

struct backend *device_open(const struct engine_options *engine, struct backend_options *options,
                            struct link_shard *report, struct error *error)
{
    struct backend *backend = create_backend(engine, options, report, error);
    if (backend) {
        report->on_gpu = !backend->host_memory;
        snprintf(report->device, sizeof report->device, "%s", backend->device);
        snprintf(report->description, sizeof report->description, "%s", backend->description);
    }
    return backend;
}
