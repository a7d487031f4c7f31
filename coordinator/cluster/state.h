/* What the cluster's files share. cluster.c starts, watches and restarts groups, and changes.c takes all of
 * them from one version of the weights to another, to sleep, and back. */
#pragma once

#include "base/progress.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/cluster/seating.h"
#include "coordinator/cluster/terms.h"

/* A change is a few rounds. In each, every group gets the same order, and the next begins when all have
 * answered. */
enum round_kind {
    ROUND_NONE,
    ROUND_CHECK,   /* the offered files */
    ROUND_LOAD,    /* the offered files */
    ROUND_GO_BACK, /* to the present version, after that has failed */
    ROUND_WAKE,
    ROUND_UNLOAD,
};

struct changes {
    enum cluster_mode mode;      /* outside a change; during one, the mode in which it would end now */
    struct link_weights weights; /* the present version */
    struct link_weights offered;
    struct terms terms_before; /* ROUND_LOAD */

    enum round_kind round;
    uint64_t rounds;            /* so far; a group's `round` is this once it has been given the order */
    int32_t losses;             /* of groups, in this round */
    struct error round_failure; /* the first of this round, or empty */
    struct error failure;       /* of the whole change, or empty */
    struct error trouble;       /* see `cluster_trouble` */
    struct event *go_on;
};

struct cluster {
    struct event_base *loop;
    const struct link_setup *setup;
    struct shard_source source;
    struct cluster_limits limits;
    struct cluster_events events;
    struct gate *gate;
    struct nodes *nodes;
    struct event *ticker;
    struct replica_list replicas;
    int32_t next_number;
    struct seating seating;
    struct terms terms;
    struct changes changes;
    struct progress progress;
    double seconds_without_shards; /* for which no replica was ready, and none made progress in loading */
    bool opened;
    bool failed;
};

void changes_start(struct cluster *cluster);
void changes_stop(struct cluster *cluster);
/* Call it whenever a group has gathered, answered or gone. The change goes on from the event loop. */
void changes_go_on(struct cluster *cluster);
/* Notes that a group could not obey its order. False if that order was no part of a change. */
bool changes_note_failure(struct cluster *cluster, const struct shard_group *group, const char *reason);
void changes_note_loss(struct cluster *cluster, const char *reason);
