#include "shard/serve/shard.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "comm/host/group.h"
#include "kernels/cpu/cpu.h"
#include "shard/serve/device.h"
#include "shard/serve/orders.h"

#define RETRY_MICROSECONDS 250000
/* A shard waits this much longer than the coordinator does on a silent link, so that the coordinator times
 * out first and can name the shard. */
#define SILENCE_MARGIN_SECONDS 2

static struct link_identity identify(struct collectives *job, uint64_t group)
{
    struct link_identity identity = {.group = group ? group : link_new_group(),
                                     .rank = job->rank,
                                     .count = job->count,
                                     .pid = getpid(),
                                     .cpu_features = cpu_features()};
    job->broadcast(job, &identity.group, sizeof identity.group);
    gethostname(identity.host, sizeof identity.host - 1);
    return identity;
}

static int connect_patiently(const struct shard_options *options, bool speaks, struct error *error)
{
    const char *address = options->invitation.address.text;
    double deadline = clock_seconds() + (options->shares_log ? 0 : options->patience);
    int link = link_connect(address, error);
    if (link < 0 && speaks && clock_seconds() < deadline)
        log_warning("%s; trying for %g s", error->message, options->patience);
    while (link < 0 && clock_seconds() < deadline) {
        usleep(RETRY_MICROSECONDS);
        link = link_connect(address, error);
    }
    return link;
}

/* Returns a link on which the greeting has succeeded, or -1. */
static int open_link(const struct shard_options *options, const struct link_identity *identity,
                     struct error *error)
{
    int link = connect_patiently(options, identity->rank == 0, error);
    if (link < 0)
        return -1;
    /* A coordinator on this host may be downloading the model. */
    link_limit_reads(link, link_address_is_local(options->invitation.address.text) ? 0 : options->patience);
    link_limit_silence(link, options->patience);
    if (!link_greet(link, identity, options->invitation.secret, error)) {
        close(link);
        return -1;
    }
    link_limit_reads(link, 0);
    return link;
}

static void take_seat(struct collectives *collectives, struct link_seat seat)
{
    collectives->seat = seat.index;
    collectives->seats = seat.count;
}

/* Loads the model and serves. Returns the frame that ended it, whose payload is in `link->in`. */
static enum link_frame work(struct shard_link *link, struct collectives **collectives, const char *own_model)
{
    struct link_setup setup;
    struct link_reader payload = {link->in.data, link->in.length};
    CHECK(link_read(&payload, &setup, sizeof setup) &&
          payload.left == setup.trial_count * sizeof *setup.trials);
    setup.trials = memory_new((size_t)setup.trial_count, sizeof *setup.trials);
    link_read(&payload, setup.trials, payload.left);
    link_limit_silence(link->socket, setup.options.compute.step_timeout + SILENCE_MARGIN_SECONDS);
    cpu_forgo_features(setup.cpu_features_off);
    take_seat(*collectives, setup.seat);
    if (setup.gpu_layout.stages != setup.options.layout.stages && device_all_have_gpus(*collectives))
        setup.options.layout = setup.gpu_layout;
    *collectives = group_enter_stage(*collectives, setup.options.layout.stages);
    if (!setup.options.mpi_collectives)
        group_use_shared_memory(*collectives);

    enum link_frame end = orders_serve(link, &setup, own_model, *collectives);
    free(setup.trials);
    return end;
}

bool shard_run(const struct shard_options *given)
{
    struct shard_options options = *given;
    struct collectives *collectives = group_join();
    if (options.invited_by_rank_0)
        collectives->broadcast(collectives, &options.invitation, sizeof options.invitation);
    collectives = group_enter_replica(collectives, options.replicas);
    struct link_identity identity = identify(collectives, options.group);

    struct error error;
    struct shard_link link = {.socket = open_link(&options, &identity, &error)};
    if (link.socket < 0) {
        if (options.shares_log && link_address_is_local(options.invitation.address.text)) {
            group_leave(collectives);
            return true;
        }
        /* Other ranks may have connected. Exiting without them makes mpirun end them. */
        log_error("shard %d on %s: %s", identity.rank, identity.host, error.message);
        return false;
    }

    link.monitor = monitor_start(link.socket);
    enum link_frame end = link_receive(link.socket, LINK_MAX_PAYLOAD, &link.in);
    if (end == LINK_SETUP)
        end = work(&link, &collectives, options.model);
    bool ok = end == LINK_FAREWELL || options.shares_log;
    if (!ok && identity.rank == 0)
        log_error("%s",
                  end == LINK_FAILURE ? buffer_text(&link.in) : "the link to the coordinator has closed");
    group_leave(collectives);
    monitor_stop(link.monitor);
    buffer_free(&link.in);
    close(link.socket);
    return ok;
}
