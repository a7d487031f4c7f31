#include "coordinator/cluster/cluster.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/cluster/nodes.h"
#include "coordinator/cluster/state.h"

/* The first restart is immediate. After that the pauses double, until a step has been completed. */
#define FIRST_PAUSE_SECONDS 0.5
#define LONGEST_PAUSE_SECONDS 30.0
/* How long the first group that joins waits for others that are expected. */
#define COMPANY_SECONDS 5.0
#define FAREWELL_SECONDS 1.0

#define MOST_SECONDS_LEFT 1e6

static void give_up(struct cluster *cluster, const char *reason)
{
    if (cluster->failed)
        return;
    cluster->failed = true;
    event_del(cluster->ticker);
    cluster->events.failed(cluster->events.context, reason);
}

static bool is_in_state(const struct replica *replica, enum group_state state)
{
    return replica->group && replica->group->state == state;
}

static int32_t count_in_state(const struct cluster *cluster, enum group_state state)
{
    int32_t count = 0;
    const struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        count += is_in_state(replica, state);
    return count;
}

static struct replica *add_replica(struct cluster *cluster, bool supervised)
{
    struct replica *replica = memory_new(1, sizeof *replica);
    *replica =
        (struct replica){.cluster = cluster, .number = cluster->next_number++, .supervised = supervised};
    TAILQ_INSERT_TAIL(&cluster->replicas, replica, all);
    return replica;
}

static void remove_replica(struct replica *replica)
{
    TAILQ_REMOVE(&replica->cluster->replicas, replica, all);
    free(replica->past_times.items);
    free(replica);
}

static bool is_beyond_hope(const struct cluster *cluster)
{
    const struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (!replica->supervised || replica->failed_starts < cluster->limits.max_restarts)
            return false;
    return count_in_state(cluster, GROUP_READY) == 0;
}

static void plan_restart(struct replica *replica)
{
    struct cluster *cluster = replica->cluster;
    const char *reason = replica->last_failure.message;
    if (is_beyond_hope(cluster)) {
        struct error error;
        error_format(&error, "giving up after %d failed restarts (--max-restarts): %s",
                     replica->failed_starts, reason);
        give_up(cluster, error.message);
        return;
    }
    replica->seconds = replica->failures++
                           ? fmin(ldexp(FIRST_PAUSE_SECONDS, replica->failures - 2), LONGEST_PAUSE_SECONDS)
                           : 0;
    log_warning("replica %d: %s; restarting it in %g s", replica->number, reason, replica->seconds);
}

/* Ends a replica's group, or its attempt to gather one. A replica that is not supervised is freed. */
static void lose(void *context, const char *reason)
{
    struct replica *replica = context;
    struct cluster *cluster = replica->cluster;
    struct shard_source *source = &cluster->source;
    error_format(&replica->last_failure, "%s", reason);
    bool explained =
        replica->is_serving && !cluster->failed && cluster->events.lost(cluster->events.context, replica);
    replica->failures = explained ? 0 : replica->failures;
    replica->failed_starts += !replica->is_serving;
    for (size_t rank = 0; rank < replica->past_times.count; rank++)
        replica->past_times.items[rank] = replica_shard_times(replica, rank);
    replica->is_serving = false;
    bool joined = source->open && !replica->supervised;
    if (replica->group)
        shard_group_destroy(replica->group, reason);
    replica->group = NULL;
    replica->group_id = 0;
    if (replica->job)
        job_await_end(replica->job);

    if (cluster->failed)
        return;
    changes_note_loss(cluster, reason);
    if (joined) {
        log_warning("replica %d has left: %s", replica->number, reason);
        remove_replica(replica);
    } else if (replica->supervised && replica->was_ready && cluster->opened) {
        plan_restart(replica);
    } else {
        give_up(cluster, reason);
    }
}

static void start(struct replica *replica);

static void on_job_end(void *context)
{
    struct replica *replica = context;
    job_destroy(replica->job, 0);
    replica->job = NULL;
    /* Once all shards are connected, their links report their end, and with a reason. */
    if (replica->group_id && (!replica->group || replica->group->state == GROUP_GATHERING))
        lose(replica, "mpirun exited before the shards started; its own message, if any, is above");
    else if (!replica->group_id && replica->seconds <= 0 && !replica->cluster->failed)
        start(replica);
}

