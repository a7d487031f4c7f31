#include "shard/serve/start.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/quantized_tensor.h"
#include "hub/base.h"
#include "shard/load/head_load.h"
#include "shard/load/load.h"
#include "shard/load/spare_tensors.h"
#include "shard/load/tied_head.h"
#include "shard/models/encoder.h"
#include "shard/serve/adapter_loader.h"
#include "shard/serve/cores.h"
#include "shard/serve/device.h"
#include "shard/serve/pool_size.h"
#include "shard/serve/supply.h"

struct startup {
    struct started *started;
    const struct link_setup *setup;
    const char *own_model;
    struct collectives *stage;
    struct collectives *job;
    char host[LINK_HOST_BYTES];
    bool leads_host; /* it is the job's first shard there */
    char *folder;
    struct checkpoint *checkpoint;
    uint64_t checkpoint_hash; /* of samples, or of all the contents */
    uint64_t files_hash;      /* says which files on this host are open */
    enum dtype checkpoint_dtype;
    struct error *error;
};

static bool is_dummy(const struct startup *startup)
{
    return startup->setup->options.load_format == LOAD_DUMMY;
}

static int32_t context_wanted(const struct link_setup *setup)
{
    return setup->options.max_context ? setup->options.max_context : setup->model.max_context;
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
    return startup->folder;
}

static bool download_once_per_host(struct startup *startup)
{
    return !startup->leads_host || find_files(startup);
}

static bool open_checkpoint(struct startup *startup)
{
    const struct model_config *config = &startup->setup->model;
    if (config->encoder && config->task.kind == TASK_GENERATE)
        return FAIL(startup->error,
                    "the model is an encoder, which cannot generate text; choose another --task");
    if (is_dummy(startup)) {
        startup->checkpoint_dtype = config->dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : config->dtype;
        return true;
    }
    if (!find_files(startup))
        return false;
    if (file_hash(startup->folder, "config.json") != startup->setup->config_hash)
        return FAIL(startup->error, "%s/config.json differs from the coordinator's; give both the same model",
                    startup->folder);
    if (!checkpoint_open(startup->checkpoint, startup->folder, startup->error))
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
    const struct model_config *config = &startup->started->model.config;
    if (!load_check(startup->checkpoint, config, &startup->checkpoint_dtype, startup->error))
        return false;
    /* No narrower type holds a dequantized weight exactly, nor a Dense module, which is saved apart. */
    if (startup->setup->options.compute.dtype == DTYPE_FLOAT32 &&
        (config->task.dense_count > 0 || load_widens_any(startup->checkpoint, config)))
        startup->checkpoint_dtype = DTYPE_FLOAT32;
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
    struct model_config *config = &startup->started->model.config;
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
    config->tied_embeddings = false;
    return check_tensors(startup);
}

/* Exact sums need the same rounded weights and inputs however the heads are split. */
static bool check_exact_sums(const struct startup *startup)
{
    const struct decoder *model = &startup->started->model;
    if (model->exact_sums && model->format == WEIGHT_FP8)
        return FAIL(startup->error,
                    "--deterministic on a CPU does not support --quantization fp8, whose scales "
                    "depend on the split; use int8");
    return true;
}

static bool open_device(struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    struct collectives *collectives = startup->stage;
    collectives->host_memory = machine_memory_share(startup->job, startup->setup->seat.loading);
    struct decoder *model = &startup->started->model;
    struct range *vocabulary = memory_new((size_t)collectives->count, sizeof *vocabulary);
    for (int32_t rank = 0; rank < collectives->count; rank++)
        vocabulary[rank] =
            partition_model(&model->config, &engine->layout, collectives->stage * collectives->count + rank)
                .vocabulary;

    struct backend_options options = {
        .collectives = collectives,
        .compute = engine->compute,
        .checkpoint_dtype = startup->checkpoint_dtype,
        .quantized = model->format != WEIGHT_FLOAT || model->config.quantization.method,
        .threads = cores_claim(collectives, engine->threads),
        .max_rows = engine->max_rows,
        .max_slots = engine->max_sequences,
        .max_context = context_wanted(startup->setup),
        .vocabulary = vocabulary,
        .max_lora_rank = engine->max_loras ? engine->max_lora_rank : 0,
    };
    decoder_describe(&model->config, &model->partition, &options);
    tower_describe(&startup->started->tower, &options);
    model->backend = device_open(engine, &options, &startup->started->report, startup->error);
    startup->started->limits.max_rows =
        device_max_rows(engine, model->backend && !model->backend->host_memory);
    startup->started->most_rows = options.max_rows;
    startup->started->limits.store =
        supply_store_shape(startup->setup, model->backend && !model->backend->host_memory);
    model->supplied_rows = store_shape_rows(startup->started->limits.store);
    startup->started->report.threads = options.threads;
    free(vocabulary);
    bool integers = model->format == WEIGHT_INT8 || model->format == WEIGHT_INT4;
    if (model->backend && integers && !model->backend->takes_integer_weights)
        return FAIL(startup->error, "%s (%s) has no integer kernels; leave --quantization out",
                    model->backend->device, model->backend->description);
    model->exact_sums = model->backend && model->backend->host_memory && engine->compute.deterministic;
    return model->backend && check_exact_sums(startup);
}

