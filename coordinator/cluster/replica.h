/* A replica is one data-parallel copy of the model. It outlives its group of shards if the coordinator can
 * start another. */
#pragma once

#include <sys/queue.h>

#include "coordinator/cluster/job.h"
#include "coordinator/cluster/shard_group.h"

struct replica {
    struct cluster *cluster;
    int32_t number;
    bool supervised;
    uint64_t group_id;         /* what its shards will send in LINK_HELLO; 0 between groups */
    struct shard_group *group; /* NULL until the first shard connects */
    struct job *job;           /* NULL unless the coordinator started a process for it */
    bool was_ready;            /* at any time so far */
    bool is_serving;           /* from the event `ready` to `lost` or `unloaded` */
    int32_t restarts;
    int32_t failures;      /* since it last completed a step */
    int32_t failed_starts; /* since it was last ready */
    double seconds; /* between groups, the time until the next start; afterwards, the time since that start */
    struct error last_failure;
    TAILQ_ENTRY(replica) all;

    /* The engine owns these, while it is serving. */
    struct scheduler *scheduler;
    struct adapter_loads *adapters;
    int32_t generations;

    /* [ranks] the times of the groups that it has lost; empty until it has been ready. */
    ARRAY(struct link_times) past_times;
};

/* The times of all shards that have had this rank in the replica, added up. */
static inline struct link_times replica_shard_times(const struct replica *replica, size_t rank)
{
    struct link_times past = replica->past_times.items[rank];
    if (!replica->group || !replica->group->was_ready || rank >= (size_t)replica->group->count)
        return past;
    struct link_times own = replica->group->members[rank].status.times;
    return (struct link_times){past.compute + own.compute, past.collectives + own.collectives,
                               past.waiting + own.waiting};
}

TAILQ_HEAD(replica_list, replica);