static void start(struct replica *replica)
{
    struct cluster *cluster = replica->cluster;
    struct job_process process;
    struct error error;
    replica->restarts += replica->was_ready;
    replica->seconds = 0;
    replica->group_id = link_new_group();
    if (cluster->source.start(cluster->source.context, replica->number, replica->group_id, &process, &error))
        replica->job = job_watch(cluster->loop, process, on_job_end, replica);
    else
        lose(replica, error.message);
}

static bool on_ready(void *context, struct error *error)
{
    struct replica *replica = context;
    struct cluster *cluster = replica->cluster;
    if (cluster->failed)
        return true;
    changes_go_on(cluster);
    if (!terms_accept(&cluster->terms, replica->group, error))
        return changes_note_failure(cluster, replica->group, error->message);
    progress_end(&cluster->progress);
    while (replica->past_times.count < (size_t)replica->group->count)
        ARRAY_PUSH(&replica->past_times, (struct link_times){0});
    replica->is_serving = true;
    replica->failed_starts = 0;
    cluster->events.ready(cluster->events.context, replica);
    replica->was_ready = true;

    /* Replicas that start together all take part in fixing the context length. */
    bool alone = cluster->source.open && !cluster->source.start;
    if (!cluster->opened && (alone || count_in_state(cluster, GROUP_READY) >= cluster->source.replicas)) {
        cluster->opened = cluster->terms.context_is_fixed = true;
        cluster->events.opened(cluster->events.context, cluster->terms.max_context);
    }
    return true;
}

static bool on_result(void *context, const struct step_result *result)
{
    struct replica *replica = context;
    const struct cluster *cluster = replica->cluster;
    replica->failures = 0;
    return cluster->failed || cluster->events.result(cluster->events.context, replica, result);
}

static bool on_adapter_answer(void *context, const struct adapter_answer *answer)
{
    struct replica *replica = context;
    const struct cluster *cluster = replica->cluster;
    return cluster->failed || cluster->events.adapter_answer(cluster->events.context, replica, answer);
}

static bool on_found(void *context, struct link_reader payload)
{
    struct replica *replica = context;
    const struct cluster *cluster = replica->cluster;
    return cluster->failed || cluster->events.found(cluster->events.context, replica, payload);
}

/* A group that was loading by itself, as after a restart, has failed like any start. */
static void on_order_done(void *context, const char *failure)
{
    struct replica *replica = context;
    if (failure && !changes_note_failure(replica->cluster, replica->group, failure))
        replica->group->failed_alone = true;
    changes_go_on(replica->cluster);
}

/* The first groups wait for one another, since a shard's cores depend on how many share its host. */
static bool awaits_company(const struct cluster *cluster)
{
    if (cluster->seating.hosts.count > 0 ||
        count_in_state(cluster, GROUP_GATHERED) >= cluster->source.replicas)
        return false;
    const struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (cluster->source.open && !cluster->source.start && replica->seconds > COMPANY_SECONDS)
            return false;
    return true;
}

static void load_gathered(struct cluster *cluster)
{
    if (count_in_state(cluster, GROUP_GATHERED) == 0 || awaits_company(cluster))
        return;
    seating_assign(&cluster->seating, &cluster->replicas);
    struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (is_in_state(replica, GROUP_GATHERED))
            terms_meet_cpus(&cluster->terms, replica->group);
    cluster->progress = progress_begin();
    for (struct replica *next = TAILQ_FIRST(&cluster->replicas); (replica = next);) {
        next = TAILQ_NEXT(replica, all);
        if (!is_in_state(replica, GROUP_GATHERED))
            continue;
        struct link_setup setup = *cluster->setup;
        link_setup_take_weights(&setup, &cluster->changes.weights);
        setup.stays_idle = cluster_mode(cluster) != CLUSTER_AWAKE;
        if (setup.stays_idle && cluster_mode(cluster) != CLUSTER_CHANGING)
            replica->failed_starts = 0; /* it has come as far as it may */
        changes_go_on(cluster);
        struct error error;
        if (terms_offer(&cluster->terms, replica->group, &setup, &error))
            shard_group_load(replica->group, setup);
        else
            lose(replica, error.message);
    }
}