static bool reserve_memory(struct startup *startup)
{
    struct decoder *model = &startup->started->model;
    struct backend *backend = model->backend;
    uint64_t available = backend->ops->memory_available(backend);
    uint64_t needed =
        load_weight_bytes(&model->config, &model->partition, backend->weight_dtype, model->format);
    if (needed > available)
        return FAIL(startup->error,
                    "too little memory on %s: a shard's weights need %s and it has %s; free some, or spread "
                    "the model over more %s",
                    backend->device, size_text(needed).text, size_text(available).text,
                    backend->host_memory ? "hosts" : "devices");
    return decoder_allocate_scratch(model, startup->started->most_rows,
                                    startup->setup->options.max_sequences) ||
           FAIL(startup->error,
                "too little memory on %s for a step's activations; lower --max-num-batched-tokens or "
                "--max-num-seqs",
                backend->device);
}

static bool read_weights(struct startup *startup)
{
    return load_weights(&startup->started->model, is_dummy(startup) ? NULL : startup->checkpoint,
                        startup->checkpoint_dtype, &startup->started->identity, startup->error);
}

/* --quantization leaves it alone. */
static bool read_tower(struct startup *startup)
{
    struct decoder *model = &startup->started->model;
    struct tower *tower = &startup->started->tower;
    if (!tower->is_here)
        return true;
    if (!tower_allocate_scratch(tower, model->backend))
        return FAIL(startup->error, "too little memory on %s for the vision tower's activations; free some",
                    model->backend->device);
    tower->encoder.exact_sums = model->exact_sums;
    bool ok = load_weights(&tower->encoder, is_dummy(startup) ? NULL : startup->checkpoint,
                           startup->checkpoint_dtype, &startup->started->identity, startup->error);
    model->weight_bytes += tower->encoder.weight_bytes;
    return ok;
}

