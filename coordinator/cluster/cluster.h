/* Manages the replicas: starts them, lets them join, detects their loss, and restarts them. It knows nothing
 * of requests. Event loop only. */
#pragma once

#include "coordinator/cluster/replica.h"

/* Where shards come from. What this struct points to must outlive the cluster. */
struct shard_source {
    int listener; /* a listening socket, which the caller still owns */
    const char *secret;
    int32_t replicas; /* how many start together, and so divide their hosts' cores among them */
    int32_t nodes;    /* of --nnodes; all but the first dial the listener */
    bool open;        /* groups that others start may join and leave */
    /* Starts the shards of replica `number`, which must send `group` in their LINK_HELLO. If this is NULL and
     * the cluster is not open, all replicas are one MPI job, and the loss of any ends it. */
    bool (*start)(void *context, int32_t number, uint64_t group, struct job_process *process,
                  struct error *error);
    /* The hosts of a replica, as text for a message. */
    const char *(*hosts)(void *context, int32_t number);
    void *context;
};

struct cluster_limits {
    double group_timeout; /* seconds without progress towards a ready replica */
    int32_t max_restarts; /* the most consecutive failed starts */
};

struct cluster_events {
    /* Requests can be served from now on, with this context length. Called once, after the first `ready`. */
    void (*opened)(void *context, int32_t max_context);
    void (*ready)(void *context, struct replica *replica);
    /* Returns false if the result matches no plan. */
    bool (*result)(void *context, struct replica *replica, const struct step_result *result);
    /* Returns false if the answer matches no adapter load. */
    bool (*adapter_answer)(void *context, struct replica *replica, const struct adapter_answer *answer);
    /* As `group_events.found`. */
    bool (*found)(void *context, struct replica *replica, struct link_reader payload);
    /* A ready replica's shards are gone. Returns whether a request was found to be the cause. */
    bool (*lost)(void *context, struct replica *replica);
    /* Nothing can be served any more. No event follows. */
    void (*failed)(void *context, const char *reason);
    void *context;
};

struct cluster;

/* Starts the first shards at once; they connect when the event loop runs. `setup` must outlive the
 * cluster. */
struct cluster *cluster_create(struct event_base *loop, const struct link_setup *setup,
                               struct shard_source source, struct cluster_limits limits,
                               struct cluster_events events);
/* Returns once the processes that the cluster started have ended. No event is sent. */
void cluster_destroy(struct cluster *cluster);

/* Other nodes that get SIGTERM from now on keep their shards until the cluster ends. */
void cluster_announce_drain(struct cluster *cluster);

const struct replica_list *cluster_replicas(const struct cluster *cluster);