/* Returns NULL for a shard that belongs to no replica, such as one of a group that was given up. */
static struct replica *find_replica(struct cluster *cluster, const struct link_identity *identity)
{
    if (cluster->failed || identity->count < 1 || identity->count > LINK_MAX_SHARDS || !identity->group)
        return NULL;
    struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (replica->group_id == identity->group)
            return replica;
    if (!cluster->source.open && cluster->next_number >= cluster->source.replicas)
        return NULL;
    replica = add_replica(cluster, false);
    replica->group_id = identity->group;
    return replica;
}

static void on_shard(void *context, struct bufferevent *link, const struct link_identity *identity,
                     const char *refusal)
{
    struct cluster *cluster = context;
    if (nodes_have(identity)) {
        nodes_admit(cluster->nodes, link, identity, refusal);
        return;
    }
    struct replica *replica = find_replica(cluster, identity);
    if (replica && !replica->group)
        replica->group = shard_group_create(identity->count,
                                            (struct group_events){on_ready, on_result, on_adapter_answer,
                                                                  on_found, on_order_done, lose, replica});
    if (!replica || !shard_group_add(replica->group, link, identity))
        gate_dismiss(link, "the coordinator expects no such shard");
    else if (refusal)
        lose(replica, refusal);
    else
        load_gathered(cluster);
}

/* At the pace that the shard has kept in its phase. Negative until that pace is known. */
static double seconds_left(const struct group_member *member)
{
    double done = member->status.share_done - member->share_at_first;
    double seconds = clock_seconds() - member->phase_began_at;
    return done > 0 ? MIN(seconds * (1 - member->status.share_done) / done, MOST_SECONDS_LEFT) : -1;
}

static void show_progress(struct cluster *cluster)
{
    const struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all) {
        if (!is_in_state(replica, GROUP_LOADING) || !progress_is_due(&cluster->progress))
            continue;
        const struct group_member *slowest = shard_group_slowest(replica->group);
        char figures[200];
        int length = snprintf(figures, sizeof figures, "shard %d is %s, %.0f%%", slowest->identity.rank,
                              slowest->status.phase_name, 100 * slowest->status.share_done);
        double left = seconds_left(slowest);
        if (left >= 0)
            snprintf(figures + length, sizeof figures - (size_t)length, ", %d:%02d left", (int)left / 60,
                     (int)left % 60);
        progress_show(&cluster->progress, "loading", slowest->status.share_done, figures);
    }
}

/* One replica may be waiting for another's download. */
static bool some_replica_is_loading(const struct cluster *cluster)
{
    const struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (is_in_state(replica, GROUP_LOADING) &&
            replica->group->idle_seconds <= cluster->limits.group_timeout)
            return true;
    return false;
}

static bool starts_in_time(const struct replica *replica, struct error *error)
{
    const struct cluster *cluster = replica->cluster;
    double limit = cluster->limits.group_timeout;
    bool has_started = (is_in_state(replica, GROUP_READY) || is_in_state(replica, GROUP_IDLE)) &&
                       !shard_group_is_busy(replica->group);
    if (has_started || is_in_state(replica, GROUP_GATHERED) ||
        (replica->group ? replica->group->idle_seconds : replica->seconds) <= limit ||
        (is_in_state(replica, GROUP_LOADING) && some_replica_is_loading(cluster)))
        return true;
    if (replica->group)
        shard_group_name_late(replica->group, error);
    else
        error_format(error, "no shard has connected");
    if (replica->supervised && !is_in_state(replica, GROUP_LOADING))
        error_format(error, "%s; the hosts, by rank, are %s", error->message,
                     cluster->source.hosts(cluster->source.context, replica->number));
    nodes_name_absent(cluster->nodes, error);
    error_prefix(error, "the start has made no progress for %g s (--group-timeout)", limit);
    return false;
}