static bool reserve_adapter_slots(struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    struct decoder *model = &startup->started->model;
    struct backend *backend = model->backend;
    struct adapter_layout *layout = &startup->started->adapters;
    if (engine->max_loras == 0)
        return true;
    *layout = adapter_layout_of(&model->config, &model->partition, engine, backend->weight_dtype);
    uint64_t needed = (uint64_t)layout->slot_bytes * engine->max_loras;
    uint64_t available = backend->ops->memory_available(backend);
    model->weight_bytes += needed;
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

static bool read_head(struct startup *startup)
{
    return head_load(&startup->started->model, is_dummy(startup) ? NULL : startup->checkpoint,
                     startup->folder, &startup->started->identity, startup->error);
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

static bool warm_up(struct startup *startup)
{
    struct decoder *model = &startup->started->model;
    tower_warm_up(&startup->started->tower, model->supplied);
    return model->backend->ops->prepare(model->backend, startup->started->forward, model, startup->error);
}

static uint64_t page_bytes(const struct decoder *model)
{
    return (uint64_t)model->backend->ops->kv_page_bytes(model->backend, &model->partition.heads) *
           model->partition.layers.count;
}

/* Sets `kv_pages` to what this shard can hold. */
static bool size_pool(struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    struct decoder *model = &startup->started->model;
    struct backend *backend = model->backend;
    if (model->config.encoder)
        return true;
    uint64_t available = backend->ops->memory_available(backend);
    uint64_t page = page_bytes(model);
    uint64_t one_context = DIVIDE_UP(context_wanted(startup->setup), KV_PAGE_TOKENS) * page;

    uint64_t bytes =
        pool_size_bytes(engine, available, one_context, backend->host_memory ? startup->stage->seats : 0);
    if (bytes > available)
        return FAIL(startup->error,
                    "too little memory on %s: --kv-cache-memory-bytes is %s and the weights leave %s a "
                    "shard; lower it",
                    backend->device, size_text(bytes).text, size_text(available).text);
    const char *remedy = engine->kv_bytes ? "raise --kv-cache-memory-bytes" : "free some memory";
    if (bytes < page)
        return FAIL(startup->error,
                    "too little memory on %s for the KV cache: it has %s and one page needs %s; %s",
                    backend->device, size_text(bytes).text, size_text(page).text, remedy);
    int32_t pages = (int32_t)MIN(bytes / page, (uint64_t)INT32_MAX / KV_PAGE_TOKENS);
    if (engine->max_context && bytes < one_context)
        return FAIL(startup->error,
                    "too little memory on %s for --max-model-len %d: it needs %s of KV cache and %s holds %d "
                    "tokens; lower it, or %s",
                    backend->device, engine->max_context, size_text(one_context).text, size_text(bytes).text,
                    pages * KV_PAGE_TOKENS, remedy);
    startup->started->limits.kv_pages = pages;
    return true;
}

/* Page numbers are common to all shards, so the smallest pool counts. */
static bool create_pool(struct startup *startup)
{
    struct collectives *collectives = startup->job;
    struct link_ready *limits = &startup->started->limits;
    struct decoder *model = &startup->started->model;
    if (model->config.encoder) {
        limits->max_context = context_wanted(startup->setup);
        return true;
    }
    int32_t *pages = memory_new((size_t)collectives->count, sizeof *pages);
    collectives->all_gather(collectives, &limits->kv_pages, pages, sizeof *pages);
    for (int32_t rank = 0; rank < collectives->count; rank++)
        limits->kv_pages = MIN(limits->kv_pages, pages[rank]);
    free(pages);

    limits->max_context = MIN(context_wanted(startup->setup), limits->kv_pages * KV_PAGE_TOKENS);
    startup->started->report.kv_bytes = limits->kv_pages * page_bytes(model);
    model->kv_pool = model->backend->ops->kv_pool_create(model->backend, &model->partition.heads,
                                                         model->partition.layers.count, limits->kv_pages);
    return model->kv_pool ||
           FAIL(startup->error, "too little memory on %s for a KV cache of %s; lower --kv-cache-memory-bytes",
                model->backend->device, size_text(startup->started->report.kv_bytes).text);
}

static bool record_steps(struct startup *startup)
{
    struct decoder *model = &startup->started->model;
    const struct ops *ops = model->backend->ops;
    return !ops->record || ops->record(model->backend, startup->started->forward, model, startup->error);
}

/* True if `ok` holds on every shard. A reason that not all shards share says whose it is. */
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

/* Each may make collective calls, so no shard enters one that another will not. */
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
    {open_device, "opening its device"},
    {reserve_memory, "reserving memory"},
    {read_head, "reading its head"},
    {read_weights, "reading its weights"},
    {read_tower, "reading its vision tower"},
    {identify_weights, "identifying the weights"},
    {reserve_adapter_slots, "reserving adapter slots"},
    {try_adapters, "trying the adapters"},
    {check_device, "checking its kernels"},
    {warm_up, "warming up"},
    {size_pool, "sizing the KV cache"},
    {create_pool, "making the KV cache"},
    {record_steps, "recording its graphs"},
};

bool start_model(struct started *started, const struct link_setup *setup, const char *own_model,
                 struct collectives *stage, struct error *error)
{
    struct startup startup = {.started = started,
                              .setup = setup,
                              .own_model = own_model,
                              .stage = stage,
                              .job = collectives_job(stage),
                              .checkpoint = &started->checkpoint,
                              .error = error};
    gethostname(startup.host, sizeof startup.host - 1);
    *started = (struct started){
        .forward = setup->model.encoder ? encoder_forward : decoder_forward,
        .model = {.config = setup->model,
                  .format = (enum weight_format)setup->options.quantization,
                  .partition = partition_model(&setup->model, &setup->options.layout, startup.job->rank)}};
    started->tower = tower_create(&setup->model, &setup->options.layout, startup.job->rank);
    started->identity = identity_create(&started->model.config, &started->model.partition);
    struct link_shard *report = &started->report;
    report->layers = started->model.partition.layers;
    report->query_heads = started->model.partition.heads.queries.count;
    report->kv_heads = started->model.partition.heads.kv.count;

    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(phases); i++) {
        activity_enter(phases[i].name);
        ok = agree(&startup, phases[i].run(&startup));
    }
    activity_enter("serving");
    free(startup.folder);
    if (setup->options.max_loras == 0)
        checkpoint_close(startup.checkpoint);

    const struct backend *backend = started->model.backend;
    report->weight_bytes = started->model.weight_bytes;
    if (ok)
        report->replaced = backend->replaced;
    return ok;
}

void start_undo(struct started *started)
{
    if (started->model.backend)
        started->model.backend->ops->destroy(started->model.backend);
    free(started->model.weights.layers);
    identity_free(&started->identity);
    tower_free(&started->tower);
    free(started->adapters.targets.items);
    checkpoint_close(&started->checkpoint);
    *started = (struct started){0};
}
