#include "shard/serve/start.h"

#include <stdlib.h>

#include "base/activity.h"
#include "base/log.h"
#include "base/machine.h"
#include "comm/host/group.h"
#include "shard/load/load.h"
#include "shard/load/shapes.h"
#include "shard/memory/limits.h"
#include "shard/models/drafter.h"
#include "shard/serve/adapter_loader.h"
#include "shard/serve/agreement.h"
#include "shard/serve/cores.h"
#include "shard/serve/device.h"
#include "shard/serve/offload_start.h"
#include "shard/serve/team.h"

struct startup {
    struct started *started;
    struct model_files *files;
    struct link_setup *setup; /* a copy, in which the size of the teams is decided */
    struct collectives *stage;
    struct collectives *job;
    struct buffer_limits buffer_limits;
    struct error *error;
};

struct phase {
    bool (*run)(struct startup *startup);
    const char *name;
};

static struct weight_source weight_source_of(const struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    return (struct weight_source){.checkpoint = startup->files->is_dummy ? NULL : &startup->files->checkpoint,
                                  .dummy_dtype = startup->files->dtype,
                                  .format = (enum weight_format)engine->quantization,
                                  .exact_sums = startup->started->backend->host_memory &&
                                                engine->compute.deterministic};
}

static struct weight_source drafter_source_of(const struct startup *startup)
{
    struct weight_source source = weight_source_of(startup);
    source.checkpoint = source.checkpoint ? &startup->files->drafter_checkpoint : NULL;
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
    startup->started->report.threads = startup->setup->options.threads;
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
    started->cache.groups = limits_cache_groups(setup);
    started->cache.team_place = started->limits.team_place =
        stage->rank % cache_groups_team(&started->cache.groups);
    if (started->cache.groups.team_shards)
        group_form_teams(stage, started->cache.groups.team_shards, !setup->options.mpi_collectives);
    struct backend_options options =
        limits_of_backend(setup, started->slice, drafter->slice, stage->stage, startup->files->dtype);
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
    started->report.dtype = setup->options.compute.dtype == DTYPE_AUTO ? started->backend->weight_dtype
                                                                       : setup->options.compute.dtype;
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
    started->identity = (struct identity){0};
}

