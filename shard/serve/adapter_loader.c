#include "shard/serve/adapter_loader.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/file.h"
#include "hub/hub.h"
#include "shard/adapters/check.h"
#include "shard/adapters/packing.h"
#include "shard/serve/adapter_base.h"

struct adapter_loader {
    const struct started *started;
    struct monitor *monitor;
    int32_t slot_count;
    struct model_slice *unsplit;
    struct adapter_layout whole; /* of `unsplit`, to check against */
    struct base_verdict base;    /* used only by the loader's thread */
    pthread_t thread;
    _Atomic bool stopping;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t changed;
    ARRAY(struct link_adapter) queue;
    /* [slots] The packed adapters that wait for `adapter_loader_install`. NULL in a trial load. */
    struct packed_adapter *uploads;
    int32_t upload_count;
};

static char *slot_address(const struct adapter_loader *loader, int32_t slot)
{
    const struct adapter_layout *layout = &loader->started->adapters;
    return layout->slots + (size_t)(slot - 1) * layout->slot_bytes;
}

static void free_packed(struct packed_adapter *packed)
{
    free(packed->bytes);
    free(packed->written.items);
    *packed = (struct packed_adapter){0};
}

static void leave_for_upload(struct adapter_loader *loader, int32_t slot, struct packed_adapter packed)
{
    pthread_mutex_lock(&loader->lock);
    struct packed_adapter unused = loader->uploads[slot - 1];
    loader->uploads[slot - 1] = packed;
    loader->upload_count += !unused.bytes;
    pthread_mutex_unlock(&loader->lock);
    free_packed(&unused);
}

static bool fill_slot(struct adapter_loader *loader, const struct adapter_files *files, int32_t slot,
                      struct error *error)
{
    const struct model *model = &loader->started->model;
    const struct adapter_layout *layout = &loader->started->adapters;
    bool in_place = model->backend->host_memory;
    struct packed_adapter packed = {.bytes = in_place ? slot_address(loader, slot)
                                                      : memory_new(layout->slot_bytes, 1)};
    packing_begin(&packed, layout);
    bool ok = true;
    for (size_t i = 0; ok && i < layout->targets.count; i++)
        ok = loader->stopping ? FAIL(error, "the shard is stopping")
                              : packing_add_target(&packed, files, model, &layout->targets.items[i], error);
    if (in_place)
        packed.bytes = NULL;
    if (ok && !in_place && loader->uploads)
        leave_for_upload(loader, slot, packed);
    else
        free_packed(&packed);
    return ok;
}

static bool fill_slot_from_sound_base(struct adapter_loader *loader, const struct adapter_files *files,
                                      int32_t slot, struct error *error)
{
    if (!base_is_read_by(files, &loader->whole))
        return fill_slot(loader, files, slot, error);
    return base_check(&loader->base, loader->started, error) && fill_slot(loader, files, slot, error) &&
           base_check_unwritten(&loader->base, loader->started, error);
}

/* A hub adapter is pinned to the coordinator's commit, which names its snapshot. */
static char *find_folder(const struct link_adapter *order, struct error *error)
{
    if (*order->repository)
        return hub_resolve(order->repository, strrchr(order->folder, '/') + 1, HUB_ADAPTER, error);
    if (file_is_folder(order->folder))
        return memory_duplicate_string(order->folder);
    error_format(error, "there is no folder %s; an adapter's folder must be at the same path on every host",
                 order->folder);
    return NULL;
}

static enum adapter_outcome load_files(struct adapter_loader *loader, const struct link_adapter *order,
                                       const struct adapter_files *files, struct error *error)
{
    bool same = files->config.fingerprint == order->fingerprint;
    bool ok = same && adapter_config_check_rank(&files->config, loader->whole.max_rank, error) &&
              adapter_check_tensors(files, &loader->whole, error) &&
              fill_slot_from_sound_base(loader, files, order->slot, error);
    if (same && !checkpoint_changes(&files->tensors, NULL))
        return ok ? ADAPTER_LOADED : ADAPTER_FAILED;
    error_format(error, "the files in %s have changed, or differ from the coordinator's", order->folder);
    return ADAPTER_CHANGED;
}

static enum adapter_outcome load(struct adapter_loader *loader, const struct link_adapter *order,
                                 struct error *error)
{
    const struct started *started = loader->started;
    struct adapter_files files = {.base = locator_create(&started->files->checkpoint, &started->config)};
    char *folder = find_folder(order, error);
    bool opened = folder && adapter_config_load(folder, &files.config, &files.tensors, error);
    free(folder);
    if (!opened)
        return ADAPTER_FAILED;
    enum adapter_outcome outcome = load_files(loader, order, &files, error);
    safetensors_close(&files.tensors);
    adapter_config_free(&files.config);
    return outcome;
}

