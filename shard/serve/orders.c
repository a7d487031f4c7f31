#include "shard/serve/orders.h"

#include <malloc.h>
#include <stdlib.h>

#include "base/activity.h"
#include "comm/link/socket.h"
#include "comm/link/weights.h"
#include "shard/serve/cores.h"
#include "shard/serve/steps.h"

struct shard {
    struct shard_link *link;
    struct link_setup *setup;
    const char *own_model;
    struct collectives *stage;
    ARRAY(struct model_files *) versions; /* the same ones on every shard of the group */
    struct started started;
    struct steps *steps; /* NULL unless a model is on the device */
};

/* The files of the setup's version. */
static struct model_files *find_or_open(struct shard *shard, struct error *error)
{
    for (size_t i = 0; i < shard->versions.count; i++)
        if (shard->versions.items[i]->number == shard->setup->weights_number)
            return shard->versions.items[i];
    struct model_files *files =
        model_files_open(shard->setup, shard->own_model, collectives_job(shard->stage), error);
    if (files)
        ARRAY_PUSH(&shard->versions, files);
    return files;
}

/* Closes the files of all versions but the one numbered `*kept`, if there is one. */
static void close_versions(struct shard *shard, const uint64_t *kept)
{
    size_t count = 0;
    for (size_t i = 0; i < shard->versions.count; i++) {
        struct model_files *files = shard->versions.items[i];
        if (kept && files->number == *kept) {
            shard->versions.items[count++] = files;
            continue;
        }
        if (files == shard->started.files)
            shard->started.files = NULL;
        model_files_close(files);
    }
    shard->versions.count = count;
}

static void unload(struct shard *shard)
{
    steps_stop(shard->steps);
    shard->steps = NULL;
    start_undo(&shard->started);
    malloc_trim(0);
}

/* A later start must give the same answers as this one, so it keeps what this one chose. */
static void keep_choices(struct shard *shard)
{
    struct link_setup *setup = shard->setup;
    setup->options.layout.team_shards = cache_groups_team(&shard->started.limits.groups);
    setup->options.had_gpus |= shard->started.report.on_gpu;
    setup->trial_count = 0;
}

/* Writing over the old weights is quickest. Where that fails, a new start either works or says why not. */
static bool load(struct shard *shard, struct error *error)
{
    bool was_loaded = shard->steps;
    steps_stop(shard->steps);
    shard->steps = NULL;
    struct model_files *files = find_or_open(shard, error);
    bool ok = files && was_loaded && start_refill(&shard->started, shard->setup, files, shard->stage, error);
    if (!ok) {
        unload(shard);
        ok = files && start_model(&shard->started, shard->setup, files, shard->stage, error);
    }
    if (!ok) {
        unload(shard);
        return false;
    }
    keep_choices(shard);
    shard->steps = steps_start(shard->link, &shard->started, shard->setup, shard->stage);
    return true;
}

static void obey(struct shard *shard)
{
    struct link_order order;
    CHECK(
        link_read(&(struct link_reader){shard->link->in.data, shard->link->in.length}, &order, sizeof order));
    link_setup_take_weights(shard->setup, &order.weights);
    shard->setup->options.max_context = order.max_context;
    struct error error;
    bool ok = true;
    switch (order.kind) {
    case ORDER_CHECK:
        ok = find_or_open(shard, &error);
        break;
    case ORDER_LOAD:
        if (load(shard, &error))
            return;
        ok = false;
        break;
    case ORDER_UNLOAD:
        unload(shard);
        break;
    default:
        close_versions(shard, &order.weights.number);
        return;
    }
    shard_link_send(shard->link, LINK_ORDER_DONE, error.message, ok ? 0 : strlen(error.message));
}

static enum link_frame serve(struct shard *shard)
{
    const struct engine_options *options = &shard->setup->options;
    if (!options->takes_orders && options->max_loras == 0)
        close_versions(shard, NULL);
    for (;;) {
        activity_enter(shard->steps ? "serving" : "idle");
        enum link_frame frame =
            shard->steps ? steps_run(shard->steps) : shard_link_receive(shard->link, shard->stage);
        if (frame != LINK_ORDER)
            return frame;
        obey(shard);
    }
}

enum link_frame orders_serve(struct shard_link *link, struct link_setup *setup, const char *own_model,
                             struct collectives *stage)
{
    struct shard shard = {link, setup, own_model, .stage = stage};
    setup->options.threads = cores_claim(stage, setup->options.threads);
    struct error error;
    enum link_frame end;
    if (layout_check(&setup->options.layout, &setup->model, &error) &&
        (setup->stays_idle || load(&shard, &error))) {
        end = serve(&shard);
    } else {
        monitor_send_failure(link->monitor, &error);
        end = link_receive(link->socket, LINK_MAX_PAYLOAD, &link->in);
    }
    steps_stop(shard.steps);
    if (end == LINK_FAREWELL)
        monitor_allow_exit(link->monitor);
    start_undo(&shard.started);
    close_versions(&shard, NULL);
    free(shard.versions.items);
    return end;
}
