#include "launcher/serve.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "base/log_queue.h"
#include "kernels/cuda/load.h"
#include "launcher/mpirun.h"
#include "launcher/nodes/node.h"
#include "launcher/server_description.h"
#include "launcher/vllm_flags.h"
#include "planner/gpu_fit.h"
#include "shard/serve/shard.h"

#define ANY_INTERFACE "0.0.0.0:0"

/* One run of a coordinator. */
struct launch {
    struct coordinator_options options;
    struct invitation invitation;
    struct shard_source source;
    struct hostfile hosts;
    int32_t replica_shards;
    struct buffer host_names;
};

static int exit_status(bool ok, const struct error *error)
{
    if (!ok)
        log_error("%s", error->message);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static bool read_secret(struct invitation *invitation, const char *address, struct error *error)
{
    const char *secret = getenv(LINK_SECRET_VARIABLE);
    if ((!secret || !*secret) && !link_address_is_local(address))
        return FAIL(
            error,
            "a link over TCP needs a shared secret; set " LINK_SECRET_VARIABLE " to the same random text for "
            "every node, or for the coordinator and the shards, such as that of `openssl rand -hex 32`; "
            "your own mpirun needs -x " LINK_SECRET_VARIABLE);
    return (size_t)snprintf(invitation->secret, sizeof invitation->secret, "%s", secret ? secret : "") <
               sizeof invitation->secret ||
           FAIL(error, LINK_SECRET_VARIABLE " is longer than %zu bytes", sizeof invitation->secret - 1);
}

/* With --link-listen or --nnodes, others may connect, and the secret is the user's. */
static bool open_link(struct launch *launch, const struct options *options, bool other_hosts,
                      struct error *error)
{
    struct link_address for_nodes = node_options_listened(&options->nodes);
    const char *address = options->nodes.count > 1 ? for_nodes.text : options->link_listen;
    if (!address)
        snprintf(launch->invitation.secret, sizeof launch->invitation.secret, "%s", link_new_secret().text);
    else if (!link_check_address(address, error) || !read_secret(&launch->invitation, address, error))
        return false;
    launch->options.shards_fetch_weights = other_hosts;
    launch->source = (struct shard_source){
        .listener = link_listen(address       ? address
                                : other_hosts ? ANY_INTERFACE
                                              : NULL,
                                &launch->invitation.address, error),
        .secret = launch->invitation.secret,
        .replicas = options->replicas,
        .nodes = options->nodes.count,
        .open = options->link_listen,
        .context = launch,
    };
    return launch->source.listener >= 0;
}

static struct launch begin(const struct options *options)
{
    struct launch launch = {.options = options->coordinator, .source.listener = -1};
    launch.options.telemetry.description = server_description(options);
    vllm_flags_announce(&options->ignored);
    struct engine_options *engine = &launch.options.engine;
    struct layout *layout = &engine->layout;
    engine->stages_follow_hosts =
        engine->device != DEVICE_CPU && !layout->tensor_shards && !layout->stages && !layout->shares.count;
    layout->stages = MAX(layout->stages, 1);
    layout_follow_shares(layout);
    return launch;
}

/* Runs the coordinator, unless `ok` is false already. `decide` completes the layout. */
static int coordinate(struct launch *launch, bool ok, struct error *error,
                      bool (*decide)(struct launch *launch, struct link_setup *setup, struct error *error))
{
    log_queue_start();
    struct coordinator *coordinator = ok ? coordinator_create(&launch->options, error) : NULL;
    struct link_setup *setup = coordinator ? coordinator_setup(coordinator) : NULL;
    ok = setup && layout_check(&setup->options.layout, &setup->model, error) &&
         (!decide || decide(launch, setup, error)) &&
         coordinator_run(coordinator, launch->source, launch->invitation.address.text, error);
    int status = exit_status(ok, error);
    if (launch->source.listener >= 0)
        close(launch->source.listener);
    if (coordinator)
        coordinator_destroy(coordinator);
    free(launch->hosts.hosts.items);
    buffer_free(&launch->host_names);
    log_queue_flush();
    return status;
}

static struct range ranks_of(const struct launch *launch, int32_t replica)
{
    return (struct range){replica * launch->replica_shards, launch->replica_shards};
}

static bool start_replica(void *context, int32_t number, uint64_t group, struct job_process *process,
                          struct error *error)
{
    const struct launch *launch = context;
    char group_text[24];
    snprintf(group_text, sizeof group_text, "%" PRIu64, group);
    const char *const arguments[] = {"shard", "--coordinator", launch->invitation.address.text, NULL};
    const char *const variables[] = {LINK_SECRET_VARIABLE, launch->invitation.secret, MPIRUN_GROUP_VARIABLE,
                                     group_text, NULL};
    struct mpirun_job job = {&launch->hosts, ranks_of(launch, number), arguments, variables,
                             launch->source.nodes > 1 ? launch->invitation.address.text : NULL};
    return mpirun_start(&job, process, error);
}

static const char *name_hosts(void *context, int32_t number)
{
    struct launch *launch = context;
    buffer_truncate(&launch->host_names, 0);
    hostfile_list(&launch->hosts, ranks_of(launch, number), ", ", &launch->host_names);
    return launch->host_names.length ? launch->host_names.data : "all this one";
}

static bool decide_layout(struct launch *launch, struct link_setup *setup, struct error *error)
{
    struct layout *layout = &setup->options.layout;
    int32_t replicas = launch->source.replicas;
    bool spans_hosts = hostfile_has_other_hosts(&launch->hosts);
    int32_t stage_slots = MAX(hostfile_slots(&launch->hosts) / (layout->stages * replicas), 1);
    /* Only the shards can tell whether their hosts have GPUs, so then the layout waits for them. */
    bool waits = spans_hosts && setup->options.stages_follow_hosts;
    if (launch->hosts.hosts.count > 0 && !layout->tensor_shards && !waits)
        layout->tensor_shards = stage_slots;
    if ((!spans_hosts && !gpu_fit_layout(setup, replicas, &layout->tensor_shards, error)) ||
        !layout_check(layout, &setup->model, error))
        return false;
    launch->replica_shards = waits ? stage_slots : layout_shards(layout);
    int32_t shards = (int32_t)MIN((int64_t)launch->replica_shards * replicas, INT32_MAX);
    if (shards < launch->source.nodes)
        return FAIL(error,
                    "--nnodes is %d, but the layout has only %d shard%s; -tp, -pp and -dp count all nodes",
                    launch->source.nodes, shards, shards > 1 ? "s" : "");
    return hostfile_place(&launch->hosts, shards, error);
}

/* Without -tp, each node gets a shard for each GPU that this one has. */
static void list_nodes(struct launch *launch, const struct node_options *nodes)
{
    const struct engine_options *engine = &launch->options.engine;
    struct cuda_devices gpus;
    struct error ignored; /* the shards will meet the same error, and report it */
    bool counts_gpus =
        !engine->layout.tensor_shards && engine->device != DEVICE_CPU && cuda_plugin_probe(&gpus, &ignored);
    node_options_hosts(nodes, counts_gpus ? gpus.count : 0, &launch->hosts);
}

static int supervise(const struct options *options)
{
    struct launch launch = begin(options);
    struct error error;
    if (options->nodes.count > 1)
        list_nodes(&launch, &options->nodes);
    else if (!options->hostfile)
        mpirun_warn_of_separate_tasks();
    bool ok = (!options->hostfile || hostfile_read(&launch.hosts, options->hostfile, &error)) &&
              open_link(&launch, options, hostfile_has_other_hosts(&launch.hosts), &error);
    launch.source.start = start_replica;
    launch.source.hosts = name_hosts;
    return coordinate(&launch, ok, &error, decide_layout);
}

int serve_as_coordinator(const struct options *options)
{
    struct launch launch = begin(options);
    struct error error;
    int32_t rank;
    int32_t ranks;
    bool ok = (!mpirun_find_rank(&rank, &ranks) || ranks == 1 ||
               FAIL(&error,
                    "there is one coordinator; start it by itself, and only `trireme shard` under mpirun")) &&
              open_link(&launch, options, true, &error);
    return coordinate(&launch, ok, &error, NULL);
}

static bool check_job(struct launch *launch, const struct options *options, int32_t ranks,
                      struct error *error)
{
    if (options->hostfile || options->link_listen)
        return FAIL(error, "under mpirun, %s",
                    options->hostfile
                        ? "give --hostfile to mpirun and not to trireme"
                        : "no group can join, so leave --link-listen out, or use `trireme coordinator`");
    if (ranks % options->replicas != 0)
        return FAIL(error, "%d ranks do not divide into the %d replicas of --data-parallel-size", ranks,
                    options->replicas);
    struct engine_options *engine = &launch->options.engine;
    return (engine->stages_follow_hosts && mpirun_spans_hosts()) ||
           layout_fit_shards(&engine->layout, ranks / options->replicas, error);
}

/* This process is rank 0 of a user's mpirun. It forks the coordinator before MPI starts, and exits when the
 * coordinator does. */
static int lead_job(const struct options *options, int32_t ranks, struct shard_options *shard)
{
    struct launch launch = begin(options);
    struct error error;
    pid_t launcher = getppid();
    pid_t child = -1;
    if (check_job(&launch, options, ranks, &error) &&
        open_link(&launch, options, mpirun_spans_hosts(), &error) && (child = fork()) < 0)
        error_format(&error, "cannot start the coordinator: %s", strerror(errno));
    if (child < 0)
        return exit_status(false, &error);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        mpirun_widen_affinity(launcher);
        return coordinate(&launch, true, &error, NULL);
    }
    close(launch.source.listener);
    shard->invitation = launch.invitation;
    int status;
    return shard_run(shard) && waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status)
                                                                                        : EXIT_FAILURE;
}