/* Shards load adapters one after another, so a load that hangs would block all others. */
static bool loads_in_time(const struct replica *replica, struct error *error)
{
    double limit = replica->cluster->limits.group_timeout;
    return !replica->group || replica->group->load_seconds <= limit ||
           FAIL(error, "an adapter has not been loaded within %g s (--group-timeout)", limit);
}

static void tick_replica(struct replica *replica)
{
    struct error error;
    if (!replica->group_id) {
        replica->seconds -= TICK_SECONDS;
        if (replica->seconds <= 0 && !replica->job)
            start(replica);
        return;
    }
    replica->seconds += TICK_SECONDS;
    double step_timeout = replica->cluster->setup->options.compute.step_timeout;
    if (replica->group && replica->group->failed_alone) {
        error = replica->group->refusal;
        lose(replica, error.message);
    } else if ((replica->group && !shard_group_tick(replica->group, step_timeout, &error)) ||
               !starts_in_time(replica, &error) || !loads_in_time(replica, &error)) {
        lose(replica, error.message);
    }
}

static void tick(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct cluster *cluster = argument;
    for (struct replica *replica = TAILQ_FIRST(&cluster->replicas), *next; replica && !cluster->failed;
         replica = next) {
        next = TAILQ_NEXT(replica, all);
        tick_replica(replica);
    }
    if (cluster->failed)
        return;
    load_gathered(cluster);
    show_progress(cluster);

    /* A loading group only pauses this clock. If it reset it, groups that join and fail could keep requests
     * waiting for ever. */
    if (count_in_state(cluster, GROUP_READY) + count_in_state(cluster, GROUP_IDLE) > 0 ||
        cluster->source.start)
        cluster->seconds_without_shards = 0;
    else if (count_in_state(cluster, GROUP_LOADING) == 0)
        cluster->seconds_without_shards += TICK_SECONDS;
    if (cluster->seconds_without_shards > cluster->limits.group_timeout) {
        struct error error;
        error_format(&error, "no group of shards has joined for %g s (--group-timeout)",
                     cluster->limits.group_timeout);
        give_up(cluster, error.message);
    }
}

struct cluster *cluster_create(struct event_base *loop, const struct link_setup *setup,
                               struct shard_source source, struct cluster_limits limits,
                               struct cluster_events events)
{
    struct cluster *cluster = memory_new(1, sizeof *cluster);
    *cluster = (struct cluster){.loop = loop,
                                .setup = setup,
                                .source = source,
                                .limits = limits,
                                .events = events,
                                .gate = gate_create(loop, source.listener, source.secret, on_shard, cluster),
                                .nodes = nodes_create(MAX(source.nodes, 1)),
                                .ticker = event_new(loop, -1, EV_PERSIST, tick, cluster)};
    TAILQ_INIT(&cluster->replicas);
    changes_start(cluster);
    struct timeval interval = clock_timeval(TICK_SECONDS);
    CHECK(cluster->ticker && event_add(cluster->ticker, &interval) == 0);
    for (int32_t i = 0; source.start && i < source.replicas && !cluster->failed; i++)
        start(add_replica(cluster, true));
    return cluster;
}

void cluster_destroy(struct cluster *cluster)
{
    gate_destroy(cluster->gate);
    struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all) {
        bool reads_link =
            (replica->is_serving || is_in_state(replica, GROUP_IDLE)) && !shard_group_is_busy(replica->group);
        if (replica->group)
            shard_group_destroy(replica->group, NULL);
        /* Shards that are loading do not read their links. */
        if (replica->job && !reads_link)
            job_end(replica->job);
    }
    for (struct replica *next = TAILQ_FIRST(&cluster->replicas); (replica = next);) {
        next = TAILQ_NEXT(replica, all);
        if (replica->job)
            job_destroy(replica->job, FAREWELL_SECONDS);
        remove_replica(replica);
    }
    changes_stop(cluster);
    nodes_destroy(cluster->nodes);
    event_free(cluster->ticker);
    free(cluster->seating.hosts.items);
    free(cluster);
}

void cluster_announce_drain(struct cluster *cluster)
{
    nodes_announce_drain(cluster->nodes);
}

const struct replica_list *cluster_replicas(const struct cluster *cluster)
{
    return &cluster->replicas;
}
