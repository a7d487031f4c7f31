#include "shard/serve/start.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/quantized_tensor.h"
#include "comm/host/group.h"
#include "hub/base.h"
#include "shard/load/check.h"
#include "shard/load/load.h"
#include "shard/load/shapes.h"
#include "shard/load/spare_tensors.h"
#include "shard/load/tied_head.h"
#include "shard/memory/limits.h"
#include "shard/models/drafter.h"
#include "shard/serve/adapter_loader.h"
#include "shard/serve/cores.h"
#include "shard/serve/device.h"
#include "shard/serve/offload_start.h"
#include "shard/serve/team.h"

struct startup {
    struct started *started;
    struct link_setup *setup; /* a copy, in which the size of the teams is decided */
    const char *own_model;
    struct collectives *stage;
    struct collectives *job;
    char host[LINK_HOST_BYTES];
    bool leads_host; /* this shard is the job's first on its host */
    char *folder;
    struct checkpoint *checkpoint;
    uint64_t checkpoint_hash; /* of samples, or of all the contents */
    uint64_t files_hash;      /* says which files on this host are open */
    enum dtype checkpoint_dtype;
    struct buffer_limits buffer_limits;
    struct error *error;
};

static bool is_dummy(const struct startup *startup)
{
    return startup->setup->options.load_format == LOAD_DUMMY;
}

/* What a shard tells all the others. */
struct verdict {
    uint64_t checkpoint_hash;
    uint64_t files_hash;
    char host[LINK_HOST_BYTES];
    struct error error;
    bool ok;
};

/* One for each shard; the caller frees them. */
static struct verdict *gather_verdicts(const struct startup *startup, bool ok)
{
    struct verdict mine = {
        .checkpoint_hash = startup->checkpoint_hash, .files_hash = startup->files_hash, .ok = ok};
    if (!ok)
        mine.error = *startup->error;
    memcpy(mine.host, startup->host, sizeof mine.host);
    struct verdict *all = memory_new((size_t)startup->job->count, sizeof *all);
    startup->job->all_gather(startup->job, &mine, all, sizeof mine);
    return all;
}

static bool meet(struct startup *startup)
{
    struct verdict *all = gather_verdicts(startup, true);
    startup->leads_host = true;
    for (int32_t rank = 0; rank < startup->job->rank; rank++)
        startup->leads_host = startup->leads_host && strcmp(all[rank].host, startup->host) != 0;
    free(all);
    return true;
}

/* A hub model is pinned to the coordinator's commit, which names its snapshot. */
static bool find_files(struct startup *startup)
{
    const struct link_setup *setup = startup->setup;
    if (startup->folder || is_dummy(startup))
        return true;
    const char *model = startup->own_model   ? startup->own_model
                        : *setup->repository ? setup->repository
                                             : setup->folder;
    const char *commit = strcmp(model, setup->repository) == 0 ? strrchr(setup->folder, '/') + 1 : NULL;
    startup->folder = hub_resolve_base(model, commit, HUB_CONFIG | HUB_WEIGHTS, NULL, startup->error);
    return startup->folder &&
           drafter_find_files(&startup->started->drafter, &setup->drafter, startup->folder, startup->error);
}

static bool download_once_per_host(struct startup *startup)
{
    return !startup->leads_host || find_files(startup);
}

static bool open_checkpoint(struct startup *startup)
{
    const struct model_config *config = &startup->setup->model;
    struct ending ending = ending_of(config);
    if (config->encoder && ending.reads_output_head)
        return FAIL(startup->error, "the model is an encoder, which %s; choose another --task",
                    ending.kind == ENDING_SAMPLE ? "cannot generate text"
                                                 : "has no output head to compare tokens with");
    if (is_dummy(startup)) {
        startup->checkpoint_dtype = config->dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : config->dtype;
        return true;
    }
    if (!find_files(startup))
        return false;
    if (file_hash(startup->folder, "config.json") != startup->setup->config_hash)
        return FAIL(startup->error, "%s/config.json differs from the coordinator's; give both the same model",
                    startup->folder);
    if (!load_open(startup->checkpoint, startup->folder, config, startup->error))
        return false;
    startup->checkpoint_hash = fingerprint_samples(startup->checkpoint);
    startup->files_hash = fingerprint_files(startup->checkpoint);
    return true;
}