static int serve_as_node(const struct options *options)
{
    struct invitation invitation;
    struct node_config config = {options->nodes, invitation.secret, options->coordinator.model,
                                 options->coordinator.limits.group_timeout};
    struct error error;
    return exit_status(read_secret(&invitation, node_options_dialled(&options->nodes).text, &error) &&
                           node_run(&config, &error),
                       &error);
}

int serve(const struct options *options)
{
    int32_t rank;
    int32_t ranks;
    if (options->nodes.rank > 0)
        return serve_as_node(options);
    if (options->nodes.count > 1 || !mpirun_find_rank(&rank, &ranks))
        return supervise(options);
    mpirun_prepare_rank();
    struct shard_options shard = {.invited_by_rank_0 = true,
                                  .replicas = options->replicas,
                                  .patience = options->coordinator.limits.group_timeout,
                                  .shares_log = true};
    if (rank == 0)
        return lead_job(options, ranks, &shard);
    return shard_run(&shard) ? EXIT_SUCCESS : EXIT_FAILURE;
}

int serve_as_shard(const struct options *options)
{
    mpirun_prepare_rank();
    const char *group = getenv(MPIRUN_GROUP_VARIABLE);
    struct shard_options shard = {.replicas = 1,
                                  .group = group ? strtoull(group, NULL, 10) : 0,
                                  .model = options->coordinator.model,
                                  .patience = options->connect_timeout,
                                  .shares_log = group};
    snprintf(shard.invitation.address.text, sizeof shard.invitation.address.text, "%s",
             options->link_address);
    struct error error;
    if (!link_check_address(options->link_address, &error) ||
        !read_secret(&shard.invitation, options->link_address, &error))
        return exit_status(false, &error);
    return shard_run(&shard) ? EXIT_SUCCESS : EXIT_FAILURE;
}
