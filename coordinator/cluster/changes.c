/* Changes of all replicas together: other weights, sleep, and waking.
 *
 *   update   CHECK, LOAD; after a failed load GO_BACK; if that fails too, UNLOAD
 *   sleep    UNLOAD
 *   wake     WAKE; if that fails, UNLOAD
 *
 * A group that dies drops out of the round, and one that gathers meanwhile gets the round's order. So a
 * change outlives the loss of any group, even the only one. */
#include "base/log.h"
#include "coordinator/cluster/state.h"

/* After so many losses in one round, its order is taken to be what kills the shards. */
#define MOST_LOSSES 3

static bool has_failed(const struct error *error)
{
    return error->message[0] != '\0';
}

enum cluster_mode cluster_mode(const struct cluster *cluster)
{
    return cluster->changes.round == ROUND_NONE ? cluster->changes.mode : CLUSTER_CHANGING;
}

const char *cluster_trouble(const struct cluster *cluster)
{
    return cluster->changes.trouble.message;
}

const struct link_weights *cluster_weights(const struct cluster *cluster)
{
    return &cluster->changes.weights;
}

/* Whether the replica has a group that has been given its setup. */
static bool takes_orders(const struct replica *replica)
{
    const struct shard_group *group = replica->group;
    return group && group->state != GROUP_GATHERING && group->state != GROUP_GATHERED && !group->failed_alone;
}

static void give_order(struct replica *replica, enum order_kind kind, const struct link_weights *weights)
{
    struct cluster *cluster = replica->cluster;
    if (replica->is_serving && (kind == ORDER_LOAD || kind == ORDER_UNLOAD)) {
        cluster->events.unloaded(cluster->events.context, replica);
        replica->is_serving = false;
    }
    if (kind == ORDER_LOAD)
        cluster->progress = progress_begin();
    shard_group_order(replica->group, &(struct link_order){kind, cluster->terms.max_context, *weights});
}

static void begin_round(struct cluster *cluster, enum round_kind kind)
{
    struct changes *changes = &cluster->changes;
    changes->round = kind;
    changes->rounds++;
    changes->losses = 0;
    changes->round_failure.message[0] = '\0';
    changes_go_on(cluster);
}

static void end_change(struct cluster *cluster)
{
    struct changes *changes = &cluster->changes;
    struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (takes_orders(replica))
            give_order(replica, ORDER_FORGET, &changes->weights);
    begin_round(cluster, ROUND_NONE);
    struct error failure = changes->failure;
    changes->failure.message[0] = '\0';
    cluster->events.changed(cluster->events.context, has_failed(&failure) ? failure.message : NULL);
}

/* Returns the round that follows the one which has just ended. */
static enum round_kind next_round(struct cluster *cluster)
{
    struct changes *changes = &cluster->changes;
    const char *reason = changes->round_failure.message;
    bool ok = !has_failed(&changes->round_failure);
    switch (changes->round) {
    case ROUND_CHECK:
        changes->failure = changes->round_failure;
        if (!ok)
            return ROUND_NONE;
        changes->terms_before = cluster->terms;
        cluster->terms.knows_weights = false;
        if (changes->mode != CLUSTER_ASLEEP)
            return ROUND_LOAD;
        changes->weights = changes->offered;
        return ROUND_NONE;
    case ROUND_LOAD:
        if (ok) {
            changes->weights = changes->offered;
            changes->mode = CLUSTER_AWAKE;
            return ROUND_NONE;
        }
        changes->failure = changes->round_failure;
        cluster->terms = changes->terms_before;
        log_warning("the new weights could not be loaded: %s; going back to the old ones", reason);
        return ROUND_GO_BACK;
    case ROUND_GO_BACK:
        changes->mode = ok ? CLUSTER_AWAKE : CLUSTER_WITHOUT_WEIGHTS;
        if (ok)
            return ROUND_NONE;
        error_format(&changes->trouble,
                     "nothing is served until other weights are loaded: the new ones could not be read "
                     "(%.400s), nor the old ones again (%.400s)",
                     changes->failure.message, reason);
        changes->failure = changes->trouble;
        return ROUND_UNLOAD;
    case ROUND_WAKE:
        changes->failure = changes->round_failure;
        changes->mode = ok ? CLUSTER_AWAKE : changes->mode;
        return ok ? ROUND_NONE : ROUND_UNLOAD;
    default:
        return ROUND_NONE;
    }
}