/* Shards of one group load different slices, so what they load cannot show that their files differ elsewhere.
 * Across hosts only samples are compared, since more would have every host read the whole model. Shards of
 * one host usually open the very same files; where they have not, all of the contents are compared. */
static bool hash_copies(struct startup *startup)
{
    struct verdict *all = gather_verdicts(startup, true);
    bool has_copies = false;
    for (int32_t rank = 1; rank < startup->job->count; rank++)
        for (int32_t other = 0; other < rank; other++)
            has_copies |=
                all[rank].files_hash != all[other].files_hash && strcmp(all[rank].host, all[other].host) == 0;
    free(all);
    return !has_copies ||
           fingerprint_contents(startup->checkpoint, &startup->checkpoint_hash, startup->error);
}

static bool compare_checkpoints(struct startup *startup)
{
    struct verdict *all = gather_verdicts(startup, true);
    bool ok = true;
    for (int32_t rank = 1; ok && rank < startup->job->count; rank++)
        ok = all[rank].checkpoint_hash == all[0].checkpoint_hash ||
             FAIL(startup->error,
                  "shard %d on %s has another checkpoint than shard 0 on %s; give all the same files", rank,
                  all[rank].host, all[0].host);
    free(all);
    return ok;
}

static bool check_tensors(struct startup *startup)
{
    struct checkpoint_types types;
    if (!load_check(startup->checkpoint, &startup->started->config, &types, startup->error))
        return false;
    bool widens = types.has_others && startup->setup->options.compute.dtype == DTYPE_FLOAT32;
    startup->checkpoint_dtype = widens ? DTYPE_FLOAT32 : types.matrices;
    return true;
}

static bool check_checkpoint(struct startup *startup)
{
    if (is_dummy(startup))
        return true;
    bool ok =
        quantized_tensors_join(startup->checkpoint, &startup->setup->model.quantization, startup->error) &&
        check_tensors(startup);
    if (ok && startup->job->rank == 0)
        spare_tensors_report(startup->checkpoint);
    return ok;
}

static bool untie_other_head(struct startup *startup)
{
    struct collectives *job = startup->job;
    struct model_config *config = &startup->started->config;
    if (is_dummy(startup))
        return true;
    bool differs;
    bool ok = tied_head_compare(startup->checkpoint, config, (struct range){job->rank, job->count}, &differs,
                                startup->error);
    bool *all = memory_new((size_t)job->count, sizeof *all);
    job->all_gather(job, &differs, all, sizeof differs);
    differs = memchr(all, true, (size_t)job->count);
    free(all);
    if (!ok || !differs)
        return ok;
    if (job->rank == 0)
        log_warning(
            "config.json ties the embeddings, but the checkpoint's lm_head differs from its embedding, "
            "so both are used; set tie_word_embeddings to false");
    config->embedding.tied = false;
    return check_tensors(startup);
}

static bool check_drafter(struct startup *startup)
{
    const struct link_drafter *order = &startup->setup->drafter;
    int32_t shards = startup->setup->options.layout.tensor_shards;
    if (!order->model.drafter.kind)
        return true;
    if (shards > model_config_most_shards(&order->model))
        return FAIL(startup->error,
                    "%d shards are too many for the drafter: each needs a query head and it has %d; lower "
                    "--tensor-parallel-size",
                    shards, model_config_most_shards(&order->model));
    return is_dummy(startup) || drafter_open(&startup->started->drafter, order, startup->error);
}

static struct weight_source weight_source_of(const struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    return (struct weight_source){.checkpoint = is_dummy(startup) ? NULL : startup->checkpoint,
                                  .dummy_dtype = startup->checkpoint_dtype,
                                  .format = (enum weight_format)engine->quantization,
                                  .exact_sums = startup->started->backend->host_memory &&
                                                engine->compute.deterministic};
}

static struct weight_source drafter_source_of(const struct startup *startup)
{
    struct weight_source source = weight_source_of(startup);
    source.checkpoint = source.checkpoint ? &startup->started->drafter.checkpoint : NULL;
    source.format = (enum weight_format)startup->setup->drafter.quantization;
    return source;
}

static bool check_quantization(const struct startup *startup, struct weight_source source)
{
    const struct backend *backend = startup->started->backend;
    if ((source.format == WEIGHT_INT8 || source.format == WEIGHT_INT4) && !backend->takes_integer_weights)
        return FAIL(startup->error, "%s (%s) has no integer kernels; leave --quantization out",
                    backend->device, backend->description);
    /* Exact sums need the same rounded weights and inputs however the heads are split. */
    if (source.exact_sums && source.format == WEIGHT_FP8)
        return FAIL(startup->error,
                    "--deterministic on a CPU does not support --quantization fp8, whose scales "
                    "depend on the split; use int8");
    return true;
}

