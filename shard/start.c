#include "shard/start.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "shard/cores.h"
#include "shard/device.h"
#include "shard/load.h"

/* Without --kv-cache-memory-bytes, the pool takes at most this share of the host memory that the weights
 * leave, and no more than this size on a host unless one context needs it. */
#define HOST_KV_SHARE 0.5
#define HOST_KV_BYTES (4 * GIB)

struct startup {
    struct started *started;
    const struct link_setup *setup;
    struct collectives *collectives;
    struct checkpoint checkpoint;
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

static bool open_checkpoint(struct startup *startup)
{
    const struct model_config *config = &startup->setup->model;
    if (is_dummy(startup)) {
        startup->checkpoint_dtype = config->dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : config->dtype;
        return true;
    }
    return checkpoint_open(&startup->checkpoint, startup->setup->folder, startup->error) &&
           load_check(&startup->checkpoint, config, &startup->checkpoint_dtype, startup->error);
}

static bool open_device(struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    struct collectives *collectives = startup->collectives;
    struct decoder *model = &startup->started->model;
    struct range *vocabulary = memory_new((size_t)collectives->count, sizeof *vocabulary);
    for (int32_t rank = 0; rank < collectives->count; rank++)
        vocabulary[rank] =
            partition_model(&model->config, &engine->layout, collectives->stage * collectives->count + rank)
                .vocabulary;

    struct backend_options options = {
        .collectives = collectives,
        .dtype = (enum dtype)engine->dtype,
        .checkpoint_dtype = startup->checkpoint_dtype,
        .quantized = model->format != WEIGHT_FLOAT,
        .deterministic = engine->deterministic,
        .threads = cores_claim(collectives, engine->threads),
        .enforce_eager = engine->enforce_eager,
        .memory_utilization = engine->gpu_memory_utilization,
        .max_rows = engine->max_rows,
        .max_slots = engine->max_sequences,
        .max_context = context_wanted(startup->setup),
        .vocabulary = vocabulary,
    };
    decoder_describe(&model->config, &model->partition, &options);
    model->backend = device_open(engine, &options, startup->error);
    startup->started->limits.max_rows = options.max_rows;
    startup->started->report.threads = options.threads;
    free(vocabulary);
    if (model->backend && options.quantized && !model->backend->takes_integer_weights)
        return FAIL(startup->error, "%s (%s) has no integer kernels; leave --quantization out",
                    model->backend->device, model->backend->description);
    return model->backend;
}

static bool reserve_memory(struct startup *startup)
{
    struct decoder *model = &startup->started->model;
    struct backend *backend = model->backend;
    uint64_t available = backend->ops->memory_available(backend);
    uint64_t needed =
        load_weight_bytes(&model->config, &model->partition, backend->weight_dtype, model->format);
    startup->started->report.weight_bytes = needed;
    if (needed > available)
        return FAIL(startup->error,
                    "too little memory on %s: a shard's weights need %s and it has %s; free some, or spread "
                    "the model over more %s",
                    backend->device, size_text(needed).text, size_text(available).text,
                    backend->host_memory ? "hosts" : "devices");
    return decoder_allocate_scratch(model, startup->started->limits.max_rows,
                                    startup->setup->options.max_sequences) ||
           FAIL(startup->error,
                "too little memory on %s for a step's activations; lower --max-num-batched-tokens or "
                "--max-num-seqs",
                backend->device);
}

static bool read_weights(struct startup *startup)
{
    return load_weights(&startup->started->model, is_dummy(startup) ? NULL : &startup->checkpoint,
                        startup->checkpoint_dtype, startup->error);
}

static bool warm_up(struct startup *startup)
{
    struct decoder *model = &startup->started->model;
    return model->backend->ops->prepare(model->backend, decoder_forward, model, startup->error);
}

static uint64_t page_bytes(const struct decoder *model)
{
    return (uint64_t)model->backend->ops->kv_page_bytes(model->backend) * model->partition.layers.count;
}

/* Sets `kv_pages` to what this shard can hold. */
static bool size_pool(struct startup *startup)
{
    const struct engine_options *engine = &startup->setup->options;
    struct decoder *model = &startup->started->model;
    struct backend *backend = model->backend;
    uint64_t available = backend->ops->memory_available(backend);
    uint64_t page = page_bytes(model);
    uint64_t one_context = DIVIDE_UP(context_wanted(startup->setup), KV_PAGE_TOKENS) * page;

    uint64_t bytes = engine->kv_bytes ? (uint64_t)engine->kv_bytes : available;
    if (bytes > available)
        return FAIL(startup->error,
                    "too little memory on %s: --kv-cache-memory-bytes is %s and the weights leave %s a "
                    "shard; lower it",
                    backend->device, size_text(bytes).text, size_text(available).text);
    if (!engine->kv_bytes && backend->host_memory) {
        bytes = MAX(HOST_KV_BYTES / (uint64_t)startup->collectives->seats, one_context);
        /* A context that was asked for by name may take more than the polite share. */
        uint64_t share = (uint64_t)((double)available * HOST_KV_SHARE);
        bytes = MIN(bytes, engine->max_context && one_context < available ? MAX(share, one_context) : share);
    }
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
    struct collectives *collectives = startup->collectives;
    struct link_ready *limits = &startup->started->limits;
    struct decoder *model = &startup->started->model;
    int32_t *pages = memory_new((size_t)collectives->count, sizeof *pages);
    collectives->all_gather(collectives, &limits->kv_pages, pages, sizeof *pages);
    for (int32_t rank = 0; rank < collectives->count; rank++)
        limits->kv_pages = MIN(limits->kv_pages, pages[rank]);
    free(pages);

    limits->max_context = MIN(context_wanted(startup->setup), limits->kv_pages * KV_PAGE_TOKENS);
    startup->started->report.kv_bytes = limits->kv_pages * page_bytes(model);
    model->kv_pool =
        model->backend->ops->kv_pool_create(model->backend, model->partition.layers.count, limits->kv_pages);
    return model->kv_pool ||
           FAIL(startup->error, "too little memory on %s for a KV cache of %s; lower --kv-cache-memory-bytes",
                model->backend->device, size_text(startup->started->report.kv_bytes).text);
}

/* True if `ok` holds on every shard. A reason that not all shards share says whose it is. */
static bool agree(struct startup *startup, bool ok)
{
    struct collectives *collectives = startup->collectives;
    struct verdict {
        bool ok;
        struct error error;
        char host[sizeof startup->started->report.host];
    } mine = {.ok = ok};
    if (!ok)
        mine.error = *startup->error;
    memcpy(mine.host, startup->started->report.host, sizeof mine.host);
    struct verdict *all = memory_new((size_t)collectives->count, sizeof *all);
    collectives->all_gather(collectives, &mine, all, sizeof mine);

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

bool start_model(struct started *started, const struct link_setup *setup, struct collectives *collectives,
                 struct error *error)
{
    *started = (struct started){.model = {.config = setup->model,
                                          .format = (enum weight_format)setup->options.quantization,
                                          .partition = partition_model(&setup->model, &setup->options.layout,
                                                                       collectives_job(collectives)->rank)}};
    struct link_shard *report = &started->report;
    gethostname(report->host, sizeof report->host - 1);
    report->pid = getpid();
    report->query_heads = started->model.partition.heads.queries.count;
    report->kv_heads = started->model.partition.heads.kv.count;

    /* Each stage may make collective calls, so no shard enters one that another will not. */
    static bool (*const stages[])(struct startup *) = {
        open_checkpoint, open_device, reserve_memory, read_weights, warm_up, size_pool, create_pool};
    struct startup startup = {.started = started, .setup = setup, .collectives = collectives, .error = error};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(stages); i++)
        ok = agree(&startup, stages[i](&startup));
    checkpoint_close(&startup.checkpoint);

    const struct backend *backend = started->model.backend;
    if (ok) {
        snprintf(report->device, sizeof report->device, "%s", backend->device);
        snprintf(report->description, sizeof report->description, "%s", backend->description);
    }
    return ok;
}

void start_undo(struct started *started)
{
    if (started->model.backend)
        started->model.backend->ops->destroy(started->model.backend);
    free(started->model.weights.layers);
    *started = (struct started){0};
}
