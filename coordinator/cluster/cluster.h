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
    /* A ready replica's shards are about to drop their model. They may become ready again. */
    void (*unloaded)(void *context, struct replica *replica);
    /* A change (see below) has ended. `failure` is NULL after a success. */
    void (*changed)(void *context, const char *failure);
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

enum cluster_mode {
    CLUSTER_AWAKE,
    CLUSTER_CHANGING, /* replicas may be ready, but must run nothing: they may differ in their weights */
    CLUSTER_ASLEEP,
    CLUSTER_WITHOUT_WEIGHTS, /* an update has failed halfway, and so has going back */
};

enum cluster_mode cluster_mode(const struct cluster *cluster);
/* Why the cluster is without weights. */
const char *cluster_trouble(const struct cluster *cluster);
/* The version that is served, or will be after waking. */
const struct link_weights *cluster_weights(const struct cluster *cluster);

/* Each of these begins a change of all replicas, which needs a cluster that is open and not changing. A
 * change is all or nothing, and groups that start later follow it. */

/* A cluster that is asleep only checks the files, and loads them when it wakes. The cluster sets `number`. */
void cluster_update(struct cluster *cluster, const struct link_weights *weights);
void cluster_sleep(struct cluster *cluster);
/* For a cluster that is asleep or without weights. */
void cluster_wake(struct cluster *cluster);