static bool claim_share_of_host(struct startup *startup)
{
    startup->stage->host_memory = machine_memory_share(startup->job, startup->setup->seat.loading);
    startup->started->report.threads = cores_claim(startup->stage, startup->setup->options.threads);
    return true;
}

static bool open_device(struct startup *startup)
{
    const struct link_setup *setup = startup->setup;
    struct started *started = startup->started;
    struct collectives *stage = startup->stage;
    started->slice = model_slice_create(&started->config, &setup->options.layout, startup->job->rank);
    struct started_drafter *drafter = &started->drafter;
    drafter->slice = limits_drafter_slice(setup, startup->job->rank, &drafter->config);
    started->identity = identity_create(started->slice);
    started->cache.groups = limits_cache_groups(setup);
    started->cache.team_place = started->limits.team_place =
        stage->rank % cache_groups_team(&started->cache.groups);
    if (started->cache.groups.team_shards)
        group_form_teams(stage, started->cache.groups.team_shards, !setup->options.mpi_collectives);
    struct backend_options options =
        limits_of_backend(setup, started->slice, drafter->slice, stage->stage, startup->checkpoint_dtype);
    options.collectives = stage;
    options.threads = started->report.threads;
    started->backend = device_open(&setup->options, &options, &started->report, startup->error);
    free((void *)options.vocabulary);
    if (!started->backend)
        return false;
    started->limits.max_rows = limits_step_rows(&setup->options, started->report.on_gpu);
    started->limits.max_draws = limits_step_draws(setup);
    started->limits.store = limits_store(setup, started->report.on_gpu);
    startup->buffer_limits = limits_of_buffers(setup, &options);
    struct head_layout heads = partition_first_heads(&setup->model, &started->slice->partition);
    started->report.layers = started->slice->partition.layers;
    started->report.query_heads = heads.queries.count;
    started->report.kv_heads = heads.kv.count;
    started->model = model_create(started->slice, started->backend);
    if (drafter->slice)
        drafter_create_model(drafter, &started->model);
    return check_quantization(startup, weight_source_of(startup)) &&
           check_quantization(startup, drafter_source_of(startup));
}

static void close_device(struct started *started)
{
    if (started->backend)
        started->backend->ops->destroy(started->backend);
    started->backend = NULL;
    drafter_free_model(&started->drafter);
    model_free(&started->model);
    model_slice_free(started->slice);
    identity_free(&started->identity);
}

/* Only an open device can say how much memory it has, so it is opened again if that calls for teams. */
static bool choose_teams(struct startup *startup)
{
    struct started *started = startup->started;
    struct engine_options *engine = &startup->setup->options;
    engine->layout.team_shards =
        team_choose(startup->setup, startup->checkpoint_dtype, started->backend, startup->stage);
    if (engine->layout.team_shards == cache_groups_team(&started->cache.groups))
        return true;
    engine->device = started->backend->host_memory ? DEVICE_CPU : DEVICE_CUDA;
    close_device(started);
    return open_device(startup);
}

static bool reserve_memory(struct startup *startup)
{
    struct model *model = &startup->started->model;
    struct backend *backend = model->backend;
    uint64_t available = backend->ops->memory_available(backend);
    uint64_t needed =
        slice_weight_bytes(model->slice, backend->weight_dtype, weight_source_of(startup).format);
    struct model *drafter = &startup->started->drafter.model;
    struct buffer_limits drafter_limits = limits_of_drafter_buffers(startup->buffer_limits);
    if (drafter->slice)
        needed +=
            slice_weight_bytes(drafter->slice, backend->weight_dtype, drafter_source_of(startup).format);
    if (needed > available)
        return FAIL(startup->error,
                    "too little memory on %s: a shard's weights need %s and it has %s; free some, or spread "
                    "the model over more %s",
                    backend->device, size_text(needed).text, size_text(available).text,
                    backend->host_memory ? "hosts" : "devices");
    return (model_create_shared(model) && model_allocate_buffers(model, &startup->buffer_limits) &&
            (!drafter->slice ||
             (model_create_shared(drafter) && model_allocate_buffers(drafter, &drafter_limits)))) ||
           FAIL(startup->error,
                "too little memory on %s for a step's activations; lower --max-num-batched-tokens or "
                "--max-num-seqs",
                backend->device);
}