static void give_order_of_round(struct replica *replica)
{
    const struct changes *changes = &replica->cluster->changes;
    bool is_offered = changes->round == ROUND_CHECK || changes->round == ROUND_LOAD;
    replica->group->round = changes->rounds;
    give_order(replica,
               changes->round == ROUND_CHECK    ? ORDER_CHECK
               : changes->round == ROUND_UNLOAD ? ORDER_UNLOAD
                                                : ORDER_LOAD,
               is_offered ? &changes->offered : &changes->weights);
}

/* Gives the round's order to the groups that can take it now. Returns whether the round has ended. */
static bool run_round(struct cluster *cluster)
{
    const struct changes *changes = &cluster->changes;
    bool unloads = changes->round == ROUND_UNLOAD;
    bool has_outcome =
        unloads || has_failed(&changes->round_failure); /* or else it needs some group's answer */
    bool waits = false;
    struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all) {
        if (!takes_orders(replica))
            continue;
        if (!shard_group_is_busy(replica->group) && replica->group->round != changes->rounds &&
            (unloads || !has_failed(&changes->round_failure)))
            give_order_of_round(replica);
        waits |= shard_group_is_busy(replica->group);
        has_outcome = true;
    }
    return has_outcome && !waits;
}

/* These groups gathered during a change that has left the others as they were. */
static void load_idle_groups(struct cluster *cluster)
{
    struct replica *replica;
    TAILQ_FOREACH (replica, &cluster->replicas, all)
        if (takes_orders(replica) && replica->group->state == GROUP_IDLE)
            give_order(replica, ORDER_LOAD, &cluster->changes.weights);
}

static void go_on(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct cluster *cluster = argument;
    if (cluster->failed)
        return;
    if (cluster_mode(cluster) == CLUSTER_AWAKE)
        load_idle_groups(cluster);
    if (cluster->changes.round == ROUND_NONE || !run_round(cluster))
        return;
    enum round_kind next = next_round(cluster);
    if (next == ROUND_NONE)
        end_change(cluster);
    else
        begin_round(cluster, next);
}

void changes_go_on(struct cluster *cluster)
{
    event_active(cluster->changes.go_on, EV_TIMEOUT, 0);
}

bool changes_note_failure(struct cluster *cluster, const struct shard_group *group, const char *reason)
{
    struct changes *changes = &cluster->changes;
    if (changes->round == ROUND_NONE || group->round != changes->rounds)
        return false;
    if (!has_failed(&changes->round_failure))
        error_format(&changes->round_failure, "%s", reason);
    return true;
}

void changes_note_loss(struct cluster *cluster, const char *reason)
{
    struct changes *changes = &cluster->changes;
    if (changes->round != ROUND_NONE && ++changes->losses == MOST_LOSSES &&
        !has_failed(&changes->round_failure))
        error_format(&changes->round_failure, "shards were lost %d times: %s", MOST_LOSSES, reason);
    changes_go_on(cluster);
}

void cluster_update(struct cluster *cluster, const struct link_weights *weights)
{
    struct changes *changes = &cluster->changes;
    CHECK(cluster->opened && changes->round == ROUND_NONE);
    uint64_t number = changes->offered.number + 1;
    changes->offered = *weights;
    changes->offered.number = number;
    changes->offered.has_other_folder = strcmp(weights->folder, cluster->setup->folder) != 0;
    begin_round(cluster, ROUND_CHECK);
}

void cluster_sleep(struct cluster *cluster)
{
    CHECK(cluster->opened && cluster->changes.round == ROUND_NONE);
    cluster->changes.mode = CLUSTER_ASLEEP;
    begin_round(cluster, ROUND_UNLOAD);
}

void cluster_wake(struct cluster *cluster)
{
    CHECK(cluster_mode(cluster) == CLUSTER_ASLEEP || cluster_mode(cluster) == CLUSTER_WITHOUT_WEIGHTS);
    begin_round(cluster, ROUND_WAKE);
}

void changes_start(struct cluster *cluster)
{
    cluster->changes.weights = link_weights_of(cluster->setup);
    cluster->changes.go_on = evtimer_new(cluster->loop, go_on, cluster);
    CHECK(cluster->changes.go_on);
}

void changes_stop(struct cluster *cluster)
{
    event_free(cluster->changes.go_on);
}
