/* The replicas: starting them, letting them join, noticing their end, and starting them again. It knows
 * nothing of requests. Loop thread only. */
#pragma once

#include "coordinator/cluster/replica.h"

/* Where shards come from. What this points to must outlive the cluster. */
struct shard_source {
    int listener; /* stays the caller's */
    const char *secret;
    int32_t replicas; /* that start together, and so divide their hosts' cores among them */
    bool open;        /* groups that others start may join and leave */
    /* Starts the shards of replica `number`, which must say `group` in their hellos. If this is NULL and the
     * cluster is not open, its replicas are one MPI job, and the loss of any ends it. */
    bool (*start)(void *context, int32_t number, uint64_t group, struct job_process *process,
                  struct error *error);
    /* Where they should be, for a message. */
    const char *(*hosts)(void *context, int32_t number);
    void *context;
};

struct cluster_limits {
    double group_timeout; /* seconds without progress towards a ready replica */
    int32_t max_restarts; /* failed starts in a row */
};

struct cluster_events {
    /* Requests can be served from now on, with this context. Comes once, after the first `ready`. */
    void (*opened)(void *context, int32_t max_context);
    void (*ready)(void *context, struct replica *replica);
    /* False if the result answers no plan. */
    bool (*result)(void *context, struct replica *replica, const struct step_result *result);
    /* False if it answers no load. */
    bool (*adapter_answer)(void *context, struct replica *replica, const struct adapter_answer *answer);
    /* A ready replica's shards are gone. Returns whether a request was found to be the cause. */
    bool (*lost)(void *context, struct replica *replica);
    /* Nothing can be served any more. No event follows. */
    void (*failed)(void *context, const char *reason);
    void *context;
};

struct cluster;

/* Starts the first shards at once; they connect when the loop runs. `setup` must outlive the cluster. */
struct cluster *cluster_create(struct event_base *loop, const struct link_setup *setup,
                               struct shard_source source, struct cluster_limits limits,
                               struct cluster_events events);
/* Returns once the processes that it started have ended. Sends no event. */
void cluster_destroy(struct cluster *cluster);

const struct replica_list *cluster_replicas(const struct cluster *cluster);