static bool read_weights(struct startup *startup)
{
    struct started *started = startup->started;
    struct weight_source source = weight_source_of(startup);
    return load_create_weights(&started->model, &source, &started->report.weight_bytes, startup->error) &&
           (model_bind_weights(&started->model) ||
            FAIL(startup->error, "too little memory on %s for the model's layers; free some",
                 started->backend->device)) &&
           load_fill_weights(&started->model, &source, &started->identity, startup->error);
}

static bool read_drafter(struct startup *startup)
{
    struct started *started = startup->started;
    struct weight_source source = drafter_source_of(startup);
    return !started->drafter.slice ||
           drafter_read_weights(&started->drafter, &source, &started->report.weight_bytes, startup->error);
}

static bool reserve_adapter_slots(struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    struct model *model = &startup->started->model;
    struct backend *backend = model->backend;
    struct adapter_layout *layout = &startup->started->adapters;
    if (engine->max_loras == 0)
        return true;
    *layout = adapter_layout_of(model->slice, engine, backend->weight_dtype);
    uint64_t needed = (uint64_t)layout->slot_bytes * engine->max_loras;
    uint64_t available = backend->ops->memory_available(backend);
    startup->started->report.weight_bytes += needed;
    return (needed <= available && adapter_layout_reserve(layout, engine->max_loras, model)) ||
           FAIL(startup->error,
                "too little memory on %s: %d adapter slots need %s and the weights leave %s a shard; lower "
                "--max-loras or --max-lora-rank",
                backend->device, engine->max_loras, size_text(needed).text, size_text(available).text);
}

static bool try_adapters(struct startup *startup)
{
    const struct link_setup *setup = startup->setup;
    for (int32_t i = 0; i < setup->trial_count; i++) {
        const struct link_trial *trial = &setup->trials[i];
        if (!adapter_loader_try(startup->started, &setup->options, &trial->order, startup->error)) {
            error_prefix(startup->error, "the adapter `%s` cannot be loaded", trial->name);
            return false;
        }
        activity_set_share_done((double)(i + 1) / setup->trial_count);
    }
    return true;
}

static bool identify_weights(struct startup *startup)
{
    struct started *started = startup->started;
    bool alike = identity_combine(&started->identity, startup->stage, startup->error);
    started->report.weights_hash = started->identity.body + started->identity.head;
    const char *path;
    if (checkpoint_changes(startup->checkpoint, &path))
        return FAIL(startup->error, "%s changed while it was being loaded; start again when it is complete",
                    path);
    return alike;
}

static bool check_device(struct startup *startup)
{
    struct backend *backend = startup->started->model.backend;
    return !backend->ops->check || backend->ops->check(backend, startup->error);
}

static void run_both_models(void *context, const struct batch *batch)
{
    struct started *started = context;
    model_forward(&started->model, batch);
    struct batch plain = *batch;
    plain.adapters = plain.draw_adapters = NULL;
    if (started->drafter.slice)
        drafter_first_pass(&started->drafter.model, &plain);
}

static bool warm_up(struct startup *startup)
{
    struct model *model = &startup->started->model;
    tower_prepare(&model->tower, model_supplied_rows(model));
    return model->backend->ops->prepare(model->backend, run_both_models, startup->started, startup->error);
}

static bool size_cache(struct startup *startup)
{
    struct started *started = startup->started;
    int32_t seats = started->backend->host_memory ? startup->stage->seats : 0;
    struct started_drafter *drafter = &started->drafter;
    if (drafter->slice) {
        drafter->cache =
            (struct kv_cache){limits_drafter_groups(startup->setup), .team_place = started->cache.team_place};
        started->cache.drafter_page_bytes = kv_cache_page_bytes(&drafter->cache.groups, &drafter->model);
    }
    return started->config.encoder ||
           kv_cache_size(&started->cache, &started->model, startup->setup, seats, startup->error);
}

