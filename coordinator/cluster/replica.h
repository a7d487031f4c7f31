/* One copy of the model. It outlives its shards if the coordinator can start others. */
#pragma once

#include <sys/queue.h>

#include "coordinator/cluster/job.h"
#include "coordinator/cluster/shard_group.h"

struct replica {
    struct cluster *cluster;
    int32_t number;
    bool supervised;
    uint64_t group_id;         /* what its shards will say in their hellos; 0 between groups */
    struct shard_group *group; /* NULL until the first hello */
    struct job *job;           /* NULL unless a process of ours runs for it */
    bool was_ready;            /* ever */
    bool is_serving;           /* from the event `ready` to `lost` */
    int32_t restarts;
    int32_t failures;      /* since a step was last completed */
    int32_t failed_starts; /* since it was last ready */
    double seconds;        /* between groups, until the next start; then, since that start */
    struct error last_failure;
    TAILQ_ENTRY(replica) all;

    /* The engine's, from `ready` to `lost`. */
    struct scheduler *scheduler;
    struct adapter_loads *adapters;
    int32_t generations;

    ARRAY(struct link_times) past_times; /* [ranks], once it has been ready: of the groups that it has lost */
};

/* Of all the shards that have had this rank. */
static inline struct link_times replica_shard_times(const struct replica *replica, size_t rank)
{
    struct link_times past = replica->past_times.items[rank];
    if (!replica->is_serving)
        return past;
    struct link_times own = replica->group->members[rank].status.times;
    return (struct link_times){past.compute + own.compute, past.collectives + own.collectives,
                               past.waiting + own.waiting};
}

TAILQ_HEAD(replica_list, replica);