/* Only an open device can say how much memory it has, so it is opened again if that calls for teams. */
static bool choose_teams(struct startup *startup)
{
    struct started *started = startup->started;
    struct engine_options *engine = &startup->setup->options;
    engine->layout.team_shards =
        team_choose(startup->setup, startup->files->dtype, started->backend, startup->stage);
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

static bool fill_weights(struct startup *startup)
{
    struct started *started = startup->started;
    struct weight_source source = weight_source_of(startup);
    identity_free(&started->identity);
    started->identity = identity_create(started->slice);
    return load_fill_weights(&started->model, &source, &started->identity, startup->error);
}

static bool fill_drafter(struct startup *startup)
{
    struct weight_source source = drafter_source_of(startup);
    return !startup->started->drafter.slice ||
           drafter_fill_weights(&startup->started->drafter, &source, startup->error);
}

static bool read_weights(struct startup *startup)
{
    struct started *started = startup->started;
    struct weight_source source = weight_source_of(startup);
    return load_create_weights(&started->model, &source, &started->report.weight_bytes, startup->error) &&
           (model_bind_weights(&started->model) ||
            FAIL(startup->error, "too little memory on %s for the model's layers; free some",
                 started->backend->device)) &&
           fill_weights(startup);
}

static bool read_drafter(struct startup *startup)
{
    struct started *started = startup->started;
    struct weight_source source = drafter_source_of(startup);
    return !started->drafter.slice ||
           (drafter_create_weights(&started->drafter, &source, &started->report.weight_bytes,
                                   startup->error) &&
            fill_drafter(startup));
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

/* Files that have been loaded before may have been touched since, as long as they give the same weights. */
static bool identify_weights(struct startup *startup)
{
    struct started *started = startup->started;
    struct model_files *files = startup->files;
    bool alike = identity_combine(&started->identity, startup->stage, startup->error);
    uint64_t hash = started->report.weights_hash = started->identity.body + started->identity.head;
    const char *path = "a file of the checkpoint";
    bool has_changes = checkpoint_changes(&files->checkpoint, &path);
    if (files->was_loaded && hash != files->weights_hash)
        return FAIL(startup->error, "%s has been overwritten since it was first loaded", path);
    if (!files->was_loaded && has_changes)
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

static bool prepare_tower(struct startup *startup)
{
    struct model *model = &startup->started->model;
    tower_prepare(&model->tower, model_supplied_rows(model));
    return true;
}

static bool warm_up(struct startup *startup)
{
    struct model *model = &startup->started->model;
    prepare_tower(startup);
    return model->backend->ops->prepare(model->backend, run_both_models, startup->started, startup->error);
}

static bool size_cache(struct startup *startup)
{
    struct started *started = startup->started;
    int32_t seats = started->backend->host_memory ? startup->stage->seats : 0;
    struct started_drafter *drafter = &started->drafter;
    if (drafter->slice && !drafter->config.drafter.window) {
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
    if (ok && drafter->config.drafter.window)
        kv_cache_lend(cache, &drafter->model);
    else if (ok && drafter->slice && !kv_cache_create_pages(&drafter->cache, &drafter->model))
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

static const struct phase start_phases[] = {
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

/* Whether a start from these files would create the very weights that the device has. */
static bool check_forms(struct startup *startup)
{
    const struct started *started = startup->started;
    const struct model_files *old = started->files;
    const struct model_files *new = startup->files;
    struct weight_source source = weight_source_of(startup);
    struct weight_source drafter_source = drafter_source_of(startup);
    return (old->dtype == new->dtype && old->is_dummy == new->is_dummy &&
            old->config.embedding.tied ==
                new->config.embedding.tied &&load_has_same_tensors(&started->model, &source) &&
            (!started->drafter.slice || load_has_same_tensors(&started->drafter.model, &drafter_source))) ||
           FAIL(startup->error, "the new weights are stored in another form than the old ones");
}

static bool renew_offload(struct startup *startup)
{
    offload_start_over(startup->started, startup->setup, startup->stage);
    return true;
}

static const struct phase refill_phases[] = {
    {check_forms, "checking the checkpoint"},
    {fill_weights, "reading its weights"},
    {fill_drafter, "reading the drafter's weights"},
    {identify_weights, "identifying the weights"},
    {prepare_tower, "warming up"},
    {renew_offload, "emptying the KV in host memory"},
};

/* Each phase may make collective calls, so the shards agree on success before any enters the next. */
static bool run_phases(struct startup startup, const struct link_setup *setup, const struct phase *phases,
                       size_t count)
{
    startup.setup = memory_duplicate(setup, 1, sizeof *setup);
    startup.job = collectives_job(startup.stage);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        activity_enter(phases[i].name);
        ok = agreement_reach(startup.job, phases[i].run(&startup), startup.error);
    }
    free(startup.setup);
    if (!ok)
        return false;
    struct started *started = startup.started;
    started->files = startup.files;
    started->report.replaced = started->backend->replaced;
    startup.files->was_loaded = true;
    startup.files->weights_hash = started->report.weights_hash;
    return true;
}

bool start_model(struct started *started, const struct link_setup *setup, struct model_files *files,
                 struct collectives *stage, struct error *error)
{
    *started = (struct started){.config = files->config, .files = files};
    return run_phases((struct startup){started, files, .stage = stage, .error = error}, setup, start_phases,
                      COUNT_OF(start_phases));
}

bool start_refill(struct started *started, const struct link_setup *setup, struct model_files *files,
                  struct collectives *stage, struct error *error)
{
    return run_phases((struct startup){started, files, .stage = stage, .error = error}, setup, refill_phases,
                      COUNT_OF(refill_phases));
}

bool start_once(struct started *started, struct link_setup *setup, struct collectives *stage,
                struct error *error)
{
    *started = (struct started){0};
    setup->options.threads = cores_claim(stage, setup->options.threads);
    struct model_files *files = model_files_open(setup, NULL, collectives_job(stage), error);
    bool ok = files && start_model(started, setup, files, stage, error);
    started->files = NULL;
    model_files_close(files);
    return ok;
}

void start_undo(struct started *started)
{
    offload_destroy(started->offload);
    close_device(started);
    free(started->adapters.targets.items);
    *started = (struct started){0};
}