static bool take_order(struct adapter_loader *loader, struct link_adapter *order)
{
    pthread_mutex_lock(&loader->lock);
    while (loader->queue.count == 0 && !loader->stopping)
        pthread_cond_wait(&loader->changed, &loader->lock);
    bool taken = !loader->stopping;
    if (taken) {
        *order = loader->queue.items[0];
        memmove(loader->queue.items, loader->queue.items + 1, --loader->queue.count * sizeof *order);
    }
    pthread_mutex_unlock(&loader->lock);
    return taken;
}

static void *work(void *argument)
{
    struct adapter_loader *loader = argument;
    struct link_adapter order;
    while (take_order(loader, &order)) {
        struct error error;
        struct link_adapter_loaded answer = {order.ticket, order.slot, load(loader, &order, &error)};
        struct buffer out = {0};
        link_begin_frame(&out, LINK_ADAPTER_LOADED);
        buffer_append(&out, &answer, sizeof answer);
        if (answer.outcome != ADAPTER_LOADED)
            buffer_append_string(&out, error.message);
        link_end_frame(&out, 0);
        if (!loader->stopping)
            monitor_send(loader->monitor, &out);
        buffer_free(&out);
    }
    return NULL;
}

static void lay_out_whole(struct adapter_loader *loader, const struct engine_options *options)
{
    const struct started *started = loader->started;
    loader->unsplit = model_slice_whole(&started->config);
    loader->whole = adapter_layout_of(loader->unsplit, options, started->backend->weight_dtype);
}

static void free_whole(struct adapter_loader *loader)
{
    free(loader->whole.targets.items);
    model_slice_free(loader->unsplit);
}

bool adapter_loader_try(const struct started *started, const struct engine_options *options,
                        const struct link_adapter *order, struct error *error)
{
    struct adapter_loader loader = {.started = started};
    lay_out_whole(&loader, options);
    bool ok = load(&loader, order, error) == ADAPTER_LOADED;
    free_whole(&loader);
    return ok;
}

struct adapter_loader *adapter_loader_start(const struct started *started,
                                            const struct engine_options *options, struct monitor *monitor)
{
    if (options->max_loras == 0)
        return NULL;
    struct adapter_loader *loader = memory_new(1, sizeof *loader);
    loader->started = started;
    loader->monitor = monitor;
    loader->slot_count = options->max_loras;
    lay_out_whole(loader, options);
    loader->uploads = memory_new((size_t)options->max_loras, sizeof *loader->uploads);
    CHECK(pthread_mutex_init(&loader->lock, NULL) == 0 && pthread_cond_init(&loader->changed, NULL) == 0 &&
          pthread_create(&loader->thread, NULL, work, loader) == 0);
    return loader;
}

void adapter_loader_stop(struct adapter_loader *loader)
{
    if (!loader)
        return;
    pthread_mutex_lock(&loader->lock);
    loader->stopping = true;
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->lock);
    pthread_join(loader->thread, NULL);
    pthread_cond_destroy(&loader->changed);
    pthread_mutex_destroy(&loader->lock);
    for (int32_t i = 0; i < loader->slot_count; i++)
        free_packed(&loader->uploads[i]);
    free(loader->uploads);
    free(loader->queue.items);
    free_whole(loader);
    free(loader);
}

void adapter_loader_queue(struct adapter_loader *loader, struct link_reader payload)
{
    struct link_adapter order;
    CHECK(loader && link_read(&payload, &order, sizeof order) && order.slot > 0 &&
          order.slot <= loader->slot_count);
    pthread_mutex_lock(&loader->lock);
    ARRAY_PUSH(&loader->queue, order);
    pthread_cond_signal(&loader->changed);
    pthread_mutex_unlock(&loader->lock);
}

void adapter_loader_install(struct adapter_loader *loader)
{
    if (!loader)
        return;
    struct backend *backend = loader->started->model.backend;
    pthread_mutex_lock(&loader->lock);
    for (int32_t slot = 1; loader->upload_count > 0; slot++) {
        struct packed_adapter *packed = &loader->uploads[slot - 1];
        for (size_t i = 0; i < packed->written.count; i++) {
            struct extent extent = packed->written.items[i];
            backend->ops->upload(backend, slot_address(loader, slot) + extent.offset,
                                 packed->bytes + extent.offset, extent.bytes);
        }
        loader->upload_count -= packed->bytes != NULL;
        free_packed(packed);
    }
    pthread_mutex_unlock(&loader->lock);
}