static bool create_cache(struct startup *startup)
{
    struct started *started = startup->started;
    struct kv_cache *cache = &started->cache;
    struct link_ready *limits = &started->limits;
    limits->groups = cache->groups;
    limits->max_context = limits_context(startup->setup);
    if (started->config.encoder)
        return true;
    bool ok = kv_cache_create(cache, &started->model, startup->job, startup->error);
    struct started_drafter *drafter = &started->drafter;
    drafter->cache.pages = cache->pages;
    if (ok && drafter->slice && !kv_cache_create_pages(&drafter->cache, &drafter->model))
        ok = FAIL(startup->error,
                  "too little memory on %s for the drafter's KV cache; lower --kv-cache-memory-bytes",
                  started->backend->device);
    limits->kv_pages = cache->pages;
    limits->state_slots = cache->state_slots;
    limits->max_context = cache_groups_longest_context(&cache->groups, cache->pages, limits->max_context);
    started->report.kv_bytes = (uint64_t)cache->pages * cache->units.page_bytes;
    started->report.state_bytes = (uint64_t)cache->state_slots * cache->units.state_bytes;
    return ok;
}

static bool create_offload(struct startup *startup)
{
    return offload_start_up(startup->started, startup->setup, startup->stage, startup->error);
}

static bool record_steps(struct startup *startup)
{
    struct model *model = &startup->started->model;
    const struct ops *ops = model->backend->ops;
    return !ops->record || ops->record(model->backend, model_forward, model, startup->error);
}

/* True if `ok` holds on every shard. If only some shards failed, the error names the first of them. */
static bool agree(struct startup *startup, bool ok)
{
    const struct collectives *collectives = startup->job;
    activity_enter("waiting for the other shards");
    struct verdict *all = gather_verdicts(startup, ok);
    int32_t first = -1;
    int32_t failures = 0;
    for (int32_t rank = collectives->count - 1; rank >= 0; rank--) {
        first = all[rank].ok ? first : rank;
        failures += !all[rank].ok;
    }
    if (failures)
        *startup->error = all[first].error;
    if (failures && failures < collectives->count)
        error_prefix(startup->error, "shard %d on %s", first, all[first].host);
    free(all);
    return failures == 0;
}

/* The phases of a start. Each may make collective calls, so the shards agree on success before any enters the
 * next. */
static const struct {
    bool (*run)(struct startup *startup);
    const char *name;
} phases[] = {
    {meet, "waiting for the other shards"},
    {download_once_per_host, "fetching the model"},
    {open_checkpoint, "opening the checkpoint"},
    {hash_copies, "hashing its copy of the checkpoint"},
    {compare_checkpoints, "comparing checkpoints"},
    {check_checkpoint, "checking the checkpoint"},
    {untie_other_head, "comparing the tied head"},
    {check_drafter, "checking the drafter"},
    {claim_share_of_host, "opening its device"},
    {open_device, "opening its device"},
    {choose_teams, "opening its device"},
    {reserve_memory, "reserving memory"},
    {read_weights, "reading its weights"},
    {read_drafter, "reading the drafter's weights"},
    {identify_weights, "identifying the weights"},
    {reserve_adapter_slots, "reserving adapter slots"},
    {try_adapters, "trying the adapters"},
    {check_device, "checking its kernels"},
    {warm_up, "warming up"},
    {size_cache, "sizing the KV cache"},
    {create_cache, "making the KV cache"},
    {create_offload, "reserving host memory for KV"},
    {record_steps, "recording its graphs"},
};

bool start_model(struct started *started, const struct link_setup *setup, const char *own_model,
                 struct collectives *stage, struct error *error)
{
    struct startup startup = {.started = started,
                              .setup = memory_duplicate(setup, 1, sizeof *setup),
                              .own_model = own_model,
                              .stage = stage,
                              .job = collectives_job(stage),
                              .checkpoint = &started->checkpoint,
                              .error = error};
    gethostname(startup.host, sizeof startup.host - 1);
    *started = (struct started){.config = setup->model};

    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(phases); i++) {
        activity_enter(phases[i].name);
        ok = agree(&startup, phases[i].run(&startup));
    }
    activity_enter("serving");
    free(startup.folder);
    free(startup.setup);
    drafter_close_files(&started->drafter);
    if (setup->options.max_loras == 0)
        checkpoint_close(startup.checkpoint);

    if (ok)
        started->report.replaced = started->backend->replaced;
    return ok;
}

void start_undo(struct started *started)
{
    offload_destroy(started->offload);
    close_device(started);
    free(started->adapters.targets.items);
    checkpoint_close(&started->checkpoint);
    *started = (struct started){0};
}
